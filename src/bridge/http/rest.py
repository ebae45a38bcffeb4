"""The management API. Each handler asks the user's `DirectoryActor`."""

from typing import Annotated, Any, TypeVar

import msgspec
from litestar import Request, Router, get, patch, post
from litestar.openapi import ResponseSpec
from litestar.openapi.spec import OpenAPIMediaType, OpenAPIType, Operation, RequestBody, Schema
from litestar.params import PathParameter
from msgspec.structs import asdict

from bridge.actors import directory, roster
from bridge.actors.runtime import Ask, NoAnswer
from bridge.http.gate import Denied, unavailable
from bridge.protocol import rest, rules
from bridge.protocol.rest import Body, ManagedEndpoint, RevokedEndpoint
from bridge.store.errors import StoreUnavailable

R = TypeVar("R")
AnyRequest = Request[Any, Any, Any]
MachineId = Annotated[str, PathParameter(description="A hyphenated UUID, in either letter case.")]

ASK_SECONDS = 8.0
BODY_BYTES = 16 * 1024

_FAILURES = {
    400: "The body is not an object with a valid `alias`.",
    401: "There is no valid login session.",
    403: "The connection is not secure, or a change came from an untrusted `Origin`.",
    404: "The endpoint is unknown or another user's. `code` is 10002.",
    409: "The endpoint limit is reached. `code` is 10009.",
    413: f"The body exceeds {BODY_BYTES} bytes.",
    503: "Redis or PostgreSQL cannot be used, or the instance is stopping.",
}


def _failures(*statuses: int) -> dict[int, ResponseSpec]:
    return {
        status: ResponseSpec(Body[None], description=_FAILURES[status], generate_examples=False)
        for status in sorted((401, 403, 503, *statuses))
    }


class _TakesAlias(Operation):
    """Describes the body that `rename` reads by itself, after the login is checked."""

    def __init__(self, **fields: Any) -> None:
        alias = Schema(type=[OpenAPIType.STRING, OpenAPIType.NULL], max_length=rules.MAX_ALIAS)
        body = Schema(type=OpenAPIType.OBJECT, properties={"alias": alias}, required=["alias"])
        content = {"application/json": OpenAPIMediaType(schema=body)}
        super().__init__(**fields)
        self.request_body = RequestBody(content, required=True)


@get("/", operation_id="list", summary="List all endpoints", responses=_failures())
async def list_all(request: AnyRequest) -> Body[list[ManagedEndpoint]]:
    return Body(data=await _ask(request, await _user(request), directory.ListAll()))


@get("/{machine_id:str}", operation_id="show", summary="Show one", responses=_failures(404))
async def show(request: AnyRequest, machine_id: MachineId) -> Body[ManagedEndpoint]:
    user = await _user(request)
    return Body(data=await _ask(request, user, directory.Show(_machine(machine_id))))


@patch(
    "/{machine_id:str}",
    operation_id="rename",
    summary="Set the alias; null or blank clears it",
    responses=_failures(400, 404, 413),
    operation_class=_TakesAlias,
    request_max_body_size=BODY_BYTES,
)
async def rename(request: AnyRequest, machine_id: MachineId) -> Body[ManagedEndpoint]:
    user = await _user(request)
    change = _machine(machine_id), _read_alias(await request.body())
    return Body(data=await _ask(request, user, directory.Rename(*change)))


@post(
    "/{machine_id:str}/revoke",
    operation_id="revoke",
    summary="Revoke and disconnect; the device's login stays valid",
    responses=_failures(404),
    status_code=200,
)
async def revoke(request: AnyRequest, machine_id: MachineId) -> Body[RevokedEndpoint]:
    user = await _user(request)
    endpoint = await _ask(request, user, directory.Revoke(_machine(machine_id)))
    return Body(data=RevokedEndpoint(**asdict(endpoint), notice=rest.REVOKE_NOTICE))


@post(
    "/{machine_id:str}/restore",
    operation_id="restore",
    summary="Restore, within the endpoint limit",
    responses=_failures(404, 409),
    status_code=200,
)
async def restore(request: AnyRequest, machine_id: MachineId) -> Body[ManagedEndpoint]:
    user = await _user(request)
    return Body(data=await _ask(request, user, directory.Restore(_machine(machine_id))))


router = Router(rules.API_PATH, route_handlers=[list_all, show, rename, revoke, restore])


async def _user(request: AnyRequest) -> str:
    changes = request.method != "GET"
    return str((await request.app.state.gate.admit(request.scope, checks_origin=changes)).user)


async def _ask(request: AnyRequest, user: str, question: Ask[R]) -> R:
    try:
        answer: R = await request.app.state.node.directory(user).ask(question, ASK_SECONDS)
    except roster.UnknownEndpoint:
        raise _not_found() from None
    except roster.EndpointLimitReached:
        message = "the endpoint limit is reached; revoke one first"
        raise Denied(409, message, code=rest.CODE_ENDPOINT_LIMIT) from None
    except (StoreUnavailable, NoAnswer):
        raise unavailable() from None
    return answer


def _not_found() -> Denied:
    return Denied(404, "no such endpoint", code=rest.CODE_NOT_FOUND)


def _machine(machine_id: str) -> str:
    if not rules.is_uuid(machine_id):
        raise _not_found()
    return machine_id.lower()


def _read_alias(body: bytes) -> str | None:
    try:
        alias = (msgspec.json.decode(body, type=rest.AliasChange).alias or "").strip()
    except (ValueError, RecursionError):
        raise Denied(
            400, "the body must be a JSON object whose alias is a string or null"
        ) from None
    if not rules.is_text(alias, rules.MAX_ALIAS):
        raise Denied(400, f"alias {rules.text_rule(rules.MAX_ALIAS)}")
    return alias or None
