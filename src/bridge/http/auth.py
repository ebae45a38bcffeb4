"""Who may come in: the checks on transport, origin and login that upgrades and REST share."""

import asyncio
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, NamedTuple

from bridge.actors.supervisor import Supervisor
from bridge.logs import audit
from bridge.protocol.rules import SESSION_COOKIE, is_uuid
from bridge.settings import canonical_origin
from bridge.store.errors import StoreUnavailable

AUDIT_WINDOW_SECONDS = 5.0
AUDITS_PER_WINDOW = 10

# Some proxies, such as Azure's, write `192.0.2.1:4711` or `[2001:db8::1]:4711` in X-Forwarded-For.
_with_port = re.compile(r"([\d.]+):\d+|\[(.+)\](?::\d+)?").fullmatch


class Denied(Exception):
    """An HTTP refusal. Its text never quotes the request."""

    def __init__(
        self, status: int, message: str, *, code: int = 0, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code or status
        self.headers = {} if retry_after is None else {"Retry-After": str(retry_after)}


def unavailable(why: str = "the service is unavailable") -> Denied:
    return Denied(503, why, retry_after=1)


class Login(NamedTuple):
    user: str
    cookie: str


@lru_cache(maxsize=1024)
def _address(text: str) -> IPv4Address | IPv6Address | None:
    if found := _with_port(text):
        text = found[1] or found[2]
    with suppress(ValueError):
        address = ip_address(text)
        return getattr(address, "ipv4_mapped", None) or address
    return None


def _header(scope: Any, name: bytes) -> list[str]:
    return [value.decode("latin-1") for key, value in scope["headers"] if key == name]


def _items(scope: Any, name: bytes, separator: str = ",") -> list[str]:
    return [item.strip() for value in _header(scope, name) for item in value.split(separator)]


class Gate:
    def __init__(self, supervisor: Supervisor, own_urls: list[str]) -> None:
        self._supervisor = supervisor
        self._settings = supervisor.settings
        self._origins = {*supervisor.settings.allowed_origins, *map(canonical_origin, own_urls)}
        self._failures: Counter[str] = Counter()

    async def admit(self, scope: Any, *, checks_origin: bool) -> Login:
        """Raises `Denied`."""
        self.require_secure(scope)
        if checks_origin and not all(map(self._is_trusted, _header(scope, b"origin"))):
            raise self._failed(scope, "untrusted_origin", 403, "this Origin is not trusted")
        self.require_serving()
        cookie = _session_cookie(scope)
        if not cookie:
            raise self._failed(scope, "no_session", 401, "a login session is required")
        try:
            user = (await self._supervisor.stores.sessions.users([cookie]))[cookie]
        except (StoreUnavailable, KeyError):
            raise unavailable() from None
        if user is None:
            raise self._failed(scope, "invalid_session", 401, "the login session has ended")
        return Login(user, cookie)

    def require_serving(self) -> None:
        if not self._supervisor.is_serving:
            raise unavailable()

    def require_secure(self, scope: Any) -> None:
        if scope["scheme"] in ("https", "wss"):
            return
        if self._is_proxy(scope["client"] and scope["client"][0]):
            # The last value is the one that our proxy set; a client may have sent the others.
            said = _items(scope, b"x-forwarded-proto")
            if said and said[-1].lower() in ("https", "wss"):
                return
        client = self._client(scope)
        if not (self._settings.allow_insecure_loopback and client and client.is_loopback):
            raise self._failed(scope, "insecure_transport", 403, "TLS is required")

    def _is_trusted(self, origin: str) -> bool:
        with suppress(ValueError):
            return not origin or canonical_origin(origin) in self._origins
        return False

    def _is_proxy(self, host: str | None) -> bool:
        proxies = self._settings.trusted_proxies
        address = _address(host) if host and proxies else None
        return address is not None and any(address in network for network in proxies)

    def _client(self, scope: Any) -> IPv4Address | IPv6Address | None:
        """The nearest address that is not one of our proxies."""
        host = scope["client"][0] if scope["client"] else ""
        if self._is_proxy(host):
            for host in reversed(_items(scope, b"x-forwarded-for")):
                if not self._is_proxy(host[:64]):
                    break
        return _address(host[:64])

    def _failed(self, scope: Any, reason: str, status: int, message: str) -> Denied:
        if not self._failures:
            asyncio.get_running_loop().call_later(AUDIT_WINDOW_SECONDS, self.summarise_failures)
        self._failures[reason] += 1
        if self._failures[reason] <= AUDITS_PER_WINDOW:
            # Without a zone, which is free text.
            client = str(self._client(scope) or "unknown").partition("%")[0]
            audit("endpoint.authentication_failed", reason=reason, client=client, count=1)
        return Denied(status, message)

    def summarise_failures(self) -> None:
        """One record for all that this window did not log singly."""
        for reason, count in self._failures.items():
            if count > AUDITS_PER_WINDOW:
                audit(
                    "endpoint.authentication_failed", reason=reason, count=count - AUDITS_PER_WINDOW
                )
        self._failures.clear()


def _session_cookie(scope: Any) -> str | None:
    # Not Litestar's parser, which decodes values and prefers the last; MonkeyCode takes the first.
    for pair in _items(scope, b"cookie", ";"):
        name, _, value = pair.partition("=")
        if name.strip() == SESSION_COOKIE:
            value = value.strip(' "')
            return value if is_uuid(value) else None
    return None
