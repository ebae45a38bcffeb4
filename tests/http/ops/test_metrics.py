"""`/metrics`, as Prometheus reads it."""

import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.deployment import UNLIMITED
from tests.support.raw import CLOSE, RawClient, fill, frame, stalled_pair
from tests.support.scenes import PATIENT, frozen_phone, get
from tests.support.servers import Redis
from tests.support.wire import Endpoint, eventually, hello, message, new_id, pair, rest, upgrade


def series(instance):
    families = text_string_to_metric_families(get(instance, "/metrics").text)
    return {(s.name, *sorted(s.labels.items())): s.value for f in families for s in f.samples}


async def test_every_series_exists_before_any_traffic_and_none_is_added_by_it(private):
    deployment = private()
    before = series(deployment.a)
    assert all(name.startswith("bridge_") for name, *_ in before)
    assert not any(value for (name, *_), value in before.items() if name == "bridge_messages_total")

    desktop, phone = await pair(deployment)
    await desktop.reaches(desktop)
    for _ in range(3):
        await desktop.reaches(phone)
    await desktop.error(await desktop.send(new_id()))
    await upgrade(deployment.a)
    assert series(deployment.a).keys() == before.keys()

    a, b = deployment.a.metric, deployment.b.metric
    assert a("bridge_messages_total", result="delivered", path="local") == 1
    assert b("bridge_messages_total", result="delivered", path="remote") == 3
    assert a("bridge_messages_total", result="target_unavailable") == 1
    assert a("bridge_upgrades_total", status="401") == 1
    assert a("bridge_handshakes_total", outcome="welcomed") == 1
    assert a("bridge_connections") == a("bridge_actors", kind="directory") == 1
    assert a("bridge_subscription_up") == a("bridge_build_info") == 1
    await desktop.socket.close()
    await eventually(lambda: a("bridge_connections") == 0)
    assert a("bridge_closes_total", code="peer") == 1


async def test_histograms_are_cumulative(shared):
    deployment = shared(**PATIENT)
    await Endpoint.join(deployment.a, deployment.login())
    found, name = series(deployment.a), "bridge_store_latency_seconds"
    postgres = ("store", "postgres")
    buckets = [v for key, v in found.items() if key[0] == f"{name}_bucket" and postgres in key]
    assert buckets == sorted(buckets)
    assert buckets[-1] == found[f"{name}_count", postgres] > 0
    assert found[f"{name}_sum", postgres] > 0


async def test_the_mailbox_gauges_follow_frozen_phones(shared):
    deployment = shared(**PATIENT)

    def gauge(name):
        return deployment.a.metric(f"bridge_mailbox_{name}", kind="connection")

    phones = [(await frozen_phone(deployment))[1] for _ in range(2)]
    assert gauge("messages") > gauge("deepest_messages") > 10
    assert gauge("bytes") > gauge("deepest_bytes") > 1 << 20
    assert deployment.a.metric("bridge_send_queue_bytes") > gauge("deepest_bytes")
    assert deployment.a.metric("bridge_actor_refused_total", kind="connection") >= 2
    assert 0 < gauge("oldest_age_seconds") < gauge("oldest_age_seconds")

    for phone in phones:
        phone.transport.abort()
    await eventually(lambda: gauge("bytes") == gauge("oldest_age_seconds") == 0)


async def test_a_lost_redis_shows_while_the_port_goes_on_answering(private, own):
    doomed = own(Redis())
    instance = private(redis=doomed, count=1).a
    doomed.stop()
    await eventually(lambda: instance.metric("bridge_subscription_losses_total") >= 1)
    assert instance.metric("bridge_subscription_up") == 0
    assert instance.metric("bridge_store_errors_total", store="redis") > 0
    assert get(instance, "/actors").json()["state"] == "unsubscribed"


def test_the_reference_lists_every_metric(shared):
    exported = re.findall(r"^# TYPE (\w+)", get(shared(**PATIENT).a, "/metrics").text, re.M)
    reference = (Path(__file__).parents[3] / "docs/metrics.md").read_text()
    documented = re.findall(r"^\| `(bridge_\w+)`", reference, re.M)
    assert set(exported) ^ set(documented) <= {"bridge_process_resident_memory_bytes"}  # Linux's.


async def test_every_message_is_counted_once_and_only_a_written_one_as_delivered(private):
    deployment = private(count=1, **UNLIMITED, log_level="info")
    user = deployment.login()

    def counted(**labels):
        return deployment.a.metric("bridge_messages_total", **labels)

    desktop, stalled = await stalled_pair(deployment, user)
    sent = await fill(desktop, stalled.id, 100_000)
    await rest(deployment.a, user, "POST", f"/{stalled.id}/revoke")
    written = 0
    while (found := await stalled.read_frame())[0] != CLOSE:
        written += b'"routed_at"' in found[1]
    await eventually(lambda: counted() == len(sent))
    assert counted(result="delivered") == written
    assert counted(result="target_closed") == len(sent) - written - len(desktop.received()) > 50

    hasty = await RawClient.open(deployment.a, user)
    hasty.write(frame(hello(stalled.id)) + frame(message(desktop.id)) * 3)
    assert await hasty.close_code() == 4002
    assert counted(result="sender_closed") == 3
