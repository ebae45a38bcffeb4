"""The same unicast relay on python-socketio. It takes socket_io.js's arguments, but no Redis."""

import sys
import time

import socketio
import uvicorn

port, _, cert, key = sys.argv[1:]
server = socketio.AsyncServer(
    async_mode="asgi",
    transports=["websocket"],
    async_handlers=False,  # Keeps the order, and spares a task for each message.
)
identities = {}


@server.event
async def connect(sid, _environ, auth):
    identities[sid] = auth["user"], auth["machine"]
    await server.enter_room(sid, "{}:{}".format(*identities[sid]))


@server.event
async def disconnect(sid, _reason):
    del identities[sid]


@server.event
async def message(sid, data):
    user, machine = identities[sid]
    data |= {"source": machine, "routed_at": int(time.time() * 1000)}
    await server.emit("message", data, room=f"{user}:{data['target']}")


uvicorn.run(
    socketio.ASGIApp(server),
    port=int(port),
    ws="websockets-sansio",
    log_level="error",
    ssl_certfile=cert or None,
    ssl_keyfile=key or None,
)
