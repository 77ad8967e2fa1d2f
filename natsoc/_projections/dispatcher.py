"""The dispatcher: reads commits into the schedule, and starts the jobs that it gives."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from itertools import chain
from time import monotonic, time_ns
from typing import Any

from natsoc._errors import HistoryLost, NatsocError, Unavailable
from natsoc._format.commits import is_marker
from natsoc._format.record import stored_time
from natsoc._log.session import Replaced
from natsoc._projections.delivery import Delivery
from natsoc._projections.recorder import Recorder
from natsoc._projections.source import CommitSource, WholeCommit
from natsoc._telemetry import logger
from natsoc._time import AFTER_OUTAGE, Deadline

_TICK_SECONDS = 1.0


class Dispatcher:
    def __init__(self, recorder: Recorder, source: CommitSource) -> None:
        self._recorder = recorder
        self._schedule = recorder.schedule
        self._state = recorder.state
        self._source = source
        self._concurrent = recorder.schedule.rules.concurrency > 1
        self._jobs: set[asyncio.Task[None]] = set()
        self._helpers: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._may_read = asyncio.Event()
        self._error: BaseException | None = None
        """What ends the term, once the jobs in hand are over."""
        self._gap: HistoryLost | None = None
        """What ends it once all that came before is finished."""
        self._page: list[WholeCommit] = []
        """It is kept if its keys cannot be fetched, since the source has moved on."""
        self._has_read = False
        self._head = 0

    async def run(self) -> None:
        """Until a stop is asked for, or something fails that a retry of one job cannot cure."""
        recorder = self._recorder
        try:
            self._start(self._read(), self._helpers)
            self._start(recorder.keep_saving(self._changed), self._helpers)
            if self._state.session.telemetry.has_metrics:
                self._start(self._watch_head(), self._helpers)
            while self._jobs or not (self._error or recorder.run.stopping):
                self._changed.clear()
                if self._gap and self._schedule.is_idle and not self._jobs:
                    await recorder.save()
                    raise self._gap
                await self._wait(self._start_jobs())
            if self._error:
                raise self._error
        finally:
            await self._end_tasks()

    def drop(self, sequence: int) -> None:
        """Leave out a parked event for good."""
        self._schedule.drop(sequence, monotonic())
        self._changed.set()

    def _start_jobs(self) -> float:
        """Returns the seconds until it should be called again, if nothing happens."""
        recorder, schedule, now = self._recorder, self._schedule, monotonic()
        while schedule.dropped:
            recorder.run.parked_errors.pop(sequence := schedule.dropped.pop(0), None)
            name = self._state.name
            logger.warning("projection %s skips parked sequence %d, as asked", name, sequence)
        if not self._has_read:  # Only a read shows that the checkpoint is of this history.
            return _TICK_SECONDS
        # A step makes sure of the lease by itself. Without steps, the next write does.
        in_doubt = self._concurrent and recorder.lease.overdue
        may_start = not (self._error or recorder.run.stopping or in_doubt)
        while may_start and (job := schedule.take(now, time_ns())):
            self._start(Delivery(recorder, job).run(), self._jobs)
        seconds = min(schedule.next_due(now) - now, _TICK_SECONDS)
        # During an outage they wait in their order, where each would else fail and lose its place.
        if may_start and (timed := recorder.timed) and not recorder.lease.overdue:
            while work := timed.take():
                self._start(self._run_timed(work), self._jobs)
            seconds = min(seconds, timed.seconds_to_next)
        if self._concurrent or not schedule.running:
            recorder.wanted.set()
        if self._has_room:
            self._may_read.set()
        recorder.show()
        self._report()
        return seconds if may_start else _TICK_SECONDS

    async def _run_timed(self, work: Callable[[], Awaitable[None]]) -> None:
        run = self._recorder.run
        async with self._state.step_lock.shared():
            if run.working and not run.stopping:
                await work()

    async def _wait(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self._changed.set)
        try:
            await self._changed.wait()
        finally:
            timer.cancel()

    async def _read(self) -> None:
        recorder, failures = self._recorder, 0
        while not self._gap:
            try:
                await self._read_page()
            except Replaced:
                raise
            except HistoryLost as gap:
                self._gap = gap
            except Unavailable as error:
                if self._state.session.closed:
                    raise
                if not (self._concurrent or recorder.timed):
                    await self._wait_for_room()
                    raise
                # A new term would first wait for the slowest handler, and hold up all the others.
                logger.warning("projection %s will try again: %r", self._state.name, error)
                failures, recorder.read_failure = failures + 1, error
                recorder.show()
                await AFTER_OUTAGE.pause(failures)
                continue
            failures, recorder.read_failure, self._has_read = 0, None, True
            self._changed.set()
            await asyncio.sleep(0)  # The handler starts, and the next page is read as it waits.

    async def _read_page(self) -> None:
        schedule, recorder = self._schedule, self._recorder
        commits = self._page = self._page or await self._source.next()
        events_of = [recorder.definition.events_in(records) for records, _ in commits]
        every = list(chain.from_iterable(events_of))
        secrets = await recorder.definition.unseal(self._state.session, every)
        self._page = []
        await self._wait_for_room()
        for (records, end), events in zip(commits, events_of, strict=True):
            if self._concurrent and schedule.is_full:
                await self._wait_for_room()
            schedule.add(events, end, secrets)
            if not events and schedule.is_idle and records and not is_marker(records[-1]):
                recorder.last_passed = records[-1]
        await self._source.check()

    @property
    def _has_room(self) -> bool:
        """Without concurrency, the schedule holds one page at a time."""
        return not self._schedule.is_full if self._concurrent else self._schedule.is_idle

    async def _wait_for_room(self) -> None:
        if not self._has_room:
            self._has_read = True
            self._changed.set()
            self._may_read.clear()
            await self._may_read.wait()

    async def _watch_head(self) -> None:
        """A source that is not being read hears of no new head."""
        session = self._state.session
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if not self._schedule.is_idle:
                with suppress(NatsocError):
                    self._head, _ = await session.head(">", Deadline.after(session.max_silence))

    def _report(self) -> None:
        state, schedule = self._state, self._schedule
        if state.session.telemetry.has_metrics:
            lag = max(self._head, self._source.tail.head) - max(state.reached, 0)
            age = time_ns() - stored_time(oldest.record) if (oldest := schedule.oldest) else 0
            parked = schedule.parking.count
            state.session.telemetry.backlog(state.name, max(lag, 0), max(age, 0) / 1e9, parked)

    def _start(self, work: Coroutine[Any, Any, None], group: set["asyncio.Task[None]"]) -> None:
        def ended(task: "asyncio.Task[None]") -> None:
            group.discard(task)
            error = RuntimeError("a task was cancelled") if task.cancelled() else task.exception()
            self._error = error if self._error is None else self._error
            self._changed.set()

        group.add(task := asyncio.create_task(work, name=f"natsoc {self._state.name}"))
        task.add_done_callback(ended)

    async def _end_tasks(self) -> None:
        for task in (*self._jobs, *self._helpers):
            task.cancel()
        while self._jobs or self._helpers:
            with suppress(asyncio.CancelledError):  # The term is already ending.
                await asyncio.wait([*self._jobs, *self._helpers])
