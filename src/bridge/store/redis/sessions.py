"""MonkeyCode's login sessions, as its backend keeps them in Redis."""

from collections.abc import Sequence

import msgspec

from bridge.protocol.rules import SESSION_COOKIE, is_uuid
from bridge.store.redis.client import RedisClient, Refusal
from bridge.store.redis.cluster import ClusterReader

LOOKUP_PREFIX = f"lookup:{SESSION_COOKIE}:"

_NOBODY = "00000000-0000-0000-0000-000000000000"


class _Session(msgspec.Struct, gc=False):
    is_blocked: bool | None = None


_decode_session = msgspec.json.Decoder(_Session).decode


class RedisSessions:
    def __init__(self, client: RedisClient | ClusterReader) -> None:
        self._client = client

    async def verify(self) -> None:
        """Raise `StoreUnavailable` unless both commands that read a session work."""
        commands = ("GET", LOOKUP_PREFIX + _NOBODY), ("HGET", f"{SESSION_COOKIE}:{_NOBODY}", "")
        self._client.server.accepted(await self._client.pipeline(commands))
        if isinstance(self._client, RedisClient):
            await self._client.require_matching_mode()

    async def users(self, cookies: Sequence[str]) -> dict[str, str | None]:
        users: dict[str, str | None] = {}
        owners: dict[str, str] = {}
        lookups = await self._client.pipeline([("GET", LOOKUP_PREFIX + each) for each in cookies])
        for cookie, owner in zip(cookies, lookups, strict=True):
            if isinstance(owner, bytes) and is_uuid(user := owner.decode("latin-1")):
                owners[cookie] = user
            elif not isinstance(owner, Refusal):
                users[cookie] = None
        if owners:
            sessions = await self._client.pipeline(
                [("HGET", f"{SESSION_COOKIE}:{user}", cookie) for cookie, user in owners.items()]
            )
            for (cookie, user), session in zip(owners.items(), sessions, strict=True):
                if not isinstance(session, Refusal):
                    users[cookie] = user.lower() if _is_usable(session) else None
        return users


def _is_usable(session: bytes | None) -> bool:
    try:
        return session is not None and not _decode_session(session).is_blocked
    except ValueError:
        return False
