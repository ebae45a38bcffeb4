"""`bridge check`: reports what would go wrong if `bridge serve` ran here, and how to fix it."""

import argparse
import ssl
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from bridge.cli import EXIT_FAILURE
from bridge.cli.shared.server_options import (
    add_settings,
    one_line_errors,
    read_settings,
    unknown_variables,
)
from bridge.settings import BadSetting, Settings, variable

FEW_CONNECTIONS = 4096
EXPIRES_SOON = timedelta(days=14)

Finding = tuple[str, str, str]  # A verdict, the fact, and any remedy.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if nothing failed, 1 if something did, and 2 for a bad setting."
    add_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    # These come first, since a misspelt name may be why a required setting is missing.
    for name, advice in unknown_variables():
        _print(("warning", f"Settings: {name!a} is not a known setting", advice))
    with one_line_errors():
        settings = read_settings(arguments)
        settings.require_production()

    import asyncio

    from bridge.server.store_checks import check_stores

    findings = [*_addresses(settings), _transport(settings), _files(settings)]
    findings += asyncio.run(check_stores(settings))
    for finding in findings:
        _print(finding)
    return EXIT_FAILURE if any(verdict == "failed" for verdict, _, _ in findings) else 0


def _print(finding: Finding) -> None:
    verdict, fact, remedy = finding
    print(f"{verdict:8} {fact}" + (f"\n{'':8} {remedy}" if remedy else ""))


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
