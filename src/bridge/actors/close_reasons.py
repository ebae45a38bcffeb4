"""Why a connection closed, in words for the log, where no error frame has said so."""

from bridge.protocol.codes import CloseCode

LOST = 1006, "the link ended without a close frame"
BY_ENDPOINT = "the endpoint closed it"
STALLED = "the endpoint stopped reading"
NO_PONG = "the endpoint did not answer a ping in time"
UNREAD_ERRORS = "the endpoint left too many errors unread"

BY_CODE = {
    CloseCode.PROTOCOL_ERROR: "a frame broke the rules of WebSocket",
    CloseCode.BINARY_FRAME: "the endpoint sent a binary frame",
    CloseCode.INVALID_TEXT: "a frame was not valid UTF-8",
    CloseCode.TOO_LARGE: "a frame was too large",
    CloseCode.INTERNAL_ERROR: "the bridge failed; see the record actor.crashed",
    CloseCode.RESTARTING: "the instance is draining or stopping",
    CloseCode.REPLACED: "another connection with this machine id replaced it",
}
