"""The endpoint library and the management client. See docs/client.md."""

from bridge.client.agent import Agent, Backoff, State
from bridge.client.errors import (
    ApiError,
    BridgeError,
    Misconfigured,
    NotDelivered,
    OutcomeUnknown,
    RemoteError,
    Stopped,
    StreamBroken,
    UnknownTarget,
    Unreachable,
)
from bridge.client.management import Management
from bridge.client.messages import Message, Payload
from bridge.client.names import find_endpoint, printable
from bridge.protocol.frames import EndpointView

__all__ = [
    "Agent",
    "ApiError",
    "Backoff",
    "BridgeError",
    "EndpointView",
    "Management",
    "Message",
    "Misconfigured",
    "NotDelivered",
    "OutcomeUnknown",
    "Payload",
    "RemoteError",
    "State",
    "Stopped",
    "StreamBroken",
    "UnknownTarget",
    "Unreachable",
    "find_endpoint",
    "printable",
]
