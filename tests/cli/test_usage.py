"""A mistake on the command line is named, and no value is repeated."""

import shlex

import pytest

from tests.support.process import run_bridge

URL = "redis://:hunter@127.0.0.1:1"
MISTAKES = {
    "serve --database-url postgresql://bridge:first hunter@127.0.0.1:1/db": "put quotes around",
    f"migrate --redis-url {URL}": "unrecognized arguments: --redis-url ...",
    f"migrate --redis-url={URL}": "unrecognized arguments: --redis-url",
    f"--redis-url {URL} serve": "flags go after the command",
    "--cookie hunter listen": "invalid choice (choose from",
    f"serve --r={URL}": "ambiguous option: --r could match --redis-url",
    "check '--r=a\nhunter could match hunter'": "ambiguous option: --r could match --redis-url",
    "listen --cookie hunter": "--cookie",
    "listen -phunter 'a --hunter b'": "unrecognized arguments",
    "listen --json=hunter": "--json: ignored explicit argument",
    "call pc note {text: hunter}": "put quotes around",
    "send pc note --timeout hunter": "--timeout: invalid seconds value",
    "top --interval hunter": "--interval: invalid float value",
    "top --sort hunter": "--sort",
    "dev --port hunter": "--port",
    "endpoints --cookie hunter list": "ACTION: invalid choice (choose from",
    "endpoints rename pc my hunter": "put quotes around",
    "endpoints show pc --json=hunter": "--json: ignored explicit argument",
    "endpoints show": "required: TARGET",
}


@pytest.mark.parametrize(("line", "cause"), MISTAKES.items())
def test_a_usage_error_names_the_cause_and_no_value(line, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    done = run_bridge(*shlex.split(line))
    assert done.returncode == 2 and cause in done.stderr.splitlines()[-1]
    assert "hunter" not in done.stdout + done.stderr
