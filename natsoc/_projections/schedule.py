"""The runner's decisions: what runs next, what follows a failure, what may be checkpointed.

Each event that has been read waits in a *track*, a queue of events that must be handled in order.
With concurrency each aggregate has a track; without, there is only one. A track is either ready,
running one job, or paused after a failure. The ready track with the oldest event goes first. Parked
events are in no track, and `ParkedRetries` says when each is tried again.

Nothing here does I/O or reads a clock. `now` is in seconds on the monotonic clock, and `time` in
nanoseconds since 1970.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import chain, filterfalse, islice
from typing import Literal, NamedTuple

from natsoc._format.checkpoints import (
    Ahead,
    Attempts,
    ParkedEvents,
    StoredCheckpoint,
    Stuck,
    describe_error,
)
from natsoc._format.record import Locator, Record, locator_of, stored_size
from natsoc._projections import jobs
from natsoc._projections.jobs import Failure, Item, Job, Rules, Track
from natsoc._projections.parking import AggregateKey, Parking, Reason
from natsoc._projections.retries import ParkedRetries
from natsoc._projections.timetable import Timetable

LOOK_AHEAD_BYTES = 16 * 2**20
_ATTEMPTS_IN_PLACE = 2
"""After more failed attempts than this, a track loses its place among the ready ones."""

AfterFailure = Literal["skipped", "parked", "paused", "full"]
"""`full`: paused, where it would have been parked if there were room."""


class Ruling(NamedTuple):
    """What is to be done about a failure."""

    skip: bool
    counts: bool
    """Whether the failure is the event's own, and so a step towards parking it."""
    pause: float = 0
    """The seconds before the next attempt. Parked events have pauses of their own."""
    is_crash: bool = False
    """Whether the failure is the death of a worker."""


class Progress(NamedTuple):
    position: Locator
    """The end of a commit. Every event up to there is handled, skipped or in `parked`."""
    ahead: Ahead | None
    parked: tuple[ParkedEvents, ...]


