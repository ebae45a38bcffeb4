"""A short randomised run."""

import pytest

from tests.chaos.run import run
from tests.chaos.world import FAULTS


@pytest.mark.timeout(300)
async def test_every_fault_once_breaks_no_promise():
    history = await run(1, FAULTS)
    assert history.violations() == []
    summary = history.summary()
    assert summary["delivered"] > 1000 and {1012, 4001} <= summary["closes"].keys()
