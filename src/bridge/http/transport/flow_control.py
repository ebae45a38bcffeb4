"""When a socket is read, and how much unsent data the kernel holds for it."""

import asyncio
import fcntl
import socket
import struct
import termios
from contextlib import suppress

from bridge.actors.connection.valve import READ_BYTES
from bridge.settings import KIB

# Large frames are little work for their size, so a socket that sends them is read in large pieces.
LARGE_FRAME, LARGE_READ = 1 * KIB, 128 * KIB
# Only a flood fits more frames than this into one read.
FLOOD_FRAMES = 512
FLOOD_PAUSE_PER_FRAME = 10e-6
# The kernel takes no more unsent data than this. The rest stays in our send queue, where it is
# counted and bounded, and where a snapshot or an error can go ahead of it.
KERNEL_BACKLOG = 256 * KIB


class FlowControl(asyncio.BufferedProtocol):
    """A base class, because a separate object would add a call to every read."""

    __slots__ = ("is_paused", "_transport", "_sends_large_frames", "_is_flooding")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._sends_large_frames = False
        self.is_paused = self._is_flooding = False
        with suppress(OSError):
            raw = transport.get_extra_info("socket")
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, KERNEL_BACKLOG)

    def _adapt_to_read(self, size: int, frames: int) -> None:
        """Choose the size of the next read, and stop reading briefly from a socket that floods."""
        if size >= READ_BYTES // 2:
            self._sends_large_frames = size > LARGE_FRAME * frames
        if frames > FLOOD_FRAMES and not self._is_flooding:
            self._set_reading(self.is_paused, is_flooding=True)
            asyncio.get_running_loop().call_later(
                frames * FLOOD_PAUSE_PER_FRAME, lambda: self._set_reading(self.is_paused, False)
            )

    def _set_reading(self, is_paused: bool, is_flooding: bool) -> None:
        self.is_paused, self._is_flooding = is_paused, is_flooding
        if self._transport.is_closing():
            return
        if is_paused or is_flooding:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    def _unsent_bytes(self) -> int:
        if self._transport.is_closing():
            return 0
        unsent = self._transport.get_write_buffer_size()
        with suppress(OSError, ValueError):  # Only Linux reports what its own buffer holds.
            descriptor = self._transport.get_extra_info("socket").fileno()
            unsent += struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, b"\0" * 4))[0]
        return unsent
