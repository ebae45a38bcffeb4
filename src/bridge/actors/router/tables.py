"""The route tables of a partition's users on this instance, and their way through an outage.

When the subscription is interrupted, every table is suspended. The recovery tasks then take the
suspended users in batches, and each table resumes when its leases have been read again. Past the
grace, the connections of a table that is still suspended are closed.
"""

from collections.abc import Callable
from itertools import islice

from bridge import metrics
from bridge.actors import messages
from bridge.actors.messages import TRY_AGAIN, Attach, ConnectedUser, ListSuspended
from bridge.actors.router.table import RouteTable
from bridge.store.leases import FENCE_SECONDS, Presence
from bridge.store.registry import Roster

RECOVERY_BATCH = 500
RETRY_SECONDS = 1.0
# Closes are spread over this long, since the other instances must take all these endpoints in.
CLOSING_SECONDS = 4.0


class RouteTables:
    def __init__(
        self, instance: str, slots: int, grace: float, release: Callable[[str, str, int], None]
    ) -> None:
        self.by_user: dict[str, RouteTable] = {}
        self.recovering: dict[str, RouteTable] = {}  # Those that are suspended or await a lease.
        self.instance, self._grace, self._release = instance, grace, release
        self._slots: list[set[str]] = [set() for _ in range(slots)]  # Users, for the heartbeat.
        self._interruptions = 0
        self._is_subscribed = False
        self._questions: dict[bool, ListSuspended] = {}  # At most one from each recovery task.

    def attach(self, attach: Attach) -> None:
        self.by_user.setdefault(attach.user, RouteTable()).attach(attach)
        self._slot_of(attach.user).add(attach.user)

    def set_roster(self, user: str, roster: Roster, now: float) -> None:
        if (table := self.by_user.get(user)) and roster.revision >= table.roster.revision:
            table.roster = roster
            self.update(user, table, now)

    def set_presence(self, presence: Presence, now: float) -> None:
        table = self.by_user.get(presence.user)
        for machine, lease in presence.leases.items():
            is_ours = lease.instance == self.instance
            if is_ours and not (table and lease.generation in table.attached):
                # Redis may have come back with older data, and so undone this lease's release.
                self._release(presence.user, machine, lease.generation)
        if table:
            presence, revived = table.undo_rollback(presence)
            for machine, lease in revived.items():
                self._release(presence.user, machine, lease.generation)
            table.set_presence(presence, self.instance, now)
            self.update(presence.user, table, now, has_new_leases=True)

    def update(
        self, user: str, table: RouteTable, now: float, has_new_leases: bool = False
    ) -> None:
        """Call after any change to a table."""
        was_suspended, awaited = table.suspension is not None, len(table.awaited)
        table.reconcile(now)
        if not table.attached:
            del self.by_user[user]
            self._slot_of(user).remove(user)
        elif not table.suspension and (
            has_new_leases or was_suspended or awaited != len(table.awaited)
        ):
            next(iter(table.attached.values())).directory.tell(table.presence_to_show())
        if table.attached and (table.suspension or table.awaited):
            self.recovering[user] = table
        else:
            self.recovering.pop(user, None)

    def in_slots(self, slots: list[int]) -> list[ConnectedUser]:
        return [self._describe(user) for slot in slots for user in self._slots[slot]]

    # Outages.

    def suspend_all(self, now: float, *, is_subscribed: bool, needs_roster: bool = False) -> None:
        if is_subscribed or self._is_subscribed:
            self._is_subscribed = is_subscribed
            self._interruptions += 1
            for table in self.by_user.values():
                table.suspend(now, needs_roster)
            self.recovering |= self.by_user

    def verify(self, verified: messages.Verified, now: float) -> None:
        if verified.interruptions != self._interruptions:
            return  # These rosters may be older than the latest loss.
        for user, roster in verified.rosters.items():
            if table := self.by_user.get(user):
                if roster.revision > table.roster.revision:
                    directory = next(iter(table.attached.values())).directory
                    directory.offer(messages.RegistryChanged(roster.revision))
                    table.roster = roster
                table.verify(roster, now)
                self.update(user, table, now)

    def wait_for_users(self, question: ListSuspended) -> None:
        self._questions[question.needs_roster] = question

    def answer_questions(self, now: float) -> None:
        for needs_roster, question in list(self._questions.items()) if self._is_subscribed else ():
            due = (
                (user, table.suspension)
                for user, table in self.recovering.items()
                if table.suspension
                and table.suspension.needs_roster == needs_roster
                and table.suspension.retry_at <= now
            )
            if batch := list(islice(due, RECOVERY_BATCH)):
                for _, suspension in batch:
                    suspension.retry_at = now + RETRY_SECONDS
                users = [self._describe(user) for user, _ in batch]
                question.answer((self._interruptions, users))
                del self._questions[needs_roster]

    def check_times(self, now: float) -> None:
        # Redis may return at the very end of the grace, and the recovery then needs its time.
        closing_begins = now - self._grace - FENCE_SECONDS
        for user, table in list(self.recovering.items()):
            suspension, has_changed = table.suspension, bool(table.awaited)
            if suspension and suspension.since < closing_begins:
                for generation, attach in list(table.attached.items()):
                    delay = hash((user, attach.machine)) % 1000 / 1000 * CLOSING_SECONDS
                    if suspension.since + delay < closing_begins:
                        table.detach(generation, TRY_AGAIN)
                        has_changed = True
            if has_changed or (suspension and suspension.outdated):
                self.update(user, table, now)
        suspended = sum(bool(table.suspension) for table in self.recovering.values())
        metrics.suspended_users.set(self, suspended)

    def _describe(self, user: str) -> ConnectedUser:
        table = self.by_user[user]
        suspension = table.suspension
        outdated = suspension.outdated if suspension else ()
        return ConnectedUser(
            user,
            table.roster.revision,
            [attach for generation, attach in table.attached.items() if generation not in outdated],
            [generation for generation in table.attached if generation not in table.unclaimed],
            is_verified=suspension is not None and suspension.is_verified,
        )

    def _slot_of(self, user: str) -> set[str]:
        return self._slots[hash(user) % len(self._slots)]
