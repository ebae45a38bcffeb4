"""One actor for each instance.

It owns a route table for each user who is connected here. It accepts `ToRouter` messages, and
applies lease changes in the order of the subscription, so that a route is known before the first
message that needs it. It calls no store.
A crash closes all of this instance's connections with 1013, and a new router takes over.
"""

from time import monotonic

from bridge.actors import messages
from bridge.actors.directory import rules
from bridge.actors.messages import Connection, Parcel, Publish, PubSub, ToRouter
from bridge.actors.router.outcomes import Outcomes
from bridge.actors.router.table import RouteTable
from bridge.actors.runtime import Actor, Scheduler
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.protocol.frames import Problem
from bridge.store.leases import Presence


class RouterActor(Actor[ToRouter]):
    KIND = "router"
    CAPACITY = 131_072

    def __init__(
        self, scheduler: Scheduler, instance: str, pubsub: PubSub, outcomes: Outcomes, slots: int
    ) -> None:
        super().__init__(scheduler)
        self._instance, self._pubsub, self._record = instance, pubsub, outcomes.record
        self._trusted_until = 0.0
        self._tables: dict[str, RouteTable] = {}
        self._slots: list[set[str]] = [set() for _ in range(slots)]  # Users, for the heartbeat.
        self._settling: dict[tuple[str, int], Connection] = {}  # By user and generation.

    def receive(self, batch: list[ToRouter]) -> None:
        now = monotonic()
        for message in batch:
            if type(message) is not Parcel:
                self._handle(message)
            elif now >= self._trusted_until:
                # A silent subscription may be hiding a revocation, so even local messages stop.
                self._refuse(message, problems.SERVICE_UNAVAILABLE)
            elif message.origin:
                self._route_arrival(message)
            else:
                self._route(message)

    def _route(self, parcel: Parcel) -> None:
        table = self._tables.get(parcel.user)
        if table is None or parcel.source_generation not in table.attached:
            self._record(parcel, "fenced")
        elif (lease := table.routes.get(parcel.target)) is None:
            is_own = rules.is_active(table.roster, parcel.target, table.leases.get(parcel.target))
            self._refuse(parcel, problems.TARGET_OFFLINE if is_own else problems.NO_SUCH_TARGET)
        elif (target := table.attached.get(lease.generation)) is not None:
            if not target.connection.offer(parcel):
                self._refuse(parcel, problems.TARGET_BUSY)
        elif lease.instance == self._instance:
            self._refuse(parcel, problems.TARGET_OFFLINE)
        else:
            parcel.origin, parcel.target_generation = self._instance, lease.generation
            if lease.instance not in table.sent_to:
                table.sent_to += (lease.instance,)
            if not self._pubsub.offer(Publish(lease.instance, parcel, parcel.size)):
                self._refuse(parcel, problems.SERVICE_UNAVAILABLE)

    def _route_arrival(self, parcel: Parcel) -> None:
        table = self._tables.get(parcel.user)
        if table is None or (target := table.attached.get(parcel.target_generation)) is None:
            self._refuse(parcel, problems.STALE_ROUTE)
        elif table.is_superseded(parcel.source, parcel.source_generation):
            self._record(parcel, "fenced")
        elif not target.connection.offer(parcel):
            self._refuse(parcel, problems.TARGET_BUSY)

    def _refuse(self, parcel: Parcel, problem: Problem) -> None:
        self._record(parcel, problem.code)
        sender = parcel.user, parcel.source_generation
        refused = messages.Refused(*sender, parcel.message_ids(), problem)
        if parcel.origin in ("", self._instance):
            self._handle(refused)
        else:
            self._pubsub.tell(Publish(parcel.origin, refused))

    def _handle(self, message: ToRouter) -> None:
        match message:
            case Presence(user) if table := self._tables.get(user):
                table.leases = message.leases
                next(iter(table.attached.values())).directory.tell(message)
                table.reconcile()
                self._forget_if_empty(user, table)
            case messages.NewRoster(user, roster) if table := self._tables.get(user):
                table.roster = roster
                table.reconcile()
                self._forget_if_empty(user, table)
            case messages.Attach(user):
                self._tables.setdefault(user, RouteTable()).attach(message)
                self._slot_of(user).add(user)
            case messages.Detach(user) if table := self._tables.get(user):
                self._detach(table, message)
            case messages.Settled(user, generation, is_certain):
                code = CloseCode.NORMAL if is_certain else CloseCode.TRY_AGAIN_LATER
                self._settling.pop((user, generation)).tell(messages.Close(code))
            case messages.Undeliverable(parcel, problem):
                self._refuse(parcel, problem)
            case messages.Refused(user, generation):
                if (table := self._tables.get(user)) and generation in table.attached:
                    table.attached[generation].connection.tell(message)
                elif settling := self._settling.get((user, generation)):
                    settling.tell(message)
            case messages.Trusted(until):
                self._trusted_until = until
            case messages.Barrier(origin, token):
                self.tell_after_others(messages.BarrierAck(origin, token))
            case messages.BarrierAck(origin):
                self._pubsub.tell(Publish(origin, message))
            case messages.ListUsers(slots):
                message.answer([self._describe(user) for n in slots for user in self._slots[n]])

    def _detach(self, table: RouteTable, detach: messages.Detach) -> None:
        for generation, attach in list(table.attached.items()):
            if attach.connection is detach.connection:
                table.detach(generation)
                if detach.after_peer_close:
                    self._settling[detach.user, generation] = detach.connection
                    self._pubsub.tell(messages.Settle(detach.user, generation, table.sent_to))
        self._forget_if_empty(detach.user, table)

    def _describe(self, user: str) -> messages.ConnectedUser:
        table = self._tables[user]
        claimed = [generation for generation in table.attached if generation not in table.unclaimed]
        attached = list(table.attached.values())
        return messages.ConnectedUser(user, table.roster.revision, attached, claimed)

    def _forget_if_empty(self, user: str, table: RouteTable) -> None:
        if not table.attached:
            del self._tables[user]
            self._slot_of(user).remove(user)

    def _slot_of(self, user: str) -> set[str]:
        return self._slots[hash(user) % len(self._slots)]

    def on_stop(self, unhandled: list[ToRouter]) -> None:
        for message in unhandled:
            if isinstance(message, Parcel | messages.Undeliverable):
                parcel = message if isinstance(message, Parcel) else message.parcel
                self._record(parcel, "routing_stopped")
