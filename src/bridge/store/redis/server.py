"""Connecting to a server of a Redis URL, alone, under Sentinel or in a cluster."""

import asyncio
import copy
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.connection import Connection, parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from bridge import metrics
from bridge.store.errors import StoreMisconfigured, StoreUnavailable, all_failed, log_failure
from bridge.store.redis import errors as redis_errors
from bridge.store.redis.connection import RedisConnection
from bridge.store.urls import StoreUrl, read_url

DRIVER_ERRORS = (exceptions.RedisError, OSError)

Address = tuple[str, int]

_CONNECT_TIMEOUT = 1.5
_REDIS_PORT = 6379
_SENTINEL_TIMEOUT = 0.4
_SENTINEL_PORT = 26379
# These override the URL, because we keep the deadlines ourselves and must send nothing twice.
_FIXED_OPTIONS = {
    "protocol": 2,
    "decode_responses": False,
    "socket_timeout": None,
    "health_check_interval": 0,
    "retry_on_timeout": False,
    "driver_info": None,
}


def _with_tls_advice(failure: StoreUnavailable, uses_tls: bool) -> StoreUnavailable:
    """When only one side speaks TLS, the server just stays silent or closes the connection."""
    if uses_tls and re.search("no answer|TLS|closed|reset", str(failure)):
        return StoreUnavailable(
            f"{failure} (the URL asks for TLS: does the server lack it, or want ssl_certfile?)"
        )
    if not uses_tls and re.search("closed|reset", str(failure)):
        return StoreUnavailable(f"{failure} (if it expects TLS, begin the URL with rediss)")
    return failure


def _addresses(url: StoreUrl, default_port: int) -> list[Address]:
    parts = [urlsplit(f"//{host}") for host in url.hosts]
    return [(each.hostname or "localhost", each.port or default_port) for each in parts]


class _Sentinels:
    """Asks for a service's master. redis-py's own class hides why each sentinel failed."""

    def __init__(self, url: StoreUrl, service: str, options: dict[str, Any]) -> None:
        self._name, self._service = url.store, service
        self._uses_tls = url.scheme.startswith("rediss")
        shared = {
            "username": options.pop("sentinel_username", None),
            "password": options.pop("sentinel_password", None),
            "ssl": self._uses_tls,
            "socket_timeout": _SENTINEL_TIMEOUT,
            "socket_connect_timeout": _SENTINEL_TIMEOUT,
            "retry": Retry(NoBackoff(), 0),
            **{name: value for name, value in options.items() if name.startswith("ssl_")},
        }
        self._clients: list[tuple[str, Any]] = []
        for number, (host, port) in enumerate(_addresses(url, _SENTINEL_PORT), 1):
            self._clients.append((f"sentinel {number}", Redis(host=host, port=port, **shared)))

    async def master(self) -> Address:
        """Raises `StoreUnavailable`."""
        failures: list[StoreUnavailable] = []
        for name, client in list(self._clients):
            try:
                state = (await client.sentinel_masters()).get(self._service)
            except exceptions.AuthenticationError:
                reason = "sentinel_password is missing or wrong (percent-encode special characters)"
                failures.append(StoreMisconfigured(f"{name}: {reason}"))
                continue
            except DRIVER_ERRORS as error:
                failure = redis_errors.describe(name, error)
                failures.append(_with_tls_advice(failure, self._uses_tls))
                continue
            if not state:
                failures.append(StoreUnavailable(f"{name}: it does not know that service name"))
            elif not state["is_master"] or state["is_sdown"] or state["is_odown"]:
                failures.append(StoreUnavailable(f"{name}: it says that the master is down"))
            else:
                # The sentinel that answered is asked first next time.
                self._clients.sort(key=lambda each: each[1] is not client)
                return state["ip"], state["port"]
        raise all_failed(self._name, failures)


