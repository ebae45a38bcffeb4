"""From a Redis URL to connections: plain or TLS, direct or through Sentinel."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio.connection import AbstractConnection, Connection, parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel
from redis.backoff import NoBackoff

from bridge import metrics
from bridge.store.errors import StoreMisconfigured, StoreUnavailable, network_failure

DRIVER_ERRORS = (exceptions.RedisError, OSError)

_CONNECT_TIMEOUT = 1.5
_SENTINEL_TIMEOUT = 0.4
_SENTINEL_PORT = 26379
# Whatever the URL says: we keep the deadlines, and nothing may be sent twice.
_FIXED_OPTIONS = {
    "protocol": 2,
    "decode_responses": False,
    "socket_timeout": None,
    "socket_read_size": 1 << 20,
    "health_check_interval": 0,
    "retry_on_timeout": False,
    "driver_info": None,
}
_MISCONFIGURED: dict[type[Exception], str] = {
    exceptions.AuthenticationError: "the user or password was refused",
    exceptions.NoPermissionError: "this user lacks a permission that the bridge needs",
}


class RedisServer:
    def __init__(self, url: str, setting: str, label: str) -> None:
        self.name = f"Redis ({setting})"
        self.latency = metrics.store_latency.of(label)
        self._errors = metrics.store_errors.of(label)
        self._sentinel: Any = None
        try:
            is_sentinel = "+sentinel://" in url
            options: dict[str, Any] = self._use_sentinel(url) if is_sentinel else {**parse_url(url)}
            self._make: Callable[..., AbstractConnection] = options.pop(
                "connection_class", Connection
            )
            self._options = options | _FIXED_OPTIONS
            self._make(**self._options)
        except (ValueError, TypeError, exceptions.RedisError):
            raise StoreMisconfigured(
                f"{self.name}: the URL is malformed or has an unknown parameter; "
                "percent-encode any special characters in the password"
            ) from None

    def _use_sentinel(self, url: str) -> dict[str, Any]:
        """Read `redis[s]+sentinel://[user:password@]host:port,host:port/service[/db]`."""
        parts = urlsplit(url)
        login, at, hosts = parts.netloc.rpartition("@")
        self._service, _, database = parts.path.strip("/").partition("/")
        if not self._service:
            raise ValueError
        scheme = parts.scheme.removesuffix("+sentinel")
        options: dict[str, Any] = {**parse_url(f"{scheme}://{login}{at}_/{database}?{parts.query}")}
        addresses = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
        self._sentinel = Sentinel(
            [(address.hostname or "", address.port or _SENTINEL_PORT) for address in addresses],
            sentinel_kwargs={
                "username": options.pop("sentinel_username", None),
                "password": options.pop("sentinel_password", None),
                "ssl": scheme == "rediss",
                "socket_timeout": _SENTINEL_TIMEOUT,
                "socket_connect_timeout": _SENTINEL_TIMEOUT,
                "retry": Retry(NoBackoff(), 0),
                **{name: value for name, value in options.items() if name.startswith("ssl_")},
            },
        )
        return options

    async def connect(self) -> AbstractConnection:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                options = self._options
                if self._sentinel:
                    host, port = await self._sentinel.discover_master(self._service)
                    options = options | {"host": host, "port": port}
                connection = self._make(**options)
                await connection.connect()  # type: ignore[no-untyped-call]
                return connection
        except DRIVER_ERRORS as error:
            raise self.explain(error) from None

    async def has_moved(self, connection: Any) -> bool:
        """Whether Sentinel names another master. A demoted one goes on answering for a while."""
        if self._sentinel:
            with suppress(*DRIVER_ERRORS):
                master = await self._sentinel.discover_master(self._service)
                return bool(master != (connection.host, connection.port))
        return False

    def explain(self, error: BaseException) -> StoreUnavailable:
        """Count a driver's error, and put it in words that quote nothing."""
        self._errors.value += 1
        for kind, reason in _MISCONFIGURED.items():
            if isinstance(error, kind):
                return StoreMisconfigured(f"{self.name}: {reason}")
        if str(error).startswith("DB index"):
            return StoreMisconfigured(f"{self.name}: that database number does not exist")
        return network_failure(self.name, error)
