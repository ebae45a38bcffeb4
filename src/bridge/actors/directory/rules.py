"""The directory's rules, as plain functions of a roster and its leases.

A change gets the roster, a machine id and its own revision and time. It returns
the endpoint to store, or the roster's own if there is nothing to write. A hello always writes,
because its revision becomes its connection's generation.
"""

from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from bridge.protocol.frames import EndpointView, Hello
from bridge.protocol.rest import ManagedEndpoint
from bridge.protocol.rules import MAX_STORED_ENDPOINTS
from bridge.store.leases import Lease, Presence
from bridge.store.registry import Endpoint, Roster


class UnknownEndpoint(Exception):
    pass


class EndpointRevoked(Exception):
    pass


class EndpointLimitReached(Exception):
    pass


class RegistryFull(Exception):
    pass


class Moment(NamedTuple):
    """The revision that a change will write, and its time in Unix ms."""

    revision: int
    time: int


def next_moment(roster: Roster, clock: int) -> Moment:
    """Revisions follow the clock, so that they keep growing even after a restore from a backup."""
    revision = max(roster.revision + 1, clock)
    # Changes within one millisecond get distinct times. A revision that is far ahead came from a
    # clock that was wrong, and must not be stored as a time.
    return Moment(revision, revision if revision - clock < 1000 else clock)


def register(roster: Roster, machine: str, now: Moment, hello: Hello, limit: int) -> Endpoint:
    reported: dict[str, Any] = asdict(hello.profile)
    reported["protocol_version"] = max(hello.protocol_versions)
    known = roster.endpoints.get(machine)
    if known is None:
        _require_room(roster, limit)
        if roster.stored >= MAX_STORED_ENDPOINTS:
            raise RegistryFull
        reported |= dict.fromkeys(("created_at", "updated_at", "last_seen_at"), now.time)
        reported["generation"] = now.revision
        return Endpoint(machine, alias=None, status="active", revoked_at=0, **reported)
    if known.status == "revoked":
        raise EndpointRevoked
    return replace(_updated(known, now, **reported), last_seen_at=now.time, generation=now.revision)


def rename(roster: Roster, machine: str, now: Moment, *, alias: str | None) -> Endpoint:
    return _updated(find(roster, machine), now, alias=alias)


def revoke(roster: Roster, machine: str, now: Moment) -> Endpoint:
    known = find(roster, machine)
    if known.status == "revoked":
        return known
    return _updated(known, now, status="revoked", revoked_at=now.revision)


def restore(roster: Roster, machine: str, now: Moment, *, limit: int) -> Endpoint:
    known = find(roster, machine)
    if known.status == "revoked":
        _require_room(roster, limit)
    return _updated(known, now, status="active")


def with_last_seen(roster: Roster, times: dict[str, int]) -> Roster:
    """The roster with `last_seen_at` moved forward to these times, by machine id."""
    later = {
        machine: replace(endpoint, last_seen_at=at)
        for machine, at in times.items()
        if (endpoint := roster.endpoints.get(machine)) and at > endpoint.last_seen_at
    }
    return replace(roster, endpoints=roster.endpoints | later) if later else roster


def find(roster: Roster, machine: str) -> Endpoint:
    if machine not in roster.endpoints:
        raise UnknownEndpoint
    return roster.endpoints[machine]


def is_active(roster: Roster, machine: str, lease: Lease | None) -> bool:
    """Whether the endpoint exists and is not revoked, by the store with the later change."""
    if lease and lease.generation > roster.revision:
        return not lease.revoked
    endpoint = roster.endpoints.get(machine)
    return endpoint is not None and endpoint.status == "active"


def is_online(roster: Roster, machine: str, lease: Lease | None) -> bool:
    if lease is None or not lease.instance:
        return False
    endpoint = roster.endpoints.get(machine)
    # A lease that is newer than the roster may be an endpoint's first.
    return lease.generation > (roster.revision if endpoint is None else endpoint.revoked_at)


def is_revoked(roster: Roster, machine: str, generation: int) -> bool:
    """Whether a revocation came after this generation, even one that was undone since."""
    endpoint = roster.endpoints.get(machine)
    return endpoint is not None and endpoint.revoked_at > generation


def snapshot(roster: Roster, presence: Presence) -> list[EndpointView]:
    return [
        EndpointView(*_view_fields(roster, endpoint, presence))
        for machine, endpoint in roster.endpoints.items()
        if endpoint.status == "active" and is_active(roster, machine, presence.leases.get(machine))
    ]


def managed_view(roster: Roster, endpoint: Endpoint, presence: Presence) -> ManagedEndpoint:
    fields = _view_fields(roster, endpoint, presence)
    return ManagedEndpoint(*fields, endpoint.status, endpoint.created_at, endpoint.updated_at)


def _view_fields(
    roster: Roster, endpoint: Endpoint, presence: Presence
) -> tuple[str, str, str, str, str, str, str | None, str, int, bool, int]:
    lease = presence.leases.get(endpoint.machine_id)
    left_at = lease.seen_at if lease and not lease.instance else 0
    return (
        endpoint.machine_id,
        endpoint.device_name,
        endpoint.platform,
        endpoint.os_version,
        endpoint.arch,
        endpoint.client_version,
        endpoint.alias,
        endpoint.alias or endpoint.device_name,
        endpoint.protocol_version,
        is_online(roster, endpoint.machine_id, lease),
        left_at if left_at > endpoint.last_seen_at else endpoint.last_seen_at,
    )


def _updated(endpoint: Endpoint, now: Moment, **changes: object) -> Endpoint:
    changed = replace(endpoint, **changes)
    return endpoint if changed == endpoint else replace(changed, updated_at=now.time)


def _require_room(roster: Roster, limit: int) -> None:
    if sum(endpoint.status == "active" for endpoint in roster.endpoints.values()) >= limit:
        raise EndpointLimitReached
