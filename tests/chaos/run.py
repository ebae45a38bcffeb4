"""A seeded run of users and faults: `python -m tests.chaos.run [--seed N] [--rounds N]`.

The seed fixes the faults and each user's choices. Timing is still the machine's.
"""

import argparse
import asyncio
import itertools
import json
import random
import secrets
import sys
from contextlib import suppress
from time import monotonic

import httpx
from websockets.exceptions import ConnectionClosed, WebSocketException

from tests.chaos.history import OWN_STALL, RECOVERY, Call, Connection, Fault, History, Send
from tests.chaos.world import CLUSTER_FAULTS, ENDPOINT_LIMIT, FAULTS, ClusterWorld, World
from tests.support import wire

USERS = 4
FAULTS_PER_CHECKPOINT = 7
NETWORK_ERRORS = (OSError, WebSocketException, httpx.HTTPError)


class Device:
    """One connection. It answers requests at once, and writes down all that it sees."""

    def __init__(self, history, record, socket):
        self.history, self.record, self.socket = history, record, socket
        self.is_leaving = False
        history.connections.append(record)
        self.task = asyncio.create_task(self._run())

    @property
    def directory(self):
        return self.record.snapshots[-1] if self.record.snapshots else {}

    async def _run(self):
        record = self.record
        try:
            await self.socket.send(json.dumps(wire.hello(record.machine)))
            while True:
                frame = json.loads(await self.socket.recv())
                if frame["type"] == "welcome":
                    record.welcomed = monotonic()
                elif frame["type"] == "directory.snapshot":
                    record.snapshots.append({v["machine_id"]: v for v in frame["endpoints"]})
                elif frame["type"] == "error":
                    record.errors.append(frame)
                else:
                    record.received.append(frame)
                    if frame["type"] == "request":
                        await self._answer(frame)
        except ConnectionClosed as closed:
            record.ended = min(record.ended, monotonic())
            if not self.is_leaving:
                record.code = closed.rcvd.code if closed.rcvd else 1006

    async def _answer(self, request):
        asker = self.history.sends[request["message_id"]].sender
        reply = {"type": "response", "method": None, "reply_to": request["message_id"]}
        await self.send(request["source"], answers=asker, **reply)

    async def send(self, target, answers=None, **fields):
        frame = wire.message(target, **fields)
        is_online = self.directory.get(target, {}).get("online", False)
        send = Send(frame["message_id"], self.record, target, monotonic(), is_online, answers)
        self.history.sends[send.id] = send
        with suppress(ConnectionClosed):
            await self.socket.send(json.dumps(frame))
        return send.id

    async def leave(self, politely):
        self.is_leaving, self.record.ended = True, min(self.record.ended, monotonic())
        await self.socket.close() if politely else self.socket.transport.abort()


