"""Connecting to one of the hosts of a PostgreSQL URL, and explaining why that fails."""

import asyncio
import ssl
from functools import partial
from typing import Any, TypeAlias

import asyncpg

from bridge.store.errors import (
    LOGIN_REFUSED,
    StoreMisconfigured,
    StoreUnavailable,
    all_failed,
    network_failure,
)
from bridge.store.urls import read_url

NAME = "PostgreSQL (BRIDGE_DATABASE_URL)"
# Connecting takes up to four round trips, so this still serves when each takes a second.
TIMEOUT = 5.0
DRIVER_ERRORS = (
    OSError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)

Connection: TypeAlias = "asyncpg.Connection[Any]"

_CONNECT_ERRORS = (*DRIVER_ERRORS, ValueError, OverflowError)
_NEXT_HOST_DELAY = 0.3
# These only tune libpq, and asyncpg would pass them to the server, which refuses them.
_IGNORED_PARAMETERS = (
    *("connect_timeout", "keepalives", "keepalives_idle", "keepalives_interval"),
    *("keepalives_count", "fallback_application_name", "load_balance_hosts", "sslcompression"),
)
# asyncpg has neither feature, so these can be ignored only if they do not require it.
_OPTIONAL_FEATURES = "channel_binding", "gssencmode"

_MISCONFIGURED: dict[type[Exception], str] = {
    asyncpg.InvalidPasswordError: LOGIN_REFUSED,
    asyncpg.InvalidAuthorizationSpecificationError: (
        "the user or password was refused, or pg_hba.conf does not allow this host or sslmode"
    ),
    asyncpg.InvalidCatalogNameError: "that database does not exist",
    asyncpg.InsufficientPrivilegeError: "this user lacks a right to the database or schema bridge",
    asyncpg.ReadOnlySQLTransactionError: "the server is read-only",
}
_UNAVAILABLE: dict[type[Exception], str] = {
    asyncpg.LockNotAvailableError: "another session holds a lock that the bridge needs",
    asyncpg.TooManyConnectionsError: "the server has too many connections",
    asyncpg.CannotConnectNowError: "the server is starting or stopping",
    asyncpg.ConnectionDoesNotExistError: "the server closed the connection",
    asyncpg.TargetServerAttributeNotMatched: "it is read-only, or not as target_session_attrs asks",
}
_PARAMETER_ERRORS = (
    ValueError,
    OverflowError,
    asyncpg.UndefinedObjectError,
    asyncpg.InvalidParameterValueError,
    asyncpg.CantChangeRuntimeParamError,
    asyncpg.PostgresSyntaxError,
)


def explain(error: BaseException, name: str = NAME) -> StoreUnavailable:
    """Describe a driver's error without quoting its text, which may hold a password."""
    for failure, reasons in (StoreMisconfigured, _MISCONFIGURED), (StoreUnavailable, _UNAVAILABLE):
        for kind, reason in reasons.items():
            if isinstance(error, kind):
                return failure(f"{name}: {reason}")
    return network_failure(name, error)


class PostgresServer:
    def __init__(self, text: str) -> None:
        self._url = url = read_url(NAME, text)
        parameters = url.parameters
        for name in _IGNORED_PARAMETERS:
            parameters.pop(name, None)
        for name in _OPTIONAL_FEATURES:
            if parameters.pop(name, None) == "require":
                raise StoreMisconfigured(f"{NAME}: {name}=require is not supported")
        if url.hosts == [""] and "," in parameters.get("host", ""):
            # libpq's other way to list hosts is ?host=a,b&port=1,2.
            hosts, ports = parameters["host"].split(","), parameters.get("port", "").split(",")
            if len(ports) not in (1, len(hosts)):
                raise StoreMisconfigured(
                    f"{NAME}: the URL must give one port, or one for each host"
                )
            places = [("", {"host": h, "port": ports[n % len(ports)]}) for n, h in enumerate(hosts)]
        else:
            places = [(host, {}) for host in url.hosts]
        if len(places) > 1:
            parameters.setdefault("target_session_attrs", "read-write")
        # The name in messages and the URL of each host, beginning with the last one that worked.
        self._hosts = [
            (f"host {number}" if len(places) > 1 else NAME, url.for_host(host, **changes))
            for number, (host, changes) in enumerate(places, 1)
        ]

    async def connect(self, **options: Any) -> Connection:
        """Start on the next host whenever one fails or is slow, and keep the first that works.

        asyncpg would give the whole time limit to a silent first host. Raises `StoreUnavailable`.
        """
        connect = partial(asyncpg.connect, timeout=TIMEOUT, command_timeout=TIMEOUT, **options)
        untried = list(self._hosts)
        attempts: dict[asyncio.Task[Connection], tuple[str, str]] = {}
        failures: list[StoreUnavailable] = []
        try:
            while untried or attempts:
                if untried:
                    name, url = untried.pop(0)
                    attempts[asyncio.create_task(connect(url))] = name, url
                done, _ = await asyncio.wait(
                    attempts, timeout=_NEXT_HOST_DELAY, return_when=asyncio.FIRST_COMPLETED
                )
                for attempt in done:
                    name, url = attempts.pop(attempt)
                    if isinstance(error := attempt.exception(), _CONNECT_ERRORS):
                        failures.append(self._explain_refusal(name, error))
                    else:
                        self._hosts.sort(key=lambda host: host[0] != name)
                        return attempt.result()
        finally:
            for attempt in attempts:
                if not attempt.cancel() and not attempt.exception():
                    attempt.result().terminate()
        raise all_failed(NAME, failures) if len(failures) > 1 else failures[0]

    def _explain_refusal(self, name: str, error: Exception) -> StoreUnavailable:
        text = str(error)
        if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
            return self._url.unreadable_file() or explain(error, name)
        if "rejected SSL upgrade" in text:
            return StoreMisconfigured(f"{name}: the server has no TLS, which sslmode requires")
        if text.startswith("root certificate file"):
            return StoreMisconfigured(f"{name}: this sslmode needs a CA file in sslrootcert")
        if isinstance(error, asyncpg.ProtocolViolationError):
            # PgBouncer gives every refusal this one code, so only its text tells them apart.
            if "startup parameter" in text:
                return self._url.refused_parameter(error)
            if "authentication failed" in text:
                return StoreMisconfigured(f"{name}: {LOGIN_REFUSED}")
            if text.startswith("no such database"):
                return StoreMisconfigured(f"{name}: the pooler does not know that database")
            return StoreMisconfigured(f"{name}: the pooler refused the connection; see its log")
        if isinstance(error, _PARAMETER_ERRORS) and not isinstance(error, ssl.SSLError):
            return self._url.refused_parameter(error)
        return explain(error, name)
