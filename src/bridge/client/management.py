"""The five calls of the management API. They need a login, and register no endpoint."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from bridge.client._internal.access import Access, system_trust
from bridge.client._internal.reconnect import try_later
from bridge.client.errors import ApiError, Unreachable
from bridge.protocol.codes import ErrorCode
from bridge.protocol.rest import Body, ManagedEndpoint, RevokedEndpoint
from bridge.protocol.rules import MAX_ALIAS, is_text, is_uuid, text_rule

T = TypeVar("T")

TIMEOUT = 15.0

_JSON = {"Content-Type": "application/json"}
_CODES = {
    400: "invalid_request",
    401: ErrorCode.UNAUTHORIZED,
    403: "forbidden",
    404: "not_found",
    409: ErrorCode.ENDPOINT_LIMIT_EXCEEDED,
    413: "invalid_request",
}


class Management:
    """Use in `async with`. Every call may raise `ApiError` or `Unreachable`."""

    def __init__(
        self,
        *,
        url: str | None = None,
        cookie: str | None = None,
        ca_file: str | Path | None = None,
    ) -> None:
        # These take longer to import than the rest of the library, and most agents never use them.
        import httpx
        from socksio import SOCKSError

        access = self._access = Access(url, cookie, ca_file)
        self._url = access.api_url
        self._network_errors = httpx.HTTPError, SOCKSError, OSError
        proxy = access.proxy()
        self._proxy_address = proxy.address if proxy else None
        proxy_tls = system_trust() if proxy and proxy.has_tls else None
        self._http = httpx.AsyncClient(
            verify=access.tls or False,  # Without TLS, there is no need to load any CAs.
            proxy=httpx.Proxy(proxy.url, ssl_context=proxy_tls) if proxy else None,
            trust_env=False,
            timeout=None,  # httpx's timeouts do not cover a SOCKS handshake.
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    def set_cookie(self, cookie: str) -> None:
        """Use this login for the next calls. Raises `Misconfigured`."""
        self._access.set_cookie(cookie)

    async def list(self) -> list[ManagedEndpoint]:
        """Return all endpoints, including revoked ones."""
        return await self._call("GET", "", list[ManagedEndpoint])

    async def show(self, machine_id: str) -> ManagedEndpoint:
        return await self._call("GET", _path(machine_id), ManagedEndpoint)

    async def rename(self, machine_id: str, alias: str | None) -> ManagedEndpoint:
        """Set the alias. None or a blank alias restores the device's own name."""
        if alias and not is_text(alias.strip(), MAX_ALIAS):
            raise ApiError(_CODES[400], f"alias {text_rule(MAX_ALIAS)}", 400)
        return await self._call("PATCH", _path(machine_id), ManagedEndpoint, {"alias": alias})

    async def revoke(self, machine_id: str) -> RevokedEndpoint:
        """Show the user the result's `notice`: the device's login stays valid."""
        return await self._call("POST", f"{_path(machine_id)}/revoke", RevokedEndpoint)

    async def restore(self, machine_id: str) -> ManagedEndpoint:
        return await self._call("POST", f"{_path(machine_id)}/restore", ManagedEndpoint)

    async def _call(self, method: str, path: str, shape: type[T], body: Any = None) -> T:
        try:
            async with asyncio.timeout(TIMEOUT):
                response = await self._http.request(
                    method,
                    self._url + path,
                    content=body and json.dumps(body),
                    headers=self._access.headers | (_JSON if body else {}),
                )
        except self._network_errors as error:
            raise Unreachable.because_of(error, self._proxy_address) from None
        status = response.status_code
        if status == 429 or status >= 500:
            why = f"the bridge answered with status {status}"
            if status == 429:
                why += ": this user makes too many requests; try again shortly"
            raise try_later(why, status, response.headers.get("Retry-After", ""))
        with suppress(ValueError, RecursionError):
            answer = msgspec.json.decode(response.content, type=Body[Any])
            if status == 200:
                return msgspec.convert(answer.data, shape)
            if status != 404 or path:  # A real bridge never answers 404 for the list.
                raise ApiError(_CODES.get(status, "refused"), answer.message, status)
        raise ApiError(
            "not_a_bridge", f"BRIDGE_URL leads to no bridge: HTTP status {status}", status
        )


def _path(machine_id: str) -> str:
    if not is_uuid(machine_id):
        raise ApiError(_CODES[404], "a machine id is a hyphenated UUID", 404)
    return f"/{machine_id}"