class Person:
    """A user with one machine more than the limit allows. All users share the machine ids."""

    def __init__(self, world, http, seed, machines):
        self.world, self.http, self.machines = world, http, machines
        self.history, self.user = world.history, world.deployment.login()
        self.dice = random.Random(seed)
        self.aliases = (f"{n:06}" for n in itertools.count())
        self._devices = []

    @property
    def devices(self):
        self._devices = [each for each in self._devices if not each.task.done()]
        return self._devices

    async def live(self, pausing):
        async def repeat(action, pause):
            dice = random.Random(self.dice.random())
            while not pausing.is_set():
                with suppress(*NETWORK_ERRORS):
                    await action(dice)
                await asyncio.sleep(dice.uniform(0, 2 * pause))

        routines = (self._talk, 0.02), (self._return, 0.1), (self._move, 1), (self._manage, 0.5)
        await asyncio.gather(*(repeat(*routine) for routine in routines))

    async def _talk(self, dice):
        machine, target = dice.choice(self.machines), dice.choice(self.machines)
        kinds = dice.choices(["event", "request"], k=dice.randint(1, 4))
        for device in self.devices:
            if device.record.machine == machine and device.directory:
                for kind in kinds:
                    await device.send(target, type=kind)

    async def _return(self, dice):
        machine, n = dice.choice(self.machines), dice.randrange(3)
        if all(device.record.machine != machine for device in self.devices):
            await self._connect(machine, n)

    async def _move(self, dice):
        """The first two machines stay put, so that some connections last."""
        machine, n, how = dice.choice(self.machines[2:]), dice.randrange(3), dice.randrange(4)
        if how > 1:
            await self._connect(machine, n)
        else:
            for device in [each for each in self.devices if each.record.machine == machine]:
                await device.leave(politely=how)

    async def _connect(self, machine, n):
        record = Connection(self.user.id, machine, n, monotonic())
        options = {"open_timeout": 2, "close_timeout": 1, "max_queue": None}
        socket = await wire.open_socket(self.world.instances[n], self.user, **options)
        self._devices.append(Device(self.history, record, socket))

    async def _manage(self, dice):
        action = dice.choice(["rename", "rename", "revoke", "restore", "restore"])
        machine = dice.choice(self.machines[2 * (action == "revoke") :])
        alias = next(self.aliases) if action == "rename" else None
        method, path = ("PATCH", machine) if alias else ("POST", f"{machine}/{action}")
        call = Call(action, self.user.id, machine, monotonic(), 0, False, alias)
        self.history.calls.append(call)
        response = await self._rest(dice.randrange(3), method, path, json={"alias": alias})
        call.finished, call.succeeded = monotonic(), response.status_code == 200

    def _rest(self, n, method, path, **options):
        url = f"{self.world.instances[n].url}{wire.API}/{path}"
        return self.http.request(method, url, headers=self.user.headers, **options)

    async def check_at_rest(self):
        """Once all has healed, every snapshot is true and every open connection is routable."""

        def facts(views):
            return [(view["machine_id"], view["alias"], view["online"]) for view in views]

        async def snapshots_are_true():
            views = (await self._rest(0, "GET", "")).json()["data"] or []
            active = facts(view for view in views if view["status"] == "active")
            online = sorted(machine for machine, _, is_online in active if is_online)
            is_live = online == sorted(device.record.machine for device in self.devices)
            return is_live and all(facts(d.directory.values()) == active for d in self.devices)

        def all_arrived():
            arrived = {f["message_id"] for each in self.devices for f in each.record.received}
            return arrived.issuperset(probes)

        promise = "promise 4: a snapshot stays untrue"
        try:
            await wire.eventually(snapshots_are_true, 8)
            promise = "promise 3: an open connection is not routable"
            pairs = itertools.product(self.devices, repeat=2)
            probes = [await sender.send(target.record.machine) for sender, target in pairs]
            await wire.eventually(all_arrived, 8)
        except AssertionError:
            self.history.findings.append(f"{promise}, among {[d.record for d in self.devices]}")


async def note_own_stalls(history):
    while True:
        start = monotonic()
        await asyncio.sleep(0.1)
        if monotonic() - start > 1.1:
            history.faults.append(Fault(OWN_STALL, 0, start, monotonic()))


async def run(seed, faults, say=lambda _: None, kind=World, **settings):
    """Strike once with each of `faults`, in an order of the seed's, and return the history."""
    dice, history = random.Random(seed), History(ENDPOINT_LIMIT)
    strikes = [(fault, dice.randrange(3)) for fault in dice.sample(faults, len(faults))]
    machines = [wire.new_id() for _ in range(ENDPOINT_LIMIT + 1)]
    with kind(dice, history, **settings) as world:
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=10) as http:
            people = [Person(world, http, dice.random(), machines) for _ in range(USERS)]
            watching = asyncio.create_task(note_own_stalls(history))

            async def all_ready():
                return all(
                    [(await http.get(f"{i.url}/readyz")).is_success for i in world.instances]
                )

            for start in range(0, len(strikes), FAULTS_PER_CHECKPOINT):
                pausing = asyncio.Event()
                living = asyncio.gather(*(person.live(pausing) for person in people))
                for fault, n in strikes[start : start + FAULTS_PER_CHECKPOINT]:
                    await asyncio.sleep(1)
                    say(f"{monotonic():.3f} {fault} at instance {n}")
                    await world.strike(fault, n)
                    await asyncio.sleep(0.3)
                    await wire.eventually(all_ready)
                await asyncio.sleep(RECOVERY)
                pausing.set()
                await living
                await asyncio.gather(*(person.check_at_rest() for person in people))
            watching.cancel()
            for device in [device for person in people for device in person.devices]:
                device.task.cancel()  # Still open, as far as the history goes.
        world.deployment.check_output()
    return history


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--rounds", type=int, default=10, help="times through all the faults")
    parser.add_argument("--cluster", action="store_true", help="run on Redis Cluster")
    arguments = parser.parse_args()
    kind, faults = (ClusterWorld, CLUSTER_FAULTS) if arguments.cluster else (World, FAULTS)
    print(f"seed {arguments.seed}")
    history = asyncio.run(run(arguments.seed, faults * arguments.rounds, print, kind))
    violations = history.violations()
    print(history.summary(), *violations[:50], f"{len(violations)} violations", sep="\n")
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main())
