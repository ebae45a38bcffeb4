"""Real Chromium, and ways to read the operations page in it."""

import re
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from tests.support.servers import program
from tests.support.wire import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)


@asynccontextmanager
async def open_page():
    async with async_playwright() as playwright:
        path = program("chromium", "chromium-browser", "google-chrome")
        browser = await playwright.chromium.launch(executable_path=path)
        yield await browser.new_page()
        await browser.close()


async def lines_of(page, chart):
    """Each unbroken line of a chart, as its points."""
    path = await page.locator(f"#{chart} path").get_attribute("d") or ""
    return [
        [tuple(map(float, point.split(","))) for point in line.split("L")]
        for line in path.split("M")[1:]
    ]


async def has_risen(page, chart):
    return len({y for line in await lines_of(page, chart) for _, y in line}) > 1


async def says(page, level, pattern):
    finding = page.locator(f"#findings .{level}", has_text=re.compile(pattern))
    await expect(finding.first).to_be_visible()
