"""The WebSocket route: it checks the upgrade and spawns a `ConnectionActor`, nothing more."""

import math
from typing import Any

from litestar import Request, WebSocket, get, websocket

from bridge import metrics
from bridge.actors.supervisor import Supervisor
from bridge.http.denied import Denied, as_denied, unavailable
from bridge.http.transport.http_connection import HttpConnection
from bridge.protocol.rules import CONNECT_PATH

_NOT_AN_UPGRADE = "this path needs a WebSocket upgrade, version 13"


@websocket(CONNECT_PATH)
async def connect(socket: WebSocket[Any, Any, Any]) -> None:
    scope: Any = socket.scope
    http: HttpConnection = scope["extensions"]["bridge.connection"]
    supervisor: Supervisor = socket.app.state.supervisor
    user = None
    try:
        user, cookie = await socket.app.state.access.log_in(scope, checks_origin=True)
        if not http.is_valid_upgrade():
            raise Denied(400, _NOT_AN_UPGRADE, {"Sec-WebSocket-Version": "13"})
        _require_room(supervisor)
        wait, debts = await supervisor.limiter.charge_upgrade(user)
        if wait:
            raise Denied(429, "this user connects too often", {"Retry-After": str(math.ceil(wait))})
        # The instance may have filled up, or begun to drain or stop, while the stores answered.
        _require_room(supervisor)
        # The user's partition may be restarting, and a connection would keep its stopped router.
        if not (supervisor.is_serving and supervisor.is_subscribed_for(user)):
            raise unavailable()
        if http.can_answer:
            metrics.upgrades.of("101").value += 1
            supervisor.connect(http.accept_upgrade(), user, cookie, debts)
    except Exception as error:
        # Litestar would answer 403 to any exception, which tells a client to give up.
        denied = as_denied(error, "upgrade.crashed")
        metrics.upgrades.of(str(denied.status)).value += 1
        if user:
            supervisor.journal.ended("upgrade.refused", user, "", denied.status, str(denied))
        else:
            supervisor.journal.incidents.add("upgrade.refused", denied.status, str(denied))
        http.refuse(denied.status, str(denied), denied.headers)


def _require_room(supervisor: Supervisor) -> None:
    if supervisor.is_draining:
        raise unavailable("this instance is draining")
    if len(supervisor.connections) >= supervisor.settings.max_connections:
        raise unavailable("this instance is full")


@get(CONNECT_PATH)
async def connect_without_upgrade(request: Request[Any, Any, Any]) -> None:
    """This usually means that a proxy has dropped the `Upgrade` header."""
    user, _ = await request.app.state.access.log_in(request.scope, checks_origin=True)
    supervisor: Supervisor = request.app.state.supervisor
    supervisor.journal.incidents.add("upgrade.refused", 400, _NOT_AN_UPGRADE, user)
    raise Denied(400, _NOT_AN_UPGRADE)
