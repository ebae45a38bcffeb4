"""Reads and checks the bridge's URL, the login cookie and the CA, for WebSocket and REST."""

import os
import re
import ssl
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import quote, urlsplit

import truststore

from bridge.client._internal.proxy import Proxy, choose_proxy, url_host
from bridge.client.errors import Misconfigured
from bridge.protocol.rules import API_PATH, CONNECT_PATH, SESSION_COOKIE
from bridge.variables import BadVariable, read_variable

_IS_SECURE = {"https": True, "wss": True, "http": False, "ws": False}
_URL_RULE = "BRIDGE_URL must look like https://monkeycode.example.com"

_named_cookie = re.compile(rf"(?:^|[\s;:]){SESSION_COOKIE}\s*=([^;]*)").search
_is_cookie_value = re.compile(r"[\w.~+/%-]{1,4096}={0,2}", re.ASCII).fullmatch


class Access:
    """An argument that is None is read from `BRIDGE_URL`, `BRIDGE_COOKIE` or `BRIDGE_CA_FILE`."""

    def __init__(self, url: str | None, cookie: str | None, ca_file: str | Path | None) -> None:
        is_secure, self._host, address = _read_url(_required(url, "BRIDGE_URL"))
        if not (is_secure or _is_loopback(self._host)):
            raise Misconfigured(
                "BRIDGE_URL must begin https:// or wss://, except on loopback: "
                "a plain connection would expose the cookie"
            )
        self.api_url = f"{'https' if is_secure else 'http'}://{address}{API_PATH}"
        self.socket_url = f"{'wss' if is_secure else 'ws'}://{address}{CONNECT_PATH}"
        self.set_cookie(cookie)
        ca_file = ca_file or os.environ.get("BRIDGE_CA_FILE", "").strip()
        self.tls = _tls_context(ca_file) if is_secure else None
        self.proxy()  # This reports a bad proxy setting now, instead of at the first connection.

    def set_cookie(self, cookie: str | None) -> None:
        value = _read_cookie(_required(cookie, "BRIDGE_COOKIE"))
        self.headers = {"Cookie": f"{SESSION_COOKIE}={value}"}

    def proxy(self) -> Proxy | None:
        """Choose the proxy again on each call, since a laptop's settings follow its network."""
        if _is_loopback(self._host):  # A proxy would see a plain connection's cookie.
            return None
        return choose_proxy(self._host, urlsplit(self.api_url).port or 443)


def system_trust() -> ssl.SSLContext:
    if os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR"):
        return ssl.create_default_context()  # truststore ignores these on macOS and Windows.
    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _required(given: str | None, variable: str) -> str:
    try:
        text = (read_variable(variable) if given is None else given).strip().strip("\"'")
    except BadVariable as error:
        raise Misconfigured(str(error)) from None
    if not text:
        raise Misconfigured(f"{variable} is not set; `bridge dev` prints one to try")
    return text


def _read_url(url: str) -> tuple[bool, str, str]:
    """Return whether it uses TLS, its host, and the part between `://` and the API's path."""
    try:
        parts = urlsplit(url)
        host, port = url_host(parts), parts.port
        path = quote(parts.path, safe="/%").rstrip("/")
    except ValueError:
        raise Misconfigured(_URL_RULE) from None
    if parts.scheme not in _IS_SECURE or port == 0:
        raise Misconfigured(_URL_RULE)
    if "@" in parts.netloc or parts.query:
        raise Misconfigured(f"{_URL_RULE}, without a user name or a query")
    address = f"{host}:{port}" if port else host
    prefix = path.removesuffix(CONNECT_PATH).removesuffix(API_PATH)
    return _IS_SECURE[parts.scheme], host.strip("[]"), address + prefix


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _read_cookie(text: str) -> str:
    named = _named_cookie(text)
    value = (named[1] if named else text).strip('" \t;')
    if not _is_cookie_value(value):
        raise Misconfigured(f"BRIDGE_COOKIE must be the value of the cookie {SESSION_COOKIE}")
    return value


def _tls_context(ca_file: str | Path) -> ssl.SSLContext:
    if not ca_file:
        return system_trust()
    try:
        return ssl.create_default_context(cafile=os.path.expanduser(ca_file))
    except ssl.SSLError:
        raise Misconfigured("BRIDGE_CA_FILE must hold a PEM certificate") from None
    except OSError as error:
        raise Misconfigured(f"BRIDGE_CA_FILE cannot be read: {error.strerror}") from None
