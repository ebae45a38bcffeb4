"""The alert rules and the dashboard, against promtool and a real Prometheus."""

import asyncio
import json
import math
import re
import subprocess

import yaml

from tests.deployment.programs import OPS, ROOT, Prometheus
from tests.support.scenes import PATIENT, get
from tests.support.servers import program
from tests.support.wire import eventually, pair

RULES = yaml.safe_load((OPS / "alerts.yaml").read_text())["groups"][0]["rules"]


def promtool(*arguments, **options):
    command = [program("promtool"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_metrics_follow_prometheus_conventions(shared):
    promtool("check", "metrics", input=get(shared(**PATIENT).a, "/metrics").text)


def test_each_alert_fires_when_it_should_and_has_a_runbook_entry():
    promtool("test", "rules", OPS / "alerts.test.yaml")
    cases = yaml.safe_load((OPS / "alerts.test.yaml").read_text())["tests"]
    fired = {c["alertname"] for case in cases for c in case["alert_rule_test"] if "exp_alerts" in c}
    entries = re.findall(r"^## (Bridge\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M)
    assert {rule["alert"] for rule in RULES} == fired == set(entries)


async def test_every_query_of_the_dashboard_and_the_alerts_finds_data(shared, own):
    deployment = shared(**PATIENT)
    prometheus = own(Prometheus([deployment.a, deployment.b]))
    panels = json.loads((OPS / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    assert len(queries) >= len([panel for panel in panels if panel["type"] != "row"]) > 0
    empty = {q.replace("$instance", ".*").replace("$__rate_interval", "1m") for q in queries}
    # Without its threshold, an alert's expression must have a value too.
    empty |= {re.sub(r"^absent| (<|>|==) [\d.]+", "", rule["expr"]) for rule in RULES}

    def has_data(query):
        return any(math.isfinite(float(row["value"][1])) for row in prometheus.query(query))

    async def traffic_fills_them_all():
        desktop, phone = await pair(deployment)
        for _ in range(40):  # Timings are sampled.
            await desktop.reaches(phone)
            await desktop.reaches(desktop)
        await asyncio.sleep(0.5)
        empty.difference_update([*filter(has_data, empty)])
        return not empty

    try:
        # A subquery has data only once a whole minute of the clock has passed after two scrapes.
        await eventually(traffic_fills_them_all, 90)
    finally:
        assert not empty
    assert prometheus.query('ALERTS{alertstate="firing"}') == []
