"""The certificate of the main port: loading it, and picking up a renewed one."""

import asyncio
import ssl
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from cryptography import x509

from bridge.logs import log
from bridge.settings import BadSetting, Settings

POLL_SECONDS = 1.0

_FILES = "tls_cert", "tls_key"
_PAIR_RULE = "must be a PEM certificate, and BRIDGE_TLS_KEY its unencrypted key"


def load_tls(settings: Settings) -> ssl.SSLContext:
    """Raises `BadSetting`."""
    for name in _FILES:
        _read(settings, name)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # Otherwise a write may have to wait for a read. Only OpenSSL 3 refuses it by default.
    context.options |= ssl.OP_NO_RENEGOTIATION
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


class ServedCertificate:
    """The last certificate and key that loaded. Open connections keep the pair they began with."""

    def __init__(self, settings: Settings) -> None:
        """Raises `BadSetting`."""
        self._settings = settings
        self.reload_requested = asyncio.Event()
        self._served_files = self._read_files()
        self._last_failure: tuple[list[bytes], str] | None = None
        self.context, self.expires_at = self._load()

    async def watch(self) -> None:
        """Reload on request, and whenever the files have changed. Runs until cancelled."""
        files = self._served_files
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self.reload_requested.wait()
            is_requested = self.reload_requested.is_set()
            self.reload_requested.clear()
            # Contents are compared, since a swapped symlink or a copy may keep the old file times.
            earlier_files, files = files, await asyncio.to_thread(self._read_files)
            # The files must be the same twice in a row, since half of a chain can look complete.
            if is_requested or files == earlier_files != self._served_files:
                await self._reload(files)
            elif files == self._served_files:
                self._last_failure = None

    async def _reload(self, files: list[bytes]) -> None:
        try:
            self.context, self.expires_at = await asyncio.to_thread(self._load)
        except BadSetting as error:
            if self._last_failure != (files, str(error)):
                self._last_failure = files, str(error)
                log.warning("tls.reload_failed", reason=str(error))
        else:
            self._served_files, self._last_failure = files, None
            log.info("tls.reloaded", expires_at=self.expires_at.isoformat())

    def _load(self) -> tuple[ssl.SSLContext, datetime]:
        return load_tls(self._settings), validity(self._settings)[1]

    def _read_files(self) -> list[bytes]:
        try:
            return [_read(self._settings, name) for name in _FILES]
        except BadSetting:
            return []


def _read(settings: Settings, name: str) -> bytes:
    try:
        return Path(getattr(settings, name)).read_bytes()
    except OSError as error:
        raise BadSetting(name, f"cannot be read: {error.strerror}") from None
