"""A short randomised run, and proof that its checks can fail."""

import pytest

from tests.chaos.run import run
from tests.chaos.world import FAULTS
from tests.support.sabotage import COMMAND


@pytest.mark.timeout(240)
async def test_every_fault_once_breaks_no_promise():
    history = await run(1, FAULTS)
    assert history.violations() == []
    summary = history.summary()
    assert summary["delivered"] > 1000 and {1012, 1013, 4001} <= summary["closes"].keys()


@pytest.mark.parametrize(
    ("bug", "faults", "symptom"),
    [
        ("old-connection-kept", ["no_fault"] * 2, "was ousted"),
        ("retried-publish", ["publish_reply_lost"] * 3, "arrived 2 times"),
    ],
)
async def test_a_planted_bug_is_caught(bug, faults, symptom, request):
    history = await run(2, faults, command=(*COMMAND, bug), cwd=request.config.rootpath)
    assert any(symptom in violation for violation in history.violations())
