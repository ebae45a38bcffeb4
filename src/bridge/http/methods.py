"""Builds a Litestar app that answers HEAD wherever GET works, and sends a true `Allow` header."""

from typing import Any

from litestar import Litestar
from litestar.exceptions import HTTPException
from litestar.types import ASGIApp, Method
from litestar.utils import normalize_path

ALL_METHODS: tuple[Method, ...] = ("GET", "HEAD", "OPTIONS", "PATCH", "POST")


def build_app(handlers: list[Any], **options: Any) -> ASGIApp:
    # By default Litestar replaces our log handlers, and LITESTAR_DEBUG turns debug pages on.
    options |= {"logging_config": None, "debug": False, "pdb_on_exception": False}
    app = Litestar(handlers, openapi_config=None, **options)

    async def serve(scope: Any, receive: Any, send: Any) -> None:
        method, path = scope.get("method"), scope["path"]

        async def send_with_allow(event: Any) -> None:
            if (status := event.get("status")) == 405 or (method, status) == ("OPTIONS", 204):
                allowed = ", ".join(each for each in ALL_METHODS if _serves(app, each, path))
                headers = [header for header in event["headers"] if header[0].lower() != b"allow"]
                event["headers"] = [*headers, (b"allow", allowed.encode())]
            await send(event)

        if (method, path) == ("OPTIONS", "*"):  # A question about the server as a whole.
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})
        elif method == "HEAD":
            # The app gets a copy, so uvicorn still sees HEAD and leaves the body out.
            await app(scope | {"method": "GET"}, receive, send_with_allow)
        else:
            await app(scope, receive, send_with_allow)

    return serve


def _serves(app: Litestar, method: Method, path: str) -> bool:
    try:
        app.asgi_router.handle_routing(normalize_path(path), "GET" if method == "HEAD" else method)
    except HTTPException:
        return False
    return True
