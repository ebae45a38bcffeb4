"""Filtering, sharing a view and copying an id on the operations page, and its narrow layout."""

import re

from playwright.async_api import expect

from tests.support.scenes import PATIENT, frozen_phone
from tests.support.wire import Endpoint


async def test_the_url_keeps_the_view_and_a_bad_filter_stops_nothing_else(private, page):
    deployment = private(count=1)
    user = deployment.login()
    phone, _ = [await Endpoint.join(deployment.a, user) for _ in range(2)]
    rows, search = page.locator("#actors tbody tr"), page.get_by_label("User or machine")
    await page.goto(deployment.a.ops_url)
    await search.fill(phone.id[:13].upper())
    await page.get_by_label("Kind").select_option("connection")
    await page.get_by_role("button", name="High water").click()
    shared_url = await page.evaluate("location.href")  # `page.url` follows a moment later.
    await page.goto("about:blank")
    await page.goto(shared_url)
    await expect(rows).to_have_text([re.compile(f"^connection{user.id}{phone.id}")])
    await expect(search).to_have_value(phone.id[:13].upper())
    await expect(page.get_by_label("Kind")).to_have_value("connection")
    await expect(page.locator("[aria-sort]")).to_have_text("High water")

    await page.goto(f"{deployment.a.ops_url}/?id=alice<img src=x>&sort=<b>&kind=<b>")
    await expect(page.locator("#note")).to_contain_text("not a name")
    await expect(search).to_have_value("alice<img src=x>")
    await Endpoint.join(deployment.a, user)
    await expect(page.locator("#facts")).to_contain_text("connections: 3 of")
    await expect(page.locator("#state")).to_have_text("serving")
    await expect(page.locator("img, b")).to_have_count(0)


async def test_an_id_is_copied_by_keyboard_after_its_row_has_moved_and_gone(shared, page):
    deployment = shared(**PATIENT)
    user = deployment.login()
    desktop, phone = [await Endpoint.join(deployment.a, user) for _ in range(2)]
    rows = page.locator("#actors tbody tr")

    async def comes_first(endpoint, messages):
        for _ in range(messages):
            await endpoint.reaches(endpoint)
        await expect(rows.first).to_contain_text(endpoint.id)

    await page.goto(f"{deployment.a.ops_url}/?id={user.id}&kind=connection&sort=processed")
    await comes_first(phone, 10)
    await page.get_by_role("button", name="Refused").focus()
    for _ in range(2):  # The user, and then the machine.
        await page.keyboard.press("Tab")
    await comes_first(desktop, 30)
    assert await page.evaluate("getSelection().toString().trim()") == phone.id
    await comes_first(phone, 60)
    await phone.socket.close()
    await expect(rows.last).to_have_class("gone")

    await page.keyboard.press("ControlOrMeta+c")
    await (search := page.get_by_label("User or machine")).clear()
    await search.press("ControlOrMeta+v")
    await expect(search).to_have_value(phone.id)
    await expect(rows).to_have_count(0)


async def test_a_phone_shows_an_id_with_its_age_and_the_verdict(shared, page):
    deployment = shared(**PATIENT)
    _, phone = await frozen_phone(deployment)
    await page.set_viewport_size({"width": 390, "height": 700})
    await page.goto(f"{deployment.a.ops_url}/?id={phone.id}")
    row = page.locator("#actors .stuck")
    await row.evaluate("row => row.scrollIntoView({block: 'center'})")
    for part in row.get_by_text(phone.id), row.locator("[data-label=oldest]"):
        await expect(part).to_be_in_viewport(ratio=0.99)
    await expect(page.locator("#state")).to_be_in_viewport()
    for width in 390, 700, 1024, 1210:
        await page.set_viewport_size({"width": width, "height": 700})
        assert await page.evaluate("document.documentElement.scrollWidth") <= width
