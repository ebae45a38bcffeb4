"""The checks on TLS, origin and login that upgrades and REST share."""

import asyncio
import re
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any
from uuid import UUID

from bridge.actors.supervisor import Supervisor
from bridge.http.cors import is_allowed
from bridge.http.denied import Denied, unavailable
from bridge.log_quota import LogQuota
from bridge.logs import audit
from bridge.protocol.rules import SESSION_COOKIE, is_uuid
from bridge.settings import canonical_origin
from bridge.store.errors import StoreUnavailable

Address = IPv4Address | IPv6Address | None  # None if it is unknown or malformed.

AUDITS_PER_WINDOW = 10
LOGGED_ORIGIN_LENGTH = 200

# Some proxies, such as Azure's, write `192.0.2.1:4711` or `[2001:db8::1]:4711` in X-Forwarded-For.
_with_port = re.compile(r"([\d.]+):\d+|\[(.+)\](?::\d+)?").fullmatch


@lru_cache(maxsize=1024)
def _address(text: str) -> Address:
    if found := _with_port(text):
        text = found[1] or found[2]
    with suppress(ValueError):
        address = ip_address(text)
        return getattr(address, "ipv4_mapped", None) or address
    return None


def _peer(scope: Any) -> Address:
    return _address(scope["client"][0]) if scope["client"] else None


def _header(scope: Any, name: bytes) -> list[str]:
    return [value.decode("latin-1") for key, value in scope["headers"] if key == name]


def _items(scope: Any, name: bytes, separator: str = ",") -> list[str]:
    return [item.strip() for value in _header(scope, name) for item in value.split(separator)]


class AccessControl:
    def __init__(self, supervisor: Supervisor, own_urls: list[str]) -> None:
        self._supervisor = supervisor
        self._settings = supervisor.settings
        self._origins = {*supervisor.settings.allowed_origins, *map(canonical_origin, own_urls)}
        self.failures = LogQuota(AUDITS_PER_WINDOW, AUDITS_PER_WINDOW, _audit_left_out)

    async def log_in(self, scope: Any, *, checks_origin: bool) -> tuple[str, str]:
        """Returns the user and the cookie. Raises `Denied` or `StoreUnavailable`."""
        self.require_secure(scope)
        origins = _header(scope, b"origin") if checks_origin else []
        for origin in origins:
            if origin and not is_allowed(origin, self._origins):
                shown = origin[:LOGGED_ORIGIN_LENGTH].encode("unicode_escape").decode()
                message = "this Origin is not trusted"
                raise self._failed(scope, "untrusted_origin", 403, message, origin=shown)
        if not self._supervisor.is_serving:
            raise unavailable()
        if not (cookie := _session_cookie(scope)):
            raise self._failed(scope, "no_session", 401, "a login session is required")
        if not (user := await self.user_of(cookie)):
            raise self._failed(scope, "invalid_session", 401, "the login session has ended")
        if not self._supervisor.is_subscribed_for(user):
            raise unavailable()
        return user, cookie

    async def can_read_sessions(self) -> bool:
        """In a cluster it is enough that one master answers, so this tries several keys."""
        keys = 8 if self._supervisor.stores.are_sessions_in_cluster else 1
        reads = [asyncio.create_task(self._can_read(str(UUID(int=n)))) for n in range(keys)]
        try:
            for read in asyncio.as_completed(reads):
                if await read:
                    return True
            return False
        finally:
            for task in reads:
                task.cancel()

    async def _can_read(self, cookie: str) -> bool:
        with suppress(StoreUnavailable):
            await self.user_of(cookie)
            return True
        return False

    async def user_of(self, cookie: str) -> str | None:
        users = await self._supervisor.stores.sessions.users([cookie])
        if cookie not in users:
            raise StoreUnavailable("the login session cannot be read")
        return users[cookie]

    def require_secure(self, scope: Any) -> None:
        if scope["scheme"] in ("https", "wss"):
            return
        # The last value is the one that our proxy set; a client may have sent the others.
        scheme = ["", *_items(scope, b"x-forwarded-proto")][-1].lower()
        if scheme in ("https", "wss") and self._is_proxy(_peer(scope)):
            return
        client = self._client(scope)
        if not (self._settings.allow_insecure_loopback and client and client.is_loopback):
            raise self._failed(scope, "insecure_transport", 403, "TLS is required")

    def _is_proxy(self, address: Address) -> bool:
        return any(address and address in network for network in self._settings.trusted_proxies)

    def _client(self, scope: Any) -> Address:
        """The nearest address that is not one of our proxies."""
        address, earlier_hops = _peer(scope), _items(scope, b"x-forwarded-for")
        while earlier_hops and self._is_proxy(address):
            address = _address(earlier_hops.pop()[:64])
        return address

    def _failed(self, scope: Any, reason: str, status: int, message: str, **facts: str) -> Denied:
        if self.failures.admit(reason):
            # An IPv6 address's zone is left out, because a client can write anything there.
            client = str(self._client(scope) or "unknown").partition("%")[0]
            audit("endpoint.authentication_failed", reason=reason, client=client, count=1, **facts)
        return Denied(status, message)


def _audit_left_out(reason: str, count: int) -> None:
    audit("endpoint.authentication_failed", reason=reason, count=count)


def _session_cookie(scope: Any) -> str | None:
    # MonkeyCode takes the first value as it is. Litestar's parser would decode the last one.
    for pair in _items(scope, b"cookie", ";"):
        name, _, value = pair.partition("=")
        if name.strip() == SESSION_COOKIE:
            value = value.strip(' "')
            return value if is_uuid(value) else None
    return None
