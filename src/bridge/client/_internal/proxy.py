"""Chooses the proxy. The WebSocket and REST clients both use this, so they always agree."""

import re
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, quote, unquote, urlsplit

from bridge.client.errors import Misconfigured

# The first `<name>_proxy` that is set applies. `http_proxy` never does, as only TLS is proxied.
_VARIABLES = "https", "all", "wss", "socks"
# A SOCKS proxy always resolves the bridge's name itself, since that is all that httpx offers.
_SCHEMES = {"http": "http", "https": "https"} | dict.fromkeys(
    ["socks", "socks5", "socks5h"], "socks5h"
)
_PORTS = {"http": 80, "https": 443, "socks5h": 1080}

_host_and_port = re.compile(r"(\[.*\]|[^:]*):(\d+)").fullmatch


@dataclass(frozen=True)
class Proxy:
    url: str = field(repr=False)  # It may hold a password.
    address: str

    @property
    def has_tls(self) -> bool:
        return self.url.startswith("https:")


def choose_proxy(host: str, port: int) -> Proxy | None:
    """Read the environment, or else the system's settings. Raises `Misconfigured`."""
    settings = urllib.request.getproxies()
    exceptions = re.findall(r"[^\s,;\"']+", settings.get("no", "").lower())
    if any(_matches(entry, host.rstrip("."), port) for entry in exceptions):
        return None
    if urllib.request.proxy_bypass(host):  # It knows the exceptions in the system's settings.
        return None
    for name in _VARIABLES:
        if text := settings.get(name, "").strip().strip("\"'"):
            return _read_proxy(name, text)
    return None


def url_host(parts: SplitResult) -> str:
    """Return the host in ASCII, with an IPv6 address in brackets. Raises `ValueError`."""
    host = (parts.hostname or "").encode("idna").decode()
    if not re.fullmatch(r"[\w.:-]+", host):
        raise ValueError
    return f"[{host}]" if ":" in host else host


def _matches(entry: str, host: str, port: int) -> bool:
    """Tell whether one entry of `no_proxy` matches this host. An invalid entry matches none."""
    entry = entry.rpartition("://")[2].rstrip("/")
    if found := _host_and_port(entry):
        if found[2] != str(port):
            return False
        entry = found[1]
    entry = entry.replace("[", "").replace("]", "")
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry, strict=False)
    if entry == "<local>":
        return "." not in host and ":" not in host
    domain = entry.removeprefix("*.").strip(".")
    return fnmatchcase(host, domain) or host.endswith(f".{domain}")


def _read_proxy(name: str, text: str) -> Proxy:
    written, _, rest = text.partition("://") if "://" in text else ("http", "", text)
    # macOS reports its SOCKS proxy with the scheme http.
    scheme = _SCHEMES.get("socks" if (name, written) == ("socks", "http") else written.lower())
    if scheme is None:
        raise Misconfigured(f"{name}_proxy must begin http://, https:// or socks5://")
    # `urlsplit` would misread a password that has an unescaped `#` or `/`, so it is cut off first.
    login, _, location = rest.rpartition("@")
    with suppress(ValueError):
        parts = urlsplit(f"//{location}")
        address = f"{url_host(parts)}:{parts.port or _PORTS[scheme]}"
        user, password = (quote(unquote(part), safe="") for part in login.partition(":")[::2])
        return Proxy(f"{scheme}://{f'{user}:{password}@' if login else ''}{address}", address)
    raise Misconfigured(f"{name}_proxy must look like http://proxy.example.com:3128")
