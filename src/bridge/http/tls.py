"""The certificate of the main port."""

import ssl
from datetime import datetime
from pathlib import Path

from cryptography import x509

from bridge.settings import BadSetting, Settings

_PAIR_RULE = "must be a PEM certificate, and BRIDGE_TLS_KEY its unencrypted key"


def load_tls(settings: Settings) -> ssl.SSLContext | None:
    """Raises `BadSetting`."""
    if not settings.tls_cert:
        return None
    for name in "tls_cert", "tls_key":
        _read(settings, name)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password=lambda: b"")
    except OSError:
        raise BadSetting("tls_cert", _PAIR_RULE) from None
    return context


def validity(settings: Settings) -> tuple[datetime, datetime]:
    """When the first certificate of the chain begins and ends, in UTC. Raises `BadSetting`."""
    try:
        certificate = x509.load_pem_x509_certificate(_read(settings, "tls_cert"))
    except ValueError:
        raise BadSetting("tls_cert", _PAIR_RULE) from None
    return certificate.not_valid_before_utc, certificate.not_valid_after_utc


def _read(settings: Settings, name: str) -> bytes:
    try:
        return Path(getattr(settings, name)).read_bytes()
    except OSError as error:
        raise BadSetting(name, f"cannot be read: {error.strerror}") from None
