"""Renewing the certificate of a running instance, and SIGHUP."""

import asyncio
import signal
import ssl
from datetime import UTC, datetime, timedelta

import pytest
import trustme

from tests.support.scenes import Terminal
from tests.support.servers import Redis
from tests.support.wire import eventually, pair

EXPIRY = "bridge_tls_certificate_expiry_timestamp_seconds"


class Site:
    """An instance whose files are laid out as Kubernetes mounts a Secret, with a renewal ready."""

    def __init__(self, private, folder):
        self.folder, self.cert, self.key = folder, folder / "tls.crt", folder / "tls.key"
        self.context, root = ssl.create_default_context(), trustme.CA()
        root.configure_trust(self.context)
        issuer, now = root.create_child_ca(), datetime.now(UTC).replace(microsecond=0)
        self.expiry = {"old": now + timedelta(days=5), "new": now + timedelta(days=90)}
        for name, not_after in self.expiry.items():
            issued = issuer.issue_cert("127.0.0.1", not_after=not_after)
            (folder / name).mkdir()
            chain = b"".join(pem.bytes() for pem in issued.cert_chain_pems)
            (folder / name / "tls.crt").write_bytes(chain)
            issued.private_key_pem.write_to_path(folder / name / "tls.key")
        self.link("old")
        self.cert.symlink_to("data/tls.crt")
        self.key.symlink_to("data/tls.key")
        self.deployment = private(count=1, tls=self)
        self.instance = self.deployment.a

    def link(self, name):
        (self.folder / "next").symlink_to(name)
        (self.folder / "next").replace(self.folder / "data")

    async def serves(self, name):
        _, writer = await asyncio.open_connection("127.0.0.1", self.instance.port, ssl=self.context)
        not_after = ssl.cert_time_to_seconds(writer.get_extra_info("peercert")["notAfter"])
        writer.transport.abort()
        return not_after == self.expiry[name].timestamp() == self.instance.metric(EXPIRY)


@pytest.fixture
def site(private, tmp_path):
    return Site(private, tmp_path)


async def test_swapped_symlinks_are_picked_up_and_connections_stay(site):
    desktop, phone = await pair(site.deployment)
    assert await site.serves("old")
    site.link("new")
    await eventually(lambda: site.serves("new"), 10)
    await desktop.reaches(phone)
    (record,) = await eventually(lambda: site.instance.records("tls.reloaded", level="info"))
    assert record["expires_at"] == site.expiry["new"].isoformat()
    assert not site.instance.records("tls.reload_failed")


async def test_sighup_reloads_even_unchanged_files_and_connections_stay(site):
    desktop, phone = await pair(site.deployment)
    site.instance.process.send_signal(signal.SIGHUP)
    await eventually(lambda: site.instance.records("tls.reloaded"))
    await desktop.reaches(phone)
    assert await asyncio.to_thread(site.instance.stop) == 0


async def test_the_old_pair_is_served_until_the_new_one_is_complete(site):
    chain, key = ((site.folder / "new" / name).read_bytes() for name in ("tls.crt", "tls.key"))

    def failures():
        return site.instance.records("tls.reload_failed", level="warning")

    steps = [
        site.cert.unlink,
        lambda: site.cert.write_bytes(chain),  # The key is still the old one.
        lambda: (site.cert.write_bytes(chain[:-200]), site.key.write_bytes(key)),
    ]
    for count, step in enumerate(steps, 1):
        step()
        site.instance.process.send_signal(signal.SIGHUP)
        await eventually(lambda count=count: len(failures()) == count)
        assert await site.serves("old")
    await asyncio.sleep(2.5)  # The files are tried again twice.
    assert len(failures()) == len(steps) and "cannot be read" in failures()[0]["reason"]

    site.cert.write_bytes(chain)
    await eventually(lambda: site.serves("new"), 10)


async def test_sighup_is_harmless_without_tls_and_while_waiting_for_a_store(private, own):
    redis = own(Redis())
    deployment = private(redis=redis, count=0)
    redis.stop()
    instance = deployment.launch()
    await eventually(lambda: instance.records("store.waiting"))
    instance.process.send_signal(signal.SIGHUP)
    redis.start()
    instance.wait_until_started()
    desktop, phone = await pair(deployment)
    instance.process.send_signal(signal.SIGHUP)
    await desktop.reaches(phone)
    assert instance.metric(EXPIRY) == 0
    assert await asyncio.to_thread(instance.stop) == 0


def test_dev_ends_when_its_terminal_hangs_up(tmp_path):
    with Terminal("dev", "--data-dir", tmp_path, port=0) as terminal:
        terminal.shows("BRIDGE_COOKIE")
        terminal.process.send_signal(signal.SIGHUP)
        assert terminal.exit_status() == 0
