"""`bridge check`, on stores that are sound and on stores with one thing wrong."""

import subprocess
import uuid
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from redis import Redis as RedisClient

from tests.support.deployment import COOKIE_MARKER, PUBLIC_URL, User, log_in
from tests.support.process import BRIDGE, environment, run_bridge
from tests.support.servers import PASSWORD, Redis, free_port


@pytest.fixture(scope="module")
def migrated(postgres):
    database = postgres.new_database()
    assert run_bridge("migrate", database_url=postgres.url(database)).returncode == 0
    return database


@pytest.fixture
def database(postgres, migrated):
    """A migrated database to break."""
    name = f"test_{uuid.uuid4().hex}"
    postgres.sql(f"CREATE DATABASE {name} TEMPLATE {migrated}")
    return name


@pytest.fixture
def store(own):
    """A Redis to break, in which someone has logged in."""
    server = own(Redis())
    log_in(server.client, User.new())
    return server


@pytest.fixture
def check(postgres, migrated, store):
    def run(files=None, **changes):
        settings = {
            "database_url": postgres.url(migrated),
            "redis_url": store.url(),
            "public_url": PUBLIC_URL,
            "trusted_proxies": "127.0.0.1",
            "max_connections": 100,
        }
        limit = ["sh", "-c", f'ulimit -n {files} && exec "$@"', "sh"] if files else []
        env = environment(**settings | changes)
        done = subprocess.run([*limit, *BRIDGE, "check"], env=env, capture_output=True, text=True)
        for forbidden in PASSWORD, COOKIE_MARKER, "Traceback":
            assert forbidden not in done.stdout + done.stderr
        return done

    return run


def assert_reports(done, verdict, fact, remedy):
    lines = done.stdout.splitlines()
    found = [n for n, line in enumerate(lines) if line.startswith(verdict) and fact in line]
    assert len(found) == 1 and remedy in lines[found[0] + 1], done.stdout
    assert done.returncode == any(line.startswith("failed") for line in lines)


def test_a_sound_deployment_passes_and_nothing_is_left_behind(check, store, postgres, migrated):
    store.client.config_set("maxmemory-policy", "allkeys-lru")  # Harmless without a maxmemory.
    done = check()
    assert done.returncode == 0
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["ok"] * 6
    assert all(-1 != store.client.ttl(key) <= 10 for key in store.client.keys("bridge:*"))
    assert postgres.sql("SELECT count(*) FROM bridge.directories", migrated) == "0"


def test_a_bad_setting_is_named(check):
    done = check(lease_ttl="soon")
    assert done.returncode == 2 and "BRIDGE_LEASE_TTL" in done.stderr


def test_one_run_names_everything_that_is_wrong(check, postgres, store):
    done = check(
        files=256,
        max_connections=5000,
        trusted_proxies=None,
        trusted_proxy="127.0.0.1",
        port=9464,
        database_url=postgres.url(port=free_port()),
        redis_url=store.url(free_port()),
        session_redis_url=store.url().replace(PASSWORD, f"not-{PASSWORD}"),
    )
    assert_reports(done, "warning", "BRIDGE_TRUSTED_PROXY", "BRIDGE_TRUSTED_PROXIES?")
    assert_reports(done, "failed", "BRIDGE_OPS_PORT are the same", "a number of its own")
    assert_reports(done, "failed", "every client would be refused", "BRIDGE_TRUSTED_PROXIES")
    assert_reports(done, "failed", "limit of 256 allows 128 connections", "LimitNOFILE")
    assert_reports(done, "failed", "(BRIDGE_DATABASE_URL): Connection refused", "server runs")
    assert_reports(done, "failed", "(BRIDGE_REDIS_URL): Connection refused", "server runs")
    assert_reports(done, "failed", "(BRIDGE_SESSION_REDIS_URL): the user or password", "URL")


def test_a_first_install_gets_warnings_only_and_is_not_migrated(check, postgres, store):
    empty = postgres.new_database()
    store.client.flushall()
    done = check(files=256, max_connections=None, database_url=postgres.url(empty))
    assert done.returncode == 0
    assert_reports(done, "warning", "schema is at version 0", "bridge migrate")
    assert_reports(done, "warning", "no login sessions", "BRIDGE_SESSION_REDIS_URL")
    assert_reports(done, "warning", "limit of 256", "ulimit")
    assert postgres.sql("SELECT to_regnamespace('bridge')", empty) == ""


