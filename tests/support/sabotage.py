"""`python -m tests.support.sabotage BUG serve ...` runs the bridge with one bug planted in it.

Each bug replaces one function. If that no longer exists, the bridge does not start.
"""

import asyncio
import sys
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

from bridge.cli import main
from bridge.store.errors import StoreUnavailable

POISON = "poison"
COMMAND = (sys.executable, "-m", "tests.support.sabotage")
# While a file of this name is in the working folder, the task that checks logins crashes.
BROKEN = "broken"


def crashing_on_poison(receive):
    """The exception quotes payloads and cookies, as a careless library's might."""
    history = []

    def poisoned(actor, batch):
        history.append(repr(batch))
        if POISON in history[-1]:
            raise RuntimeError(history)
        return receive(actor, batch)

    return poisoned


def crashing_while_broken(check_logins):
    async def checked(heartbeat, users):
        if Path(BROKEN).exists():
            raise RuntimeError(users)
        await check_logins(heartbeat, users)

    return checked


def retrying(publish):
    async def insist(bus, batches):
        try:
            return await publish(bus, batches)
        except StoreUnavailable:
            return await publish(bus, batches)

    return lambda bus, batches: asyncio.ensure_future(insist(bus, batches))


BUGS = {
    "crashing-connection": ("actors.connection.actor.ConnectionActor.receive", crashing_on_poison),
    "crashing-directory": ("actors.directory.actor.DirectoryActor.receive", crashing_on_poison),
    "crashing-router": ("actors.router.actor.RouterActor.receive", crashing_on_poison),
    "crashing-pubsub": ("actors.pubsub.actor.PubSubActor.receive", crashing_on_poison),
    "crashing-task": ("actors.heartbeat.Heartbeat.check_logins", crashing_while_broken),
    # A connection that has lost its lease stays open.
    "old-connection-kept": (
        "actors.router.table.RouteTable.reason_to_close",
        lambda _: lambda *_: None,
    ),
    # A publish whose reply was lost is sent again.
    "retried-publish": ("store.redis.bus.RedisBus.publish", retrying),
}

if __name__ == "__main__":
    name, make_replacement = BUGS[sys.argv.pop(1)]
    original = resolve_name(f"bridge.{name}")
    with patch(f"bridge.{name}", make_replacement(original)):
        sys.exit(main())
