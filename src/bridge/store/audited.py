"""Audit records for changes to the registry, including changes whose commit was not confirmed.

A write that times out may still commit, and a retry then finds nothing left to change. So the
instance remembers such a write, and reads the registry until it can tell what became of it.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress

from msgspec import Struct

from bridge.logs import audit
from bridge.store.errors import Abandoned, StoreUnavailable
from bridge.store.registry import Endpoint, Registry, Roster

CHECK_SECONDS = 0.25
# A write that has not committed after this many readings of the registry never reached it.
MOST_CHECKS = 480


class Change(Struct, eq=False):
    event: str
    user: str
    read_at: int  # The write commits only while the user's revision is still this one.
    endpoint: Endpoint
    checks: int = 0


def audit_event(old: Endpoint | None, new: Endpoint) -> str | None:
    if old is None:
        return "endpoint.registered"
    if old.status == new.status:
        return None
    return "endpoint.revoked" if new.status == "revoked" else "endpoint.restored"


def was_committed(change: Change, stored: Endpoint | None) -> bool | None:
    """Valid once the revision has moved on. None if later changes make it impossible to tell."""
    written = change.endpoint
    if stored is None:
        return False
    if change.event == "endpoint.registered":
        return stored.created_at == written.created_at
    if change.event == "endpoint.revoked":
        if stored.revoked_at > written.revoked_at:
            return None
        return stored.revoked_at == written.revoked_at
    if (stored.status, stored.revoked_at) == ("revoked", written.revoked_at):
        return False
    return stored.updated_at == written.updated_at or None


class AuditedWriter:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._unconfirmed: defaultdict[str, list[Change]] = defaultdict(list)  # By user.

    async def save(
        self,
        user: str,
        roster: Roster,
        endpoint: Endpoint,
        revision: int,
        unless: asyncio.Event | None,
    ) -> bool:
        """Like `Registry.save`, for a change to `roster`."""
        self._resolve(user, roster)
        event = audit_event(roster.endpoints.get(endpoint.machine_id), endpoint)
        read_at = roster.revision
        try:
            is_saved = await self._registry.save(
                user, endpoint, read_at=read_at, revision=revision, unless=unless
            )
        except Abandoned:
            raise
        except BaseException:
            if event:
                self._unconfirmed[user].append(Change(event, user, read_at, endpoint))
            raise
        if is_saved:
            # Only one write can follow a revision, so any other that read it has failed.
            for change in self._unconfirmed.pop(user, ()):
                if change.read_at != read_at:
                    self._unconfirmed[user].append(change)
            if event:
                audit(event, user=user, machine_id=endpoint.machine_id)
        return is_saved

    async def check_unconfirmed(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            await asyncio.gather(*map(self._check, list(self._unconfirmed)))

    def close(self) -> None:
        """Record what is still in doubt, since nobody will find out after this instance stops."""
        while self._unconfirmed:
            for change in self._unconfirmed.popitem()[1]:
                _record(change, is_committed=None)

    async def _check(self, user: str) -> None:
        with suppress(StoreUnavailable):
            self._resolve(user, await self._registry.load(user, revoked=True))

    def _resolve(self, user: str, roster: Roster) -> None:
        for change in self._unconfirmed.pop(user, ()):
            change.checks += 1
            stored = roster.endpoints.get(change.endpoint.machine_id)
            is_unloaded = stored is None and len(roster.endpoints) < roster.stored
            if roster.revision > change.read_at and not is_unloaded:
                _record(change, was_committed(change, stored))
            elif change.checks < MOST_CHECKS:
                self._unconfirmed[user].append(change)


def _record(change: Change, is_committed: bool | None) -> None:
    facts = {"user": change.user, "machine_id": change.endpoint.machine_id}
    if is_committed:
        audit(change.event, **facts)
    elif is_committed is None:
        audit("endpoint.change_unconfirmed", change=change.event, **facts)