class Schedule:
    """One term's unfinished and parked events.

    The caller gives back each job from `take`. After a success it calls `finish`. After an error it
    calls `blame`, and if that returns a failure, `count` and then `settle`.
    """

    def __init__(
        self,
        rules: Rules,
        stored: StoredCheckpoint,
        on_cure: Callable[[Track], None],
        on_park: Callable[[Record], None] = lambda _: None,
    ) -> None:
        """`on_cure` hears of each track that stops failing, and `on_park` of each parked event."""
        self._on_park = on_park
        self.rules = rules
        self._on_cure = on_cure
        self.running = 0
        self.one_at_a_time = False
        """If set, no job has more than one commit, or runs beside another."""
        self.parking = Parking.of(stored.parked)
        self.failing: set[Track] = set()
        self.dropped: list[int] = []
        """The parked events that `drop` has left out, for the caller to take."""
        self._read = Locator(stored.sequence, stored.time)
        self._unfinished: OrderedDict[int, Item] = OrderedDict()
        self._bytes = 0  # Counted only with concurrency. Without, a term holds just one page.
        self._tracks: dict[AggregateKey | None, Track] = {}
        self._ready: Timetable[Track] = Timetable()  # by their first sequences, not by time
        self._paused: Timetable[Track] = Timetable()
        self._retries = ParkedRetries(self.parking.by_aggregate, max(1, rules.concurrency // 2))
        self._dropping: set[int] = set()
        """Parked events that were to be dropped while their aggregate was being retried."""
        ahead = stored.ahead or Ahead(0, 0, ())
        self._furthest = Locator(ahead.sequence, ahead.time)  # of all finished events
        self._newest: Record | None = None
        """The event at `_furthest`, if it was finished in this term."""
        self._left_over = set(ahead.unfinished)
        """The sequences before `_furthest` that an earlier worker left unfinished."""
        self._stuck_before = stored.stuck
        self._attempts_before = {each.sequence: each for each in stored.attempts}

    @property
    def read(self) -> int:
        """The end of the last commit that was added."""
        return self._read.sequence

    def has_finished(self, sequence: int) -> bool:
        """Whether every event up to `sequence` is handled, skipped or parked."""
        oldest = self.oldest
        return self.read >= sequence and (oldest is None or oldest.record.sequence > sequence)

    @property
    def oldest(self) -> Item | None:
        """The first unfinished event."""
        return next(iter(self._unfinished.values()), None)

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    @property
    def is_full(self) -> bool:
        return len(self._unfinished) >= self.rules.look_ahead or self._bytes >= LOOK_AHEAD_BYTES

    @property
    def ready(self) -> int:
        """How many tracks wait only for a free slot."""
        return len(self._ready)

    @property
    def room(self) -> int:
        """How many more events the schedule has room for."""
        return self.rules.look_ahead - len(self._unfinished)

    def unfinished_at(self, sequence: int) -> Record | None:
        item = self._unfinished.get(sequence)
        return item.record if item else None

    def newest_finished(self, job: Job | None = None) -> Record | None:
        """The newest finished event, counting the rounds that `job` has done.

        `None` if it was finished in an earlier term.
        """
        if job and job.done and not job.retries:
            record = job.rounds[job.done - 1][-1].record
            if record.sequence > self._furthest.sequence:
                return record
        return self._newest

    def add(self, items: list[Item], end: Locator) -> None:
        """Add the projection's events from the stream's next commits, which reach to `end`."""
        if items and items[0].record.sequence <= self._furthest.sequence:
            items = [item for item in items if not self._was_finished(item.record.sequence)]
        for item in items:
            self._unfinished[item.record.sequence] = item
        if self.rules.concurrency > 1:
            for item in items:
                self._bytes += stored_size(item.record)
                self._track_for(item.aggregate, item).items.append(item)
        elif items:
            self._track_for(None, items[0]).items.extend(items)
        self._read = end

    def take(self, now: float, time: int) -> Job | None:
        """Return a job to start now, if there is one."""
        while self._paused.next_due <= now:
            track = self._paused.pop()
            if track.attempt <= _ATTEMPTS_IN_PLACE:
                self._requeue(track)
            else:  # It goes last, or a few old tracks that fail slowly would take every slot.
                self._ready.set(track, self._read.sequence)
        while self.running < self._slots:
            others_wait = self._ready.next_due < math.inf
            if key := self._retries.take(now, others_wait):
                self.running += 1
                return Job(Track(key), [], self.parking.by_aggregate[key], now)
            if not others_wait:
                break
            self.running += 1
            track = self._ready.pop()
            if track.unreported and track.unreported.items[0].before == track.items[0].before:
                return Job(track, [], failure=track.unreported)
            job = Job(track, jobs.plan(track, self.parking, self.rules, self.one_at_a_time))
            if not job.rounds:
                job.failure = jobs.no_room(track)
            if job.failure or self.rules.concurrency == 1 or not track.items[0].parks:
                return job
            self._park_at_once(track, now, time)
        return None

    def next_due(self, now: float) -> float:
        """After `take` has returned `None`: when it will have a job, if nothing else happens."""
        if self.running >= self._slots:
            return math.inf
        return max(now, min(self._paused.next_due, self._retries.next_due))

    def progress(self, time: int, job: Job | None = None) -> Progress:
        """What to store: now, or together with the effects of the rounds that `job` has done."""
        done = job.items_done() if job and not job.retries else []
        parking = self._parking_after(job, time) if job else self.parking
        furthest = max(self._furthest, locator_of(done[-1].record)) if done else self._furthest
        position = None
        unfinished = []
        for item in filterfalse(set(done).__contains__, self._unfinished.values()):
            position = position or item.before
            if item.record.sequence > furthest.sequence:
                break
            unfinished.append(item.record.sequence)
        position = position or self._read
        ahead = None
        if furthest.sequence > position.sequence:
            unfinished += sorted(each for each in self._left_over if each > self._read.sequence)
            ahead = Ahead(furthest.sequence, furthest.time, tuple(unfinished))
        return Progress(position, ahead, tuple(parking.by_aggregate.values()))

    def attempts(self, ending: Job | None = None) -> tuple[Attempts, ...]:
        """The attempts at the events that are failing, here or under an earlier worker.

        The job `ending` is taken to have succeeded. The list is cut to fit into the checkpoint.
        """
        if not (self.failing or self._attempts_before):
            return ()
        own = sorted(
            Attempts(track.stuck.sequence, track.attempt, track.counted)
            for track in self.failing
            if track.stuck and not (ending and track is ending.track)
        )
        self._attempts_before = {
            sequence: each
            for sequence, each in self._attempts_before.items()
            if sequence > self.read or sequence in self._unfinished
        }
        every = chain(own, self._attempts_before.values())
        return tuple(islice(every, max(1, self.rules.look_ahead // 10)))

    def finish_passed(self) -> None:
        """After the term's end: finish the events that took effect in a job that was cut off."""
        for item in [item for item in self._unfinished.values() if item.passed]:
            del self._unfinished[item.record.sequence]
            self._note_finished(item.record)

    def finish(self, job: Job, now: float, time: int) -> None:
        """Take back a job whose finished rounds have taken effect for good."""
        self.running -= 1
        done = [] if job.retries else job.items_done()
        self.parking = self._parking_after(job, time)
        if job.retries:
            return self._end_retry(job, now, failed=False)
        track = job.track
        for item in done:
            track.items.popleft()
            del self._unfinished[item.record.sequence]
            if track.key:
                self._bytes -= stored_size(item.record)
            if item.parks:
                self._on_park(item.record)
                self._retries.add(item.aggregate, now, failed=bool(item.parks.attempts))
        if done:
            self._note_finished(done[-1].record)
        self._cure(track)
        self._requeue(track)

    def blame(
        self, job: Job, error: Exception, suspects: Sequence[Item], *, by_commit: bool = False
    ) -> Failure | None:
        """Find which of `suspects` made `job` fail; with `by_commit`, which of their commits.

        Returns the failure if it can be dealt with now. Returns `None` if the track is first tried
        again: in halves, or only up to the commit that fails.
        """
        track = job.track
        failure = Failure(error, suspects[-1].record, suspects)
        if job.retries:
            return failure
        track.unreported = None
        if by_commit and suspects[0].before != suspects[-1].before:
            commits = {item.before for item in suspects}
            firsts = (commit[0] for commit in jobs.commits_of(track, self.rules))
            jobs.halve(track, [item for item in firsts if item.before in commits])
        elif len(suspects) > 1 and not by_commit:
            jobs.halve(track, suspects)
        else:
            first = jobs.first_of_commit(track, suspects[0])
            if first is track.items[0]:
                return failure
            first.cut = True
            track.unreported = failure
        self.running -= 1
        self._requeue(track)
        return None

    def count(self, job: Job, failure: Failure, time: int) -> int:
        """Note a failure that is about to be settled. Returns the number of the attempt."""
        if job.retries:
            return job.retries.attempts + 1
        track = job.track
        record = failure.record
        if not track.stuck or track.stuck.sequence != record.sequence:
            track.stuck = Stuck(record.sequence, record.subject, time)
            before = self._attempts_before.pop(record.sequence, None)
            track.attempt = before.made if before else 0
            if before and failure.items:
                failure.items[-1].failures = before.counted
            track.counted = failure.items[-1].failures if failure.items else 0
            if self._stuck_before and self._stuck_before.sequence == record.sequence:
                track.stuck = self._stuck_before
        track.attempt += 1
        track.unreported = None
        self.failing.add(track)
        return track.attempt

    def settle(
        self, job: Job, failure: Failure, now: float, time: int, ruling: Ruling
    ) -> AfterFailure:
        """Take back a job that has failed: skip its events, park them, or pause its track."""
        track = job.track
        skip, counts, pause, is_crash = ruling
        if job.retries:
            self.running -= 1
            return self._settle_retry(job, failure, now, ruling)
        outcome: AfterFailure = "paused"
        if skip and failure.items:
            for item in failure.items:
                item.passed = True
            outcome = "skipped"
        elif counts and failure.items and self.rules.park_after:
            failure.items[-1].failures += 1
            track.counted = failure.items[-1].failures
            if track.counted >= self.rules.park_after:
                crashes = 1 if is_crash else 0
                reason = Reason(describe_error(failure.error), track.counted, crashes)
                outcome = self._park(track, failure.items, reason)
        if outcome == "parked" and is_crash and len(failure.items) == 1:
            # If several events were in hand, only their retries can show which one kills.
            self._retries.hold(failure.items[0].aggregate, 1)
        if outcome == "parked" and self.rules.concurrency > 1:
            self._park_at_once(track, now, time)
            return outcome
        self.running -= 1
        if outcome in ("skipped", "parked"):
            self._cure(track)
            self._requeue(track)
        else:
            self._paused.set(track, now + pause)
        return outcome

    def park_earlier(
        self, key: AggregateKey, record: Record, reason: Reason, now: float, time: int
    ) -> bool:
        """Park an event that is already finished, for an aggregate that has none parked.

        Returns `False`, and parks nothing, while a job is running or there is no room.
        """
        after = self.parking.add(key, record.sequence, reason, time)
        if self.running or not after.fits(self.rules.parking):
            return False
        self.parking = after
        self._on_park(record)
        self._retries.add(key, now, failed=True)
        return True

    def drop(self, sequence: int, now: float) -> None:
        """Leave out a parked event for good. If its aggregate is being retried, that ends first."""
        key = self.parking.holder_of(sequence)
        if key is None:
            return
        if key in self._retries.running:
            self._dropping.add(sequence)
            return
        is_first = self.parking.by_aggregate[key].sequences[0] == sequence
        self.parking = self.parking.remove(key, sequence)
        self.dropped.append(sequence)
        if is_first:
            self._retries.discard(key)
            if key in self.parking.by_aggregate:
                self._retries.add(key, now, failed=False)

    @property
    def _slots(self) -> int:
        return 1 if self.one_at_a_time else self.rules.concurrency

    def _cure(self, track: Track) -> None:
        if track in self.failing:
            self.failing.remove(track)
            self._on_cure(track)

    def _note_finished(self, record: Record) -> None:
        if record.sequence > self._furthest.sequence:
            self._furthest = locator_of(record)
            self._newest = record

    def _was_finished(self, sequence: int) -> bool:
        """Whether an earlier worker finished this event, ahead of the checkpoint's position."""
        return sequence <= self._furthest.sequence and sequence not in self._left_over

    def _track_for(self, key: AggregateKey | None, first: Item) -> Track:
        track = self._tracks.get(key)
        if track is None:
            track = Track(key)
            self._tracks[key] = track
            self._ready.set(track, first.record.sequence)
        return track

    def _requeue(self, track: Track) -> None:
        if track.items:
            self._ready.set(track, track.items[0].record.sequence)
        else:
            del self._tracks[track.key]

    def _park_at_once(self, track: Track, now: float, time: int) -> None:
        """Park the track's first event without a job, before another track can take the room."""
        self.finish(Job(track, [[track.items[0]]], done=1), now, time)

    def _parking_after(self, job: Job, time: int) -> Parking:
        parking = self.parking
        for item in job.items_done():
            if job.retries:
                parking = parking.remove(item.aggregate, item.record.sequence)
            elif item.parks:
                parking = parking.add(item.aggregate, item.record.sequence, item.parks, time)
        return parking

    def _park(self, track: Track, items: Sequence[Item], reason: Reason) -> AfterFailure:
        """Mark the items to be parked, if there is room.

        They count as parked only once their commit is finished, and so are stored together with it.
        """
        track.has_parks = True
        for item in items:
            item.parks = reason
        commit = next(jobs.commits_of(track, self.rules))
        if jobs.hold_back(commit, self.parking, self.rules.parking):
            return "parked"
        for item in items:
            item.parks = None
        return "full"

    def _settle_retry(self, job: Job, failure: Failure, now: float, ruling: Ruling) -> AfterFailure:
        assert job.retries
        key = job.retries.aggregate
        sequence = job.retries.sequences[0]
        skip = ruling.skip and bool(failure.items)
        if skip:
            self.parking = self.parking.remove(key, sequence)
        elif ruling.counts and failure.items:
            crashes = job.retries.crashes + 1 if ruling.is_crash else 0
            if crashes:
                self._retries.hold(key, crashes)
            reason = Reason(describe_error(failure.error), job.retries.attempts + 1, crashes)
            self.parking = self.parking.with_reason(key, reason)
        self._end_retry(job, now, failed=not skip)
        return "skipped" if skip else "paused"

    def _end_retry(self, job: Job, now: float, failed: bool) -> None:
        assert job.retries
        key = job.retries.aggregate
        self._retries.end(key, job.began, now, failed)
        if key in self.parking.by_aggregate:
            self._retries.add(key, now, failed=failed)
        dropping = self._dropping
        self._dropping = set()
        for sequence in sorted(dropping):
            self.drop(sequence, now)
