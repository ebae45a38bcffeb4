"""A stand-in for MonkeyCode: an nginx like its ingress, before one app that plays all services."""

import asyncio
import json
import sys
import zlib
from collections import defaultdict

from tests.deployment.programs import ROOT, NginxServer
from tests.support.servers import Server

INGRESS = """
events {{ worker_connections 1024; }}
http {{
    server {{
        listen 127.0.0.1:{port};
        port_in_redirect off;  # The real one listens on port 80.
        proxy_http_version 1.1;
        proxy_request_buffering off;
        proxy_set_header Host $http_host;
        proxy_set_header Upgrade $http_upgrade;
        proxy_set_header Connection $http_connection;
        proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
        proxy_set_header X-Forwarded-Proto $scheme;
        add_header X-Ingress-Saw "$http_x_real_ip $http_x_forwarded_for $http_x_forwarded_proto";
        location /        {{ proxy_pass {app}/frontend/; }}
        location /api/    {{ proxy_pass {app}/backend/api/; client_max_body_size 10m; }}
        location /v1/     {{ proxy_pass {app}/backend/v1/; proxy_buffering off; }}
        location /static/ {{ proxy_pass {app}/backend/static/; client_max_body_size 1g; }}
        location /oss/    {{ proxy_pass {app}/storage/; client_max_body_size 100m; }}
    }}
}}
"""


class Ingress(NginxServer):
    def __init__(self, services):
        super().__init__()
        self.configure(INGRESS.format(port=self.port, app=f"http://127.0.0.1:{services.port}"))


class Services(Server):
    def command(self):
        options = "--app-dir", ROOT, "--port", self.port, "--lifespan", "off"
        return [sys.executable, "-m", "uvicorn", *options, f"{__name__}:app"]


_events = defaultdict(asyncio.Event)


async def app(scope, receive, send):
    """Describes each request. `?set=X` sets an event when it arrives, and `?wait=X` awaits it."""
    headers = {name.decode(): value.decode() for name, value in scope["headers"]}
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        while text := (await receive()).get("text"):
            answer = [scope["path"].removeprefix("/backend"), headers["cookie"], text]
            await send({"type": "websocket.send", "text": json.dumps(answer)})
        return

    action, _, event = scope["query_string"].decode().partition("=")
    if action == "set":
        _events[event].set()
    size, checksum, has_more = 0, 0, True
    while has_more:
        part = await receive()
        body, has_more = part.get("body", b""), part.get("more_body")
        size, checksum = size + len(body), zlib.crc32(body, checksum)
    facts = {"path": scope["path"], "headers": headers, "size": size, "checksum": checksum}
    line = json.dumps(facts).encode() + b"\n"
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": line, "more_body": True})
    if action == "wait":
        await _events[event].wait()
    await send({"type": "http.response.body", "body": b"end\n" if action == "wait" else b""})
