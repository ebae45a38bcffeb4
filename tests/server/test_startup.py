"""Settings, migrations, waiting for stores, `bridge dev`, and the installed package."""

import asyncio
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import fields
from pathlib import Path

import pytest

from bridge.settings import Settings
from tests.support.deployment import User
from tests.support.process import Bridge, environment, run_bridge
from tests.support.servers import PASSWORD, Postgres, Redis, free_port, is_listening, wait_until
from tests.support.wire import Endpoint, eventually, listed, pair, rest

ROOT = Path(__file__).parents[2]
UNUSED_STORES = {
    "database_url": "postgresql://127.0.0.1:1/x",
    "redis_url": "redis://127.0.0.1:1",
    "public_url": "https://monkeycode.example.com",
    "port": 0,
    "ops_port": 0,
}


def one_line(done):
    assert done.returncode != 0 and PASSWORD not in done.stderr
    (line,) = [line for line in done.stderr.splitlines() if "schema.migrated" not in line]
    return line


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("database_url", None),
        ("database_url", f"mysql://root:{PASSWORD}@db/x"),
        ("database_url", f"postgresql://u:{PASSWORD}@127.0.0.1:port/x"),
        ("redis_url", f"redis://:{PASSWORD}@127.0.0.1:1/0?nonsense=1"),
        ("public_url", None),
        ("public_url", "monkeycode.example.com"),
        ("port", "70000"),
        ("heartbeat_interval", "nan"),
        ("lease_ttl", "40"),
        ("max_endpoints", "500"),
        ("max_connections", "1000000000000"),
        ("queue_bytes", "8 parsecs"),
        ("allowed_origins", "null"),
        ("trusted_proxies", "nginx"),
        ("allow_insecure_loopback", "maybe"),
    ],
)
def test_a_bad_setting_gives_one_line_that_names_it(name, value):
    assert f"BRIDGE_{name.upper()}" in one_line(
        run_bridge("serve", **UNUSED_STORES | {name: value})
    )


def test_bad_certificates_and_taken_ports_give_one_line(certificate, redis):
    for settings, name in [
        ({"tls_cert": certificate.cert}, "BRIDGE_TLS_KEY"),
        ({"tls_cert": certificate.cert, "tls_key": "/nowhere"}, "BRIDGE_TLS_KEY"),
        ({"tls_cert": certificate.ca, "tls_key": certificate.key}, "BRIDGE_TLS_CERT"),
        ({"ops_port": redis.port}, "BRIDGE_OPS_PORT"),
    ]:
        assert name in one_line(run_bridge("serve", **UNUSED_STORES | settings))


def test_wrong_credentials_give_one_line(postgres, redis):
    good = UNUSED_STORES | {"database_url": postgres.url(), "redis_url": redis.url()}
    for name, url in [
        ("database_url", postgres.url().replace(PASSWORD, f"{PASSWORD}x")),
        ("database_url", postgres.url("no_such_database")),
        ("database_url", postgres.url() + "?pool_size=5"),
        ("redis_url", redis.url().replace(PASSWORD, f"{PASSWORD}x")),
        ("redis_url", redis.url() + "999"),
        ("session_redis_url", f"redis://127.0.0.1:{redis.port}"),
    ]:
        assert f"BRIDGE_{name.upper()}" in one_line(run_bridge("serve", **good | {name: url}))


async def test_settings_are_read_as_people_write_them_and_flags_win(own, tmp_path):
    flags = "--data-dir", tmp_path, "--max-endpoints", "7"
    written = {
        "max_endpoints": 9,
        "queue_bytes": " 1.5 mib\r\n",
        "log_level": "INFO ",
        "lease_ttl": "",
    }
    dev = own(Bridge("dev", *flags, heartbeat_interval="2.5", **written))
    endpoint = await Endpoint.join(dev, User("", dev.exports()["BRIDGE_COOKIE"]))
    limits = endpoint.welcome["limits"]
    assert (limits["max_endpoints"], limits["queue_bytes"]) == (7, 1_572_864)
    assert endpoint.welcome["heartbeat"]["interval_ms"] == 2500


def test_every_setting_is_documented():
    documented = set(re.findall(r"`BRIDGE_(\w+)`", (ROOT / "docs/configuration.md").read_text()))
    assert {setting.name.upper() for setting in fields(Settings)} <= documented


