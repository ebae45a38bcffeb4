"""A partition that restarts during an upgrade, while the instance's other partitions work."""

from dataclasses import replace

import pytest

from bridge.actors.supervisor import Supervisor
from bridge.client import Unreachable
from bridge.store.local.stores import local_stores
from bridge.testing import Bridge


def two_partitions(database, sessions):
    first, second = (local_stores(database, sessions) for _ in range(2))
    return replace(first, partitions=[*first.partitions, *second.partitions])


async def test_the_upgrade_is_refused_rather_than_tied_to_the_stopped_router(monkeypatch):
    start = Supervisor.__init__

    def start_with_a_fault(supervisor, *arguments):
        start(supervisor, *arguments)

        async def stop_the_router(user):
            supervisor._partition_of(user).routing()[1].stop()
            return 0, {}

        supervisor.limiter.charge_upgrade = stop_the_router

    monkeypatch.setattr(Supervisor, "__init__", start_with_a_fault)
    monkeypatch.setattr("bridge.testing.server.local_stores", two_partitions)
    with Bridge() as bridge, pytest.raises(Unreachable, match="status 503"):
        await bridge.agent(bridge.login()).__aenter__()
