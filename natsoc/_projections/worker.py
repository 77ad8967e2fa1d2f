"""One run of a projection: stand by, take the lease, work, and begin again when it is lost."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal

from natsoc._domain.codec import Codec
from natsoc._domain.recorded import Recorded
from natsoc._errors import HistoryLost, InvalidInput, NatsocError, Unavailable, Unsupported
from natsoc._log.position import Position, origin_of
from natsoc._log.record import stored_time
from natsoc._log.session import Session
from natsoc._log.tail import Anchor, Replaced, Tail
from natsoc._projections import live
from natsoc._projections.applier import Applier, Control, OnError, Stopped, describe
from natsoc._projections.checkpoint import Deposed, Ledger, Row, T
from natsoc._projections.commits import Commits
from natsoc._projections.lease import Lease, stand_by
from natsoc._projections.watch import Watch
from natsoc._wire.clock import clean_up, contained, jitter, wake

State = Literal["stopped", "standby", "working", "failing", "lost"]
Start = Literal["beginning", "now"] | Position

_logger = logging.getLogger("natsoc")


@dataclass(frozen=True, slots=True)
class Plan(Generic[T]):
    """A projection's arguments."""

    name: str
    codecs: Sequence[Codec[Any]]
    handle: Callable[[Recorded[Any], T], Awaitable[object]]
    start: Start
    on_error: OnError | None
    clear: Callable[[T], Awaitable[object]] | None
    allow_gaps: bool

    async def first_row(self, session: Session) -> Row:
        if self.start == "now":
            sequence, record = await session.reader.newest(">", session.deadline())
            return Row(str(session.position(sequence)), stored_time(record) if record else 0)
        start = self.start if isinstance(self.start, Position) else 0
        return Row(str(session.position(session.stream.sequence_of("start", start))))


