"""`python -m tests.http.transport.echo PORT`: the bridge's transport with an echo behind it."""

import socket
import sys

import uvloop

from bridge.actors.connection.valve import Valve
from bridge.http.transport.http_sockets import HttpSockets
from bridge.http.transport.listener import Listener
from bridge.http.transport.parser_pool import ParserPool
from bridge.protocol.codes import CloseCode
from tests.support import raw


class Echo:
    def __init__(self, websocket):
        self.websocket = websocket
        websocket.start(self)

    def on_frames(self, frames):
        self.websocket.send(frames)

    def on_binary(self, message):
        # The bridge itself never sends binary, so its socket has no way to.
        self.websocket._write(raw.frame(message, raw.BINARY, masked=False))

    def on_end(self, violation):
        self.websocket.close(violation or CloseCode.NORMAL)

    def ignore(self, *_):
        pass

    on_empty_frames = on_pong = on_read_memory = on_writable = on_lost = ignore


async def app(scope, _receive, _send):
    Echo(scope["extensions"]["bridge.connection"].accept_upgrade())


async def main(port):
    await Listener(app, HttpSockets(()), ParserPool(1 << 30), Valve()).serve(
        socket.create_server(("127.0.0.1", port))
    )


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
