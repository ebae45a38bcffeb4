"""Describes why a connection failed, in words that are safe to show, on any operating system.

Only the operating system and TLS are quoted. A library's own text may hold a cookie or a password.
"""

import os
import re
import socket
import ssl
from collections.abc import Iterator

# When every address of a host fails, asyncio keeps the error numbers only in its text.
_number_in_text = re.compile(r"Multiple exceptions: \[Errno (\d+)\]").match


def untrusted_certificate(error: BaseException) -> str | None:
    """Return why the peer's certificate was rejected, or None if that is not what failed."""
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return getattr(cause, "verify_message", None) or "verification failed"
    return None


def describe_network_error(error: BaseException) -> str | None:
    """Return the reason for this error, or None if neither the system nor TLS gave one."""
    if why := untrusted_certificate(error):
        return f"certificate not trusted: {why}"
    causes = [cause for cause in _causes(error) if isinstance(cause, OSError)]
    for cause in causes:
        # A resolver's number is not an errno, even when a wrapping exception repeats it as one.
        if isinstance(cause, socket.gaierror | socket.herror):
            return f"the host name cannot be resolved: {cause.strerror}"
    return next(filter(None, map(_describe, causes)), None)


def _describe(error: OSError) -> str | None:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, ssl.SSLEOFError):
        return "the connection was closed during TLS"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {error.reason}" if error.errno == ssl.SSL_ERROR_SSL else None
    if isinstance(error, ConnectionRefusedError):
        return "Connection refused"
    if getattr(error, "winerror", None):  # On Windows, errno is only a rough translation.
        return error.strerror
    if isinstance(error.errno, int) and error.errno > 0:
        return os.strerror(error.errno)  # asyncio replaces strerror with "Connect call failed".
    found = _number_in_text(str(error))
    return os.strerror(int(found[1])) if found else None


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and its causes, outermost first, including the members of groups."""
    found = [error]
    for cause in found:
        yield cause
        members = cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
        for inner in *members, cause.__cause__ or cause.__context__:
            if inner is not None and inner not in found:
                found.append(inner)
