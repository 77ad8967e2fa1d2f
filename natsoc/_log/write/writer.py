"""The one write path: commits queue, leave in batches, and each caller is told its own outcome.

A commit never waits for others to arrive: commits gather only while earlier ones are in flight.
"""

import asyncio
import math
from collections.abc import Container
from functools import partial
from time import monotonic

from natsoc._errors import Conflict, OutcomeUnknown
from natsoc._format.commits import MAX_MESSAGES
from natsoc._log.admission import Admission
from natsoc._log.read.reader import Reader
from natsoc._log.write.batch import Batch, form_batches
from natsoc._log.write.fairness import Fairness
from natsoc._log.write.flight import Flight, Settler
from natsoc._log.write.pending import ABSENT, OPEN, STORED, UNKNOWN, Outcome, Pending
from natsoc._log.write.settle import Receipt
from natsoc._log.write.slowness import Slowness
from natsoc._telemetry import Telemetry
from natsoc._wire.acks import BATCH_DROPPED, BEHIND_RIVAL, Ack, Inquiry, Verdict, Write, batch_limit
from natsoc._wire.connection import TICK

ROUNDS = 2
"""A round is the batches that are sent together. With two in flight, the server works on one while
the callers prepare the next."""
_PROVED = Receipt(0, duplicate=False)
_QUEUED = "the writes queued before it in this process took too long"


