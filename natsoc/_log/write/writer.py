"""The one write path: commits queue, leave in batches, and each caller is told its own outcome.

A commit never waits for others to arrive: commits gather only while earlier ones are in flight.
"""

import asyncio
import math
from collections.abc import Sequence
from functools import partial
from time import monotonic

from natsoc._errors import Conflict
from natsoc._format.commits import COMMIT
from natsoc._log.admission import Admission
from natsoc._log.read.reader import Reader
from natsoc._log.write.batch import Batch, form_batches
from natsoc._log.write.fairness import Fairness
from natsoc._log.write.flight import PROVED, Flight, Settler
from natsoc._log.write.limit import BatchLimit
from natsoc._log.write.outstanding import Outstanding
from natsoc._log.write.pending import OPEN, STORED, Pending
from natsoc._log.write.settle import Receipt
from natsoc._log.write.slowness import Slowness
from natsoc._telemetry import Telemetry
from natsoc._wire.acks import BEHIND_RIVAL, NO_RESPONDERS, Ack, Verdict, Write, batch_of_one
from natsoc._wire.tap import Frame

ROUNDS = 2
"""A round is the batches that are sent together. With two in flight, the server works on one while
the callers prepare the next."""
_QUEUE_SECONDS = 0.1


class Writer:
    def __init__(self, reader: Reader, admission: Admission, telemetry: Telemetry) -> None:
        self._reader = reader
        self._look = reader.look
        self._admission = admission
        self._connection = connection = reader.connection
        self._pace = connection.pace
        self._loop = asyncio.get_running_loop()
        self.limit = BatchLimit()
        self.fairness = Fairness(connection.pace, connection.timeout)
        self._slowness = Slowness(connection.pace)
        self._settler = Settler(reader, telemetry, self._send)
        self._outstanding = Outstanding(admission, self._settler, self._after_withdrawal)
        self._tasks: set[asyncio.Task[None]] = set()
        # What waits:
        self._queue: list[Pending] = []
        self._queued_filters: set[str] = set()
        self._first_queued = 0.0
        self._scheduled: asyncio.Handle | None = None
        self._is_full = False
        # What is in flight:
        self._flights = self._messages = self._rounds = 0
        self._busy: set[str] = set()
        self._moving: set[tuple[str, int]] = set()
        self._lone_round: set[Flight] | None = None
        self._round_trip = math.inf
        """Of the latest round that was sent while no other was in flight."""
        connection.on_close(self._close)
        self._look.on_restore = self._end_commands

    async def write(self, pending: Pending) -> Receipt | None:
        """It is queued before any other task runs. `None` if it must be decided again."""
        self._outstanding.add(pending)
        guards, now = pending.commit.guards, monotonic()
        is_free = pending.writes is None or self._busy.isdisjoint(guards)
        if is_free and self._goes_at_once(pending, now):
            self._launch(Batch.of(pending), now)
        else:
            self._first_queued = self._first_queued if self._queue else now
            self._queue.append(pending)
            self._queued_filters.update(guards)
            if is_free:
                self._schedule()
        try:
            outcome = await pending.answer
        except asyncio.CancelledError:
            self._outstanding.withdraw(pending)
            raise
        if isinstance(outcome, Exception):
            # Its batch may outlive the call, and the error will refer to all the caller's frames.
            pending.answer = self._loop.create_future()
            pending.answer.set_result(None)
            raise outcome
        if outcome and outcome.sequence:
            self._reader.note_write(outcome.sequence)
        return outcome

    def _goes_at_once(self, pending: Pending, now: float) -> bool:
        deadline, commit = pending.deadline, pending.commit
        needed = self._time_for(1) if now < self._admission.overloaded_until else 0
        if (
            self._is_full
            or self._messages >= self._pace.limit
            or now + needed >= deadline.at - deadline.margin
        ):
            return False
        if pending.writes is None:
            return not pending.shares
        sharing_pays = self._look.stream.is_clustered or now < self._slowness.share_until
        return (
            len(commit.messages) == 1
            and not pending.bases
            and (not sharing_pays or not (self._flights or self._queue))
            and self._queued_filters.isdisjoint(commit.guards)
        )

    def _schedule(self) -> None:
        if self._queue and self._rounds < ROUNDS and not self._scheduled:
            self._scheduled = self._loop.call_soon(self._dispatch)

    def _dispatch(self, just_answered: int = 0) -> None:
        now, room = monotonic(), self._pace.limit - self._messages
        queued = sum(len(each.commit.messages) for each in self._queue if each.fate is OPEN)
        if room > 0:
            self._refuse_late(now, queued)
        if self._scheduled:
            self._scheduled.cancel()
            self._scheduled = None
        # Callers that are answered together send their next commits together, and the server idles
        # while they prepare them. Sending only half now puts the halves out of step. That pays if
        # preparing takes longer than a batch's fixed cost: about half of a full one's round trip.
        in_step = not self._rounds and len(self._queue) > 2 * just_answered
        if halved := in_step and now - self._first_queued > self._round_trip / 2:
            room = min(room, queued / 2 or 1)
        queue, round = self._queue, set[Flight]()
        batches, self._queue = form_batches(
            queue, self._busy, self._moving, self.limit.messages, room
        )
        for batch in batches:
            self._launch(batch, now, round)
        self._queued_filters = {filter for each in self._queue for filter in each.commit.guards}
        self._lone_round = self._lone_round if self._rounds else round
        self._rounds += bool(round)
        self._is_full = bool(self._queue) and self._messages >= self._pace.limit
        if halved and batches:
            self._schedule()

    def _refuse_late(self, now: float, queued: int) -> None:
        """A write that leaves too late for its ack would only have an unknown outcome."""
        needed = self._time_for(queued)
        if now - self._first_queued < _QUEUE_SECONDS and now >= self._admission.overloaded_until:
            needed = 0  # There is no overload, and the pace may be out of date.
        for pending in self._queue:
            is_late = now + needed >= pending.deadline.at - pending.deadline.margin
            if is_late and pending.fate is OPEN and pending.commit.messages:
                self._admission.overloaded_until = now + pending.deadline.seconds
                self._outstanding.give_up(pending)

    def _time_for(self, more: int) -> float:
        sending = min(self._messages + more, self._pace.limit)
        return min(self._pace.time_for(sending), self._connection.timeout / 2)

    def _launch(self, batch: Batch, now: float, round: set[Flight] | None = None) -> None:
        first = batch.members[0]
        commit, deadline = batch.seal() if batch.commits else first.commit, first.deadline
        flight = Flight(batch, commit, deadline, now, self._look.reached)
        for pending in batch.members:
            self._outstanding.flights[pending] = flight
            if pending.deadline.at > deadline.at:
                flight.deadline = deadline = pending.deadline
        if first.writes is not None:
            self._busy.update(batch.expected)
        self._flights += 1
        self._messages += batch.messages
        if first.doubt:
            flight.may_be_stored, (flight.began, flight.before) = True, first.doubt
        if not batch.commits or first.is_suspect:
            return self._start_settling(flight, BEHIND_RIVAL)
        is_batch = batch.messages > 1 or self._look.stream.can_skip_checks
        if round is not None and is_batch and first.shares:
            flight.round = round
            round.add(flight)
        self._send(flight, deadline.at)

    def _send(self, flight: Flight, expires: float) -> Write:
        """It is not sent on a link over which the stream has not been looked at."""
        commit, connection = flight.commit, self._connection
        frames: Sequence[Frame]
        frames = [*commit.messages, *commit.trailers] if commit.trailers else commit.messages
        if len(frames) == 1 and self._look.stream.can_skip_checks:
            frames = [batch_of_one(frames[0])]
        kind = self.limit.kind_of_write(len(frames))
        write = kind(frames, expires, connection.max_silence, stream=self._look.stream.name)
        write.reconnects = self._look.reconnects
        write.on_end, flight.write = partial(self._answered, flight), write
        connection.submit(write, urgent=flight.round is not None)
        return write

    def _answered(self, flight: Flight, write: Write) -> None:
        """For any send of a batch, however late its ack is."""
        ack, commit, now = write.ack, flight.commit, monotonic()
        if ack.code or write.asks_each:
            self.limit.learn(ack, len(commit.messages) + len(commit.trailers))
        if round := flight.round:
            if round is self._lone_round and ack.verdict is Verdict.STORED:
                self._round_trip, self._lone_round = now - flight.began, None
            round.remove(flight)
            self._rounds, flight.round = self._rounds - (not round), None
            self._schedule()
        if flight.has_ended:
            return
        if ack is NO_RESPONDERS:  # The stream may be gone, and another be there by the resend.
            self._look.expire()
        if ack.verdict is Verdict.STORED:
            self._look.note_stored(write.sent_at)
            if flight.batch.messages == 1:
                self._slowness.note_plain(self._flights, write.sent_at, now)
            self._stored(flight, ack.sequence - len(commit.trailers), now)
            if self._scheduled and (round is not None or not self._flights):
                # Now, so that the server has work while these callers have theirs.
                self._dispatch(len(flight.batch.members))
        elif flight.task is None:
            self._start_settling(flight, ack)

    def _stored(self, flight: Flight, end: int, now: float) -> None:
        batch, look = flight.batch, self._look
        last = batch.commits[-1].commit
        if last.largest <= look.stream.largest_readable:  # A later look may read it.
            look.note_message(end, last.messages[-1][2][COMMIT])
        else:
            look.note_sequence(end)
        end -= batch.messages
        for pending in batch.commits:
            pending.end = end = end + len(pending.commit.messages)
        for pending in batch.members:
            if pending.commit.messages:
                pending.fate = STORED
                self._outstanding.tell(pending, Receipt(pending.end, False))
            elif pending.is_proved_by(flight.commit.guards):
                self._outstanding.end({pending: PROVED})
        self._land(flight)
        for filter in self.fairness.due_to_pause(batch.writers, flight.began, now):
            self._busy.add(filter)
            self._loop.call_later(self.fairness.pause, self._resume, filter)

    def _resume(self, filter: str) -> None:
        self._busy.discard(filter)
        self._schedule()

    def _start_settling(self, flight: Flight, ack: Ack) -> None:
        flight.task = task = self._loop.create_task(self._settle(flight, ack), name="natsoc settle")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _settle(self, flight: Flight, ack: Ack) -> None:
        outcomes, commits = await self._settler.settle(flight, ack), flight.batch.commits
        flight.task, last = None, outcomes.get(commits[-1]) if commits else None
        if isinstance(last, Receipt) and not last.duplicate:
            return self._stored(flight, last.sequence, monotonic())
        if isinstance(last, Conflict) and commits[-1].writes is not None:
            self.fairness.note_conflict(last.filter, monotonic())
        self._outstanding.end(outcomes, flight.may_be_stored)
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
                self._queue.insert(0, pending)
                self._queued_filters.update(pending.commit.guards)
                self._outstanding.set_waiting(pending)
                if pending.answer.done():  # Its caller has gone.
                    self._outstanding.withdraw(pending)
        self._schedule()

    def _after_withdrawal(self, pending: Pending, flight: Flight | None) -> None:
        if flight:
            batch, write = flight.batch, flight.write
            if is_empty := all(each.fate is not OPEN for each in batch.commits or batch.members):
                self._land(flight)
            if write and (is_empty or pending.commit.messages):
                self._connection.finish(write)  # It has not left. The others go in a new batch.
        self._schedule()

    def _end_commands(self) -> None:
        """After a restore. Their guards could hold on another history than they were decided on."""
        commands = {p: f for p, f in self._outstanding.flights.items() if p.writes is not None}
        self._outstanding.abandon(commands, "the stream was restored from a backup")
        for flight in set(filter(None, commands.values())):
            write = flight.write
            self._land(flight)
            if write:
                self._connection.finish(write)

    async def _close(self) -> None:
        flights = set(filter(None, self._outstanding.flights.values()))
        self._outstanding.close()
        for flight in flights:
            self._land(flight)
        await asyncio.gather(*self._tasks, return_exceptions=True)