@dataclass
class UrlState:
    """What is shared by all servers behind one URL."""

    logs_failures: bool = False  # Start-up and `bridge check` report failures themselves.
    has_answered: bool = False


class RedisServer:
    def __init__(self, text: str, setting: str, label: str) -> None:
        self.name = f"Redis ({setting})"
        self.latency = metrics.store_latency.of(label)
        self.state = UrlState()
        self.cluster_seeds: list[Address] = []
        self._errors = metrics.store_errors.of(label)
        self._locate: Callable[[], Awaitable[Address]] | None = None
        url = read_url(self.name, text)
        self._uses_tls = url.scheme.startswith("rediss")
        if failure := url.unreadable_file():
            raise failure
        try:
            options = self._read_options(url)
            self._make: Callable[..., Connection] = options.pop("connection_class", Connection)
            self._options = options | _FIXED_OPTIONS
            self._make(**self._options)
        except (ValueError, TypeError, exceptions.RedisError) as error:
            raise url.refused_parameter(error) from None

    def _read_options(self, url: StoreUrl) -> dict[str, Any]:
        """Sentinel's form is `redis[s]+sentinel://[user:password@]host,host/service[/db]`."""
        scheme, _, form = url.scheme.partition("+")
        service, database = "", url.path.strip("/")
        if form == "cluster":
            self.cluster_seeds = _addresses(url, _REDIS_PORT)
            if database not in ("", "0") or url.parameters.get("db", "0") != "0":
                raise StoreMisconfigured(f"{self.name}: a cluster has only database 0")
        elif form == "sentinel":
            service, _, database = database.partition("/")
            if not service:
                raise StoreMisconfigured(
                    f"{self.name}: the URL must end with /service or /service/0"
                )
        elif len(url.hosts) > 1:
            raise StoreMisconfigured(
                f"{self.name}: only redis+sentinel:// and redis+cluster:// take several hosts"
            )
        if scheme != "unix" and database and not database.isdecimal():
            raise StoreMisconfigured(f"{self.name}: the URL's database must be a number")
        direct = replace(url, scheme=scheme, path=f"/{database}")
        options: dict[str, Any] = {**parse_url(direct.for_host(url.hosts[0]))}
        if form == "sentinel":
            self._locate = _Sentinels(url, service, options).master
        return options

    def located_by(self, locate: Callable[[], Awaitable[Address]]) -> Self:
        """A server with the same login and options, whose address is asked for each time."""
        server = copy.copy(self)
        server._locate = locate
        return server

    async def connect(self) -> RedisConnection:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                options = self._options
                if self._locate:
                    host, port = await self._locate()
                    options = options | {"host": host, "port": port}
                return await RedisConnection.open(self._make(**options))
        except (StoreUnavailable, *DRIVER_ERRORS) as error:
            raise self.record_failure(error) from None

    async def require_master(self, connection: RedisConnection) -> None:
        """A demoted master goes on answering for a while, so others must still name this one."""
        if self._locate and await self._locate() != connection.address:
            raise StoreUnavailable(f"{self.name}: another server is now the master")

    def describe(self, error: BaseException) -> StoreUnavailable:
        """Describe a driver's error without quoting its text, which may hold a cookie."""
        if isinstance(error, StoreUnavailable):
            return error
        failure = redis_errors.describe(self.name, error, bool(self.cluster_seeds))
        return failure if self.state.has_answered else _with_tls_advice(failure, self._uses_tls)

    def accepted(self, replies: list[Any]) -> list[Any]:
        """Return the replies, or raise `StoreUnavailable` if one is a refusal."""
        for reply in replies:
            if isinstance(reply, exceptions.ResponseError):
                raise self.describe(reply)
        return replies

    def record_failure(self, error: BaseException) -> StoreUnavailable:
        """Count and log an error. Returns the exception to raise for it."""
        failure = self.describe(error)
        self._errors.value += 1
        if self.state.logs_failures:
            log_failure(failure)
        return failure
