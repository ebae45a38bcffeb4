"""Our Redis as partitions: one for a single server, and a fixed number for a cluster.

Each partition has its own connection for commands and its own subscription. It finds its master as
a Sentinel client does, and never follows a redirect, since the subscribers of a slot that is moving
are still on the old master. So a redirect is an outage of that partition, until the slot has moved.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from bridge.store import Partition
from bridge.store.redis.bus import RedisBus
from bridge.store.redis.client import RedisClient
from bridge.store.redis.cluster import Cluster
from bridge.store.redis.continuity import Continuity
from bridge.store.redis.keys import Keys, cluster_keys
from bridge.store.redis.leases import RedisLeases
from bridge.store.redis.server import RedisServer
from bridge.store.redis.usage import RedisUsage


@contextmanager
def partition_clients(server: RedisServer, prefix: str) -> Iterator[dict[Keys, RedisClient]]:
    with ExitStack() as stack:
        servers = {Keys(prefix): server}
        if server.cluster_seeds:
            cluster = stack.enter_context(closing(Cluster(server)))
            servers = {
                keys: server.located_by(partial(cluster.master, slot))
                for slot, keys in cluster_keys(prefix).items()
            }
        yield {keys: stack.enter_context(closing(RedisClient(at))) for keys, at in servers.items()}


def open_partition(client: RedisClient, keys: Keys, lease_ttl: float) -> Partition:
    continuity = Continuity(client, keys)
    return Partition(
        RedisLeases(client, keys, lease_ttl, continuity),
        RedisBus(client, keys, continuity),
        RedisUsage(client, keys),
    )
