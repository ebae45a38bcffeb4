"""A loopback TCP proxy that can cut, delay and black-hole links. It runs in a thread of its own."""

import asyncio
import socket
import threading
from contextlib import suppress

from tests.support.servers import free_port

_WINDOW_CHUNKS = 4  # In flight on a delayed link, which so has a bandwidth too.


class Link:
    def __init__(self, writers):
        self.writers = writers
        self.is_subscriber = False
        self.is_mute = False  # Replies are thrown away.
        self.is_cut_after_reply = False
        self.flowing = asyncio.Event()

    def cut(self):
        self.flowing.set()
        for writer in self.writers:
            writer.transport.abort()


def every_link(_link):
    return True


def subscribers(link):
    return link.is_subscriber


class Proxy:
    def __init__(self, target_port, delay=0.0, rate=None):
        """`delay`, and `rate` in bytes a second over all links, apply in each direction."""
        self.rate, self._busy_until = rate, [0.0, 0.0]
        self.target_port, self.delay, self.port = target_port, delay, free_port()
        self.subscriptions = 0
        self.lost_replies = 0
        self.links = set()
        self._is_refusing = self._is_swallowing = False
        self._trap = None
        self._started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        self._started.wait()
        return self

    def __exit__(self, *_):
        self.refuse()
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def cut(self, which=every_link):
        self._on_links(which, Link.cut)

    def refuse(self):
        """Cut every link, and each new one at once."""
        self._is_refusing = True
        self.cut()

    def black_hole(self, which=every_link):
        """Pass nothing and close nothing. What was sent meanwhile arrives on `heal`, as in TCP."""
        self._is_swallowing = which is every_link
        self._on_links(which, lambda link: link.flowing.clear())

    def lose_reply_to(self, needle, *, then_cut):
        """Pass on the next request that holds `needle`, but no reply from then on."""
        self._trap = needle, then_cut

    def heal(self):
        self._is_refusing = self._is_swallowing = False
        self._trap = None
        self._on_links(every_link, lambda link: link.flowing.set())

    def _on_links(self, which, action):
        async def act():
            for link in list(filter(which, self.links)):
                action(link)

        asyncio.run_coroutine_threadsafe(act(), self._loop).result()

    async def _serve(self):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._relay, "127.0.0.1", self.port)
        self._started.set()
        await self._stopping.wait()
        server.close()

    async def _relay(self, client_reader, client_writer):
        link = Link([client_writer])
        if not self._is_swallowing:
            link.flowing.set()
        self.links.add(link)
        with suppress(OSError, asyncio.CancelledError):
            if not self._is_refusing:
                reader, writer = await asyncio.open_connection("127.0.0.1", self.target_port)
                writer.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_RCVBUF, 65536
                )
                link.writers.append(writer)
                await asyncio.gather(
                    self._pump(link, client_reader, writer, is_request=True),
                    self._pump(link, reader, client_writer, is_request=False),
                )
        self.links.discard(link)
        link.cut()

    async def _pump(self, link, reader, writer, is_request):
        in_flight = asyncio.Queue(_WINDOW_CHUNKS)

        async def take_in():
            data = True
            while data:
                data = await reader.read(65536)
                if is_request:
                    self._inspect(link, data)
                await in_flight.put((self._loop.time() + self.delay, data))

        async def pass_on():
            while True:
                due, data = await in_flight.get()
                await asyncio.sleep(due - self._loop.time())
                if self.rate:
                    start = max(self._loop.time() - 0.005, self._busy_until[is_request])
                    self._busy_until[is_request] = end = start + len(data) / self.rate
                    await asyncio.sleep(end - self._loop.time())
                await link.flowing.wait()
                if writer.is_closing():
                    raise ConnectionResetError
                if not data:
                    return writer.write_eof()
                if is_request or not link.is_mute:
                    writer.write(data)
                    await writer.drain()
                elif link.is_cut_after_reply:  # Only a reply shows that the server has acted.
                    self._loop.call_later(0.1, link.cut)

        tasks = [asyncio.create_task(take_in()), asyncio.create_task(pass_on())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _inspect(self, link, data):
        if b"\r\nSUBSCRIBE\r\n" in data:
            link.is_subscriber = True
            self.subscriptions += 1
        if self._trap and self._trap[0] in data:
            (_, link.is_cut_after_reply), self._trap = self._trap, None
            link.is_mute = True
            self.lost_replies += 1
