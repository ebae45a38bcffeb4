"""The operations page says what is wrong, and stops saying so when it is over."""

import asyncio
import os
import re
import signal

from playwright.async_api import expect

from bridge.server.process import raise_file_limit
from tests.deployment.browser import lines_of, says
from tests.support.deployment import UNLIMITED, User
from tests.support.process import run_bridge
from tests.support.raw import BINARY, RawClient, frame
from tests.support.scenes import frozen_phone
from tests.support.servers import Postgres, free_port
from tests.support.wire import Endpoint, eventually, new_id, upgrade


def row(page, table, text):
    return page.locator(f"#{table} tbody tr", has_text=text)


async def test_each_kind_of_trouble_is_named_and_the_verdict_clears(private, own, page):
    postgres = own(Postgres())
    deployment = private(postgres=postgres, count=1, max_connections=3, **UNLIMITED)
    instance, user, state = deployment.a, deployment.login(), page.locator("#state")
    await page.goto(instance.ops_url)
    await expect(state).to_have_class("serving")

    # One mistake is named, and leaves the instance green.
    await (await Endpoint.greet(instance, user, profile={"platform": "<img src=x>"})).ending()
    await says(page, "notice", "^1 hello refused with 1008 .*profile.platform must be")
    await expect(state).to_have_class("serving")

    for _ in range(3):
        assert (await upgrade(instance, User.new())).status_code == 401
        (client := await RawClient.join(instance, user)).write(frame(b"x", BINARY))
        assert await client.close_code() == 1003
        client.transport.abort()
    await expect(state).to_have_text("serving with warnings")
    await says(page, "warning", "^3 upgrades refused with 401 .*the login session has ended")
    await says(page, "warning", "^3 connections closed with 1003 .*binary frame")

    endpoints = [await Endpoint.join(instance, user) for _ in range(3)]
    await endpoints[0].error(await endpoints[0].send(client.id))
    await endpoints[0].send_frame("not JSON")
    assert (await upgrade(instance, user)).status_code == 503
    for name, total in {
        "Message: target_offline": "1",
        "Message: invalid_message": "1",
        "Upgrade refused: 503": "1",
    }.items():
        rate = re.compile(r"^(?!0/s)[\d.]+/s$")
        await expect(row(page, "rates", name).locator("td")).to_have_text([name, rate, total])
    await expect(row(page, "rates", "Close: 1003 binary frame")).to_contain_text("/s3")
    await expect(state).to_have_text("degraded")
    await says(page, "problem", "^The instance is full, at 3 connections")
    for endpoint in endpoints:
        await endpoint.socket.close()
    await expect(state).to_contain_text("serving")

    # With no connection and no hello, nothing but the probe calls PostgreSQL.
    await asyncio.to_thread(postgres.stop)
    await says(page, "problem", "^Hellos and REST calls cannot be served. PostgreSQL")
    top = run_bridge("top", instance.ops_url).stdout
    assert "  degraded  " in top and "problem: Hellos and REST calls cannot be served. Post" in top
    await asyncio.to_thread(postgres.start)
    await expect(state).to_have_text("serving", timeout=45_000)
    await expect(page.locator("#findings li")).to_have_count(0)

    await page.reload()
    await expect(row(page, "incidents", "Closed with 1003")).to_contain_text(client.id)
    await expect(row(page, "incidents", "the endpoint closed it")).to_have_count(0)


async def test_an_outage_greys_the_figures_and_leaves_a_gap_in_the_charts(private, page):
    deployment = private(count=1, ops_port=free_port())
    await page.goto(deployment.a.ops_url)
    delivered = page.locator("#throughput output")

    async def is_shown_as_old():
        await expect(page.locator("#state")).to_have_text("not answering")
        await says(page, "problem", r"^The last answer came \d+ s ago")
        await expect(page.locator("output")).to_have_text(["–"] * 9)
        await expect(page.locator("main")).to_have_css("filter", "grayscale(1)")

    async def has_lines(count):
        await expect(delivered).to_have_text("0/s")
        await expect(page.locator("main")).to_have_css("filter", "none")
        assert len(await lines_of(page, "throughput")) >= count

    await has_lines(1)
    deployment.a.process.send_signal(signal.SIGSTOP)  # Its counters outlast this outage.
    await is_shown_as_old()
    deployment.a.process.send_signal(signal.SIGCONT)
    await has_lines(2)
    deployment.a.kill()
    await is_shown_as_old()
    await asyncio.to_thread(deployment.add_instance)
    await has_lines(3)


async def test_workers_with_thousands_of_connections(private, page):
    raise_file_limit()
    settings = UNLIMITED | {"stall_timeout": 8, "heartbeat_interval": 600, "lease_ttl": 900}
    deployment = private(count=1, workers=2, log_level="info", **settings)
    instance, state = deployment.a, page.locator("#state")
    _, phone = await frozen_phone(deployment)
    for _ in range(200):
        user = deployment.login()
        clients = await asyncio.gather(*(RawClient.join(instance, user) for _ in range(10)))
    await page.goto(instance.ops_url)
    await expect(page.locator("#facts")).to_contain_text("connections: 2,001 of")
    await expect(page.locator("#actors tbody tr")).to_have_count(50)
    await expect(page.get_by_role("columnheader", name="Worker")).to_be_visible()

    # Both workers' refusals make one incident, which hides no other.
    await asyncio.gather(*(upgrade(instance, User.new()) for _ in range(300)))
    await expect(row(page, "incidents", "with 401").locator("td").last).to_have_text("300")
    await expect(state).to_have_text("serving with warnings")
    await expect(row(page, "incidents", "the endpoint stopped reading")).to_contain_text(phone.id)

    await page.get_by_label("User or machine").fill(clients[0].id)
    await expect(page.locator("#actors tbody tr")).to_have_text([re.compile(user.id)])
    await page.get_by_label("User or machine").fill("")
    await page.get_by_label("Kind").select_option("router")
    workers = page.locator("#actors td:last-child")

    async def both_are_shown():
        return set(await workers.all_text_contents()) == {"1", "2"}

    await eventually(both_are_shown)
    os.kill(pid := instance.records("worker.started", worker=2)[0]["pid"], signal.SIGSTOP)
    await says(page, "problem", "not answering: worker 2")
    await expect(state).to_have_text("degraded")
    os.kill(pid, signal.SIGKILL)
    await expect(row(page, "incidents", "worker 2 was ended by signal 9")).to_be_visible()
    await expect(state).to_contain_text("serving")
    await page.get_by_label("User or machine").fill(new_id())
    await expect(page.locator("#note")).to_have_text("0 of 0 actors")
