import pytest

from tests.deployment.browser import open_page


@pytest.fixture
async def page():
    async with open_page() as opened:
        yield opened
