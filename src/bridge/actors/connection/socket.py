"""All that the actors know of a WebSocket."""

from typing import Protocol

from bridge.protocol.codes import CloseCode


class SocketListener(Protocol):
    def on_frames(self, frames: list[bytes]) -> None:
        """Whole text messages, in valid UTF-8 and within the size limit."""

    def on_binary(self, message: bytes) -> None: ...

    def on_empty_frames(self, count: int) -> None:
        """Frames that carried nothing: pings, unasked pongs, empty fragments."""

    def on_pong(self) -> None:
        """The answer to `ping`."""

    def on_read_memory(self, is_exhausted: bool) -> None:
        """There is no memory for the rest of a message, so reading must stop; or there is again."""

    def on_writable(self) -> None:
        """There is room again, after `send` said that there was none."""

    def on_end(self, violation: CloseCode | None) -> None:
        """The peer broke a rule or, with None, sent its close. The listener must close."""

    def on_lost(self) -> None:
        """The TCP connection is gone. Always the last call."""


class Socket(Protocol):
    awaits_pong: bool
    is_paused: bool

    @property
    def is_open(self) -> bool:
        """False once nothing more can be written, which may be before the listener is told."""

    @property
    def peer_close_code(self) -> int:
        """From the peer's close frame; 1005 if that had none."""

    def start(self, listener: SocketListener) -> None: ...

    def send(self, frames: list[bytes]) -> bool:
        """Write text messages together. They are all taken; False means no more should follow."""

    def ping(self) -> None: ...

    def progress(self) -> int:
        """A number that changes while the peer is reading what we wrote before the ping."""

    def is_uploading(self, seconds: float) -> bool:
        """Whether a backlog has been arriving in the `seconds` since the ping or the last call."""

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...

    def close(self, code: CloseCode) -> None:
        """Start or finish the closing handshake. The socket closes even if no answer comes."""
