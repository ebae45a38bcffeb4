"""Every setting of an instance: its name, default, meaning, and the checks on its value."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Any, Self
from urllib.parse import urlsplit

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MOST_WORKERS = 256
LOG_LEVELS = ("debug", "info", "warning", "error")
# The settings that `bridge dev` and `bridge.testing` choose by themselves, or have no use for.
PRODUCTION_ONLY = {
    *("database_url", "redis_url", "session_redis_url", "redis_prefix"),
    *("public_url", "host", "ops_host", "ops_port", "workers"),
    *("tls_cert", "tls_key", "trusted_proxies", "allow_insecure_loopback"),
}

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": KIB, "mib": MIB, "gib": GIB}
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True)
_SWITCH |= dict.fromkeys(("0", "false", "no", "off"), False)
_WEB_SCHEMES = {"ws": "http", "wss": "https"}
_DEFAULT_PORTS = {"http": 80, "https": 443}


class BadSetting(Exception):
    """Names the setting and the rule. It never quotes the value, which may hold a password."""

    def __init__(self, name: str, rule: str) -> None:
        super().__init__(name, rule)  # As arguments, so that a worker can pickle it.

    def __str__(self) -> str:
        name, rule = self.args
        return f"{variable(name)} ({flag(name)}) {rule}"


def variable(name: str) -> str:
    return f"BRIDGE_{name.upper()}"


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def canonical_origin(url: str) -> str:
    """The scheme, host and effective port of a URL. Raises `ValueError` if it has none."""
    parts = urlsplit(url.strip())
    scheme = _WEB_SCHEMES.get(parts.scheme, parts.scheme)
    if "://" not in url or parts.username is not None or not (parts.hostname or scheme == "file"):
        raise ValueError
    host = (parts.hostname or "").encode("idna").decode()
    return f"{scheme}://{host}:{_DEFAULT_PORTS.get(scheme) if parts.port is None else parts.port}"


@dataclass(frozen=True)
class Form:
    """A kind of value: how to read it from text, and what to say when that fails."""

    metavar: str
    rule: str
    read: Callable[[str], Any]
    holds: Callable[[Any], object] = lambda _: True


def _size(text: str) -> int:
    number = text.lower().rstrip("kmgib")
    return int(float(number) * _UNITS[text.lower().removeprefix(number)])


def _list_of(read: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    return lambda text: tuple(read(item.strip()) for item in text.split(",") if item.strip())


def _url(*schemes: str) -> Form:
    def lower_scheme(text: str) -> str:
        scheme, rest = text.split("://", 1)
        return f"{scheme.lower()}://{rest}"

    starts = " or ".join(f"{scheme}://" for scheme in schemes)
    return Form("URL", f"must begin {starts}", lower_scheme, lambda u: u.split("://")[0] in schemes)


def _positive(number: float) -> bool:
    return 0 < number < math.inf


TEXT = Form("TEXT", "must be text", str)
PATH = Form("FILE", "must be a path", str)
PORT = Form("N", "must be a port, from 0 to 65535", int, lambda port: 0 <= port <= 65535)
COUNT = Form("N", "must be a whole number above zero", int, _positive)
WORKERS = Form(
    "N|auto",
    f"must be auto or a whole number from 1 to {MOST_WORKERS}",
    lambda text: None if text.lower() == "auto" else int(text),
    lambda count: count is None or 1 <= count <= MOST_WORKERS,
)
RATE = Form("N", "must be a number above zero", float, _positive)
SECONDS = Form(
    "SECONDS", "must be seconds, from 0.01 to 86400", float, lambda s: 0.01 <= s <= 86400
)
SIZE = Form("SIZE", "must be a size above zero, such as 65536 or 8MiB", _size, _positive)
SWITCH = Form("on|off", "must be on or off", lambda text: _SWITCH[text.lower()])
LEVEL = Form("LEVEL", f"must be one of {', '.join(LOG_LEVELS)}", str.lower, LOG_LEVELS.__contains__)
PREFIX = Form("TEXT", "must be letters, digits and ._:-", str, re.compile(r"[\w.:-]+").fullmatch)
POSTGRES_URL = _url("postgresql", "postgres")
REDIS_URL = _url(
    "redis",
    "rediss",
    "redis+sentinel",
    "rediss+sentinel",
    "redis+cluster",
    "rediss+cluster",
    "unix",
)
WEB_URL = Form(
    "URL",
    "must be a URL such as https://monkeycode.example.com",
    str,
    lambda url: canonical_origin(url).startswith(("http://", "https://")),
)
ORIGINS = Form(
    "LIST",
    "must list origins such as https://app.example.com or file://; * and null cannot be trusted",
    _list_of(canonical_origin),
    lambda origins: "*" not in "".join(origins),
)
NETWORKS = Form(
    "LIST",
    "must list IP addresses or networks, such as 10.0.0.0/8",
    _list_of(lambda text: ip_network(text, strict=False)),
)


def _setting(default: Any, form: Form, meaning: str) -> Any:
    return field(default=default, metadata={"form": form, "meaning": meaning})


@dataclass(frozen=True, repr=False)
class Settings:
    database_url: str = _setting("", POSTGRES_URL, "PostgreSQL, for the endpoint directory")
    redis_url: str = _setting("", REDIS_URL, "Redis, for leases and routing")
    session_redis_url: str = _setting("", REDIS_URL, "MonkeyCode's Redis, if it is another one")
    redis_prefix: str = _setting("bridge", PREFIX, "the start of our keys and channels")

    public_url: str = _setting("", WEB_URL, "where clients connect; its origin is trusted")
    host: str = _setting("127.0.0.1", TEXT, "address of the main port")
    port: int = _setting(8080, PORT, "the main port; 0 picks a free one")
    ops_host: str = _setting("127.0.0.1", TEXT, "address of the operations port")
    ops_port: int = _setting(9464, PORT, "the operations port; 0 picks a free one")
    workers: int | None = _setting(1, WORKERS, "processes on the main port; auto is one a core")
    tls_cert: str = _setting("", PATH, "PEM certificate chain, to terminate TLS here")
    tls_key: str = _setting("", PATH, "PEM private key of that certificate")
    trusted_proxies: tuple[IPv4Network | IPv6Network, ...] = _setting(
        (), NETWORKS, "proxies whose X-Forwarded-Proto and X-Forwarded-For count"
    )
    allowed_origins: tuple[str, ...] = _setting((), ORIGINS, "further trusted origins")
    allow_insecure_loopback: bool = _setting(False, SWITCH, "accept plain HTTP from loopback")

    hello_timeout: float = _setting(5.0, SECONDS, "time from upgrade to hello")
    heartbeat_interval: float = _setting(30.0, SECONDS, "time between pings and login checks")
    heartbeat_timeout: float = _setting(10.0, SECONDS, "time for a pong")
    lease_ttl: float = _setting(60.0, SECONDS, "life of an online lease that is not renewed")
    outage_grace: float = _setting(20.0, SECONDS, "time that connections stay open without Redis")
    drain_seconds: float = _setting(60.0, SECONDS, "time over which SIGUSR1 closes connections")

    max_endpoints: int = _setting(20, COUNT, "active endpoints for each user")
    max_connections: int = _setting(0, COUNT, "sockets; by default, what the file limit allows")
    queue_messages: int = _setting(2048, COUNT, "messages in one send queue")
    queue_bytes: int = _setting(8 * MIB, SIZE, "bytes in one send queue")
    stall_timeout: float = _setting(30.0, SECONDS, "time a send queue may make no progress")
    instance_queue_bytes: int = _setting(512 * MIB, SIZE, "bytes in all send queues together")
    instance_read_bytes: int = _setting(160 * MIB, SIZE, "bytes for large unfinished messages")

    endpoint_message_rate: float = _setting(500, RATE, "messages a second from one endpoint")
    endpoint_byte_rate: int = _setting(8 * MIB, SIZE, "bytes a second from one endpoint")
    user_message_rate: float = _setting(1000, RATE, "messages a second from one user")
    user_byte_rate: int = _setting(16 * MIB, SIZE, "bytes a second from one user")
    user_connect_rate: float = _setting(5, RATE, "connections a second from one user")
    user_request_rate: float = _setting(100, RATE, "REST requests a second from one user")

    log_level: str = _setting("info", LEVEL, ", ".join(LOG_LEVELS))

    @classmethod
    def from_text(cls, texts: Mapping[str, str]) -> Self:
        """Read settings by field name; a blank one keeps its default. Raises `BadSetting`."""
        values = {}
        for setting in fields(cls):
            if text := texts.get(setting.name, "").strip():
                form: Form = setting.metadata["form"]
                try:
                    values[setting.name] = form.read(text)
                    if not form.holds(values[setting.name]):
                        raise ValueError
                except (ValueError, KeyError, OverflowError):
                    raise BadSetting(setting.name, form.rule) from None
        return cls(**values)

    def __post_init__(self) -> None:
        # Imported here, because `--help` reads this module and must not wait for msgspec.
        from bridge.protocol.frames import MOST_ENDPOINTS

        if self.lease_ttl <= self.heartbeat_interval + self.heartbeat_timeout:
            raise BadSetting(
                "lease_ttl", "must exceed BRIDGE_HEARTBEAT_INTERVAL plus BRIDGE_HEARTBEAT_TIMEOUT"
            )
        if self.max_endpoints > MOST_ENDPOINTS:
            raise BadSetting(
                "max_endpoints",
                f"must be at most {MOST_ENDPOINTS}, so that a snapshot fits a frame",
            )
        if 0 < self.max_connections < (self.workers or 1):
            raise BadSetting("max_connections", "must be at least BRIDGE_WORKERS, who share it")
        if self.tls_cert or self.tls_key:
            self.require("tls_cert", "tls_key", why="is required for TLS")

    def require(self, *names: str, why: str = "is required") -> None:
        for name in names:
            if not getattr(self, name):
                raise BadSetting(name, why)

    def require_production(self) -> None:
        self.require("database_url", "redis_url")
        if not self.allow_insecure_loopback:
            self.require(
                "public_url", why="is required unless BRIDGE_ALLOW_INSECURE_LOOPBACK is on"
            )
