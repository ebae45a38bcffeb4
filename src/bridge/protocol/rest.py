"""The bodies of the management API."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct

from bridge.protocol.frames import EndpointView

T = TypeVar("T")

CODE_NOT_FOUND = 10002
CODE_ENDPOINT_LIMIT = 10009

REVOKE_NOTICE = (
    "Revoking does not end this device's login, which stays valid and can restore the endpoint. "
    "To end that login, log out on the device, or, if it is lost or stolen, reset the password "
    "through MonkeyCode's password reset e-mail. Changing the password, or blocking or deleting "
    "the user, ends no login."
)


class ManagedEndpoint(EndpointView, frozen=True):
    status: Literal["active", "revoked"]
    created_at: int
    updated_at: int


class RevokedEndpoint(ManagedEndpoint, frozen=True):
    notice: str


class Body(Struct, Generic[T], kw_only=True):
    code: int = 0
    message: str = "success"
    data: T
