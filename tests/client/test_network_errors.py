"""Network errors as Linux, macOS and Windows raise them, and as libraries wrap them."""

import asyncio
import errno
import socket
import ssl

import pytest

from bridge.network_errors import describe_network_error, untrusted_certificate
from tests.support.servers import free_port


def caused(error, cause):
    error.__cause__ = cause
    return error


def on_windows(number, winerror, text):
    error = OSError(number, text)
    error.winerror = winerror
    return error


MACOS_DNS = socket.gaierror(8, "nodename nor servname provided, or not known")
UNREACHABLE = OSError(errno.EHOSTUNREACH, "Connect call failed")


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (socket.gaierror(-2, "Name or service not known"), "resolved: Name or service not known"),
        (MACOS_DNS, "resolved: nodename nor servname provided, or not known"),
        (caused(OSError(8, "secret"), MACOS_DNS), "servname provided, or not known"),
        (socket.gaierror(11001, "getaddrinfo failed"), "resolved: getaddrinfo failed"),
        (on_windows(22, 1231, "The network location cannot be reached"), "cannot be reached"),
        (caused(OSError("secret"), ExceptionGroup("secret", [UNREACHABLE])), "No route to host"),
        (caused(ValueError("secret"), TimeoutError("secret")), "no answer in time"),
        (caused(ConnectionResetError(errno.ECONNRESET, ""), ssl.SSLWantReadError(2, "")), "peer"),
        (ssl.SSLCertVerificationError("secret"), "certificate not trusted: verification failed"),
    ],
)
def test_the_reason_is_the_systems(error, reason):
    assert describe_network_error(error).endswith(reason)
    assert bool(untrusted_certificate(error)) == ("certificate" in reason)


def test_an_error_without_a_network_cause_has_no_description_even_if_it_causes_itself():
    error = OSError("secret")
    assert describe_network_error(caused(error, caused(ValueError("secret"), error))) is None


async def test_a_host_whose_addresses_all_refuse(monkeypatch):
    found = [socket.getaddrinfo("127.0.0.1", free_port(), type=socket.SOCK_STREAM)[0] for _ in "ab"]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
    with pytest.raises(OSError) as raised:
        await asyncio.open_connection("localhost", 1)
    assert describe_network_error(raised.value) == "Connection refused"
