"""Promise 7, and the registry as the last word on revocation."""

import asyncio

from tests.support.deployment import DEFAULT_TIMING
from tests.support.servers import Postgres
from tests.support.wire import Endpoint, eventually, listed, new_id, pair, rest


async def test_without_postgres_endpoints_keep_talking_and_the_rest_is_told_to_retry(rig, own):
    postgres = own(Postgres())
    deployment = rig(postgres=postgres)
    desktop, phone = await pair(deployment, user := deployment.login())
    link = deployment.postgres_link

    async def is_back():
        return all([(await rest(each, user)).status_code == 200 for each in deployment.instances])

    for begin, end in [
        (postgres.stop, postgres.start),
        (postgres.freeze, postgres.thaw),
        (link.black_hole, link.heal),
    ]:
        tablet = await Endpoint.join(deployment.b, user)
        await desktop.sees(tablet)
        await asyncio.to_thread(begin)
        newcomer = await Endpoint.greet(deployment.a, user, phone.id)
        ending, listing = await asyncio.gather(newcomer.ending(), rest(deployment.a, user))
        assert ending == ("service_unavailable", 1013)
        assert (listing.status_code, listing.json()["code"]) == (503, 503)

        await desktop.reaches(phone)
        await phone.reaches(desktop)
        await tablet.socket.close()
        await desktop.sees(tablet, online=False)
        await asyncio.to_thread(end)
        await eventually(is_back)


async def test_a_change_that_an_instance_could_not_read_reaches_it_later(rig):
    deployment = rig(**DEFAULT_TIMING)
    desktop, phone = await pair(deployment, user := deployment.login())
    deployment.postgres_link.refuse()
    tablet = await Endpoint.join(deployment.b, user)
    await tablet.reaches(desktop)
    await desktop.reaches(tablet)
    await rest(deployment.b, user, "POST", f"/{phone.id}/revoke")
    await eventually(lambda: phone.id not in desktop.directory)
    assert (await desktop.error(await desktop.send(phone)))["code"] == "target_unavailable"
    deployment.postgres_link.heal()
    await desktop.sees(tablet)


async def test_a_revoke_whose_notification_is_lost_takes_effect_by_the_heartbeat(rig):
    deployment = rig()
    desktop, phone = await pair(deployment, user := deployment.login())
    # The instance that revokes never learns that its write went through, so it tells nobody.
    deployment.postgres_link.lose_reply_to(b'"revoked"', then_cut=True)
    assert (await rest(deployment.a, user, "POST", f"/{phone.id}/revoke")).status_code == 503
    assert await phone.ending() == ("endpoint_revoked", 4002)
    await eventually(lambda: phone.id not in desktop.directory)
    assert (await listed(deployment.b, user))[phone.id]["status"] == "revoked"


async def test_a_change_that_commits_unconfirmed_is_audited_once_whoever_takes_the_retry(rig):
    deployment = rig()
    user, machine_id, link = deployment.login(), new_id(), deployment.postgres_link

    async def is_audited_once(event):
        facts = {"machine_id": machine_id, "security_audit": True}
        await eventually(lambda: deployment.records(event, **facts))
        await asyncio.sleep(0.6)
        return len(deployment.records(event, **facts)) == 1

    link.lose_reply_to(b'"read_at"', then_cut=True)
    assert (await (await Endpoint.greet(deployment.a, user, machine_id)).ending())[1] == 1013
    await Endpoint.join(deployment.b, user, machine_id)
    assert await is_audited_once("endpoint.registered")

    path = f"/{machine_id}"
    for action, retry_on in ("revoke", deployment.a), ("restore", deployment.b):
        link.lose_reply_to(b'"read_at"', then_cut=True)
        assert (await rest(deployment.a, user, "POST", f"{path}/{action}")).status_code == 503
        assert (await rest(retry_on, user, "POST", f"{path}/{action}")).status_code == 200
        assert await is_audited_once(f"endpoint.{action}d")
    assert link.lost_replies == 3 and not deployment.records("endpoint.change_unconfirmed")


async def test_a_change_that_failed_is_not_audited_as_made(private):
    deployment = private(count=1)
    phone = await Endpoint.join(deployment.a, user := deployment.login())
    refuse = "ALTER TABLE bridge.endpoints ADD CONSTRAINT refuse CHECK (status = 'active')"
    deployment.postgres.sql(refuse, deployment.database)
    assert (await rest(deployment.a, user, "POST", f"/{phone.id}/revoke")).status_code == 503
    await rest(deployment.a, user, "PATCH", f"/{phone.id}", json={"alias": "Phone"})

    assert (await rest(deployment.a, user, "POST", f"/{phone.id}/revoke")).status_code == 503
    await asyncio.to_thread(deployment.a.stop)  # While the second attempt might still commit.
    assert not deployment.records("endpoint.revoked")
    (record,) = deployment.records("endpoint.change_unconfirmed", security_audit=True)
    assert (record["change"], record["machine_id"]) == ("endpoint.revoked", phone.id)
