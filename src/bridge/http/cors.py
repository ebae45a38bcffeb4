"""The response headers that let a page of an allowed origin use the API, with its user's cookie.

Litestar's middleware does not fit: it compares origins as text, sends some of these headers to
every origin, and never sees the requests that the listener refuses.
"""

from collections.abc import Collection
from contextlib import suppress

from bridge.http.methods import ALL_METHODS
from bridge.settings import canonical_origin

PREFLIGHT_CACHE_SECONDS = 600


class Cors:
    def __init__(self, allowed_origins: Collection[str]) -> None:
        self._origins = allowed_origins

    def headers(self, request_headers: list[tuple[bytes, bytes]]) -> dict[str, str]:
        if not self._origins:
            return {}
        request = {name: value.decode("latin-1") for name, value in request_headers}
        headers = {"Vary": "Origin"}
        if not self._allows(origin := request.get(b"origin", "")):
            return headers
        headers["Access-Control-Allow-Origin"] = origin
        headers["Access-Control-Allow-Credentials"] = "true"
        headers["Access-Control-Expose-Headers"] = "Retry-After"
        if b"access-control-request-method" in request:
            headers["Access-Control-Allow-Methods"] = ", ".join(ALL_METHODS)
            headers["Access-Control-Max-Age"] = str(PREFLIGHT_CACHE_SECONDS)
            # With credentials, browsers do not take `*` for a wildcard.
            if wanted := request.get(b"access-control-request-headers"):
                headers["Access-Control-Allow-Headers"] = wanted
        return headers

    def _allows(self, origin: str) -> bool:
        with suppress(ValueError):
            return canonical_origin(origin) in self._origins
        return False