class Writer:
    def __init__(self, reader: Reader, admission: Admission, telemetry: Telemetry) -> None:
        self.max_messages = MAX_MESSAGES
        """In one batch. An operator can set a lower limit, which only a refusal tells."""
        self._dropped_size = math.inf
        """Of a batch that the server dropped. That limit may be why."""
        self._reader = reader
        self._connection = connection = reader.connection
        self._loop = asyncio.get_running_loop()
        self._settler = Settler(reader, telemetry, self._send)
        self._pace = connection.pace
        self._admission = admission
        self.fairness = Fairness(connection.pace, connection.timeout)
        self._slowness = Slowness(connection.pace, reader.stream.replicas > 1)
        self._open: dict[Pending, Flight | None] = {}
        self._queue: list[Pending] = []
        self._queued: set[str] = set()
        """The filters of the commits in the queue."""
        self._busy: set[str] = set()
        self._moving: set[tuple[str, int]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._flights = self._messages = self._rounds = 0
        self._is_full = False
        self._scheduled: asyncio.Handle | None = None
        self._first_queued = 0.0
        self._round_trip = math.inf
        """Of the latest round that was sent while no other was in flight."""
        self._lone_round: set[Flight] | None = None
        self._sweep_at = math.inf
        self._sweeper: asyncio.TimerHandle | None = None
        connection.on_close(self._close)

    async def write(self, pending: Pending) -> Receipt | None:
        """It is queued before any other task runs. `None` if it must be decided again."""
        commit, deadline, now = pending.commit, pending.deadline, monotonic()
        pending.answer = self._loop.create_future()
        self._open[pending] = None
        self._admission.under_way += 1
        if pending.bases:
            pending.rest_on_bases()
        if (send_by := deadline.at - deadline.margin) < self._sweep_at:
            self._sweep_by(send_by)
        if pending.writes is None:
            at_once = not pending.shares
        else:
            at_once = (
                len(commit.messages) == 1
                and not pending.bases
                and (now >= self._slowness.share_until or not (self._flights or self._queue))
                and self._busy.isdisjoint(commit.guards)
                and self._queued.isdisjoint(commit.guards)
            )
        if at_once and now < send_by and not self._is_full and self._messages < self._pace.limit:
            self._launch(Batch.of(pending), now)
        else:
            self._first_queued = self._first_queued if self._queue else now
            self._queue.append(pending)
            self._queued.update(commit.guards)
            if pending.writes is None or self._busy.isdisjoint(commit.guards):
                self._schedule()
        try:
            outcome = await pending.answer
        except asyncio.CancelledError:
            self._withdraw(pending, None)
            raise
        if isinstance(outcome, Exception):
            raise outcome
        if outcome and outcome.sequence:
            self._reader.note_write(outcome.sequence)
        return outcome

    def _schedule(self) -> None:
        if self._queue and self._rounds < ROUNDS and not self._scheduled:
            self._scheduled = self._loop.call_soon(self._dispatch)

    def _dispatch(self, just_answered: int = 0) -> None:
        if self._scheduled:
            self._scheduled.cancel()
        self._scheduled, now, room = None, monotonic(), self._pace.limit - self._messages
        if room > 0:
            self._refuse_late(now)
        # Callers that are answered together send their next commits together, and the server idles
        # while they prepare them. Sending only half now puts the halves out of step. That pays if
        # preparing takes longer than a batch's fixed cost: about half of a full one's round trip.
        in_step = not self._rounds and len(self._queue) > 2 * just_answered
        if halved := in_step and now - self._first_queued > self._round_trip / 2:
            room = min(room, sum(len(each.commit.messages) for each in self._queue) / 2 or 1)
        queue, busy, round = self._queue, self._busy, set[Flight]()
        batches, self._queue = form_batches(queue, busy, self._moving, self.max_messages, room)
        for batch in batches:
            self._launch(batch, now, round)
        self._queued = {filter for each in self._queue for filter in each.commit.guards}
        self._lone_round = self._lone_round if self._rounds else round
        self._rounds += bool(round)
        self._is_full = bool(self._queue) and self._messages >= self._pace.limit
        if halved and batches:
            self._schedule()

    def _refuse_late(self, now: float) -> None:
        """A write that leaves too late for its ack would only have an unknown outcome."""
        for pending in self._queue:
            deadline = pending.deadline
            needed = min(self._pace.slowest, deadline.seconds / 2) if self._is_full else 0
            if pending.fate is OPEN and pending.commit.messages:
                if now < deadline.at - deadline.margin - needed:
                    return
                self._give_up(pending)

    def _launch(self, batch: Batch, now: float, round: set[Flight] | None = None) -> None:
        first = batch.members[0]
        commit, deadline = batch.seal() if batch.commits else first.commit, first.deadline
        flight = Flight(batch, commit, deadline, now, self._reader.reached)
        for pending in batch.members:
            self._open[pending] = flight
            if pending.deadline.at > deadline.at:
                flight.deadline = deadline = pending.deadline
        if first.writes is not None:
            self._busy.update(batch.expected)
        self._flights += 1
        self._messages += batch.messages
        if first.doubt:
            flight.may_be_stored, (flight.began, flight.before) = True, first.doubt
        if not batch.commits or first.is_suspect:
            return self._start_task(flight, BEHIND_RIVAL)
        if round is not None and batch.messages > 1 and first.shares:
            flight.round = round
            round.add(flight)
        self._send(flight, deadline.at)

    def _send(self, flight: Flight, expires: float) -> Write:
        """It is not sent on a link where the stream's identity has not been checked."""
        commit, connection = flight.commit, self._connection
        frames = [*commit.messages, *commit.trailers] if commit.trailers else commit.messages
        kind = Inquiry if len(frames) >= self._dropped_size else Write
        write = kind(frames, expires, connection.max_silence, stream=self._reader.stream.name)
        write.reconnects = self._reader.identity.reconnects
        write.on_end, flight.write = partial(self._answered, flight), write
        connection.submit(write, urgent=flight.round is not None)
        return write

    def _answered(self, flight: Flight, write: Write) -> None:
        ack, commit, now = write.ack, flight.commit, monotonic()
        if ack.code or write.asks_each:
            self._learn(ack, len(commit.messages) + len(commit.trailers))
        if round := flight.round:
            if round is self._lone_round and ack.verdict is Verdict.STORED:
                self._round_trip, self._lone_round = now - flight.began, None
            round.remove(flight)
            self._rounds, flight.round = self._rounds - (not round), None
            self._schedule()
        if flight.has_ended:
            return
        if ack.verdict is Verdict.STORED:
            if flight.batch.messages == 1:
                self._slowness.note_plain(self._flights, write.sent_at, now)
            self._stored(flight, ack.sequence - len(commit.trailers), now)
            if self._scheduled and (round is not None or not self._flights):
                self._dispatch(
                    len(flight.batch.members)
                )  # The server works while those callers do.
        elif flight.task is None:
            self._start_task(flight, ack)

    def _learn(self, ack: Ack, size: int) -> None:
        if ack.code == BATCH_DROPPED:
            self._dropped_size = min(self._dropped_size, size)
        elif limit := batch_limit(ack):
            self.max_messages, self._dropped_size = limit, limit + 1
        elif ack.verdict is Verdict.STORED:
            self.max_messages, self._dropped_size = max(self.max_messages, size), math.inf

    def _stored(self, flight: Flight, end: int, now: float) -> None:
        batch, guards = flight.batch, flight.commit.guards
        self._reader.note_stored(end)
        end -= batch.messages
        for pending in batch.commits:
            pending.end = end = end + len(pending.commit.messages)
        for pending in batch.members:
            if pending.commit.messages:
                pending.fate = STORED
                self._tell(pending, Receipt(pending.end, False))
            elif pending.fate is OPEN:
                # This batch was first sent after the check's call began, so its guards are fresh.
                left = pending.unproved or pending.commit.guards
                pending.unproved = {filter: left[filter] for filter in left if filter not in guards}
                if not pending.unproved:
                    self._end(pending, _PROVED)
        self._land(flight)
        for filter in self.fairness.due_to_pause(batch.writers, flight.began, now):
            self._busy.add(filter)
            self._loop.call_later(self.fairness.pause, self._resume, filter)

    def _resume(self, filter: str) -> None:
        self._busy.remove(filter)
        self._schedule()

    def _start_task(self, flight: Flight, ack: Ack) -> None:
        flight.task = task = self._loop.create_task(self._settle(flight, ack), name="natsoc settle")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _settle(self, flight: Flight, ack: Ack) -> None:
        batch = flight.batch
        outcomes: dict[Pending, Outcome]
        try:
            if batch.commits:
                outcomes = await self._settler.settle(flight, ack)
            else:
                heads = await self._reader.heads(batch.expected, flight.deadline)
                found = {f: head for f, (_, head) in zip(batch.expected, heads, strict=True)}
                for pending in batch.members:
                    pending.heads = found
                outcomes = dict.fromkeys(batch.members, _PROVED)
        except Exception as error:
            outcomes = self._settler.failed(flight, error)
        flight.task, last = None, outcomes.get(batch.commits[-1]) if batch.commits else None
        if isinstance(last, Receipt) and not last.duplicate:
            return self._stored(flight, last.sequence, monotonic())
        for pending, outcome in outcomes.items():
            self._end(pending, outcome, unknown=flight.may_be_stored, in_batch=outcomes)
        self._land(flight)

    def _land(self, flight: Flight) -> None:
        """Free what a batch held. Its members that are still open go back, ahead of all others."""
        batch, flight.has_ended, flight.write = flight.batch, True, None
        if flight.task:
            flight.task.cancel()
        self._flights -= 1
        self._messages -= batch.messages
        if batch.members[0].writes is not None:
            self._busy.difference_update(batch.expected)
        elif self._moving:
            self._moving.difference_update(batch.expected.items())
        for pending in reversed(batch.members):
            if pending.fate is OPEN:
                pending.answers = flight.answers
                pending.is_suspect &= len(batch.commits) > 1
                self._open[pending] = None
                self._queue.insert(0, pending)
                self._queued.update(pending.commit.guards)
                self._sweep_by(pending.deadline.at - pending.deadline.margin)
        self._schedule()

    def _end(
        self,
        pending: Pending,
        outcome: Outcome,
        unknown: bool = False,
        in_batch: Container[Pending] = (),
    ) -> None:
        """Set a commit's fate and tell its caller. If it is not stored, no dependent can be."""
        if pending.fate is not OPEN:
            return
        if isinstance(outcome, Receipt) and not outcome.duplicate:
            pending.fate, pending.end = STORED, outcome.sequence
        else:
            pending.fate = UNKNOWN if unknown or isinstance(outcome, OutcomeUnknown) else ABSENT
            if isinstance(outcome, Conflict) and pending.writes is not None:
                self.fairness.note_conflict(outcome.filter, monotonic())
        fallen = [] if pending.fate is STORED else list(pending.falls_with_it())
        self._tell(pending, outcome)
        for dependent in fallen:
            if dependent in in_batch:
                continue
            why = "the outcome of the write that it rests on is unknown"
            error = (
                self._settler.out_of_time(dependent, None, why) if pending.fate is UNKNOWN else None
            )
            dependent.fate = UNKNOWN if isinstance(error, OutcomeUnknown) else ABSENT
            self._tell(dependent, error)

    def _tell(self, pending: Pending, outcome: Outcome) -> None:
        del self._open[pending]
        self._admission.end()
        pending.ended()
        pending.bases = pending.dependents = None
        if not pending.answer.done():
            pending.answer.set_result(outcome)

    def _withdraw(self, pending: Pending, outcome: Outcome) -> None:
        """Take a commit back, unless it may be stored."""
        if pending.fate is not OPEN:
            return
        flight = self._open[pending]
        if pending.commit.messages and (flight.is_out if flight else pending.doubt):
            return
        self._end(pending, outcome)
        if flight and all(m.fate is not OPEN for m in flight.batch.commits or flight.batch.members):
            write = flight.write
            self._land(flight)
            if write:
                self._connection.finish(write)
        elif flight and flight.write and pending.commit.messages:
            self._connection.finish(flight.write)
        self._schedule()

    def _give_up(self, pending: Pending) -> None:
        flight = self._open[pending]
        queued = not flight and not pending.answers
        error = self._settler.out_of_time(pending, flight, _QUEUED if queued else "")
        if flight:
            self._withdraw(pending, error)
        else:
            self._end(pending, error)
            self._schedule()
        if not pending.answer.done():
            pending.answer.set_result(error)

    def _sweep_by(self, time: float) -> None:
        if time < self._sweep_at:
            if self._sweeper:
                self._sweeper.cancel()
            self._sweep_at = time
            self._sweeper = self._loop.call_later(max(time - monotonic(), TICK), self._sweep)

    def _sweep(self) -> None:
        """End the waits that are out of time. One timer for all is cheaper than one each."""
        now, next_due, self._sweep_at, self._sweeper = monotonic(), math.inf, math.inf, None
        for pending, flight in list(self._open.items()):
            due, unsent = pending.deadline.at, not flight or (flight.write and not flight.is_out)
            if pending.fate is not OPEN or (flight and pending.answer.done()):
                continue
            if now < due - pending.deadline.margin or (unsent and pending.commit.messages):
                due -= pending.deadline.margin
            elif flight and due == flight.deadline.at:
                continue  # Settling ends then, and knows more.
            if now >= due:
                self._give_up(pending)
            else:
                next_due = min(next_due, due)
        self._sweep_by(next_due)

    async def _close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        for task in self._tasks:
            task.cancel()
        for pending in list(self._open):
            if pending.fate is OPEN and (flight := self._open[pending]):
                outcomes = {m: self._settler.out_of_time(m, flight) for m in flight.batch.members}
                for member, outcome in outcomes.items():
                    self._end(member, outcome, in_batch=outcomes)
                self._land(flight)
            elif pending.fate is OPEN:
                self._end(pending, self._settler.out_of_time(pending, None))
        await asyncio.gather(*self._tasks, return_exceptions=True)
