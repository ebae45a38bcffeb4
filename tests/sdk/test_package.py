"""The tarball, as a user installs it in an empty project."""

import json
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from bridge import __version__
from bridge.client.identity import installed_id
from tests.sdk import npm
from tests.support.process import environment
from tests.support.servers import wait_until

CORE_ALONE = """
import { Agent, Management, printable, rendererNetwork } from "monkeycode-bridge-client";

const options = { url: "https://example.com", network: rendererNetwork({ WebSocket, fetch }) };
new Management(options);
new Agent({ ...options, storage: localStorage, deviceName: printable("a"), platform: "linux" });
"""

# It prints the socket's URL and headers for each set of options, or else the error's code.
SHOW_ACCESS = """
import { Agent } from "monkeycode-bridge-client";

for (const options of JSON.parse(process.argv[1])) {
  const connect = (url, headers, events) => {
    console.log(JSON.stringify([url, headers.Cookie]));
    setTimeout(events.failed, 0, "this network leads nowhere");
    return { abort() {} };
  };
  const usual = { machineId: "6f1c2a9e-7b1d-4c53-9a35-0d6c1f4e8b27", platform: "ios" };
  try {
    await new Agent({ ...usual, ...options, network: { connect }, failFast: true }).start();
  } catch (error) {
    if (error.code !== "unreachable") console.log(JSON.stringify(error.code));
  }
}
"""


@pytest.fixture(scope="module")
def core(tarball, tmp_path_factory):
    return npm.new_project(tmp_path_factory.mktemp("core"), tarball)


@pytest.fixture(scope="module")
def example(tarball, tmp_path_factory):
    project = npm.new_project(tmp_path_factory.mktemp("example"), tarball, "ws")
    first_example = re.search(r"```ts\n(.*?)```", (npm.SDK / "README.md").read_text(), re.DOTALL)[1]
    (project / "main.ts").write_text(first_example)
    npm.compile_strictly(project, "main.ts")
    return project


def test_the_core_needs_no_other_package_and_nothing_of_node(core):
    assert [each.name for each in core.glob("node_modules/[!.]*")] == [npm.PACKAGE["name"]]
    dist = core / "node_modules" / npm.PACKAGE["name"] / "dist"
    text = "".join(each.read_text() for each in dist.rglob("*.js") if each.parent.name != "node")
    imported = re.findall(r'\b(?:from|import|require)[ (]"(.*?)"', text)
    assert imported and all(name[0] == "." and "node/" not in name for name in imported)
    (core / "main.ts").write_text(CORE_ALONE)
    npm.compile_strictly(core, "--noEmit", "main.ts")


def test_the_readmes_example_runs_over_tls(example, cluster, certificate, tmp_path):
    user = cluster.login()
    settings = {"url": cluster.a.url, "cookie": user.cookie, "client_dir": tmp_path}
    untrusting = environment(**settings)
    with subprocess.Popen(
        ["node", "main.js"], cwd=example, env=untrusting, stderr=subprocess.PIPE
    ) as program:
        warning = program.stderr.readline()
        program.kill()
    assert b"name a private CA in BRIDGE_CA_FILE" in warning

    [file] = tmp_path.iterdir()
    machine_id = file.read_text().strip()
    output = npm.run(
        example, "node", "main.js", env=environment(**settings, ca_file=certificate.ca)
    )
    assert output.splitlines() == ["Hello, Ada!", "3", "2", "1"]
    facts = {"user": user.id, "machine_id": machine_id}
    wait_until(lambda: cluster.records("endpoint.registered", **facts), "the audit record")
    assert installed_id("greeter", tmp_path) == machine_id
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_options_are_read_as_people_write_them_or_refused(core):
    path, cookie = "/api/v1/endpoints/connect", "monkeycode_ai_session=abc"
    usual = [f"wss://example.com{path}", cookie]
    cases = [
        ({"url": ' "HTTPS://example.com/"\r\n'}, usual),
        ({"url": f"wss://example.com{path}/"}, usual),
        ({"url": "http://[::1]:80/a b%20/"}, [f"ws://[::1]:80/a%20b%20{path}", cookie]),
        ({"cookie": f"Cookie: theme=dark; {cookie}; x=1\n"}, usual),
        ({"deviceName": "🐒" * 255}, usual),
    ]
    refused = [
        {"url": "example.com"},
        {"url": "http://example.com"},
        {"url": "http://127.0.0.1.example.com"},
        {"url": "http://localhost:1@example.com"},
        {"url": "https://example.com:0"},
        {"url": "https://example.com/?a=1"},
        {"cookie": ""},
        {"cookie": "a\r\nHost: b"},
        {"deviceName": " "},
        {"clientVersion": "1" * 129},
        {"platform": "web"},
        {"machineId": "1"},
    ]
    cases += [(options, "misconfigured") for options in refused]
    defaults = {"url": "https://example.com", "cookie": "abc", "deviceName": "a"}
    given = json.dumps([defaults | options for options, _ in cases])
    output = npm.run(core, "node", "--input-type=module", "-e", SHOW_ACCESS, given)
    assert [json.loads(line) for line in output.splitlines()] == [shown for _, shown in cases]


def test_against_a_scripted_network(core):
    shutil.copy(Path(__file__).with_name("scripted.test.mjs"), core)
    npm.run(core, "node", "--test", "scripted.test.mjs")


def test_the_version_is_the_projects():
    assert npm.PACKAGE["version"] == __version__
    assert f'VERSION = "{__version__}"' in (npm.SDK / "src/internal/identity.ts").read_text()
