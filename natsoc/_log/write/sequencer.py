"""The one write path: commits queue, leave in batches, and each caller is told its own outcome.

Theory of operation
-------------------

A *commit* is one caller's write. A command's commit has a *step* on the *lane* of each aggregate
that it loaded (`lane.py`), and was decided on the state after that lane's earlier steps, whether or
not those are stored yet. A *check* is a commit with no messages: a refusal or a no-op, which may be
reported only once the state that it saw is known to have been the stored one. A `publish` or a
transaction has no steps, and brings its own guards.

A commit is *open* from `write` until its outcome is known. It moves like this:

    write ──> queued ──> in a batch ──> sent ──> ack: stored ──> its caller returns
                ^                        │
                │                        └──> any other ack, or none ──> settling
                └──── not stored, and not to blame ─────────────────────────┤
                                                                            └──> an outcome

1. The queue is flushed once in each turn of the event loop; at once for a lone writer, and early
   if many callers write in one turn. No commit waits for others to arrive. They gather only while
   earlier ones are in flight.
2. A flush forms batches (`forming.py`), adds guards and links (`batch.py`), and writes the socket
   once. A lane is in at most one batch at a time, so its tip is the right guard for that batch.
3. An ack of success stores the whole batch. Each lane's tip moves on, and the callers wake. A check
   is proved by a stored batch that guarded its lanes, or else by reading their heads.
4. Any other ack, or a second of silence, starts a task that *settles* the batch (`settler.py`).
   Silence proves nothing, since the batch may be stored, or may yet be. So it is resent unchanged,
   which its guards and message ids make safe. That ends when it is found in the stream, when a
   guard has moved past it for good, or at its callers' deadline. Its lanes stay taken meanwhile.
   If no resend of the whole can succeed, as with one forbidden subject, each commit is settled
   alone.
5. If a batch is absent for good, a command whose lane has moved gets a `Conflict`, and that lane is
   marked stale. Any other commit that may be the cause is tried alone. The rest go back to the
   head of the queue, and need not decide again.
6. A commit that fails takes with it all that were decided on it, on any of its lanes, and all that
   were decided on those. For them `write` returns `False`, and their callers decide again. If its
   outcome is unknown, those that have not been sent get `Unavailable` instead, and it is kept for
   a repeat under its key (`unsettled.py`).
7. A caller that is cancelled, or out of time, takes its commit back if that cannot have been
   stored. Otherwise the batch goes on without it, and one that is out of time gets
   `OutcomeUnknown`.

Nothing here calls the layer above, or decides who goes first. That is `turns.py`.
"""

import asyncio
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from time import monotonic

from natsoc._errors import Conflict, OutcomeUnknown
from natsoc._log.admission import Admission
from natsoc._log.read.reader import Reader
from natsoc._log.write.ack_times import AckTimes
from natsoc._log.write.batch import Batch
from natsoc._log.write.commit import Commit
from natsoc._log.write.forming import Claims, Limits, goes_alone
from natsoc._log.write.lane import Step
from natsoc._log.write.limit import BatchLimit
from natsoc._log.write.settle import Receipt
from natsoc._log.write.settler import PROVED, Outcome, Settler
from natsoc._log.write.unsettled import Unsettled
from natsoc._telemetry import Telemetry
from natsoc._time import Deadline
from natsoc._wire.acks import NO_RESPONDERS, READ_FIRST, Ack, Verdict, Write, batch_of_one
from natsoc._wire.connection import TICK

_SHARED_IN_FLIGHT = 2
"""With this many unanswered, no further shared batch leaves. The server works on one while the
callers prepare the next."""
_PLAIN_PER_FLUSH = 16
"""This many plain publishes do not wait for the end of the turn, or the server would idle."""
_QUEUED = "the writes queued before it in this process took too long"
_BASE_UNKNOWN = "the outcome of the write that it rests on is unknown"
_STORED = Verdict.STORED


