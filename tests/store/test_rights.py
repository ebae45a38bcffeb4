"""The rights that docs/configuration.md lists are enough, and each of them is needed."""

import asyncio
import re
import uuid
from pathlib import Path

import pytest
from redis import Redis as RedisClient

from bridge.server.store_checks import check_stores
from bridge.settings import Settings
from tests.store.patience import wait_longer_for_redis
from tests.support.deployment import FREQUENT_HEARTBEAT, User, log_in
from tests.support.process import run_bridge
from tests.support.servers import PASSWORD, Redis, Sentinel
from tests.support.wire import Endpoint, eventually, listed, pair, rest, upgrade

DOCS = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
ACLS = {user: rules.split() for user, rules in re.findall(r"SETUSER (\w+) on >secret (.*)", DOCS)}
GRANTS = "\n".join(re.findall(r"^GRANT .*", DOCS, re.MULTILINE))


def set_user(redis, name, rules):
    redis.client.execute_command("ACL", "SETUSER", name, "reset", "on", f">{PASSWORD}", *rules)
    return redis.url().replace("//:", f"//{name}:")


@pytest.fixture
def least(private, postgres, own, monkeypatch):
    """A deployment with exactly the documented rights, and no instance yet."""
    wait_longer_for_redis(monkeypatch)
    redis, role = own(Redis()), f"role_{uuid.uuid4().hex}"
    deployment = private(redis=redis, count=0, redis_prefix="bridge", **FREQUENT_HEARTBEAT)
    database = deployment.database
    assert run_bridge("migrate", **deployment.settings).returncode == 0
    grants = GRANTS.replace("TO bridge", f"TO {role}").replace("monkeycode", database)
    postgres.sql(
        f"""CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}';
        REVOKE ALL ON DATABASE {database} FROM PUBLIC; {grants}""",
        database,
    )
    deployment.settings |= {
        "database_url": postgres.url(database).replace("//bridge:", f"//{role}:"),
        "redis_url": set_user(redis, "bridge", ACLS["bridge"]),
        "session_redis_url": set_user(redis, "sessions", ACLS["sessions"]),
    }
    return deployment


async def failures(deployment):
    texts = {name: text for name, text in deployment.settings.items() if name.endswith("_url")}
    findings = await check_stores(Settings.from_text(texts))
    return [finding.fact for finding in findings if finding.verdict == "failed"]


async def test_the_documented_rights_are_enough(least):
    for instance in [least.launch(), least.launch()]:
        instance.wait_until_started()
    desktop, phone = await pair(least, user := least.login())
    await desktop.reaches(phone)
    for action in "revoke", "restore":
        assert (await rest(least.a, user, "POST", f"/{phone.id}/{action}")).status_code == 200
    await (await Endpoint.join(least.b, user, phone.id)).reaches(desktop)
    await asyncio.sleep(1.5)  # For the calls of a heartbeat too.
    assert (await listed(least.a, user))[phone.id]["online"]
    assert [each.metric("bridge_store_errors_total") for each in least.instances] == [0, 0]
    trace = "admin", "trace", "--user", user.id, "--seconds", "0.5"
    for command in ("check",), ("admin", "user", user.id), trace:
        assert run_bridge(*command, **least.settings).returncode == 0


async def test_check_fails_without_any_one_of_the_documented_rights(least, postgres):
    assert await failures(least) == []
    for user, rules in ACLS.items():
        for missing in (rule for rule in rules if rule[0] in "+~&"):
            set_user(least.redis, user, [rule for rule in rules if rule != missing])
            (failure,) = await failures(least)
            assert "this user may not" in failure, missing
        set_user(least.redis, user, rules)

    role = re.search(r"role_\w+", least.settings["database_url"])[0]
    for rights, things in re.findall(r"GRANT (.*) ON (.*) TO", GRANTS):
        for thing in things.replace("monkeycode", least.database).split(", "):
            for right in rights.split(", "):
                postgres.sql(f"REVOKE {right} ON {thing} FROM {role}", least.database)
                (failure,) = await failures(least)
                assert "this user" in failure, (right, thing)
                postgres.sql(f"GRANT {right} ON {thing} TO {role}", least.database)


async def test_a_sentinel_user_needs_only_to_list_the_masters(least, own):
    sentinel = own(Sentinel(least.redis))
    sentinel.client.execute_command(
        "ACL", "SETUSER", "asker", "on", f">{PASSWORD}", "+sentinel|masters"
    )
    least.settings["redis_url"] = (
        f"redis+sentinel://bridge:{PASSWORD}@127.0.0.1:{sentinel.port}/main"
        f"?sentinel_username=asker&sentinel_password={PASSWORD}"
    )
    assert await failures(least) == []


async def test_a_read_only_session_user_works_and_another_database_needs_select(least):
    least.login()
    url = set_user(least.redis, "sessions", ["~*", "+@read"])
    assert "login sessions are here" in run_bridge("check", **least.settings).stdout
    await Endpoint.join(least.add_instance(), least.login())

    least.settings["session_redis_url"] = url.removesuffix("0") + "3"
    assert "may not run SELECT" in run_bridge("serve", port=0, ops_port=0, **least.settings).stderr
    set_user(least.redis, "sessions", ["~*", "+@read", "+select"])
    with RedisClient("127.0.0.1", least.redis.port, db=3, password=PASSWORD) as third:
        await Endpoint.join(least.add_instance(), log_in(third, User.new()))


@pytest.mark.parametrize(
    ("user", "rule", "cause"),
    [
        ("bridge", "-@scripting", "(BRIDGE_REDIS_URL): this user may not run EVALSHA"),
        ("bridge", "-script", "(BRIDGE_REDIS_URL): this user may not run SCRIPT|LOAD"),
        ("sessions", "-hget", "(BRIDGE_SESSION_REDIS_URL): this user may not run HGET"),
    ],
)
async def test_a_missing_right_is_logged_but_not_for_every_request(least, user, rule, cause):
    instance = least.add_instance()
    # Its first report loads a script, and a right that went midway would give another cause.
    await eventually(lambda: least.redis.client.keys("bridge:*processes"))
    least.redis.client.execute_command("ACL", "SETUSER", user, rule)
    for _ in range(20):
        assert (await upgrade(instance, least.login())).status_code == 503
    records = await eventually(lambda: instance.records("store.failed"))
    assert len(records) < 5 and all(cause in record["reason"] for record in records)
