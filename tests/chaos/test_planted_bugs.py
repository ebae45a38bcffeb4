"""Proof that the checks of the randomised run can fail."""

import pytest

from tests.chaos.run import run
from tests.support.deployment import DEFAULT_TIMING
from tests.support.sabotage import COMMAND


@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    ("bug", "faults", "symptom"),
    [
        ("old-connection-kept", ["no_fault"] * 2, "was superseded"),
        ("retried-publish", ["subscriber_pauses"] * 3, "arrived 2 times"),
        ("untrue-error", ["subscriber_pauses"] * 3, "though an error named it"),
    ],
)
async def test_a_planted_bug_is_caught(bug, faults, symptom, request):
    planted = {"command": (*COMMAND, bug), "cwd": request.config.rootpath}
    for seed in range(2, 8):  # Whether a run meets the bug also depends on timing.
        history = await run(seed, faults, **planted, **DEFAULT_TIMING)
        if any(symptom in violation for violation in history.violations()):
            return
    pytest.fail("the bug went unnoticed")
