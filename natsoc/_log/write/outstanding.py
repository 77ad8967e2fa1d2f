"""The commits whose fate is open: telling each caller its outcome, in time whatever happens."""

import asyncio
import math
from collections.abc import Callable, Collection, Mapping
from time import monotonic

from natsoc._errors import OutcomeUnknown
from natsoc._log.admission import Admission
from natsoc._log.write.flight import Flight, Settler
from natsoc._log.write.pending import ABSENT, OPEN, STORED, UNKNOWN, Outcome, Pending
from natsoc._log.write.settle import Receipt
from natsoc._wire.connection import TICK

_QUEUED = "the writes queued before it in this process took too long"
_BASE_UNKNOWN = "the outcome of the write that it rests on is unknown"


class Outstanding:
    def __init__(
        self,
        admission: Admission,
        settler: Settler,
        on_withdrawal: Callable[[Pending, Flight | None], None],
    ) -> None:
        self.flights: dict[Pending, Flight | None] = {}
        """Each open commit, with its batch once it has one."""
        self._admission = admission
        self._settler = settler
        self._on_withdrawal = on_withdrawal
        self._loop = asyncio.get_running_loop()
        self._sweep_at = math.inf
        self._sweeper: asyncio.TimerHandle | None = None

    def add(self, pending: Pending) -> None:
        pending.answer = self._loop.create_future()
        self._admission.under_way += 1
        if pending.bases:
            pending.rest_on_bases()
        self.set_waiting(pending)

    def set_waiting(self, pending: Pending) -> None:
        self.flights[pending] = None
        if (send_by := pending.deadline.at - pending.deadline.margin) < self._sweep_at:
            self._sweep_by(send_by)

    def tell(self, pending: Pending, outcome: Outcome) -> None:
        """Once its fate is set."""
        del self.flights[pending]
        self._admission.end()
        pending.ended()
        pending.bases = pending.dependents = None
        if not pending.answer.done():
            pending.answer.set_result(outcome)

    def end(self, outcomes: Mapping[Pending, Outcome], may_be_stored: bool = False) -> None:
        """If a commit is not stored, neither is any that rests on it."""
        for pending, outcome in outcomes.items():
            if pending.fate is not OPEN:
                continue
            if isinstance(outcome, Receipt) and not outcome.duplicate:
                pending.fate, pending.end = STORED, outcome.sequence
                self.tell(pending, outcome)
                continue
            is_unknown = may_be_stored or isinstance(outcome, OutcomeUnknown)
            fallen = [each for each in pending.falls_with_it() if each not in outcomes]
            pending.fate = UNKNOWN if is_unknown else ABSENT
            self.tell(pending, outcome)
            for each in fallen:
                error = self._settler.out_of_time(each, None, _BASE_UNKNOWN) if is_unknown else None
                each.fate = UNKNOWN if isinstance(error, OutcomeUnknown) else ABSENT
                self.tell(each, error)

    def withdraw(self, pending: Pending, outcome: Outcome = None) -> None:
        """Take a commit back, unless it may be stored."""
        if pending.fate is OPEN:
            flight = self.flights[pending]
            if not self._may_be_stored(pending):
                self.end({pending: outcome})
                self._on_withdrawal(pending, flight)

    def abandon(self, commits: Collection[Pending], why: str) -> None:
        """Each is to be decided again; or if it may be stored, its outcome is unknown."""
        sent = filter(self._may_be_stored, commits)
        self.end({each: self._settler.out_of_time(each, self.flights[each], why) for each in sent})
        self.end(dict.fromkeys(commits))

    def _may_be_stored(self, pending: Pending) -> bool:
        flight = self.flights[pending]
        return bool(pending.commit.messages and (flight.is_out if flight else pending.doubt))

    def give_up(self, pending: Pending) -> None:
        """Its caller's time is up. Its batch goes on, for the others and for what rests on it."""
        flight = self.flights[pending]
        why = "" if flight or pending.answers else _QUEUED
        self.withdraw(pending, error := self._settler.out_of_time(pending, flight, why))
        if pending.fate is OPEN and not flight:
            self.end({pending: error})
            self._on_withdrawal(pending, None)
        elif not pending.answer.done():
            pending.answer.set_result(error)

    def close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        self.end({each: self._settler.out_of_time(each, at) for each, at in self.flights.items()})

    def _sweep_by(self, time: float) -> None:
        if time < self._sweep_at:
            if self._sweeper:
                self._sweeper.cancel()
            self._sweep_at = time
            self._sweeper = self._loop.call_later(max(time - monotonic(), TICK), self._sweep)

    def _sweep(self) -> None:
        """End the waits that are out of time. One timer for all is cheaper than one each."""
        now, next_due, self._sweep_at, self._sweeper = monotonic(), math.inf, math.inf, None
        for pending, flight in list(self.flights.items()):
            if pending.fate is not OPEN or (flight and pending.answer.done()):
                continue
            due, margin = pending.deadline.at, pending.deadline.margin
            is_unsent = not flight or (flight.write and not flight.is_out)
            if now < due - margin or (is_unsent and pending.commit.messages):
                due -= margin
            elif flight and due == flight.deadline.at:
                continue  # Settling ends then, and knows more.
            if now >= due:
                self.give_up(pending)
            else:
                next_due = min(next_due, due)
        self._sweep_by(next_due)
