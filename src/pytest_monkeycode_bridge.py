"""The pytest plugin, which provides the `bridge` fixture.

pytest loads this in every project of the environment. So it lies outside the `bridge` package,
whose name a project may use for its own code, and imports that only for a test that asks.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from bridge.testing import Bridge


@pytest.fixture
def bridge() -> "Iterator[Bridge]":
    """A running bridge for this test alone, with login(), logout(), agent() and drop()."""
    from bridge.testing import Bridge

    with Bridge() as running:
        yield running