def test_instances_that_start_together_migrate_once(private):
    deployment = private(count=4)
    assert len(deployment.records("schema.migrated")) == 1


def test_migrate_works_alone_and_a_newer_schema_is_refused(postgres, redis):
    database = postgres.new_database()
    settings = UNUSED_STORES | {"database_url": postgres.url(database), "redis_url": redis.url()}
    assert run_bridge("migrate", database_url=postgres.url(database)).stdout.startswith("Applied")
    assert "up to date" in run_bridge("migrate", **settings).stdout
    postgres.sql("INSERT INTO bridge.migrations VALUES (999)", database)
    for command in "migrate", "serve":
        assert "version 999, newer" in one_line(run_bridge(command, **settings))


async def test_serve_waits_for_stores_that_are_still_starting_and_says_so(private, own):
    postgres, redis = own(Postgres()), own(Redis())
    deployment = private(postgres=postgres, redis=redis, count=0)
    postgres.stop(), redis.stop()
    instance, impatient = deployment.launch(), deployment.launch()

    wait_until(lambda: impatient.records("store.waiting"), "a word about waiting")
    assert impatient.stop() == 0
    for name, server in ("PostgreSQL", postgres), ("Redis", redis):
        wait_until(lambda name=name: name in str(instance.records("store.waiting")), name)
        server.start()
    endpoint = await Endpoint.join(instance.wait_until_started(), deployment.login())
    await endpoint.reaches(endpoint)


async def test_audit_records_are_written_at_every_log_level(private):
    deployment, port = private(count=0), free_port()
    instance = deployment.launch(port=port, log_level="error")
    instance.port = port
    wait_until(lambda: is_listening(port), "the port")
    await Endpoint.join(instance, deployment.login())
    await eventually(lambda: instance.records("endpoint.registered", security_audit=True))
    assert not instance.records("bridge.started")


async def test_dev_keeps_endpoints_and_the_cookie_and_ignores_production_settings(tmp_path):
    folder = tmp_path / "new folder"
    settings = UNUSED_STORES | {"host": "0.0.0.0", "port": free_port()}
    with Bridge("dev", "--data-dir", folder, **settings) as first:
        exports = first.exports()
        assert exports["BRIDGE_URL"] == first.url == f"http://127.0.0.1:{first.port}"
        user = User("", exports["BRIDGE_COOKIE"])
        endpoint = await Endpoint.join(first, user)
        await rest(first, user, "PATCH", f"/{endpoint.id}", json={"alias": "Mine"})
        assert "another `bridge dev`" in one_line(run_bridge("dev", "--data-dir", folder, port=0))
        assert await asyncio.to_thread(first.stop) == 0
        assert await endpoint.ending() == (None, 1012)
        assert user.cookie not in first.stderr()

    with Bridge("dev", "--data-dir", folder, "--port", first.port) as second:
        assert second.exports() == exports
        view = (await listed(second, user))[endpoint.id]
        assert (view["alias"], view["online"]) == ("Mine", False)
    assert (folder / "bridge.sqlite3").stat().st_mode & 0o077 == 0


async def test_the_built_wheel_runs_outside_the_checkout(private, own, tmp_path):
    source, home = tmp_path / "source", tmp_path / "environment"
    # Other processes rename files in `__pycache__` meanwhile.
    generated = shutil.ignore_patterns("*.egg-info", "__pycache__")
    for folder in "src", "db":
        shutil.copytree(ROOT / folder, source / folder, ignore=generated)
    for file in "pyproject.toml", "README.md":
        shutil.copy(ROOT / file, source)

    def pip(*arguments):
        subprocess.run(
            [sys.executable, "-m", "pip", "-q", *arguments], check=True, env=environment()
        )

    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    pip("--python", home / "bin/python", "install", "--no-deps", *tmp_path.glob("*.whl"))
    shutil.rmtree(source)
    # A path file lends the dependencies, but not our editable install, which is a path file too.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )

    installed = {"command": [home / "bin/bridge"], "cwd": tmp_path}
    deployment = private(**installed)
    desktop, phone = await pair(deployment)
    await desktop.reaches(phone)
    dev = own(Bridge("dev", "--data-dir", "data", **installed))
    await Endpoint.join(dev, User("", dev.exports()["BRIDGE_COOKIE"]))
