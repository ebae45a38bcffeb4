"""The WebSocket route: it checks the upgrade and spawns a `ConnectionActor`, nothing more."""

import math
from typing import Any

from litestar import WebSocket, get, websocket
from litestar.connection import Request

from bridge import metrics
from bridge.actors.supervisor import Supervisor
from bridge.http.auth import Denied, Gate, unavailable
from bridge.http.transport.listener import Upgrade
from bridge.logs import log_crash
from bridge.protocol.rules import CONNECT_PATH
from bridge.store.errors import StoreUnavailable

_NOT_AN_UPGRADE = "this path needs a WebSocket upgrade, version 13"


@websocket(CONNECT_PATH)
async def connect(socket: WebSocket[Any, Any, Any]) -> None:
    scope: Any = socket.scope
    upgrade: Upgrade = scope["extensions"]["bridge.upgrade"]
    state = socket.app.state
    try:
        await _admit(scope, upgrade, state.gate, state.supervisor)
        return
    except Denied as refusal:
        denied = refusal
    except StoreUnavailable:
        denied = unavailable()
    except Exception as error:
        # Litestar would say nothing, and a client must not be told to stop for a fault of ours.
        log_crash("upgrade.crashed", error)
        denied = unavailable()
    metrics.upgrades.of(str(denied.status)).value += 1
    upgrade.refuse(denied.status, str(denied), denied.headers)


async def _admit(scope: Any, upgrade: Upgrade, gate: Gate, supervisor: Supervisor) -> None:
    def require_room() -> None:
        if len(supervisor.connections) >= supervisor.settings.max_connections:
            raise unavailable("this instance is full")

    user, cookie = await gate.admit(scope, checks_origin=True)
    if not upgrade.is_well_formed:
        denied = Denied(400, _NOT_AN_UPGRADE)
        denied.headers["Sec-WebSocket-Version"] = "13"
        raise denied
    require_room()
    wait, debts = await supervisor.limiter.charge_upgrade(user)
    if wait:
        raise Denied(429, "this user connects too often", retry_after=math.ceil(wait))
    # Again, since either may have changed while the stores answered.
    require_room()
    gate.require_serving()
    if not upgrade.is_abandoned:
        metrics.upgrades.of("101").value += 1
        supervisor.connect(upgrade.accept(), user, cookie, debts)


@get(CONNECT_PATH, include_in_schema=False)
async def connect_without_upgrade(request: Request[Any, Any, Any]) -> None:
    """Most often a proxy has dropped the `Upgrade` header."""
    await request.app.state.gate.admit(request.scope, checks_origin=True)
    raise Denied(400, _NOT_AN_UPGRADE)
