"""One actor for each partition of an instance.

It owns a route table for each user who is connected here. It accepts `ToRouter` messages, and
applies lease changes in the order of the subscription, so that a route is known before the first
message that needs it. It calls no store.
A crash closes its users' connections with 1013, and a new router takes over.
"""

from enum import Enum, auto
from time import monotonic

from bridge import metrics
from bridge.actors import messages
from bridge.actors.directory import rules
from bridge.actors.messages import Connection, Forward, Parcel, PubSub, ToRouter, Undeliverable
from bridge.actors.router.outcomes import Outcomes
from bridge.actors.router.tables import RouteTables
from bridge.actors.runtime import Actor, Scheduler
from bridge.protocol import problems
from bridge.protocol.frames import Problem
from bridge.store.leases import Presence

CHECK_SECONDS = 0.1


class Internal(Enum):
    CHECK_TIMES = auto()
    FLUSHED = auto()  # The connections have had their turn since a `Flush`.


Message = ToRouter | Internal


class RouterActor(Actor[Message]):
    KIND = "router"
    CAPACITY = 131_072

    def __init__(
        self, scheduler: Scheduler, tables: RouteTables, pubsub: PubSub, outcomes: Outcomes
    ) -> None:
        super().__init__(scheduler)
        self._tables, self._pubsub, self._record = tables, pubsub, outcomes.record
        self._table_of = tables.by_user.get
        self._trusted_until = 0.0
        self._has_timer = False
        self._settling: dict[tuple[str, int], Connection] = {}  # By user and generation.

    def receive(self, batch: list[Message]) -> None:
        now = monotonic()
        for message in batch:
            if type(message) is not Parcel:
                self._handle(message, now)
            elif now >= self._trusted_until:
                # A silent subscription may be hiding a revocation, so even local messages stop.
                self._refuse(message, problems.SERVICE_UNAVAILABLE)
            elif message.origin:
                self._route_arrival(message)
            else:
                self._route(message)
        if self._tables.recovering and not self._has_timer:
            self._has_timer = True
            self.tell_later(CHECK_SECONDS, Internal.CHECK_TIMES)
            self._tables.answer_questions(now)

    def _route(self, parcel: Parcel) -> None:
        table = self._table_of(parcel.user)
        if table is None or parcel.source_generation not in table.attached:
            self._record(parcel, "fenced")
        elif table.suspension:
            self._refuse(parcel, problems.SERVICE_UNAVAILABLE)
        elif (connection := table.local_routes.get(parcel.target)) is not None:
            if not connection.offer(parcel):
                self._refuse(parcel, problems.TARGET_BUSY)
        elif (lease := table.routes.get(parcel.target)) is None:
            ended = table.presence.leases.get(parcel.target)
            if not rules.is_active(table.roster, parcel.target, ended):
                self._refuse(parcel, problems.NO_SUCH_TARGET)
            elif parcel.target in table.awaited:
                self._refuse(parcel, problems.SERVICE_UNAVAILABLE)
            else:
                self._refuse(parcel, problems.TARGET_OFFLINE)
        elif lease.instance == self._tables.instance:
            self._refuse(parcel, problems.TARGET_OFFLINE)
        else:
            parcel.target_generation = lease.generation
            if not self._pubsub.offer(Forward(lease.instance, parcel)):
                self._refuse(parcel, problems.SERVICE_UNAVAILABLE)

    def _route_arrival(self, parcel: Parcel) -> None:
        table = self._table_of(parcel.user)
        if table is None or (target := table.attached.get(parcel.target_generation)) is None:
            self._refuse(parcel, problems.STALE_ROUTE)
        elif table.suspension:
            self._refuse(parcel, problems.SERVICE_UNAVAILABLE)
        elif table.is_superseded(parcel.source, parcel.source_generation):
            self._record(parcel, "fenced")
        elif not target.connection.offer(parcel):
            self._refuse(parcel, problems.TARGET_BUSY)

    def _refuse(self, parcel: Parcel, problem: Problem) -> None:
        self._record(parcel, problem.code)
        if parcel.origin:
            self._pubsub.tell(Undeliverable(parcel, problem))
        else:
            sender = parcel.user, parcel.source_generation
            self._tell_connection(messages.Refused(*sender, parcel.message_ids(), problem))

    def _tell_connection(self, message: messages.Refused | messages.Throttle) -> None:
        if (table := self._table_of(message.user)) and message.generation in table.attached:
            table.attached[message.generation].connection.tell(message)
        elif settling := self._settling.get((message.user, message.generation)):
            settling.tell(message)

    def _handle(self, message: Message, now: float) -> None:
        tables = self._tables
        match message:
            case Presence():
                tables.set_presence(message, now)
            case messages.Flush():
                self.tell_after_others(Internal.FLUSHED)
            case Internal.FLUSHED:
                self._pubsub.tell(messages.Flush())
            case messages.NewRoster(user, roster):
                tables.set_roster(user, roster, now)
            case messages.Attach():
                tables.attach(message)
            case messages.Detach():
                self._detach(message, now)
            case messages.Settled(user, generation):
                self._settling.pop((user, generation)).tell(message)
            case Undeliverable(parcel, problem):
                self._refuse(parcel, problem)
            case messages.Refused() | messages.Throttle():
                self._tell_connection(message)
            case messages.Trusted(until):
                self._trusted_until = until
            case messages.ListUsers(slots):
                message.answer(tables.in_slots(slots))
            case messages.Overdue(parcels):
                for parcel in parcels:
                    self._close_sender_if_both_are_open(parcel, now)
            case _:
                self._handle_outage(message, now)

    def _handle_outage(self, message: Message, now: float) -> None:
        tables = self._tables
        match message:
            case messages.Suspended():
                self._trusted_until = 0.0
                tables.suspend_all(now, is_subscribed=False)
            case messages.Subscribed(may_have_lost_data):
                tables.suspend_all(now, is_subscribed=True, needs_roster=may_have_lost_data)
            case messages.ListSuspended():
                tables.wait_for_users(message)
            case messages.Verified():
                tables.verify(message, now)
            case Internal.CHECK_TIMES:
                self._has_timer = False
                tables.check_times(now)
        tables.answer_questions(now)

    def _detach(self, detach: messages.Detach, now: float) -> None:
        if table := self._table_of(detach.user):
            for generation, attach in list(table.attached.items()):
                if attach.connection is detach.connection:
                    table.detach(generation)
                    if detach.awaits_settling:
                        peers = {
                            each.generation for each in (table.routes | table.awaited).values()
                        }
                        self._settling[detach.user, generation] = detach.connection
                        self._pubsub.tell(messages.Settle(detach.user, generation, peers))
            self._tables.update(detach.user, table, now)

    def _close_sender_if_both_are_open(self, parcel: Parcel, now: float) -> None:
        """No error would be true, and silence would break the promise, so only a close is left."""
        table = self._table_of(parcel.user)
        if table and parcel.source_generation in table.attached:
            lease = table.routes.get(parcel.target) or table.awaited.get(parcel.target)
            if lease and lease.generation == parcel.target_generation:
                table.detach(parcel.source_generation, messages.TRY_AGAIN)
                self._tables.update(parcel.user, table, now)

    def on_stop(self, unhandled: list[Message]) -> None:
        metrics.suspended_users.set(self._tables, None)
        for message in unhandled:
            if isinstance(message, Parcel | Undeliverable):
                parcel = message if isinstance(message, Parcel) else message.parcel
                self._record(parcel, "routing_stopped")
