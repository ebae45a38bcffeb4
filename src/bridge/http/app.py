"""The Litestar app of the main port."""

from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from litestar import Litestar, Request, Response, get
from litestar.datastructures import State
from litestar.exceptions import HTTPException, InternalServerException
from litestar.types import ASGIApp

from bridge.actors.supervisor import Supervisor
from bridge.http import rest
from bridge.http.auth import Denied, Gate, unavailable
from bridge.http.methods import with_head_and_allow
from bridge.http.openapi import document
from bridge.http.upgrade import connect, connect_without_upgrade
from bridge.logs import log_crash
from bridge.protocol.rest import CODE_NOT_FOUND, Body
from bridge.protocol.rules import API_PATH
from bridge.store.errors import StoreUnavailable

VERSION = version("monkeycode-bridge")

_NOBODY = "00000000-0000-0000-0000-000000000000"


@get("/healthz", include_in_schema=False)
async def healthz() -> Body[None]:
    return Body(data=None)


@get("/readyz", include_in_schema=False)
async def readyz(request: Request[Any, Any, Any]) -> Body[None]:
    """PostgreSQL does not count: connected endpoints must keep this instance while it is down."""
    supervisor: Supervisor = request.app.state.supervisor
    if supervisor.is_draining:
        raise unavailable("this instance is stopping")
    if crashing := supervisor.crashing:
        raise unavailable(f"background work keeps crashing: {', '.join(crashing)}")
    if not supervisor.is_subscribed:
        raise unavailable("Redis cannot be used")
    try:
        (await supervisor.stores.sessions.users([_NOBODY]))[_NOBODY]
    except (StoreUnavailable, KeyError):
        raise unavailable("login sessions cannot be read") from None
    return Body(data=None)


@get(f"{API_PATH}/openapi.json", include_in_schema=False)
async def openapi(request: Request[Any, Any, Any]) -> dict[str, Any]:
    request.app.state.gate.require_secure(request.scope)
    return document(VERSION)


def _answer_failure(request: Request[Any, Any, Any], error: Exception) -> Response[Body[None]]:
    if isinstance(error, Denied):
        denied = error
    elif isinstance(error, HTTPException) and error.status_code < 500:
        status = error.status_code
        code = CODE_NOT_FOUND if status == 404 else status
        denied = Denied(status, HTTPStatus(status).phrase.lower(), code=code)
        denied.headers |= error.headers or {}
    else:
        # Litestar's word for a client that left in the middle of its body is this exception.
        if not isinstance(error, InternalServerException):
            log_crash("request.crashed", error)
        denied = unavailable()
    body = Body(code=denied.code, message=str(denied), data=None)
    return Response(body, status_code=denied.status, headers=denied.headers)


def create_app(supervisor: Supervisor, gate: Gate) -> ASGIApp:
    app = Litestar(
        [connect, connect_without_upgrade, rest.router, openapi, healthz, readyz],
        state=State({"supervisor": supervisor, "gate": gate}),
        exception_handlers={Exception: _answer_failure},
        openapi_config=None,
        logging_config=None,
        debug=False,
        pdb_on_exception=False,
    )
    return with_head_and_allow(app)
