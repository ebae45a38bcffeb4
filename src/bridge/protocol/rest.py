"""The bodies of the management API."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct

from bridge.protocol.frames import EndpointView

T = TypeVar("T")

CODE_NOT_FOUND = 10002
CODE_ENDPOINT_LIMIT = 10009

REVOKE_NOTICE = (
    "Revoking does not end this device's login, which stays valid and can restore the endpoint. "
    "If the device is lost or stolen, end its login session too."
)


class ManagedEndpoint(EndpointView, frozen=True):
    status: Literal["active", "revoked"]
    created_at: int
    updated_at: int


class RevokedEndpoint(ManagedEndpoint, frozen=True):
    notice: str


class AliasChange(Struct):
    alias: str | None


class Body(Struct, Generic[T], kw_only=True):
    code: int = 0
    message: str = "success"
    data: T
