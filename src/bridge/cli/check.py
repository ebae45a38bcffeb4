"""`bridge check`: reports what would go wrong if `bridge serve` ran here, and how to fix it."""

import argparse
import os
import ssl
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches

from bridge.cli import EXIT_FAILURE
from bridge.cli.shared.server_options import (
    ALL_SETTINGS,
    add_settings,
    one_line_errors,
    read_settings,
)
from bridge.settings import BadSetting, Settings, variable

FEW_CONNECTIONS = 4096
EXPIRES_SOON = timedelta(days=14)

Finding = tuple[str, str, str]  # A verdict, the fact, and any remedy.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if nothing failed, 1 if something did, and 2 for a bad setting."
    add_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    with one_line_errors():
        settings = read_settings(arguments)
        settings.require_production()

    import asyncio

    from bridge.server.store_checks import check_stores

    findings = [*_spelling(), *_addresses(settings), _transport(settings), _files(settings)]
    findings += asyncio.run(check_stores(settings))
    for verdict, fact, remedy in findings:
        print(f"{verdict:8} {fact}" + (f"\n{'':8} {remedy}" if remedy else ""))
    return EXIT_FAILURE if any(verdict == "failed" for verdict, _, _ in findings) else 0


def _spelling() -> Iterator[Finding]:
    """Warn about misspelt variables, which the server would silently ignore."""
    for name in sorted(os.environ.keys() - map(variable, ALL_SETTINGS)):
        prefix, _, rest = name.lower().partition("_")
        if prefix == "bridge" and (meant := get_close_matches(rest, ALL_SETTINGS, 1, cutoff=0.85)):
            remedy = f"Did you mean {variable(meant[0])}?"
            yield "warning", f"Settings: {name!a} is not one", remedy


def _addresses(settings: Settings) -> Iterator[Finding]:
    """Bind each address on a free port, since a running instance may hold the real ones."""
    from bridge.server.ports import bind

    for name in "host", "ops_host":
        try:
            bind(settings, name, 0).close()
        except BadSetting:
            fact = f"Ports: {variable(name)} is not an address of this machine"
            yield "failed", fact, "Name one of its addresses, or 0.0.0.0 for all."
    if settings.port and (settings.host, settings.port) == (settings.ops_host, settings.ops_port):
        fact = "Ports: BRIDGE_PORT and BRIDGE_OPS_PORT are the same"
        yield "failed", fact, "Give the operations port a number of its own."


def _transport(settings: Settings) -> Finding:
    if settings.tls_cert:
        return _certificate(settings)
    if settings.trusted_proxies:
        return "ok", "TLS: left to the trusted proxies", ""
    remedy = "Set BRIDGE_TLS_CERT and BRIDGE_TLS_KEY, or BRIDGE_TRUSTED_PROXIES."
    if settings.allow_insecure_loopback:
        return "warning", "TLS: none, so only this machine can connect", remedy
    return "failed", "TLS: none, so every client would be refused", remedy


def _certificate(settings: Settings) -> Finding:
    from bridge.server.tls import load_tls, validity

    try:
        context, (begins, ends) = load_tls(settings), validity(settings)
        assert context
        _try_handshake(context)
    except BadSetting as error:
        return "failed", f"TLS: {error}", "Name a matching pair that this user can read."
    except ssl.SSLError as error:
        remedy = "Use a certificate with an RSA or ECDSA key of a usual size."
        return "failed", f"TLS: a handshake fails: {error.reason}", remedy
    now, end = datetime.now(UTC), f"{ends:%Y-%m-%d %H:%M} UTC"
    if now < begins:
        fact = f"TLS: the certificate is not valid until {begins:%Y-%m-%d %H:%M} UTC"
        return "failed", fact, "Check this machine's clock, or use a certificate that is valid now."
    if now > ends:
        return "failed", f"TLS: the certificate expired on {end}", "Renew it."
    if ends - now < EXPIRES_SOON:
        return "warning", f"TLS: the certificate expires soon, on {end}", "Renew it."
    return "ok", f"TLS: a handshake works, and the certificate is valid until {end}", ""


def _try_handshake(context: ssl.SSLContext) -> None:
    """Run a handshake in memory. It checks no trust, since the clients' CAs are not known here."""
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = trusting.wrap_bio(to_client, to_server)
    server = context.wrap_bio(to_server, to_client, server_side=True)
    for side in (client, server) * 3:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    client.do_handshake()


def _files(settings: Settings) -> Finding:
    from bridge.server.process import connections_allowed, raise_file_limit
    from bridge.server.workers.sizing import worker_count

    files = raise_file_limit()
    workers = worker_count(settings)
    allowed = connections_allowed(files) * workers
    fact = f"Files: the limit of {files} allows {allowed} connections"
    fact += f" on {workers} workers" if workers > 1 else ""
    remedy = "Raise the hard limit: ulimit -Hn, LimitNOFILE= in systemd, or ulimits in Compose."
    if settings.max_connections > allowed:
        return "failed", f"{fact}, fewer than BRIDGE_MAX_CONNECTIONS", remedy
    if not settings.max_connections and allowed < FEW_CONNECTIONS:
        return "warning", fact, remedy
    return "ok", fact, ""
