"""Showing the directory to the user's connections, and welcoming those whose lease has come."""

from bridge.actors.directory import rules
from bridge.actors.directory.state import UserState
from bridge.actors.messages import NewSnapshot, Welcomed
from bridge.protocol.frames import Heartbeat, Limits, Snapshot, Welcome, encode
from bridge.protocol.rules import BURST_SECONDS, MAX_FRAME_BYTES, unix_ms
from bridge.settings import Settings


def broadcast(state: UserState) -> None:
    _store_times_of_leaving(state)
    presence, members = state.presence, state.members
    live = {lease.generation for lease in presence.leases.values() if lease.instance}
    audience = [(each, member) for each, member in members.items() if member.generation in live]
    # A lease that was just claimed is on its way here, and will bring a newer snapshot.
    awaits_lease = any(
        not m.is_welcomed and m.generation > presence.revision for m in members.values()
    )
    if awaits_lease or not audience:
        return
    snapshot = encode(Snapshot(rules.snapshot(state.roster, presence)))
    is_new, state.snapshot_hash = hash(snapshot) != state.snapshot_hash, hash(snapshot)
    for connection, member in audience:
        if member.has_passed_fence and not member.is_welcomed:
            member.is_welcomed = True
            version = state.roster.endpoints[member.machine].protocol_version
            welcome = _welcome(version, state.services.settings)
            connection.tell(Welcomed(member.generation, [encode(welcome), snapshot]))
        elif is_new and member.is_welcomed:
            connection.tell(NewSnapshot(snapshot))


def _store_times_of_leaving(state: UserState) -> None:
    """An instance that died could not store when its endpoints left, so the others do."""
    endpoints, left_at = state.roster.endpoints, {}
    for machine, lease in state.presence.leases.items():
        endpoint = endpoints.get(machine)
        if endpoint and not lease.instance and lease.seen_at > endpoint.last_seen_at:
            left_at[machine] = lease.seen_at
            state.services.last_seen.mark_seen(state.user, machine, lease.seen_at)
    state.roster = rules.with_last_seen(state.roster, left_at)


def _welcome(version: int, settings: Settings) -> Welcome:
    def whole_if_possible(rate: float) -> float:
        return int(rate) if rate == int(rate) else rate

    heartbeat = round(settings.heartbeat_interval * 1000), round(settings.heartbeat_timeout * 1000)
    limits = Limits(
        max_frame_bytes=MAX_FRAME_BYTES,
        max_endpoints=settings.max_endpoints,
        endpoint_message_rate=whole_if_possible(settings.endpoint_message_rate),
        endpoint_byte_rate=settings.endpoint_byte_rate,
        user_message_rate=whole_if_possible(settings.user_message_rate),
        user_byte_rate=settings.user_byte_rate,
        burst_seconds=whole_if_possible(BURST_SECONDS),
        queue_messages=settings.queue_messages,
        queue_bytes=settings.queue_bytes,
    )
    return Welcome(version, unix_ms(), Heartbeat(*heartbeat), limits)
