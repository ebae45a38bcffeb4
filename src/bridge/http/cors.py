"""The response headers that let a page of an allowed origin use the API, with its user's cookie.

Litestar's middleware does not fit: it compares origins as text, sends some of these headers to
every origin, and never sees the requests that the listener refuses.
"""

from collections.abc import Collection

from bridge.http.methods import ALL_METHODS
from bridge.settings import canonical_origin

PREFLIGHT_CACHE_SECONDS = 600


def is_allowed(origin: str, allowed: Collection[str]) -> bool:
    try:
        return canonical_origin(origin) in allowed
    except ValueError:
        return False


def cors_headers(fields: list[tuple[bytes, bytes]], allowed: Collection[str]) -> dict[str, str]:
    """The headers to add to the response, given those of the request."""
    if not allowed:
        return {}
    request = {name: value.decode("latin-1") for name, value in fields}
    headers = {"Vary": "Origin"}
    if not is_allowed(origin := request.get(b"origin", ""), allowed):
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