class Sequencer:
    def __init__(self, reader: Reader, admission: Admission, telemetry: Telemetry) -> None:
        self.limit = BatchLimit()
        self.unsettled = Unsettled()
        self._reader = reader
        self._look = reader.look
        self._connection = reader.connection
        self._pace = reader.connection.pace
        self._admission = admission
        self._loop = asyncio.get_running_loop()
        self._settler = Settler(reader, telemetry, self._resend)
        self._ack_times = AckTimes(self._pace)
        self._open: dict[Commit, None] = {}
        self._sweep_at = math.inf
        self._sweeper: asyncio.TimerHandle | None = None
        # What waits:
        self._queue: list[Commit] = []
        self._first_queued = 0.0
        self._writers = 0
        """How many commits were open at the first ack since the last flush."""
        self._is_first_ack = True
        self._next_flush: asyncio.Handle | None = None
        # What is in flight:
        self._claims = Claims()
        self._batches = 0
        self._shared_batches = 0
        self._messages = 0
        self._prefers_plain = not self._look.stream.is_clustered
        self._connection.on_close(self._close)
        self._look.on_restore = self._end_commands

    # A commit comes in.

    async def write(self, commit: Commit, deadline: Deadline, steps: Sequence[Step] = ()) -> bool:
        """`True` if it is stored, a duplicate, or a check that holds. `False` if it must be decided
        again, as what it rested on is absent or was restored. Any other outcome is raised.

        It is on its lanes and in the queue before any other task runs. None of `steps` may have
        been overtaken.
        """
        commit.deadline = deadline
        commit.answer = asyncio.Future(loop=self._loop)
        if steps:
            commit.put_on_lanes(steps)
        commit.shares = commit.shares and self._may_share(commit)
        self._open[commit] = None
        self._admission.under_way += 1
        if deadline.at - deadline.margin < self._sweep_at:
            self._sweep_by(deadline.at - deadline.margin)
        self._enqueue(commit)
        try:
            await commit.answer
        except asyncio.CancelledError:
            self._withdraw(commit)
            raise
        if commit.error:
            try:
                raise commit.error
            finally:  # Its batch may outlive the call, and the error has all the caller's frames.
                commit.error = None
        if commit.end:
            self._reader.note_write(commit.end)
        return commit.stands

    def _may_share(self, commit: Commit) -> bool:
        """Whether it may share a batch. A `publish` gains nothing, unless it is a batch anyway."""
        stream = self._look.stream
        if len(commit.frames) > commit.length or stream.can_tear_batches:
            return False
        return bool(commit.steps) or commit.length > 1 or stream.can_skip_checks

    def _enqueue(self, commit: Commit) -> None:
        is_first = not self._queue
        if is_first:
            self._first_queued = monotonic()
        self._queue.append(commit)
        is_lone = is_first and not self._batches and self._writers <= 1
        if is_lone and (commit.length == 1 or not commit.shares):
            self._flush()
        elif self._next_flush:
            if self._gains_by_early_flush(commit):
                self._flush()
        # Otherwise it can leave only when a batch is released, and that flushes.
        elif self._messages < self._pace.limit and self._claims.are_free(commit):
            may_share = self._shared_batches < _SHARED_IN_FLIGHT
            if may_share or not commit.frames or goes_alone(commit, self._prefers_plain):
                self._flush_soon()

    # It leaves in a batch.

    def _gains_by_early_flush(self, commit: Commit) -> bool:
        """Callers that are answered together write again together, and the server idles while they
        decide. Sending half of them early puts the halves out of step. That pays if deciding takes
        longer than the fixed cost of a second batch."""
        queued = len(self._queue)
        if queued >= _PLAIN_PER_FLUSH and goes_alone(commit, self._prefers_plain):
            return True
        if queued != self._writers // 2 or self._shared_batches:
            return False
        gathering = monotonic() - self._first_queued
        return gathering > self._ack_times.quickest_batch / 2

    def _flush_soon(self) -> None:
        if self._queue and not self._next_flush:
            self._next_flush = self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        now = monotonic()
        stream = self._look.stream
        room = self._pace.limit - self._messages
        if room > 0:
            self._refuse_late(now)
        if self._next_flush:
            self._next_flush.cancel()
            self._next_flush = None
        self._is_first_ack = True
        self._prefers_plain = not stream.is_clustered and now >= self._ack_times.share_until
        may_share = self._shared_batches < _SHARED_IN_FLIGHT
        limits = Limits(room, self.limit.messages, self._prefers_plain, may_share)
        batches, self._queue = self._claims.form_batches(self._queue, limits)

        max_message = self._reader.max_message
        writes = []
        for batch in batches:
            batch.fix_messages(max_message)
            if write := self._launch(batch, now):
                writes.append(write)
        self._connection.send(writes)

    def _refuse_late(self, now: float) -> None:
        """A write that leaves too late for its ack would only have an unknown outcome."""
        needed = 0.0
        if self._admission.may_be_overloaded(now, self._first_queued):
            queued = sum(commit.length for commit in self._queue if commit.is_open)
            needed = self._admission.time_to_send(self._messages + queued)
        if now + needed >= self._sweep_at:  # No commit's time to leave ends earlier.
            for commit in self._queue:
                is_due = commit.is_open and commit.frames
                if is_due and self._admission.is_too_late(commit.deadline, now, needed):
                    self._give_up(commit)

    def _launch(self, batch: Batch, now: float) -> Write | None:
        """Start a batch. Returns its first send, or `None` if it begins with reading."""
        first = batch.members[0]
        self._batches += 1
        self._messages += batch.length
        batch.queued_at = self._first_queued
        batch.began = now
        batch.before = self._look.reached
        if first.unsettled_send:
            batch.may_be_stored = True
            batch.began, batch.before = first.unsettled_send
        if not batch.commits or first.reads_first:
            self._start_settling(batch, READ_FIRST)
            return None
        if first.shares and (batch.length > 1 or self._look.stream.can_skip_checks):
            batch.is_counted = True
            self._shared_batches += 1
        return self._new_write(batch, batch.deadline.at)

    def _new_write(self, batch: Batch, expires: float) -> Write:
        stream = self._look.stream
        frames = batch.frames
        if stream.can_skip_checks and len(frames) == 1:
            frames = [batch_of_one(frames[0])]
        kind = self.limit.kind_of_write(len(frames))
        write = kind(frames, expires, self._connection.max_silence, stream=stream.name)
        # It is not sent on a link over which the stream has not been looked at.
        write.reconnects = self._look.reconnects
        write.on_end = partial(self._answered, batch)
        batch.write = write
        return write

    def _resend(self, batch: Batch, expires: float) -> Write:
        write = self._new_write(batch, expires)
        self._connection.send([write])
        return write

    # The batch is answered, or is not.

    def _answered(self, batch: Batch, write: Write) -> None:
        """Called for each send of a batch: at its ack, however late, or after a silence."""
        ack = write.ack
        if ack.code or write.asks_each:
            self.limit.learn(ack, len(batch.frames))
        if self._is_first_ack:
            self._is_first_ack = False
            self._writers = len(self._open)
        was_counted = batch.is_counted
        if was_counted:
            batch.is_counted = False
            self._shared_batches -= 1
            self._flush_soon()
        if batch.is_released:
            return
        if ack.verdict is _STORED:
            self._look.note_stored(write.sent_at)
            self._time_ack(batch, write)
            trailers = len(batch.frames) - batch.length
            self._store(batch, ack.sequence - trailers)
            if self._next_flush and (was_counted or not self._batches):
                self._flush()  # Now, so that the server has work while these callers have theirs.
            return
        if ack is NO_RESPONDERS:  # The stream may be gone, and another be there by the resend.
            self._look.expire()
        if batch.settling is None:
            self._start_settling(batch, ack)

    def _time_ack(self, batch: Batch, write: Write) -> None:
        now = monotonic()
        if batch.length == 1:
            self._ack_times.note_plain(now - batch.queued_at, self._batches, now)
        else:
            self._ack_times.note_batch(now - batch.queued_at, now - write.sent_at, now)

    def _store(self, batch: Batch, end: int) -> None:
        """End a batch that is stored whole, with its last message at the sequence `end`."""
        last = batch.commits[-1]
        if last.largest <= self._look.stream.largest_readable:  # A later look may read it.
            self._look.note_message(end, last.frames[last.length - 1][2])
        else:
            self._look.note_sequence(end)
        self._store_members(batch, end)
        self._release(batch)

    def _store_members(self, batch: Batch, end: int) -> None:
        sequence = end - batch.length
        for commit in batch.members:
            sequence += commit.length
            if not commit.is_open:
                continue
            if commit.frames:
                commit.store(sequence, batch.links)
                self._finish(commit, stands=True)
            # A check that has other lanes than the batch guarded goes back to the queue for those.
            elif commit.prove(batch.guards):
                self._finish(commit, stands=True)

    def _start_settling(self, batch: Batch, ack: Ack) -> None:
        batch.settling = self._connection.start_task(self._settle(batch, ack), "natsoc settle")

    async def _settle(self, batch: Batch, ack: Ack) -> None:
        outcomes = await self._settler.settle(batch, ack)
        batch.settling = None
        stored = [
            outcome.sequence
            for outcome in map(outcomes.get, batch.commits)
            if isinstance(outcome, Receipt) and not outcome.duplicate
        ]
        if stored and len(stored) == len(batch.commits):
            self._store(batch, stored[-1])
            return
        if stored:  # The server ran out of storage half way.
            self._store_members(batch.first_part(len(stored), self._reader.max_message), stored[-1])
        for check in batch.members:
            if check.is_open and outcomes.get(check) is PROVED:
                check.prove(check.claims)
                self._finish(check, stands=True)
        self._end_all(outcomes, batch.may_be_stored)
        self._release(batch)

    def _release(self, batch: Batch) -> None:
        """Free what a batch had. Its members that are still open go back, ahead of all others."""
        batch.is_released = True
        batch.write = None
        if batch.settling:
            batch.settling.cancel()
        self._batches -= 1
        self._messages -= batch.length
        self._claims.free(batch)
        left = []
        for commit in batch.members:
            commit.batch = None
            if commit.is_open:
                left.append(commit)
        if left:
            self._requeue(left, batch)
        self._flush_soon()

    def _requeue(self, commits: list[Commit], batch: Batch) -> None:
        if not self._queue:
            self._first_queued = monotonic()
        self._queue[:0] = commits
        for commit in commits:
            commit.acks = batch.acks
            commit.reads_first &= batch.is_shared
            self._sweep_by(commit.deadline.at - commit.deadline.margin)
        for commit in commits:
            if commit.answer.done():  # Its caller has gone.
                self._withdraw(commit)

    # A commit ends.

    def _finish(self, commit: Commit, stands: bool, error: Exception | None = None) -> None:
        """Tell the caller the outcome. The commit must already be off its lanes."""
        commit.is_open = False
        commit.stands = stands
        del self._open[commit]
        self._admission.end()
        if not commit.answer.done():
            commit.error = error
            commit.answer.set_result(None)

    def _end_all(self, outcomes: Mapping[Commit, Outcome | None], may_be_stored: bool) -> None:
        """End commits with an error, as duplicates, or with `None` to be decided again."""
        for commit, outcome in outcomes.items():
            if not commit.is_open:
                continue
            if isinstance(outcome, Receipt):
                commit.end = outcome.sequence
                commit.is_duplicate = True
            is_unknown = may_be_stored or isinstance(outcome, OutcomeUnknown)
            if is_unknown and commit.batch:
                self.unsettled.add(commit, commit.batch)
            fallen = commit.take_off_lanes(is_unknown, isinstance(outcome, Conflict))
            error = outcome if isinstance(outcome, Exception) else None
            self._finish(commit, commit.is_duplicate, error)
            for each in fallen:
                if each not in outcomes:
                    error = self._settler.out_of_time(each, _BASE_UNKNOWN) if is_unknown else None
                    self._finish(each, False, error)

    def _withdraw(self, commit: Commit, error: Exception | None = None) -> None:
        """Take a commit back, unless it may be stored."""
        if not commit.is_open or commit.may_be_stored:
            return
        self._end_all({commit: error}, may_be_stored=False)
        if batch := commit.batch:
            write = batch.write
            is_empty = not any(each.is_open for each in batch.commits or batch.members)
            if is_empty:
                self._release(batch)
            if write and (is_empty or commit.frames):
                self._connection.finish(write)  # It has not left. The others go in a new batch.
        self._flush_soon()

    def _give_up(self, commit: Commit) -> None:
        """Answer a caller whose time is up. Its batch goes on, for the other commits' sake."""
        error = self._settler.out_of_time(commit, "" if commit.batch or commit.acks else _QUEUED)
        if not commit.may_be_stored:
            self._withdraw(commit, error)
        elif commit.batch:
            if not commit.answer.done():
                commit.error = error
                commit.answer.set_result(None)
        else:
            self._end_all({commit: error}, may_be_stored=True)
            self._flush_soon()

    def _sweep_by(self, time: float) -> None:
        if time < self._sweep_at:
            if self._sweeper:
                self._sweeper.cancel()
            self._sweep_at = time
            self._sweeper = self._loop.call_later(max(time - monotonic(), TICK), self._sweep)

    def _sweep(self) -> None:
        """End the waits that are out of time. One timer for all is cheaper than one each."""
        now = monotonic()
        next_due = self._sweep_at = math.inf
        self._sweeper = None
        for commit in list(self._open):
            due = _due_time(commit, now) if commit.is_open else math.inf
            if now >= due:
                self._give_up(commit)
            else:
                next_due = min(next_due, due)
        self._sweep_by(next_due)

    def _end_commands(self) -> None:
        """End all commands after a restore, since their guards could hold on another history."""
        commands = [commit for commit in self._open if commit.steps]
        sent = [commit for commit in commands if commit.may_be_stored]
        why = "the stream was restored from a backup"
        self._end_all({commit: self._settler.out_of_time(commit, why) for commit in sent}, True)
        self._end_all(dict.fromkeys(commands), may_be_stored=False)
        self._abandon_batches(commands)
        self.unsettled.clear()

    async def _close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        commits = list(self._open)
        self._end_all({commit: self._settler.out_of_time(commit) for commit in commits}, False)
        self._abandon_batches(commits)

    def _abandon_batches(self, commits: Iterable[Commit]) -> None:
        for batch in {commit.batch for commit in commits if commit.batch}:
            write = batch.write
            self._release(batch)
            if write:
                self._connection.finish(write)


def _due_time(commit: Commit, now: float) -> float:
    """When the sweep must next look at an open commit. If that is now, its time is up."""
    batch = commit.batch
    deadline = commit.deadline
    send_by = deadline.at - deadline.margin
    if batch and commit.answer.done():
        return math.inf
    is_unsent = not batch or (batch.write and not batch.is_out)
    if now < send_by or (is_unsent and commit.frames):
        return send_by
    if batch and deadline.at == batch.deadline.at:
        return math.inf  # Settling ends then, and knows more.
    return deadline.at
