"""The Litestar app of the operations port. It only reads, and it has no login."""

from contextlib import suppress
from importlib.resources import files
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from litestar import MediaType, Request, Response, get
from litestar.datastructures import State
from litestar.exceptions import HTTPException, NotFoundException, PermissionDeniedException
from litestar.types import ASGIApp

from bridge.http.methods import build_app
from bridge.http.ops.actor_report import BadQuery, Query, Report
from bridge.http.ops.source import Source
from bridge.logs import log_crash

_FOLDER = files("bridge.http.ops") / "page"
_FILES = {file.name: file.read_bytes() for file in _FOLDER.iterdir() if file.is_file()}
_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'"
)


@get("/", media_type=MediaType.HTML, response_headers={"Content-Security-Policy": _POLICY})
async def page() -> bytes:
    return _FILES["index.html"]


@get("/page/{name:str}")
async def page_file(request: Request[Any, Any, Any]) -> Response[bytes]:
    name = request.path_params["name"]
    media_type = _MEDIA_TYPES.get(name.rpartition(".")[2])
    if name not in _FILES or not media_type:
        raise NotFoundException
    return Response(_FILES[name], media_type=media_type)


@get("/metrics", media_type="text/plain; version=0.0.4")
async def metrics(request: Request[Any, Any, Any]) -> bytes:
    source: Source = request.app.state.source
    return await source.scrape()


@get("/actors")
async def actors(request: Request[Any, Any, Any]) -> Report:
    source: Source = request.app.state.source
    return await source.report(Query.from_text(request.query_params))


async def _refuse_dns_rebinding(request: Request[Any, Any, Any]) -> None:
    """Any web page can point a name of its own at loopback. It cannot forge the Host header."""
    server = request.scope["server"]
    if server and not ip_address(server[0].removeprefix("::ffff:")).is_loopback:
        return
    if "host" not in request.headers:  # An HTTP/1.0 monitor. A browser always names the host.
        return
    with suppress(ValueError):
        host = urlsplit(f"//{request.headers['host']}").hostname or ""
        if host in ("localhost", request.app.state.ops_host.lower()):
            return
        ip_address(host)
        return
    raise PermissionDeniedException("over loopback, the host must be localhost or an IP address")


def _answer_failure(_request: Request[Any, Any, Any], error: Exception) -> Response[dict[str, str]]:
    if isinstance(error, BadQuery):
        return Response({"error": str(error)}, status_code=400)
    if isinstance(error, HTTPException):
        return Response({"error": error.detail}, status_code=error.status_code)
    log_crash("request.crashed", error)
    return Response({"error": "the request failed; see the log"}, status_code=503)


def create_ops_app(source: Source, ops_host: str) -> ASGIApp:
    return build_app(
        [page, page_file, metrics, actors],
        state=State({"source": source, "ops_host": ops_host}),
        before_request=_refuse_dns_rebinding,
        exception_handlers={Exception: _answer_failure},
        response_headers={"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"},
    )
