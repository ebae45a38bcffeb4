"""A short randomised run on Redis Cluster."""

import pytest

from tests.chaos.run import run
from tests.chaos.world import CLUSTER_FAULTS, ClusterWorld


@pytest.mark.timeout(300)
async def test_failovers_and_moving_slots_break_no_promise():
    history = await run(1, CLUSTER_FAULTS, kind=ClusterWorld)
    assert history.violations() == []
    summary = history.summary()
    assert summary["delivered"] > 500 and summary["errors"]["service_unavailable"]