def test_a_newer_schema_and_a_mismatched_key_fail(check, postgres, database, certificate):
    postgres.sql("INSERT INTO bridge.migrations VALUES (999)", database)
    done = check(
        database_url=postgres.url(database), tls_cert=certificate.ca, tls_key=certificate.key
    )
    assert_reports(done, "failed", "version 999, newer", "Upgrade the bridge")
    assert_reports(done, "failed", "BRIDGE_TLS_CERT", "matching pair")


def test_postgresql_that_cannot_be_written_fails(check, postgres, database):
    reader = f"reader_{uuid.uuid4().hex}"
    postgres.sql(
        f"""CREATE ROLE {reader} LOGIN PASSWORD '{PASSWORD}';
        GRANT USAGE ON SCHEMA bridge TO {reader};
        GRANT SELECT ON ALL TABLES IN SCHEMA bridge TO {reader};""",
        database,
    )

    def as_reader(name):
        return check(database_url=postgres.url(name).replace("//bridge:", f"//{reader}:"))

    assert_reports(as_reader(database), "failed", "may not read and write", "GRANT SELECT")
    assert_reports(as_reader(postgres.new_database()), "failed", "may not migrate", "GRANT CREATE")
    postgres.sql(f"ALTER DATABASE {database} SET default_transaction_read_only = on")
    assert_reports(as_reader(database), "failed", "read-only", "primary")


@pytest.mark.parametrize(
    ("command", "fact", "remedy"),
    [
        ("REPLICAOF 127.0.0.1 {unused}", "cannot be written: it is a replica", "master"),
        ("CONFIG SET maxmemory 1", "cannot be written: it is out of memory", "maxmemory"),
        ("CONFIG SET min-replicas-to-write 1", "too few replicas", "min-replicas-to-write"),
        ("ACL SETUSER default resetchannels", "may not use the bridge's channels", "rights"),
        ("ACL SETUSER default -hget", "may not run HGET", "rights"),
        ("ACL SETUSER default -@scripting", "may not run EVALSHA", "rights"),
        ("CONFIG SET maxmemory 1gb maxmemory-policy volatile-ttl", "drop leases", "noeviction"),
    ],
)
def test_a_redis_that_would_fail_the_bridge_fails(check, store, command, fact, remedy):
    store.client.execute_command(*command.format(unused=free_port()).split())
    assert_reports(check(), "failed", fact, remedy)


def test_what_a_hosted_redis_hides_is_only_a_warning(check, store):
    store.client.execute_command("ACL", "SETUSER", "default", "-info", "-scan", "-config")
    done = check()
    assert done.returncode == 0
    assert_reports(done, "warning", "eviction policy", "noeviction")
    assert_reports(done, "warning", "could not search", "BRIDGE_SESSION_REDIS_URL")


def test_sessions_in_another_database_are_pointed_out(check, store):
    store.client.flushall()
    with RedisClient("127.0.0.1", store.port, db=3, password=PASSWORD) as third:
        log_in(third, User.new())
    assert_reports(check(), "failed", "database 3 has some", "BRIDGE_SESSION_REDIS_URL")
    assert check(session_redis_url=store.url().removesuffix("0") + "3").returncode == 0


def test_a_cookie_that_logs_nobody_in_is_not_a_session(check, store):
    store.client.delete(*store.client.keys("monkeycode_ai_session:*"))
    assert_reports(check(), "warning", "no login sessions", "BRIDGE_SESSION_REDIS_URL")


@pytest.mark.parametrize(
    ("damage", "fact"),
    [
        ("ALTER TABLE bridge.endpoints DROP COLUMN alias", "UndefinedColumnError"),
        ("ALTER TABLE bridge.endpoints ADD CHECK (false)", "CheckViolationError"),
    ],
)
def test_tables_on_which_the_real_statements_fail_fail(check, postgres, database, damage, fact):
    postgres.sql(damage, database)
    assert_reports(check(database_url=postgres.url(database)), "failed", fact, "")


@pytest.mark.parametrize(
    ("first_day", "last_day", "verdict", "fact"),
    [
        (-90, -1, "failed", "expired on"),
        (1, 90, "failed", "not valid until"),
        (-80, 10, "warning", "expires soon"),
        (-10, 80, "ok", "a handshake works"),
    ],
)
def test_a_certificate_must_be_valid_now(check, tmp_path, first_day, last_day, verdict, fact):
    begins, ends = (datetime.now(UTC) + timedelta(days) for days in (first_day, last_day))
    issued = trustme.CA().issue_cert("localhost", not_before=begins, not_after=ends)
    issued.private_key_and_cert_chain_pem.write_to_path(pair := tmp_path / "pair.pem")
    assert_reports(check(tls_cert=pair, tls_key=pair), verdict, fact, "")
