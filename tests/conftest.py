"""Fixtures. After every test, the instances' output is searched for secrets and crashes."""

import gc
import signal
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis

from tests.support import wire
from tests.support.deployment import Certificate, Development, Production
from tests.support.redis_cluster import RedisCluster
from tests.support.servers import Postgres, Redis

hypothesis.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
hypothesis.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--redis-cluster", action="store_true", help="share a cluster, not one Redis")


def pytest_configure():
    """`nohup` and `&` ignore signals that tests send. A child inherits that, but not a handler."""
    for number in signal.SIGHUP, signal.SIGINT:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_finish():
    """A full garbage collection stalls a test's clients and proxies, so give it less to visit."""
    gc.freeze()


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis(request):
    with RedisCluster() if request.config.getoption("redis_cluster") else Redis() as server:
        yield server


@pytest.fixture(scope="session")
def certificate():
    return Certificate()


@pytest.fixture(scope="session")
def _running():
    deployments = {}
    yield deployments
    for deployment in deployments.values():
        deployment.close()


@pytest.fixture
def shared(_running, postgres, redis, certificate):
    """Gives a deployment that other tests use too: log new users in, and break nothing."""
    used = []

    def get(back_end="serve", *, tls=True, **settings):
        key = back_end, tls, tuple(sorted(settings.items()))
        if key not in _running:
            _running[key] = (
                Production(postgres, redis, tls=certificate if tls else None, **settings)
                if back_end == "serve"
                else Development(**settings)
            )
        used.append(_running[key])
        return _running[key]

    yield get
    for deployment in used:
        deployment.check_output()


@pytest.fixture(params=["serve", "dev"])
def deploy(request, shared):
    """Like `shared`, and runs the test on both sets of back ends."""
    return lambda **settings: shared(request.param, **settings)


@pytest.fixture
def deployment(deploy):
    """Default settings, on both sets of back ends."""
    return deploy()


@pytest.fixture
def cluster(shared):
    """Default settings: two instances over WSS, on PostgreSQL and Redis."""
    return shared()


@pytest.fixture
def own():
    """Enters a context manager, such as a server, for this test alone."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def private(postgres, redis, own):
    """Gives a deployment for this test alone, which it may break."""
    made = []

    def make(*, postgres=postgres, redis=redis, crashes_allowed=False, **settings):
        made.append((Production(postgres, redis, **settings), crashes_allowed))
        return made[-1][0]

    yield make
    for deployment, _ in made:
        deployment.close()
    for deployment, crashes_allowed in made:
        deployment.check_output(crashes_allowed)


@pytest.fixture(autouse=True)
async def _no_socket_outlives_its_test():
    yield
    while wire.open_sockets:
        wire.open_sockets.pop().transport.abort()
