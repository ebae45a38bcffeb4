"""The OpenAPI document of the management API.

It is written by hand, because Litestar's generator adds responses that are never sent and names
schemas after Python types. `tests/http/test_openapi.py` compares it with real responses.
"""

from typing import Any

from bridge.http.denied import BODY_CODES
from bridge.http.rest import BODY_BYTES
from bridge.http.transport.http_connection import PART_BYTES
from bridge.protocol import rules

Json = dict[str, Any]

_CAUSES = {
    400: "The body is not UTF-8 JSON with a valid `alias`. `message` names the cause.",
    401: "There is no valid login session.",
    403: "The connection is not secure, or a change came from an untrusted `Origin`.",
    404: "The endpoint is unknown or another user's.",
    409: "The endpoint limit is reached.",
    413: f"The body exceeds {BODY_BYTES} bytes.",
    431: f"The request's headers exceed {PART_BYTES} bytes.",
    429: "This user makes too many requests.",
    503: "A store is unusable, or the instance is stopping. A change may still be made.",
}


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _content(schema: str) -> Json:
    return {"application/json": {"schema": _ref(schema)}}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _text(limit: int, meaning: str, *, nullable: bool = False) -> Json:
    kind = ["string", "null"] if nullable else "string"
    return {"type": kind, "maxLength": limit, "description": meaning}


def _time(meaning: str, *, nullable: bool = False) -> Json:
    kind = ["integer", "null"] if nullable else "integer"
    return {"type": kind, "format": "int64", "description": f"{meaning}, in Unix milliseconds."}


def _success(data: Json) -> Json:
    code, message = {"type": "integer", "enum": [0]}, {"type": "string", "enum": ["success"]}
    return _object(code=code, message=message, data=data)


_ENDPOINT: dict[str, Json] = {
    "machine_id": {"type": "string", "format": "uuid", "description": "In lower case."},
    "device_name": _text(rules.MAX_DEVICE_NAME, "The name that the device reports."),
    "platform": _ref("Platform"),
    "os_version": _text(rules.MAX_PROFILE_TEXT, "The version of the operating system."),
    "arch": _text(rules.MAX_PROFILE_TEXT, "The processor architecture."),
    "client_version": _text(rules.MAX_PROFILE_TEXT, "The version of the app."),
    "alias": _text(rules.MAX_ALIAS, "The name that the user gave.", nullable=True),
    "display_name": _text(rules.MAX_DEVICE_NAME, "The alias, or else the device name."),
    "protocol_version": {"type": "integer", "description": "As agreed in its last hello."},
    "online": {"type": "boolean"},
    "last_seen_at": _time("When it left, or some time during its connection", nullable=True),
    "status": _ref("EndpointStatus"),
    "created_at": _time("When it was registered"),
    "updated_at": _time("When its profile, alias or status last changed"),
}

_SCHEMAS = {
    "Platform": {"type": "string", "enum": rules.PLATFORMS},
    "EndpointStatus": {"type": "string", "enum": ["active", "revoked"]},
    "ManagedEndpoint": _object(**_ENDPOINT),
    "RevokedEndpoint": _object(
        **_ENDPOINT,
        notice={"type": "string", "description": "For the user: how to end the device's login."},
    ),
    "AliasChange": _object(
        alias=_text(
            rules.MAX_ALIAS,
            "Trimmed, and without control characters. Null, blank or invisible text clears it.",
            nullable=True,
        )
    ),
    "EndpointResponse": _success(_ref("ManagedEndpoint")),
    "EndpointListResponse": _success({"type": "array", "items": _ref("ManagedEndpoint")}),
    "RevokeResponse": _success(_ref("RevokedEndpoint")),
    "ErrorCode": {
        "type": "integer",
        "enum": sorted(BODY_CODES.get(status, status) for status in _CAUSES),
        "description": f"The HTTP status, but {BODY_CODES[404]} for 404 "
        f"and {BODY_CODES[409]} for 409.",
    },
    "ErrorResponse": _object(
        code=_ref("ErrorCode"),
        message={"type": "string", "description": "The cause, for people to read."},
        data={"type": "null"},
    ),
}

_MACHINE_ID = {
    "name": "machine_id",
    "in": "path",
    "required": True,
    "description": "A hyphenated UUID, in either letter case.",
    "schema": {"type": "string", "format": "uuid"},
}
_RETRY_AFTER = {"description": "Seconds to wait.", "required": True, "schema": {"type": "integer"}}


def _operation(name: str, summary: str, success: str, *failures: int) -> Json:
    responses = {"200": {"description": "Success.", "content": _content(success)}}
    for status in sorted((401, 403, 429, 431, 503, *failures)):
        description = f"{_CAUSES[status]} `code` is {BODY_CODES.get(status, status)}."
        responses[str(status)] = {"description": description, "content": _content("ErrorResponse")}
    responses["429"]["headers"] = responses["503"]["headers"] = {"Retry-After": _RETRY_AFTER}
    return {"operationId": name, "summary": summary, "responses": responses}


def _endpoint_operation(name: str, summary: str, success: str, *failures: int) -> Json:
    return _operation(name, summary, success, 404, *failures) | {"parameters": [_MACHINE_ID]}


def document(version: str) -> Json:
    list_all = _operation("list", "List all endpoints, revoked ones too", "EndpointListResponse")
    show = _endpoint_operation("show", "Show one endpoint", "EndpointResponse")
    rename = _endpoint_operation("rename", "Set or clear the alias", "EndpointResponse", 400, 413)
    rename["requestBody"] = {"required": True, "content": _content("AliasChange")}
    revoke = _endpoint_operation(
        "revoke", "Revoke and disconnect; the device's login stays valid", "RevokeResponse"
    )
    restore = _endpoint_operation(
        "restore", "Restore, within the endpoint limit", "EndpointResponse", 409
    )
    one = f"{rules.API_PATH}/{{machine_id}}"
    login = {"type": "apiKey", "in": "cookie", "name": rules.SESSION_COOKIE}
    return {
        "openapi": "3.1.0",
        "info": {"title": "MonkeyCode bridge: endpoint management", "version": version},
        "servers": [{"url": "/"}],
        "security": [{"login": []}],
        "paths": {
            rules.API_PATH: {"get": list_all},
            one: {"get": show, "patch": rename},
            f"{one}/revoke": {"post": revoke},
            f"{one}/restore": {"post": restore},
        },
        "components": {"schemas": _SCHEMAS, "securitySchemes": {"login": login}},
    }
