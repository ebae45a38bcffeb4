"""Runs the table in scenarios.toml against both clients, on a real bridge of two instances."""

import json
import tomllib
from pathlib import Path

import pytest

from tests.sdk.stage import Front, Stage

TABLE = tomllib.loads(Path(__file__).with_name("scenarios.toml").read_text("utf-8"))
# Each client, and the client that it talks to. A phone is TypeScript on React Native's socket.
PEERS = {"python": "node", "node": "python", "phone": "phone"}
JOIN = [{"who": "b", "do": "start"}, {"do": "start"}]
JOIN += [{"who": "b", "until": {"endpoints": {"a": {"online": True}}}}]


def cases():
    for name, scenario in TABLE["scenario"].items():
        for value in scenario.get("each", [None]):
            steps = json.loads(json.dumps(scenario["steps"]).replace('"$each"', json.dumps(value)))
            steps = steps if scenario.get("alone") else JOIN + steps
            for client in scenario.get("clients", PEERS):
                label = "-".join(str(part) for part in (name, value, client) if part is not None)
                yield pytest.param(client, scenario.get("bridge", "default"), steps, id=label)


@pytest.mark.parametrize(("client", "bridge", "steps"), list(cases()))
def test_scenario(client, bridge, steps, drivers, shared, own):
    deployment = shared(tls=False, log_level="info", **TABLE["bridge"][bridge])
    front = own(Front(deployment.a.port))
    Stage(deployment, front, drivers[client], drivers[PEERS[client]]).play(steps)
