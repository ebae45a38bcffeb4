import pytest

from tests.support.deployment import FREQUENT_HEARTBEAT, UNLIMITED
from tests.support.proxy import Proxy
from tests.support.servers import Redis


@pytest.fixture
def rig(private, own, postgres, redis):
    """Two instances on a Redis of their own. Instance `a` reaches both stores through proxies."""

    def build(*redis_options, postgres=postgres, **settings):
        own_redis = own(Redis(*redis_options))
        settings = FREQUENT_HEARTBEAT | UNLIMITED | {"log_level": "info"} | settings
        deployment = private(
            postgres=postgres, redis=own_redis, sessions=redis, count=0, **settings
        )
        deployment.redis_link = own(Proxy(own_redis.port))
        deployment.postgres_link = own(Proxy(postgres.port))
        deployment.launch(
            redis_url=own_redis.url(deployment.redis_link.port),
            database_url=postgres.url(deployment.database, deployment.postgres_link.port),
        )
        deployment.add_instance()
        deployment.a.wait_until_started()
        return deployment

    return build
