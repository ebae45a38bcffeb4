"""What an endpoint costs when the bridge terminates TLS."""

from tests.support import raw, wire
from tests.support.deployment import UNLIMITED


async def test_an_idle_endpoint_keeps_no_buffers_after_a_full_size_frame(private, certificate):
    # These clients answer no ping while they are idle.
    patient = {"heartbeat_interval": 300, "heartbeat_timeout": 200, "lease_ttl": 600}
    deployment = private(count=1, tls=certificate, log_level="info", **UNLIMITED | patient)
    instance, payload = deployment.a, {"data": "x" * (wire.MAX_FRAME - 300)}

    async def join_and_use():
        client = await raw.RawClient.join(instance, deployment.login())
        client.write(raw.frame(wire.message(client.id, payload)))
        assert (await client.read_json())["payload"] == payload

    for _ in range(10):  # The buffers that all sockets share grow now.
        await join_and_use()
    before, count = instance.resident_bytes(), 200
    for _ in range(count):
        await join_and_use()
    await wire.eventually(lambda: (instance.resident_bytes() - before) / count < 32 * 1024, 20)
    assert instance.metric("bridge_actors", kind="connection") == count + 10
