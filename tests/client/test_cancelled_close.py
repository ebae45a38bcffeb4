"""Ctrl-C ends a close at whatever moment it comes, however long that close was willing to wait."""

import asyncio

import pytest

from tests.support.wire import PATIENCE


@pytest.mark.parametrize("loop_turns", range(1, 10))
async def test_a_cancelled_close_does_not_wait_for_a_silent_bridge(wired, monkeypatch, loop_turns):
    monkeypatch.setattr("bridge.client.agent.CLOSE_TIMEOUT", 0.05)
    agent, line = wired
    line.socket.transport.pause_reading()
    closing = asyncio.create_task(agent.close(1000))
    for _ in range(loop_turns):
        await asyncio.sleep(0)
    closing.cancel()
    try:
        await asyncio.wait([closing], timeout=PATIENCE)
        assert closing.cancelled()
        assert not await asyncio.wait_for(agent.close(), PATIENCE)
    finally:
        line.socket.transport.abort()
