"""Store URLs as people write them: each works, or gets a message that names the cause."""

import string
import uuid
from urllib.parse import quote

import pytest

from bridge.server.store_checks import check_stores
from bridge.settings import Settings
from tests.store.patience import wait_longer_for_redis
from tests.support.process import run_bridge
from tests.support.proxy import Proxy
from tests.support.servers import PASSWORD, PgBouncer, Redis, Sentinel, free_port
from tests.support.wire import Endpoint, eventually, rest

HEAD, TAIL = "zq7head", "zq7tail"
PASSWORDS = [
    *(f"{HEAD}{character}{TAIL}" for character in string.punctuation + " \té＠"),
    *(f"{HEAD}[{TAIL}]", f"{HEAD}%41{TAIL}", f"{HEAD}%ff{TAIL}", f"/{TAIL}", f"{HEAD}@@"),
    # Read as ordinary URLs, these have a valid host and port.
    *(f"1/{TAIL}", f"1?{HEAD}={TAIL}", f"1#{TAIL}", f"{HEAD}@127.0.0.1:1/{TAIL}"),
]


@pytest.fixture
def problem(postgres, redis):
    """Gives what `bridge check` finds wrong with the stores, or an empty string."""
    sound = {"database_url": postgres.url(postgres.new_database()), "redis_url": redis.url()}

    async def find(**urls):
        findings = await check_stores(Settings.from_text(sound | urls))
        for secret in HEAD, TAIL, PASSWORD:
            assert secret not in str(findings)
        return "\n".join(finding.fact for finding in findings if finding.verdict == "failed")

    return find


@pytest.mark.parametrize("kind", ["postgresql", "redis", "sentinel", "sentinel_password"])
async def test_any_password_works_or_gets_advice_and_works_escaped(
    problem, postgres, own, kind, monkeypatch
):
    wait_longer_for_redis(monkeypatch)
    user, redis = f"user_{uuid.uuid4().hex}", own(Redis())
    sentinel, database = own(Sentinel(redis)), postgres.new_database()
    postgres.sql(f"CREATE ROLE {user} LOGIN; GRANT CREATE ON DATABASE {database} TO {user}")
    service = f"127.0.0.1:{sentinel.port}/main?sentinel_password"
    template = {
        "postgresql": f"postgresql://{user}:SECRET@127.0.0.1:{postgres.port}/{database}",
        "redis": f"redis://{user}:SECRET@127.0.0.1:{redis.port}/0",
        "sentinel": f"redis+sentinel://{user}:SECRET@{service}={PASSWORD}-s",
        "sentinel_password": (
            f"redis+sentinel://:{PASSWORD}@{service}=SECRET&sentinel_username={user}"
        ),
    }[kind]
    setting = "database_url" if kind == "postgresql" else "redis_url"
    must_escape = ("#", "&", "+") if kind == "sentinel_password" else ("#", "/", "?")

    for password in [*PASSWORDS, f"{HEAD}&{TAIL}=1"]:
        if kind == "postgresql":
            postgres.sql(f"ALTER ROLE {user} PASSWORD $pw${password}$pw$")
        for server in redis, sentinel:
            rules = "reset", "on", f">{password}", "~*", "&*", "+@all"
            server.client.execute_command("ACL", "SETUSER", user, *rules)
        found = await problem(**{setting: template.replace("SECRET", password)})
        if any(part in password for part in (*must_escape, "%41", "%ff")):
            assert "password" in found and ("percent-encode" in found or " as %" in found), password
            found = await problem(**{setting: template.replace("SECRET", quote(password, safe=""))})
        assert found == "", password


@pytest.mark.parametrize("command", ["serve", "migrate", "check"])
def test_every_command_names_an_unescaped_character(redis, command):
    done = run_bridge(
        command,
        database_url=f"postgresql://127.0.0.1:1/[{TAIL}@127.0.0.1:1/x",
        redis_url=redis.url(),
        allow_insecure_loopback="on",
        port=0,
        ops_port=0,
    )
    output = done.stdout + done.stderr
    assert done.returncode == 1 and "write / as %2F" in output and TAIL not in output