class Worker(Generic[T]):
    def __init__(
        self, plan: Plan[T], session: Session, ledger: Ledger[T], watch: Watch, turn: asyncio.Lock
    ) -> None:
        self.control = Control(turn)
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.working = False
        self.term: asyncio.Task[None] | None = None
        """Standing by, and then working for as long as the lease is held."""
        self._plan = plan
        self._session = session
        self._ledger = ledger
        self._watch = watch
        self._owner = os.urandom(8).hex()

    @property
    def state(self) -> State:
        return "failing" if self.control.error else "working" if self.working else "standby"

    def interrupt(self) -> None:
        """End the present term. The caller holds the turn, so no handler is running."""
        if self.term and not self.term.cancelling():
            self.term.cancel()

    async def run(self) -> None:
        unsubscribe = await live.answer_surveys(self._session, self._report)
        farewell: dict[str, str] = {}
        try:
            await self._serve()
        except HistoryLost as error:
            farewell = {
                "state": "replaced" if isinstance(error, Replaced) else "lost",
                "error": describe(error),
            }
            _logger.error("projection %s has stopped: %s", self._plan.name, error)
            raise
        finally:
            self.control.stopping = True
            await clean_up(self._hand_over(farewell), 2)
            if unsubscribe:
                await clean_up(unsubscribe())

    async def _serve(self) -> None:
        starting, failures = self._session.deadline(), 0
        while not self.control.stopping:
            try:
                await contained(
                    self._term(failures, None if self.started.done() else starting.remaining)
                )
            except (Deposed, asyncio.CancelledError):
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                failures = 0
            except Stopped as stop:
                raise stop.__cause__ or stop from None
            except (HistoryLost, InvalidInput, Unsupported):
                raise
            except Exception as error:
                if self._session.link.closed or (not self.started.done() and starting.passed):
                    if isinstance(error, NatsocError):
                        raise
                    raise Unavailable(
                        f"projection {self._plan.name} cannot read its checkpoint: {error!r}"
                    ) from error
                failures = failures + 1 if self.control.error else 1
                self.control.error = error
                _logger.warning("projection %s will try again: %r", self._plan.name, error)

    async def _term(self, failures: int, patience: float | None) -> None:
        self.term = asyncio.current_task()
        if self.control.stopping:
            return
        if failures:
            await asyncio.sleep(jitter(failures, 0.025, 2))
        async with asyncio.timeout(patience) as startup:
            lease = await self._take_lease(startup)
        self.working, ended = True, asyncio.get_running_loop().create_future()
        wake(self.started)
        beating = asyncio.create_task(self._beat(lease, ended))
        try:
            await self._work(lease)
        finally:
            self.working = False
            wake(ended)
            await clean_up(beating)

    async def _take_lease(self, startup: asyncio.Timeout) -> Lease[T]:
        def standing_by(row: Row) -> None:
            self._watch.observe(row)
            self.control.error = None
            startup.reschedule(None)
            wake(self.started)

        plan, ledger = self._plan, self._ledger
        old = await stand_by(ledger, self._owner, standing_by)
        row = old or await plan.first_row(self._session)
        if old is None and not ledger.durable:
            row = row._replace(state="clearing")
        row = await ledger.swap(old, row._replace(epoch=row.epoch + 1, owner=self._owner))
        if old and old.owner not in ("", self._owner):
            _logger.warning("projection %s takes over from silent worker %s", plan.name, old.owner)
        elif ledger.durable:
            _logger.info("projection %s is worked by %s", plan.name, self._owner)
        return Lease(ledger, row, self._publish)

    def _publish(self, row: Row) -> None:
        moved = self._watch.row is None or row.position != self._watch.row.position
        self._watch.observe(row)
        if moved and self._ledger.durable:
            live.announce(self._session, self._plan.name)

    async def _beat(self, lease: Lease[T], ended: "asyncio.Future[None]") -> None:
        while not ended.done():
            await asyncio.wait([ended], timeout=max(lease.until_due, self._ledger.lease / 50))
            try:
                if lease.until_due <= 0 and not ended.done():
                    await lease.write()
            except Deposed:
                _logger.info("projection %s was taken over or reset", self._plan.name)
                async with self.control.turn:
                    if not ended.done():
                        self.interrupt()
                return
            except Exception as error:
                _logger.warning("projection %s cannot renew its lease: %r", self._plan.name, error)
                await asyncio.wait([ended], timeout=self._ledger.lease / 5)

    async def _work(self, lease: Lease[T]) -> None:
        plan, session = self._plan, self._session
        if lease.row.state == "clearing":
            async with self.control.turn, lease.step() as step:
                if plan.clear:
                    await plan.clear(step.target)
                step.row = step.row._replace(state="")
        position = Position.parse(lease.row.position)
        if not session.stream.origin.admits(origin_of(position)):
            raise Replaced(
                f"the checkpoint of projection {plan.name} is from another stream than "
                f"{session.stream.name}, or an earlier one of that name; reset or rename it"
            )
        applier = Applier(
            plan.name, session, plan.codecs, plan.handle, plan.on_error, lease, self.control
        )
        tail = Tail(session, ">", position.sequence, Anchor(position.sequence, lease.row.time))
        commits = Commits(
            position.sequence, allow_gaps=plan.allow_gaps, mirror=session.stream.read_only
        )
        try:
            while not self.control.stopping:
                records = await tail.next()
                await applier.apply(commits.add(records) if records else commits.rest(tail.cursor))
                if commits.gap:
                    raise HistoryLost(
                        f"stream {session.stream.name} lacks sequences {commits.gap[0]} to "
                        f"{commits.gap[1]}, which projection {plan.name} has not seen; restore "
                        "them, or pass allow_gaps=True"
                    )
                if not self.control.stopping:
                    self.control.error = None
                    if lease.row.state:
                        await lease.write(state="", error="")
                session.telemetry.lag(plan.name, max(0, tail.head - self._watch.shown))
        finally:
            await tail.close()

    async def _hand_over(self, farewell: dict[str, Any]) -> None:
        row = await self._ledger.load()
        if row and row.owner == self._owner:
            self._watch.observe(await self._ledger.swap(row, row._replace(owner="", **farewell)))

    def _report(self) -> live.Report:
        row, error = self._watch.row, self.control.error
        return live.Report(
            name=self._plan.name,
            worker=self._owner,
            state=self.state,
            position=Position.parse(row.position) if row else None,
            error=describe(error) if error else None,
        )
