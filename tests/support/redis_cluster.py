"""A private Redis Cluster of three masters, each with a replica."""

from contextlib import ExitStack, suppress

import redis
from redis.crc import key_slot

from tests.support.servers import PASSWORD, Redis, free_port, wait_until

SLOTS = 16384
NODE_TIMEOUT_MS = 2000


class Node(Redis):
    def __init__(self, *options):
        self.bus_port = free_port()
        super().__init__(
            *("--cluster-enabled", "yes", "--cluster-port", self.bus_port),
            *("--cluster-node-timeout", NODE_TIMEOUT_MS, "--repl-diskless-sync-delay", 0),
            *options,
        )

    def cluster(self, *words):
        """The reply as Redis sent it."""
        return self.client.execute_command("CLUSTER", *words)

    @property
    def is_running(self):
        return self.process.poll() is None

    @property
    def is_master(self):
        return self.is_running and self.client.info("replication")["role"] == "master"

    def cluster_info(self):
        return dict(line.split(":", 1) for line in self.cluster("INFO").split())


class RedisCluster(ExitStack):
    """Stands in for `Redis` where a test needs only a URL and keyed commands."""

    def __init__(self, *options):
        super().__init__()
        self._options = options

    def __enter__(self):
        with ExitStack() as stack:
            self.nodes = [stack.enter_context(Node(*self._options)) for _ in range(6)]
            self._form()
            self.push(stack.pop_all())
        return self

    def _form(self):
        masters, replicas, first = self.nodes[:3], self.nodes[3:], self.nodes[0]
        for n, node in enumerate(self.nodes):
            node.id = node.cluster("MYID")
            node.cluster("SET-CONFIG-EPOCH", n + 1)
        for n, master in enumerate(masters):
            master.cluster("ADDSLOTSRANGE", SLOTS * n // 3, SLOTS * (n + 1) // 3 - 1)
        for n, node in enumerate(self.nodes):
            for other in self.nodes[:n]:
                node.cluster("MEET", "127.0.0.1", other.port, other.bus_port)
        for master, replica in zip(masters, replicas, strict=True):
            wait_until(lambda m=master, r=replica: m.id in r.cluster("NODES"), "gossip")
            replica.cluster("REPLICATE", master.id)
        self.wait_until_whole()
        self.port = first.port
        self.client = redis.RedisCluster(
            "127.0.0.1", first.port, password=PASSWORD, decode_responses=True
        )

    def wait_until_whole(self):
        """Every node runs, every replica has its master's data, and all nodes agree on that."""

        def is_whole(node):
            is_linked = node.client.info("replication").get("master_link_status", "up") == "up"
            view = node.cluster("NODES")
            knows_all = view.count("slave") == 3 and "fail" not in view
            return is_linked and knows_all and node.cluster_info()["cluster_state"] == "ok"

        def all_are_whole():
            with suppress(redis.BusyLoadingError):
                return all(map(is_whole, self.nodes))

        wait_until(all_are_whole, "the cluster", 60)

    def url(self):
        hosts = ",".join(f"127.0.0.1:{node.port}" for node in self.nodes[:3])
        return f"redis+cluster://:{PASSWORD}@{hosts}/0"

    @property
    def masters(self):
        return [node for node in self.nodes if node.is_master]

    def master_of(self, slot):
        ranges = self.masters[0].cluster("SLOTS")
        (port,) = [master[1] for first, last, master, *_ in ranges if first <= slot <= last]
        return next(node for node in self.nodes if node.port == port)

    def slot_of(self, user):
        """Found by the key that the bridge has written for this connected user."""
        (key,) = [key for node in self.masters for key in node.client.keys(f"*{user.id}*leases")]
        return key_slot(key.encode())

    def used_slots(self):
        channels = [each for node in self.masters for each in node.client.pubsub_shardchannels()]
        return sorted({key_slot(channel.encode()) for channel in channels})

    def move_slot(self, slot, between_keys=lambda: None):
        """Move it to another master, in the steps that `redis-cli --cluster reshard` takes."""
        source = self.master_of(slot)
        target, third = [node for node in self.masters if node is not source]
        target.cluster("SETSLOT", slot, "IMPORTING", source.id)
        source.cluster("SETSLOT", slot, "MIGRATING", target.id)
        while keys := source.cluster("GETKEYSINSLOT", slot, 1):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 5000, auth=PASSWORD)
            between_keys()
        for node in target, source, third:
            node.cluster("SETSLOT", slot, "NODE", target.id)

    def wait_for_failover(self):
        def has_recovered():
            running = [node for node in self.nodes if node.is_running]
            is_ok = all(node.cluster_info()["cluster_state"] == "ok" for node in running)
            return is_ok and len(self.masters) == 3

        wait_until(has_recovered, "a failover", 60)