async def test_postgresql_parameters_work_or_are_named(problem, postgres, own):
    database = postgres.new_database()
    for port in postgres.port, own(PgBouncer(postgres)).port:
        url = postgres.url(database, port)
        for query in [
            "sslmode=disable&timezone=Asia/Shanghai",
            "connect_timeout=10&keepalives=1&keepalives_idle=30&application_name=me@here",
            "channel_binding=prefer&gssencmode=disable&target_session_attrs=read-write",
        ]:
            assert await problem(database_url=f"{url}?{query}") == ""
        for query, cause in [
            ("sslmode=require", "the server has no TLS"),
            ("sslmode=yes", "parameter sslmode"),
            ("sslmode=verify-full", "sslrootcert"),
            ("sslmode=verify-full&sslrootcert=/nowhere", "sslrootcert cannot be read"),
            ("channel_binding=require", "channel_binding=require is not supported"),
            ("target_session_attrs=best", "parameter target_session_attrs"),
            ("pool_size=5", "parameter pool_size"),
            ("ssl=true", "parameter ssl "),
        ]:
            assert cause in await problem(database_url=f"{url}?{query}"), query
        assert "password was refused" in await problem(database_url=url.replace(PASSWORD, HEAD))
    assert "parameter timezone" in await problem(database_url=postgres.url() + "?timezone=Mars")


async def test_a_wrong_redis_url_gets_its_cause(problem, own, certificate, monkeypatch):
    tls_port = free_port()
    files = "--tls-cert-file", certificate.cert, "--tls-key-file", certificate.key
    redis = own(Redis("--tls-port", tls_port, "--tls-auth-clients", "no", *files))
    sentinel = own(Sentinel(redis))
    at, login = f":{PASSWORD}@127.0.0.1", f"sentinel_password={PASSWORD}-s"
    # A plain server leaves a TLS handshake unanswered, so these two end by a timeout.
    for url in (
        f"rediss://{at}:{redis.port}",
        f"rediss+sentinel://{at}:{sentinel.port}/main?{login}",
    ):
        assert "the URL asks for TLS" in await problem(redis_url=url), url
    wait_longer_for_redis(monkeypatch)
    for url, cause in [
        (f"redis://{at}:{tls_port}", "begin the URL with rediss"),
        (f"redis://127.0.0.1:{tls_port}", "begin the URL with rediss"),
        (f"rediss://{at}:{tls_port}?ssl_ca_certs=/nowhere", "ssl_ca_certs cannot be read"),
        (f"redis://{at}:{redis.port}?connect_timeout=5", "parameter connect_timeout"),
        (f"redis://{at}:{redis.port}/main", "database must be a number"),
        (f"redis://{at}:{redis.port}/99", "database number does not exist"),
        (f"redis://{at}:1,127.0.0.1:2", "redis+sentinel://"),
        (f"redis://:{PASSWORD}", "malformed host or port"),
        (f"redis://:{PASSWORD}-s@127.0.0.1:{sentinel.port}", "is it the right server?"),
        (f"redis+sentinel://{at}:{sentinel.port}/main", "sentinel_password is missing"),
        (f"redis+sentinel://{at}:{sentinel.port}/other?{login}", "not know that service name"),
        (f"redis+sentinel://{at}:{sentinel.port}?{login}", "must end with /service"),
        (f"redis+sentinel://{at}:{redis.port}/main?sentinel_password={PASSWORD}", "no command"),
    ]:
        assert cause in await problem(redis_url=url), url


async def test_a_unix_socket_works_for_both_stores(problem, postgres, own, tmp_path):
    own(Redis("--unixsocket", path := tmp_path / "redis@1.sock"))
    database = f"{postgres.new_database()}?host={postgres.folder}&port={postgres.port}"
    urls = {
        "redis_url": f"unix://:{PASSWORD}@{path.parent}/redis%401.sock",
        "session_redis_url": f"unix://{path}?password={PASSWORD}",
        "database_url": f"postgresql://bridge:{PASSWORD}@/{database}",
    }
    assert await problem(**urls) == ""


async def test_several_postgresql_hosts_get_past_a_silent_one(private, postgres, own):
    deployment, links = private(count=0), [own(Proxy(postgres.port)) for _ in range(2)]
    hosts = ",".join(f"127.0.0.1:{link.port}" for link in links)
    links[0].black_hole()
    instance = deployment.add_instance(
        database_url=f"postgresql://bridge:{PASSWORD}@{hosts}/{deployment.database}"
    )
    await Endpoint.join(instance, user := deployment.login())
    assert instance.metric("bridge_store_errors_total") == 0

    async def is_back():
        return (await rest(instance, user)).status_code == 200

    links[0].heal()
    links[1].black_hole()
    await eventually(is_back)
    await Endpoint.join(instance, user)


async def test_hosts_may_be_parameters_and_each_failure_is_named(problem, postgres, own):
    (silent := own(Proxy(postgres.port))).black_hole()
    database = postgres.new_database()
    url = f"postgresql://bridge:{PASSWORD}@/{database}?host=127.0.0.1,127.0.0.1&port={silent.port}"
    assert await problem(database_url=f"{url},{postgres.port}") == ""
    postgres.sql(f"ALTER DATABASE {database} SET default_transaction_read_only = on")
    found = await problem(database_url=f"{url},{postgres.port}")
    assert "host 1: no answer in time; host 2: it is read-only" in found
