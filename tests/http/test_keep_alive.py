"""How long a socket may stay in HTTP. The first test waits in real time, for over a minute."""

import asyncio

from tests.support.process import BRIDGE
from tests.support.raw import RawClient
from tests.support.wire import API, new_id, pair

PROBE = b"HEAD /healthz HTTP/1.1\r\n\r\n"


async def answered(client, data=PROBE):
    client.write(data)
    return await client.status()


async def test_an_idle_connection_outlasts_a_proxys_but_an_unfinished_request_does_not(cluster):
    clients = [await RawClient.dial(cluster.a) for _ in range(6)]
    reused, unused, slow_head, slow_body, late, silent = clients
    for client in reused, unused, slow_head, late:
        assert await answered(client) == 200
    reused.write(b"\r\n")  # Some clients end a request with a spare line, which begins nothing.
    # It is refused before its body has come, which does not finish the request.
    unfinished = f"PATCH {API}/{new_id()} HTTP/1.1\r\nContent-Length: 999\r\n\r\n"
    assert await answered(slow_body, unfinished.encode()) == 401

    async def is_dropped_while_trickling(client, opening):
        client.write(opening)
        ending = asyncio.create_task(client.reader.read())
        for _ in range(30):
            if (await asyncio.wait([ending], timeout=1))[0]:
                return isinstance(ending.exception(), ConnectionError | None)
            client.write(b"x" if client is not silent else b"")
        return False

    async def counts_from_its_first_byte():
        await asyncio.sleep(15)
        late.write(PROBE[:10])
        await asyncio.sleep(3)
        return await answered(late, PROBE[10:]) == 200

    assert (
        await asyncio.gather(
            is_dropped_while_trickling(slow_head, b"GET /healthz HTTP/1.1\r\nX-Slow: "),
            is_dropped_while_trickling(slow_body, b""),
            is_dropped_while_trickling(silent, b""),
            counts_from_its_first_byte(),
            asyncio.sleep(65, True),
        )
        == [True] * 5
    )
    assert await answered(reused) == 200
    async with asyncio.timeout(30):
        assert await unused.reader.read() == b""


async def test_idle_sockets_of_both_ports_give_way_when_files_run_short(private):
    limited = ("sh", "-c", 'ulimit -n 200 && exec "$@"', "-", *BRIDGE)
    deployment = private(count=1, command=limited)
    ops_port = int(deployment.a.ops_url.rpartition(":")[2])
    for port, path in (ops_port, b"/"), (deployment.a.port, b"/healthz"):
        for _ in range(200):
            client = await RawClient.dial(deployment.a, port)
            assert await answered(client, b"HEAD %b HTTP/1.1\r\n\r\n" % path) == 200
    desktop, phone = await pair(deployment)
    await desktop.reaches(phone)
