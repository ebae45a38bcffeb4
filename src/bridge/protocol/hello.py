"""Reading a hello, and choosing the protocol version."""

import json
from typing import Any, NoReturn

from bridge.protocol import rules
from bridge.protocol.codes import ErrorCode
from bridge.protocol.frames import Hello, Profile, Rejected, invalid

_TEXT_LIMITS = {
    "device_name": rules.MAX_DEVICE_NAME,
    "os_version": rules.MAX_PROFILE_TEXT,
    "arch": rules.MAX_PROFILE_TEXT,
    "client_version": rules.MAX_PROFILE_TEXT,
}


def read_hello(frame: bytes) -> Hello:
    """Validate a first frame, or raise `Rejected`. The result lists only common versions."""
    fields = _read_object(frame)
    if fields.get("type") != "hello":
        raise invalid("type", "must be hello in the first frame")
    offered = fields.get("protocol_versions")
    if not isinstance(offered, list) or any(type(version) is not int for version in offered):
        raise invalid("protocol_versions", "must be a list of integers")
    # The version is checked first, since a later version may change the other fields.
    common = [version for version in rules.PROTOCOL_VERSIONS if version in offered]
    if not common:
        raise Rejected(
            ErrorCode.UNSUPPORTED_PROTOCOL,
            f"protocol_versions must include one of {list(rules.PROTOCOL_VERSIONS)}",
        )
    machine_id = fields.get("machine_id")
    if not isinstance(machine_id, str) or not rules.is_uuid(machine_id):
        raise invalid("machine_id", "must be a hyphenated UUID")
    return Hello(common, machine_id.lower(), _read_profile(fields.get("profile")))


def _read_object(frame: bytes) -> dict[str, Any]:
    # msgspec is not used, since it would refuse a lone surrogate even in a field that we ignore.
    try:
        fields = json.loads(frame.decode(), parse_constant=_not_json)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise invalid("hello", "must be one JSON object")
    return fields


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def _read_profile(fields: object) -> Profile:
    if not isinstance(fields, dict):
        raise invalid("profile", "must be an object")
    for name, limit in _TEXT_LIMITS.items():
        if not rules.is_text(fields.get(name), limit):
            raise invalid(f"profile.{name}", rules.text_rule(limit))
    if not fields["device_name"].strip():
        raise invalid("profile.device_name", "must not be blank")
    if fields.get("platform") not in rules.PLATFORMS:
        raise invalid("profile.platform", f"must be one of {', '.join(rules.PLATFORMS)}")
    return Profile(*(fields[name] for name in Profile.__struct_fields__))
