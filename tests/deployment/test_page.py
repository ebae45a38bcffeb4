"""The operations page, and CORS, in real Chromium."""

import re

from playwright.async_api import expect

from tests.deployment.browser import has_risen, says
from tests.http.ops.test_throttling import TWO_LARGE_MESSAGES, begin_large_messages, overload
from tests.support.deployment import UNLIMITED
from tests.support.scenes import PATIENT, frozen_phone
from tests.support.servers import Redis
from tests.support.suspension import report, suspended_user
from tests.support.wire import API, Endpoint, eventually, new_id, open_link, pair, rest


async def test_an_sre_finds_the_stuck_user_with_nothing_loaded_from_outside(shared, page):
    deployment, requests, complaints = shared(**PATIENT), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    await page.goto(deployment.a.ops_url)
    await expect(page.locator("#state")).to_contain_text("serving")

    user, phone = await frozen_phone(deployment)
    rows = page.locator("#actors tbody tr")
    await expect(rows.first).to_contain_text(f"connection{user.id}{phone.id}")
    await expect(rows.first).to_have_class("stuck")

    await page.get_by_role("button", name="Processed").click()
    await expect(page.locator("[aria-sort]")).to_have_text("Processed")
    await expect(rows.first).not_to_contain_text(phone.id)
    processed = await page.locator("#actors td:nth-child(8)").all_text_contents()
    assert processed == sorted(processed, key=lambda text: -int(text.replace(",", "")))

    await page.get_by_label("User").fill(f" {user.id[:8].upper()}")
    await expect(rows).to_have_count(3)
    await page.get_by_label("Kind").select_option("directory")
    await expect(rows).to_have_text([re.compile(f"^directory{user.id}")])

    assert complaints == []
    assert all(url.startswith(f"{deployment.a.ops_url}/") for url in requests)

    await page.get_by_label("User").fill("<img src=x>")
    await expect(page.locator("#note")).to_contain_text("id must be the UUID")
    await expect(rows).to_have_count(0)


async def test_the_charts_follow_traffic(private, page):
    deployment = private(count=1)
    desktop = await Endpoint.join(deployment.a, deployment.login())
    await page.goto(deployment.a.ops_url)
    at_rest = ["0/s", "0/s", re.compile(r"\d ms"), "0", "0/s", "0/s", "0", "0 MiB", "0/s"]
    await expect(page.locator("output")).to_have_text(at_rest)

    await desktop.reaches(desktop)
    await eventually(lambda: has_risen(page, "throughput"))
    assert not await has_risen(page, "errors")
    await desktop.error(await desktop.send(new_id()))
    await eventually(lambda: has_risen(page, "errors"))
    await eventually(lambda: has_risen(page, "lag"))


async def test_an_instance_with_suspended_users_is_not_shown_as_well(private, own, redis, page):
    state = page.locator("#state")
    async with suspended_user(private, own, redis) as instance:
        await page.goto(instance.ops_url)
        await expect(state).to_have_text("suspended")
        await expect(state).not_to_have_class("serving")
        await expect(page.locator("#facts")).to_contain_text("suspended users: 1")
        await expect(page.locator("#suspended output")).to_have_text("1")
    await expect(state).to_contain_text("serving")
    await expect(page.locator("#suspended output")).to_have_text("0")


async def test_waits_for_credit_silent_links_and_gaps_are_shown(private, own, page):
    redis = own(Redis())
    deployment = private(redis=redis, count=1)
    deployment.add_instance()
    subscriber_of_b = max(int(client["id"]) for client in redis.client.client_list("pubsub"))
    desktop, phone = await pair(deployment, user := deployment.login())
    await page.goto(deployment.a.ops_url)
    await expect(page.locator("#credit output")).to_have_text("0/s")

    await desktop.reaches(phone)  # Opening a link does not count as a wait.
    await desktop.send(phone, {"pad": "x" * 100_000})  # More than a new link's credit.
    await phone.receive()
    await eventually(lambda: has_risen(page, "credit"))
    assert not await has_risen(page, "gaps")

    await open_link(deployment.a, user, phone)
    deployment.b.freeze()
    redis.client.client_kill_filter(_id=subscriber_of_b)
    await desktop.send(phone)
    await expect(page.locator("#facts")).to_contain_text("silent links: 1")
    await says(page, "warning", "^No answer from 1 other instance")
    deployment.b.thaw()
    await eventually(lambda: has_risen(page, "gaps"))
    counts = report(deployment.a)
    assert (counts["link_gaps"], counts["silent_links"]) == (1, 0) and counts["credit_waits"] >= 1


async def test_throttling_is_shown(private, page):
    settings = UNLIMITED | TWO_LARGE_MESSAGES | {"user_request_rate": 0.1, "log_level": "info"}
    deployment = private(count=1, **settings)
    await page.goto(deployment.a.ops_url)
    await expect(page.locator("#rest output")).to_have_text("0/s")

    user = deployment.login()
    for _ in range(2):
        await rest(deployment.a, user, "GET")
    await eventually(lambda: has_risen(page, "rest"))

    async with overload(deployment):
        await eventually(lambda: has_risen(page, "overload"))
        await says(page, "warning", "^Overloaded")

    await begin_large_messages(deployment, 3)
    await expect(page.locator("#facts")).to_contain_text("throttled by memory: ")
    await says(page, "warning", "^Read buffers are used up")
    await eventually(lambda: has_risen(page, "buffers"))


async def test_a_browser_lets_only_an_allowed_origin_use_the_api(shared, private, page):
    # Any page will do, and one server under two names is two origins.
    allowed = shared(**PATIENT).a.url
    deployment = private(count=1, allowed_origins=allowed)
    user = deployment.login()
    phone = await Endpoint.join(deployment.a, user)
    cookie = {"name": "monkeycode_ai_session", "value": user.cookie, "url": deployment.a.url}
    await page.context.add_cookies([cookie])
    rename = """url => fetch(url, {
        method: "PATCH", credentials: "include", body: '{"alias": "Mine"}',
        headers: {"Content-Type": "application/json"},
    }).then(response => response.json()).then(body => body.code, error => error.name)"""
    url = f"{deployment.a.url}{API}"

    await page.goto(f"{allowed}/healthz")
    assert await page.evaluate(rename, f"{url}/{phone.id}") == 0
    assert await page.evaluate(rename, f"{url}/{new_id()}") == 10002
    await page.goto(f"{allowed.replace('127.0.0.1', 'localhost')}/healthz")
    assert await page.evaluate(rename, f"{url}/{phone.id}") == "TypeError"
