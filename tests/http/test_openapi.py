"""The OpenAPI document, compared with real responses."""

import asyncio

from tests.support.deployment import User
from tests.support.wire import API, Endpoint, http, new_id

TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}
TYPES["null"] = type(None)
KEYWORDS = {"type", "enum", "maxLength", "items", "properties", "required", "format", "description"}


def check(value, schema, schemas):
    """Stricter than JSON Schema: an object has exactly the properties that are listed."""
    if "$ref" in schema:
        schema = schemas[schema["$ref"].removeprefix("#/components/schemas/")]
    assert schema.keys() <= KEYWORDS, "this function must learn the new keyword"
    kinds = schema["type"]
    assert type(value) in [TYPES[kind] for kind in ([kinds] if isinstance(kinds, str) else kinds)]
    assert value in schema.get("enum", [value])
    if isinstance(value, str):
        assert len(value) <= schema.get("maxLength", len(value))
    elif isinstance(value, list):
        for item in value:
            check(item, schema["items"], schemas)
    elif isinstance(value, dict):
        assert value.keys() == schema["properties"].keys() == set(schema["required"])
        for name, item in value.items():
            check(item, schema["properties"][name], schemas)


async def test_every_listed_response_is_sent_and_fits_its_schema(private):
    deployment = private(count=1, max_endpoints=1, trusted_proxies="127.0.0.1")
    instance, user, unreadable = deployment.a, deployment.login(), deployment.login()
    deployment.sessions.client.set(f"monkeycode_ai_session:{unreadable.id}", "not a hash")
    document = (await http(instance, "GET", f"{API}/openapi.json")).json()
    schemas, seen = document["components"]["schemas"], set()
    operations = {
        operation["operationId"]: (method, path, operation["responses"])
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }

    async def call(
        name, machine_id, headers=user.headers, content=b'{"alias": "Mine"}', instance=instance
    ):
        method, path, responses = operations[name]
        path, content = path.format(machine_id=machine_id), content if name == "rename" else None
        response = await http(instance, method, path, headers=headers, content=content)
        listed = responses[str(response.status_code)]
        schema = listed["content"][response.headers["Content-Type"]]["schema"]
        check(response.json(), schema, schemas)
        assert all(header in response.headers for header in listed.get("headers", ()))
        seen.add((name, str(response.status_code)))

    first = await Endpoint.join(instance, user)
    for name in "list", "show", "rename", "restore", "revoke":
        for machine_id in first.id, new_id(), "not-a-uuid":
            await call(name, machine_id)
        plain_client = {"X-Forwarded-For": "192.0.2.1"}
        for headers in {}, plain_client, unreadable.headers, User("", "x" * 40_000).headers:
            await call(name, first.id, headers)
    for content in b"{}", b" " * 20_000:
        await call("rename", first.id, content=content)
    await Endpoint.join(instance, user)
    await call("restore", first.id)
    strict = deployment.add_instance(user_request_rate=0.01)
    await call("list", first.id, instance=strict)
    await asyncio.gather(*(call(name, first.id, instance=strict) for name in operations))

    assert seen == {(name, s) for name, (*_, statuses) in operations.items() for s in statuses}
    assert all(name.isalpha() for name in schemas)
    for name, field in schemas["ManagedEndpoint"]["properties"].items():
        assert name.endswith("_at") == ("Unix milliseconds" in field.get("description", ""))
