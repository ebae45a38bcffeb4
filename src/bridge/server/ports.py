"""Opening the ports that the settings name."""

import socket

from bridge.settings import BadSetting, Settings


def bind(settings: Settings, host_setting: str, port: int) -> socket.socket:
    """Raises `BadSetting`."""
    host = getattr(settings, host_setting).strip("[]")
    try:
        # IPv4 sorts first, and is what most clients mean by `localhost`.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError):
        raise BadSetting(host_setting, "is not an address or a known name") from None
    bound = socket.socket(family)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        bound.close()
        rule = f"cannot be opened at {host}:{port}: {error.strerror}"
        raise BadSetting(host_setting.replace("host", "port"), rule) from None
    return bound


def listen(bound: socket.socket, port_setting: str) -> None:
    """Raises `BadSetting` if another process has begun to listen there since `bind`."""
    try:
        bound.listen(65_535)  # The system lowers it to what it allows.
    except OSError as error:
        raise BadSetting(port_setting, f"cannot be opened: {error.strerror}") from None


def url_of(bound: socket.socket, scheme: str = "http") -> str:
    host, port, *_ = bound.getsockname()
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
