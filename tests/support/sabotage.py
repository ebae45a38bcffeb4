"""`python -m tests.support.sabotage BUG serve ...` runs the bridge with one bug planted in it."""

import sys

from bridge.actors.connection import actor as connection
from bridge.actors.directory import actor as directory
from bridge.actors.pubsub import actor as pubsub
from bridge.actors.router import actor as router
from bridge.cli import main
from bridge.store.errors import StoreUnavailable
from bridge.store.redis import bus as bus_redis

POISON = "poison"
COMMAND = (sys.executable, "-m", "tests.support.sabotage")


def crash_on_poison(actor_class):
    """The exception quotes all that it can reach, as a careless library's might."""
    receive = actor_class.receive

    def poisoned(actor, batch):
        if POISON in (seen := repr(batch)):
            cookies = [each.cookie for each in actor._node.connections]
            raise RuntimeError(seen, cookies)
        return receive(actor, batch)

    actor_class.receive = poisoned


def skip_generation_checks():
    """A connection that has lost its lease stays open, and its messages are still believed."""
    reconcile = router.RouterActor._reconcile

    def keep_everyone(actor, user, table):
        attached, table.connections = table.connections, {}
        reconcile(actor, user, table)
        table.connections = attached

    router.RouterActor._reconcile = keep_everyone
    router._is_superseded = lambda *_: False


def retry_publishing():
    """A publish whose reply was lost is sent again."""
    publish = bus_redis.RedisBus.publish

    async def insist(bus, batches):
        try:
            return await publish(bus, batches)
        except StoreUnavailable:
            return await publish(bus, batches)

    bus_redis.RedisBus.publish = insist


BUGS = {
    "crashing-connection": lambda: crash_on_poison(connection.ConnectionActor),
    "crashing-directory": lambda: crash_on_poison(directory.DirectoryActor),
    "crashing-router": lambda: crash_on_poison(router.RouterActor),
    "crashing-pubsub": lambda: crash_on_poison(pubsub.PubSubActor),
    "no-generation-check": skip_generation_checks,
    "retried-publish": retry_publishing,
}

if __name__ == "__main__":
    BUGS[sys.argv.pop(1)]()
    sys.exit(main())
