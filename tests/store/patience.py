"""For tests of what the stores answer, in which a busy machine must not look like an outage."""

from bridge.store.redis import client, server
from tests.support.wire import PATIENCE


def wait_longer_for_redis(monkeypatch):
    """This holds only in the test's own process."""
    monkeypatch.setattr(server, "_SENTINEL_TIMEOUT", PATIENCE)
    monkeypatch.setattr(server, "_CONNECT_TIMEOUT", PATIENCE)
    monkeypatch.setattr(client, "TIMEOUT", PATIENCE)
