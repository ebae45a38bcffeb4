"""The management API. `openapi.py` describes it, and the user's `DirectoryActor` does the work."""

import asyncio
import json
from math import ceil
from typing import Annotated, Any, TypeVar

from litestar import Request, Router, get, patch, post
from litestar.params import PathParameter
from msgspec.structs import asdict

from bridge import metrics
from bridge.actors import messages
from bridge.actors.directory.rules import EndpointLimitReached, UnknownEndpoint
from bridge.actors.rates import RateLimiter
from bridge.actors.runtime import Ask
from bridge.http.denied import Denied
from bridge.protocol import problems, rest, rules
from bridge.protocol.alias import BadAlias, clean_alias
from bridge.protocol.rest import Body, ManagedEndpoint, RevokedEndpoint

R = TypeVar("R")
AnyRequest = Request[Any, Any, Any]
MachineId = Annotated[str, PathParameter()]

ASK_SECONDS = 8.0
HOLD_SECONDS = 2.0
BODY_BYTES = 16 * 1024
_NOT_FOUND = "no such endpoint"


@get("/")
async def list_all(request: AnyRequest) -> Body[list[ManagedEndpoint]]:
    return Body(data=await _ask(request, await _user(request), messages.ListEndpoints()))


@get("/{machine_id:str}")
async def show(request: AnyRequest, machine_id: MachineId) -> Body[ManagedEndpoint]:
    user = await _user(request)
    return Body(data=await _ask(request, user, messages.Show(_machine(machine_id))))


@patch("/{machine_id:str}", request_max_body_size=BODY_BYTES)
async def rename(request: AnyRequest, machine_id: MachineId) -> Body[ManagedEndpoint]:
    user = await _user(request)
    change = _machine(machine_id), _read_alias(await _read_json(request))
    return Body(data=await _ask(request, user, messages.Rename(*change)))


@post("/{machine_id:str}/revoke", status_code=200)
async def revoke(request: AnyRequest, machine_id: MachineId) -> Body[RevokedEndpoint]:
    user = await _user(request)
    endpoint = await _ask(request, user, messages.Revoke(_machine(machine_id)))
    return Body(data=RevokedEndpoint(**asdict(endpoint), notice=rest.REVOKE_NOTICE))


@post("/{machine_id:str}/restore", status_code=200)
async def restore(request: AnyRequest, machine_id: MachineId) -> Body[ManagedEndpoint]:
    user = await _user(request)
    return Body(data=await _ask(request, user, messages.Restore(_machine(machine_id))))


router = Router(rules.API_PATH, route_handlers=[list_all, show, rename, revoke, restore])


async def _user(request: AnyRequest) -> str:
    is_change = request.method != "GET"
    user, _ = await request.app.state.access.log_in(request.scope, checks_origin=is_change)
    limiter: RateLimiter = request.app.state.supervisor.limiter
    if wait := limiter.charge_request(user):
        metrics.rest_rate_limited.value += 1
        # A refusal costs nearly as much as an answer. So once the refusals pass the same rate,
        # each is held for a while, which slows a client that ignores Retry-After.
        if limiter.charge_request(user, is_refusal=True):
            await asyncio.sleep(HOLD_SECONDS)
        raise Denied(429, "this user makes too many requests", {"Retry-After": str(ceil(wait))})
    return str(user)


async def _ask(request: AnyRequest, user: str, question: Ask[R]) -> R:
    directory: messages.Directory = request.app.state.supervisor.directory_of(user)
    try:
        return await directory.ask(question, ASK_SECONDS)
    except UnknownEndpoint:
        raise Denied(404, _NOT_FOUND) from None
    except EndpointLimitReached:
        raise Denied(409, problems.ENDPOINT_LIMIT.message) from None


def _machine(machine_id: str) -> str:
    if not rules.is_uuid(machine_id):
        raise Denied(404, _NOT_FOUND)
    return machine_id.lower()


async def _read_json(request: AnyRequest) -> object:
    """The body, whatever its `Content-Type`. A refusal names the cause and quotes nothing."""
    body = await request.body()
    if request.headers.get("content-encoding", "").lower() in ("gzip", "deflate", "br", "zstd"):
        raise Denied(400, "the body must not be compressed")
    encoding = json.detect_encoding(body)
    if not encoding.startswith("utf-8"):
        raise Denied(400, f"the body must be UTF-8, but it looks like {encoding[:6].upper()}")
    try:
        # Windows tools begin a UTF-8 file with a byte order mark, which this codec drops.
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Denied(400, "the body is not valid UTF-8") from None
    if not text.strip():
        raise Denied(400, "the body is empty")
    try:
        # msgspec would report a lone surrogate in the alias as a syntax error, so `json` is used.
        # Numbers are read as floats, since `int` would refuse a very long one.
        return json.loads(text, parse_int=float)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise Denied(400, f"the body is not valid JSON at {place}") from None
    except RecursionError:
        raise Denied(400, "the body is nested too deeply") from None


def _read_alias(body: object) -> str | None:
    if not isinstance(body, dict) or "alias" not in body:
        raise Denied(400, "the body must be a JSON object with the field alias")
    try:
        return clean_alias(body["alias"])
    except BadAlias as error:
        raise Denied(400, str(error)) from None
