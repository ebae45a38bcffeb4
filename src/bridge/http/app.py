"""The Litestar app of the main port."""

from typing import Any

from litestar import Request, Response, get
from litestar.datastructures import State
from litestar.types import ASGIApp

from bridge import __version__
from bridge.actors.supervisor import Supervisor
from bridge.http import rest
from bridge.http.auth import AccessControl
from bridge.http.denied import BODY_CODES, as_denied, unavailable
from bridge.http.methods import build_app
from bridge.http.openapi import document
from bridge.http.upgrade import connect, connect_without_upgrade
from bridge.protocol.rest import Body
from bridge.protocol.rules import API_PATH


@get("/healthz")
async def healthz() -> Body[None]:
    return Body(data=None)


@get("/readyz")
async def readyz(request: Request[Any, Any, Any]) -> Body[None]:
    """PostgreSQL is not checked, because connected endpoints keep working without it."""
    supervisor: Supervisor = request.app.state.supervisor
    if supervisor.is_stopping:
        raise unavailable("this instance is stopping")
    if supervisor.is_draining:
        raise unavailable("this instance is draining")
    if crashing := supervisor.crashing:
        raise unavailable(f"background work keeps crashing: {', '.join(crashing)}")
    if not supervisor.is_subscribed:
        raise unavailable("Redis cannot be used")
    if not await request.app.state.access.can_read_sessions():
        raise unavailable("login sessions cannot be read")
    return Body(data=None)


@get(f"{API_PATH}/openapi.json")
async def openapi(request: Request[Any, Any, Any]) -> dict[str, Any]:
    request.app.state.access.require_secure(request.scope)
    return document(__version__)


def _answer_failure(request: Request[Any, Any, Any], error: Exception) -> Response[Body[None]]:
    denied = as_denied(error, "request.crashed")
    body = Body(code=BODY_CODES.get(denied.status, denied.status), message=str(denied), data=None)
    return Response(body, status_code=denied.status, headers=denied.headers)


def create_app(supervisor: Supervisor, access: AccessControl) -> ASGIApp:
    return build_app(
        [connect, connect_without_upgrade, rest.router, openapi, healthz, readyz],
        state=State({"supervisor": supervisor, "access": access}),
        exception_handlers={Exception: _answer_failure},
    )
