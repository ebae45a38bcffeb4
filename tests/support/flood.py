"""Open-loop load from many users, cheap enough to outrun the bridge from one Python process."""

import re
import select
import socket
import time
from contextlib import suppress

from tests.support import raw

MARK = "`"  # Each payload holds one.
_PING = re.compile(rb"\x89[\x03-\x20](\d+\.[0-9a-f]+)")
_WRITE_BYTES = 1 << 18


class Sender:
    def __init__(self, link, frame):
        self.link, self.size = link, len(frame)
        self.frames = memoryview(frame * (2 + _WRITE_BYTES // len(frame)))
        self.written = 0  # Bytes.
        self.pong = b""  # It waits for the end of the current frame.

    def write_up_to(self, count):
        with suppress(BlockingIOError):
            if self.pong and not self.written % self.size:
                self.pong = self.pong[self.link.send(self.pong) :]
            start = self.written % self.size
            due = -start % self.size if self.pong else count * self.size - self.written
            if due > 0:
                self.written += self.link.send(self.frames[start : start + min(due, _WRITE_BYTES)])


class Flood:
    """Each sender is due `rate` messages a second. What TCP holds back is sent later."""

    def __init__(self):
        self.senders = {}
        self.delivered = self.errors = self.closed = 0
        self._links, self._poll = {}, select.epoll()
        self._buffer = bytearray(1 << 18)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for link in self._links.values():
            link.close()

    def add(self, sender, target, frame):
        """Takes two joined sockets, and the frame that the first sends to the second."""
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, max(1 << 15, len(frame)))
        self.senders[sender.fileno()] = Sender(sender, frame)
        for link in sender, target:
            link.setblocking(False)
            self._links[link.fileno()] = link
            self._poll.register(link, select.EPOLLIN)
        self.read()

    @property
    def sent(self):
        return sum(sender.written // sender.size for sender in self.senders.values())

    def offer(self, rate, seconds, each_pass=lambda: None):
        before = [(sender, -(-sender.written // sender.size)) for sender in self.senders.values()]
        started = time.monotonic()
        while time.monotonic() < started + seconds:
            for n, (sender, count) in enumerate(before):
                if n % 100 == 0:
                    self.read()
                    each_pass()
                    due = (time.monotonic() - started) * rate
                with suppress(ConnectionError):
                    sender.write_up_to(count + int(due + n / len(before)))

    def drain(self, seconds):
        """Finish the frames that were begun, and read until all are accounted for."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            unfinished = [each for each in self.senders.values() if each.written % each.size]
            for sender in self.senders.values():
                with suppress(ConnectionError):
                    sender.write_up_to(-(-sender.written // sender.size))
            if not unfinished and self.delivered + self.errors >= self.sent:
                return True
            for _ in range(20):
                self.read(0.001)
        return False

    def read(self, timeout=0):
        buffer, mark = self._buffer, ord(MARK)
        for descriptor, _ in self._poll.poll(timeout, 500):
            link, size = self._links[descriptor], 0
            with suppress(ConnectionError):
                size = link.recv_into(buffer)
            sender = self.senders.get(descriptor)
            if not size or (size < 200 and b"\x88\x02" in buffer[:size]):
                self.closed += 1
                self._poll.unregister(link)
            elif sender:
                self.errors += buffer.count(b'"reply_to"', 0, size)
            else:
                at = buffer.find(mark, 0, size)
                if size < 1 << 16 and at >= 0:
                    self.delivered += buffer.count(mark, at, size)
                while size >= 1 << 16 and at >= 0:  # `find` skips large payloads much faster.
                    self.delivered += 1
                    at = buffer.find(mark, at + 1, size)
            at = buffer.find(0x89, 0, size)
            for payload in _PING.findall(buffer, at, size)[-1:] if at >= 0 else ():
                pong = raw.frame(bytes(payload), raw.PONG)
                if sender:
                    sender.pong += pong
                    sender.write_up_to(0)
                else:
                    with suppress(OSError):
                        link.send(pong)
