"""A TypeScript client that is generated from the OpenAPI document, compiled strictly, and run."""

import json
import shutil
import subprocess
from pathlib import Path

from tests.support.scenes import PATIENT
from tests.support.wire import API, Endpoint, http

SOURCE = Path(__file__).parent / "typescript"
MAIN = """
const { run } = await import("./client.js");
console.log(JSON.stringify(await run(...process.argv.slice(1))));
"""


async def test_a_generated_client_compiles_and_reads_error_codes(shared, tmp_path):
    deployment = shared(**PATIENT)
    user = deployment.login()
    await Endpoint.join(deployment.a, user)
    document = await http(deployment.a, "GET", f"{API}/openapi.json")
    (tmp_path / "openapi.json").write_text(document.text)
    (tmp_path / "node_modules").symlink_to(SOURCE / "node_modules")  # From `ops/test-ops`.
    for name in "package.json", "client.ts":
        shutil.copy(SOURCE / name, tmp_path)

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def client(cookie):
        return json.loads(run("node", "--input-type=module", "-e", MAIN, deployment.a.url, cookie))

    run("node_modules/.bin/openapi-typescript", "openapi.json", "--output", "api.ts")
    run("node_modules/.bin/tsc", "--strict", "--module", "nodenext", "client.ts")
    assert client(user.headers["Cookie"]) == {
        "platform": "macos",
        "statuses": ["active", "revoked", "active"],
        "alias": "Mine",
        "hasNotice": True,
        "codes": [400, 10002],
    }
    assert client("") == {"code": 401, "message": "a login session is required"}
