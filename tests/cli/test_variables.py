"""Settings from `BRIDGE_*_FILE`, and warnings of unknown variables."""

import json

import pytest

from bridge.variables import BadVariable, read_variable
from tests.support.process import run_bridge
from tests.support.servers import PASSWORD
from tests.support.wire import Endpoint

URL = f"redis://:{PASSWORD}é@127.0.0.1:1"


@pytest.fixture
def secret(tmp_path, monkeypatch):
    monkeypatch.delenv("BRIDGE_REDIS_URL", raising=False)
    monkeypatch.setenv("BRIDGE_REDIS_URL_FILE", str(tmp_path / "secret"))
    return tmp_path / "secret"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_come_from_any_editor(secret, encoding):
    for end in "", "\n", "\r\n", " \r\n\r\n":
        secret.write_bytes((URL + end).encode(encoding))
        assert read_variable("BRIDGE_REDIS_URL") == URL


@pytest.mark.parametrize(
    ("cause", "spoil"),
    [
        ("No such file", lambda file: None),
        ("Is a directory", lambda file: file.mkdir()),
        ("is empty", lambda file: file.write_text("\n")),
        ("on one line", lambda file: file.write_text(f"{URL}\n{URL}")),
        ("not UTF-8", lambda file: file.write_text(URL, "latin-1")),
        ("larger than 64 KiB", lambda file: file.write_text(URL * 9999)),
    ],
)
def test_an_unusable_file_is_named_and_not_shown(secret, cause, spoil):
    spoil(secret)
    with pytest.raises(BadVariable, match=f"^BRIDGE_REDIS_URL_FILE .*{cause}") as raised:
        read_variable("BRIDGE_REDIS_URL")
    assert str(secret) in str(raised.value) and PASSWORD not in str(raised.value)


@pytest.mark.parametrize("command", ["serve", "check", "migrate", "admin instances", "top --all"])
def test_every_command_refuses_a_secret_in_place_of_its_path_without_showing_it(command):
    done = run_bridge(*command.split(), redis_url_file=URL, database_url_file=URL)
    assert done.returncode == 2
    assert "_URL_FILE names a file that cannot be read" in done.stderr
    assert PASSWORD not in done.stdout + done.stderr


def test_both_forms_or_a_bad_value_are_refused_unless_a_flag_wins(secret):
    secret.write_text(PASSWORD)
    both = {"redis_url": URL, "redis_url_file": secret}
    for flags, settings, message in [
        ([], both, "BRIDGE_REDIS_URL and BRIDGE_REDIS_URL_FILE are both set"),
        ([], both | {"redis_url": ""}, "it came from BRIDGE_REDIS_URL_FILE"),
        (["--redis-url", URL], both, "BRIDGE_DATABASE_URL (--database-url) is required"),
    ]:
        done = run_bridge("serve", *flags, **settings)
        assert done.returncode == 2 and message in done.stderr and PASSWORD not in done.stderr


@pytest.mark.parametrize("workers", [1, 2])
async def test_an_instance_serves_from_files_and_warns_once_of_each_unknown_variable(
    private, certificate, tmp_path, workers
):
    deployment = private(count=0, tls=certificate, workers=workers)
    files = {"tls_key": None, "tls_key_file": certificate.key, "ca_file": certificate.ca}
    for name in "database_url", "redis_url":
        (tmp_path / name).write_text(deployment.settings[name] + "\r\n", "utf-8-sig")
        files |= {name: None, f"{name}_file": tmp_path / name}
    unknown = {"redis_ulr_file": PASSWORD, "colour": PASSWORD, f"host: {PASSWORD}?a": "b"}
    instance = deployment.add_instance(**files, **unknown)
    user = deployment.login()
    endpoint = await Endpoint.join(instance, user)

    assert {r["variable"]: r["advice"] for r in instance.records("settings.unknown_variable")} == {
        "BRIDGE_COLOUR": "It is ignored.",
        "BRIDGE_HOST:": "Did you mean BRIDGE_HOST?",
        "BRIDGE_REDIS_ULR_FILE": "Did you mean BRIDGE_REDIS_URL_FILE?",
    }
    assert instance.stderr().count("BRIDGE_COLOUR") == 1
    assert endpoint.id in run_bridge("admin", "user", user.id, **deployment.settings | files).stdout


def test_a_misspelt_required_setting_is_pointed_out():
    warning, error = run_bridge("serve", databse_url=URL).stderr.splitlines()
    assert json.loads(warning)["advice"] == "Did you mean BRIDGE_DATABASE_URL?"
    assert "is required" in error
    assert "Did you mean BRIDGE_DATABASE_URL?" in run_bridge("check", databse_url=URL).stdout
