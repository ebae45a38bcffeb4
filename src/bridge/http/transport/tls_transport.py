"""TLS between a socket's transport and its protocol, with no buffers of its own for each socket.

The event loop's TLS gives each socket a 256 KiB read buffer and two `MemoryBIO`s, which never
shrink. Here all sockets of a port share one of each, so an idle socket holds only OpenSSL's state.
"""

import asyncio
import ssl
from contextlib import suppress
from datetime import datetime
from typing import Any, Protocol

from bridge.http.transport.flow_control import LARGE_READ
from bridge.settings import KIB

# After our close_notify, the peer has this long to read what we sent and to close its half.
SHUTDOWN_SECONDS = 30

_RECORD_BYTES = 17 * KIB  # The largest TLS record fits in this.
_NO_PROTOCOL = asyncio.Protocol()


class Certificate(Protocol):
    """The certificate to serve. Both fields change when it is renewed."""

    context: ssl.SSLContext
    expires_at: datetime


class TlsPort:
    """What the sockets of one port share. Each empties the BIOs before it calls any other code."""

    def __init__(self, certificate: Certificate) -> None:
        self.certificate = certificate
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.buffer = memoryview(bytearray(LARGE_READ))


class _Unbuffered:
    """Lets a protocol that has only `data_received` be read into like a buffered one."""

    def __init__(self, protocol: Any, buffer: memoryview) -> None:
        self._protocol, self._buffer = protocol, buffer[:_RECORD_BYTES]

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._protocol.data_received(bytes(self._buffer[:nbytes]))


class TlsTransport(asyncio.Transport, asyncio.BufferedProtocol):
    """The socket's protocol, and the transport of the protocol above.

    That protocol is connected at once, and OpenSSL does the handshake as part of the first reads.
    So the protocol sets the handshake's deadline, and must not write before it has received data.
    """

    __slots__ = (
        *("_port", "_tls", "_socket", "_protocol", "_reader", "_read_bytes"),
        *("_unread", "_may_have_more", "_is_paused", "_shutdown_timer"),
    )
    _socket: asyncio.Transport
    _protocol: Any
    _reader: Any

    def __init__(self, port: TlsPort, protocol: asyncio.BaseProtocol) -> None:
        self._port = port
        context = port.certificate.context
        self._tls: Any = context.wrap_bio(port.incoming, port.outgoing, server_side=True)
        self._read_bytes = _RECORD_BYTES
        self._unread = b""  # Encrypted input for which the protocol's buffer had no room.
        self._may_have_more = False  # In `_unread`, or in the record that OpenSSL holds.
        self._is_paused = False
        self._shutdown_timer: asyncio.TimerHandle | None = None  # Set once we have closed.
        self.set_protocol(protocol)

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        is_buffered = isinstance(protocol, asyncio.BufferedProtocol)
        self._protocol = protocol
        self._reader = protocol if is_buffered else _Unbuffered(protocol, self._port.buffer)

    def connection_made(self, transport: Any) -> None:
        self._socket = transport
        self._protocol.connection_made(self)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "sslcontext":
            return self._tls.context
        return self._socket.get_extra_info(name, default)

    # Reading.

    def get_buffer(self, sizehint: int) -> memoryview:
        # Read about as much as the protocol last asked for, so that the rest waits in the kernel.
        return self._port.buffer[: self._read_bytes]

    def buffer_updated(self, nbytes: int) -> None:
        self._decrypt(self._port.buffer[:nbytes])

    def _decrypt(self, data: bytes | memoryview) -> None:
        """Fill the protocol's buffer, again and again, until the data runs out or it pauses."""
        incoming = self._port.incoming
        while self._shutdown_timer is None:
            buffer = self._reader.get_buffer(-1)
            room, filled, has_ended = len(buffer), 0, False
            self._read_bytes = room if room > _RECORD_BYTES else _RECORD_BYTES
            try:
                incoming.write(data)
                count = filled = self._tls.read(room, buffer)
                # Each call reads one record. Asking `pending` is cheaper than an exception.
                while count and filled < room and incoming.pending:
                    count = self._tls.read(room - filled, buffer[filled:])
                    filled += count
                has_ended = not count  # The peer's close_notify.
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError:
                has_ended = True
            finally:
                data = self._unread = incoming.read()
                if self._port.outgoing.pending:
                    self._send_handshake_or_alert()
            del buffer  # The protocol may want to resize it.
            self._may_have_more = filled == room
            if filled:
                self._reader.buffer_updated(filled)
            if has_ended:
                self.eof_received()
            if not self._may_have_more or self._is_paused or self._socket.is_closing():
                return

    def _send_handshake_or_alert(self) -> None:
        self._send_encrypted()
        # A peer could provoke warnings without end, and never read them.
        if self._socket.get_write_buffer_size() > self._socket.get_write_buffer_limits()[1]:
            self.abort()

    def pause_reading(self) -> None:
        if not self.is_closing():
            self._is_paused = True
            self._socket.pause_reading()

    def resume_reading(self) -> None:
        if self._is_paused and not self.is_closing():
            self._is_paused = False
            if self._may_have_more:
                asyncio.get_running_loop().call_soon(self._catch_up)
            else:
                self._socket.resume_reading()

    def _catch_up(self) -> None:
        """Pass on what was read before the pause. Only then is the socket read again."""
        if self._is_paused or self.is_closing():
            return
        try:
            self._decrypt(self._unread)
        except Exception:
            self.abort()  # As the event loop does when a protocol fails in a read.
            raise
        if not self._is_paused and not self.is_closing():
            self._socket.resume_reading()

    # Writing.

    def write(self, data: Any) -> None:
        if self._shutdown_timer is not None:
            return
        try:
            self._tls.write(data)  # A `MemoryBIO` takes all of it.
        except ssl.SSLError:
            self.abort()
        finally:
            self._send_encrypted()

    def _send_encrypted(self) -> None:
        data = self._port.outgoing.read()
        if not self._socket.is_closing():
            self._socket.write(data)

    def get_write_buffer_size(self) -> int:
        return self._socket.get_write_buffer_size()

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    # Closing.

    def can_write_eof(self) -> bool:
        return False

    def is_closing(self) -> bool:
        return self._shutdown_timer is not None or self._socket.is_closing()

    def close(self) -> None:
        """Send close_notify, and discard input until the peer has closed too.

        Closing the socket with unread input would reset it, and the peer could lose our last data.
        """
        if self.is_closing():
            return
        self._shutdown_timer = asyncio.get_running_loop().call_later(SHUTDOWN_SECONDS, self.abort)
        try:
            with suppress(ssl.SSLError):  # It wants the peer's close_notify, or TLS has failed.
                self._tls.unwrap()
        finally:
            self._send_encrypted()
        if not self._socket.is_closing():
            self._socket.resume_reading()
            self._socket.write_eof()

    def eof_received(self) -> None:
        """Also called for a close_notify and for broken input. TLS is never left half open."""
        if not self.is_closing():
            self._protocol.eof_received()
            self.close()
        self._socket.close()

    def abort(self) -> None:
        self._socket.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._shutdown_timer:
            self._shutdown_timer.cancel()
        protocol = self._protocol
        self.set_protocol(_NO_PROTOCOL)  # This breaks a reference cycle.
        protocol.connection_lost(exc)
