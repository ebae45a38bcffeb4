"""`call` and `send` end within their timeout, with an exit code that is true."""

import asyncio
import select
import signal
import sys

import pytest

from tests.support.deployment import UNLIMITED, User
from tests.support.process import BRIDGE
from tests.support.proxy import Proxy
from tests.support.wire import Endpoint, eventually

# The client's other time limits are out of reach here, so only `--timeout` can end the command.
# SIGUSR1 moves the command's clock 100 s on.
WITHOUT_OTHER_LIMITS = """
import signal, socket, sys, threading, time
jumps, monotonic = [], time.monotonic
time.monotonic = lambda: monotonic() + sum(jumps)
signal.signal(signal.SIGUSR1, lambda *_: jumps.append(100))
from bridge.cli import main
from bridge.cli.shared import client_run
from bridge.client._internal import connection, websocket
websocket.OPEN_SECONDS = connection.WELCOME_SECONDS = client_run.CLOSE_TIMEOUT = 1000
socket.getaddrinfo = lambda *_: threading.Event().wait()
sys.exit(main())
"""


@pytest.fixture
def timed(scripted, start):
    def run(command, seconds, url=scripted.url):
        words = sys.executable, "-c", WITHOUT_OTHER_LIMITS, command, "peer", "note"
        return start(scripted, User.new(), *words, "--timeout", seconds, env={"BRIDGE_URL": url})

    return run


@pytest.mark.parametrize("command", ["call", "send"])
@pytest.mark.parametrize("stage", ["lookup", "upgrade", "throttled", "welcome"])
async def test_the_timeout_covers_connecting(scripted, timed, own, command, stage):
    proxy = own(Proxy(int(scripted.url.rpartition(":")[2])))
    scripted.terms = None
    scripted.refusals = [(429, {"Retry-After": "200"})] if stage == "throttled" else []
    if stage == "upgrade":
        proxy.black_hole()
    url = f"http://{'localhost' if stage == 'lookup' else '127.0.0.1'}:{proxy.port}"
    assert "within 0.3 s; nothing was sent" in (await timed(command, 0.3, url).ends(8)).err


async def welcome_and_fall_silent(line):
    """Returns once the command has written its message, which stays unread."""
    line.socket.transport.pause_reading()
    await line.welcome(interval_ms=1_000_000)
    unread = select.poll()
    unread.register(line.socket.transport.get_extra_info("socket"), select.POLLIN)
    await eventually(lambda: unread.poll(0))


@pytest.mark.parametrize("command", ["call", "send"])
async def test_the_timeout_covers_a_bridge_that_falls_silent(scripted, timed, command):
    scripted.terms = None
    program, line = timed(command, 100), await scripted.line()
    await welcome_and_fall_silent(line)
    program.process.send_signal(signal.SIGUSR1)
    assert "outcome_unknown" in (await program.ends(6)).err
    line.socket.transport.abort()


async def test_send_can_be_interrupted_while_it_waits_for_the_bridge(scripted, timed):
    scripted.terms = None
    program, line = timed("send", 1000), await scripted.line()
    await welcome_and_fall_silent(line)
    program.process.send_signal(signal.SIGINT)
    await program.ends(130)
    line.socket.transport.abort()


@pytest.fixture
def distant(private, redis, own):
    """Two instances whose Redis is 5 ms away."""
    proxy = own(Proxy(redis.port, delay=0.005))
    url = redis.url().replace(f":{redis.port}", f":{proxy.port}")
    return lambda **settings: private(redis_url=url, **settings)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
async def test_send_fails_when_the_targets_instance_is_gone(distant, start, fate):
    deployment = distant()
    user = deployment.login()
    target = await Endpoint.join(deployment.b, user)
    words = *BRIDGE, "send", target.id, "note"
    await start(deployment.a, user, *words).ends(0)
    deployment.b.process.send_signal(fate)
    # A link that was just in use publishes the event, and nobody can then say what became of it.
    first = start(deployment.a, user, *words)
    status = await asyncio.to_thread(first.process.wait, 30)
    assert {5: "target_unavailable", 6: "outcome_unknown"}[status] in (await first.ends(status)).err
    assert "target_unavailable" in (await start(deployment.a, user, *words).ends(5)).err


async def test_send_fails_when_the_target_on_another_instance_is_busy(distant, start, join):
    deployment = distant(**UNLIMITED, stall_timeout=600)
    user = deployment.login()
    target = await Endpoint.join(deployment.b, user)
    target.socket.transport.pause_reading()
    filler = await join(deployment.b, user, "filler")
    filler.on_refused((refusals := []).append)
    while not refusals:
        await filler.send(target.id, "fill", {"a": "x" * 50_000})
        await asyncio.sleep(0.001)
    big = '{"a": "%s"}' % ("x" * 100_000)
    program = start(deployment.a, user, *BRIDGE, "send", target.id, "note", big)
    while program.process.poll() is None:  # Keeps the queue full as the kernel's buffers grow.
        await filler.send(target.id, "fill", {"a": "x" * 50_000})
        await asyncio.sleep(0.005)
    assert "target_busy" in (await program.ends(5)).err
