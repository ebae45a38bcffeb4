"""examples/handoff.py, with the desktop on one instance and the phone on the other."""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from bridge.client import RemoteError
from examples import handoff
from tests.support.wire import eventually

PARROT = sys.executable, "-uc", "print('ready')\nwhile True: print(input())"


class Tunnel:
    """A phone's network: it can swallow what comes from the bridge, and then drop."""

    def __init__(self, port):
        self._port, self._writers, self.is_swallowing, self.swallowed = port, [], False, 0

    async def serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += writer, far_writer
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer, True))

    async def _copy(self, reader, writer, is_lossy=False):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                if is_lossy and self.is_swallowing:
                    self.swallowed += len(data)
                else:
                    writer.write(data)
        writer.close()

    def drop(self):
        self.is_swallowing = False
        while self._writers:
            self._writers.pop().transport.abort()


class Screen(list):
    async def follow(self, agent):
        async for entry in handoff.follow(agent, "desktop"):
            self.append(entry)

    @property
    def text(self):
        return "".join(entry.get("output", "") for entry in self)


async def test_a_phone_attaches_midway_and_resumes_without_a_gap_or_a_repeat(cluster, join, enter):
    user, screen, tunnel = cluster.login(), Screen(), Tunnel(cluster.b.port)
    agent = await join(cluster.a, user, "desktop")
    task = asyncio.create_task(handoff.Desktop(agent).run(PARROT))

    async def type_at_desktop(text):
        with suppress(RemoteError):
            return await agent.request("desktop", "task.input", {"text": text}) == {}

    await eventually(lambda: type_at_desktop("before"))
    server = await enter(await asyncio.start_server(tunnel.serve, "127.0.0.1", 0))
    url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    mobile = await join(cluster.b, user, "phone", url=url)
    following = asyncio.create_task(screen.follow(mobile))
    await mobile.request("desktop", "task.input", {"text": "live"})
    await eventually(lambda: screen.text == "ready\nbefore\nlive\n")

    tunnel.is_swallowing = True
    await type_at_desktop("lost on the way")
    await eventually(lambda: tunnel.swallowed)
    tunnel.drop()
    await type_at_desktop("while away")
    await mobile.wait_for(lambda: mobile.connections == 2)
    await mobile.request("desktop", "task.input", {"text": "back"})
    await eventually(lambda: screen.text.endswith("back\n"))
    await mobile.request("desktop", "task.cancel")
    await asyncio.gather(task, following)

    assert screen.text == "ready\nbefore\nlive\nlost on the way\nwhile away\nback\n"
    assert screen[-1]["ending"] == "cancelled"
    with pytest.raises(RemoteError, match="not_running"):
        await mobile.request("desktop", "task.input", {"text": "too late"})


@pytest.mark.parametrize(
    ("command", "error"),
    [(["sh", "-c", "exit 3"], "exit status 3"), (["/no/such"], "No such file or directory")],
)
async def test_a_phone_that_comes_after_a_failure_hears_of_it(cluster, join, command, error):
    user, screen = cluster.login(), Screen()
    await handoff.Desktop(await join(cluster.a, user, "desktop")).run(command)
    await screen.follow(phone := await join(cluster.b, user, "phone"))
    assert [entry["ending"] for entry in screen] == [error]
    with pytest.raises(RemoteError, match="unknown_task"):  # As after the desktop has restarted.
        await anext(phone.stream("desktop", "task.follow", {"task": "earlier", "after": 1}))


async def test_the_two_programs(cluster, start):
    user, script = cluster.login(), (sys.executable, handoff.__file__)
    countdown = sys.executable, Path(handoff.__file__).with_name("countdown.py")
    await start(cluster.a, user, *script, "desktop", "--", *countdown).shows("Running")
    phone = start(cluster.b, user, *script, "phone", "desktop")
    await phone.shows("from what?")
    phone.type(b"600\r\n")
    await phone.shows("600\n")
    phone.type(b"/cancel\n")
    await phone.ends()
    assert phone.out.startswith("Count down")
    assert phone.out.endswith("[cancelled]\n")
