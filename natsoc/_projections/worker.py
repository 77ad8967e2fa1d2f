"""One run of a projection: stand by, take the lease, work, and begin again when it is lost."""

import asyncio
import logging
import os
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, Literal

from natsoc._errors import HistoryLost, InvalidInput, NatsocError, Unavailable, Unsupported
from natsoc._format.tokens import Position
from natsoc._log.session import Anchor, Replaced, Session, Tail, describe_tear
from natsoc._projections import live
from natsoc._projections.applier import Applier, Control, Stopped, check_open, describe
from natsoc._projections.checkpoint import Deposed, Ledger, Row, T
from natsoc._projections.commits import Commits
from natsoc._projections.lease import Lease, stand_by
from natsoc._projections.plan import Plan
from natsoc._projections.watch import Watch
from natsoc._tasks import clean_up, run_in_own_task, wake
from natsoc._time import AFTER_OUTAGE, Deadline

State = Literal["stopped", "standby", "working", "failing", "lost"]

_DEPOSED = "projection %s was taken over or reset"
_inside: ContextVar[object] = ContextVar("natsoc worker", default=None)
_logger = logging.getLogger("natsoc")


class Worker(Generic[T]):
    def __init__(
        self, plan: Plan[T], session: Session, ledger: Ledger[T], watch: Watch, turn: asyncio.Lock
    ) -> None:
        self.control = Control(turn)
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.working = False
        self._term_task: asyncio.Task[None] | None = None
        """Standing by, and then working for as long as the lease is held."""
        self._plan = plan
        self._session = session
        self._ledger = ledger
        self._watch = watch
        self._owner = os.urandom(8).hex()

    @property
    def state(self) -> State:
        return "failing" if self.control.error else "working" if self.working else "standby"

    @property
    def is_calling(self) -> bool:
        """Whether this is its handler, or a task started there: neither can wait for the turn."""
        return _inside.get() is self.control

    def interrupt(self) -> None:
        """End the present term. The caller holds the turn, so no handler is running."""
        if self._term_task:
            self._term_task.cancel()
        self._term_task, self.working = None, False

    async def run(self) -> None:
        _inside.set(self.control)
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
        except Stopped as stop:
            cause = stop.__cause__ or stop
            raise cause from cause.__cause__
        finally:
            self.control.stopping = True
            await clean_up(self._hand_over(farewell), 2)
            if unsubscribe:
                await clean_up(unsubscribe())

    async def _serve(self) -> None:
        starting, failures = self._session.deadline(), 0
        while not self.control.stopping:
            try:
                await run_in_own_task(
                    self._term(failures, None if self.started.done() else starting.remaining)
                )
            except (Deposed, asyncio.CancelledError):
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                failures, self.control.error = 0, None
            except (Stopped, HistoryLost, InvalidInput, Unsupported):
                raise
            except Exception as error:
                if self._session.closed or (not self.started.done() and starting.passed):
                    if isinstance(error, NatsocError):
                        raise
                    cause = self.control.error if isinstance(error, TimeoutError) else None
                    raise Unavailable(
                        f"projection {self._plan.name} cannot reach its checkpoint: "
                        f"{cause or error!r}"
                    ) from cause or error
                failures = failures + 1 if self.control.error else 1
                self.control.error = error
                _logger.warning("projection %s will try again: %r", self._plan.name, error)

    async def _term(self, failures: int, patience: float | None) -> None:
        async with self.control.turn:  # A reset in this process is over first.
            self._term_task = term = asyncio.current_task()
        if self.control.stopping:
            return
        async with asyncio.timeout(patience) as startup:
            if failures:
                await AFTER_OUTAGE.pause(failures)
            lease, filtered = await self._take_lease(startup)
        async with lease.kept(self._plan.name, partial(self._step_down, term)):
            self.working = True
            wake(self.started)
            try:
                await self._work(lease, filtered)
            except Deposed:
                _logger.warning(_DEPOSED, self._plan.name)
                raise
            finally:
                self.working = False

    async def _step_down(self, term: "asyncio.Task[None] | None") -> None:
        async with self.control.turn:
            if self.working and self._term_task is term:
                _logger.warning(_DEPOSED, self._plan.name)
                self.interrupt()

    async def _take_lease(self, startup: asyncio.Timeout) -> tuple[Lease[T], bool]:
        """Also says whether the stream mirrors only some subjects of another."""

        def standing_by(row: Row) -> None:
            if self.control.stopping:  # A task of the handler's asks without interrupting.
                raise Deposed
            check_open(plan.name, session)
            self._watch.note(row)
            self._check_stream(row)
            self.control.error = None
            startup.reschedule(None)
            wake(self.started)

        plan, ledger, session = self._plan, self._ledger, self._session
        old = await stand_by(ledger, self._owner, standing_by)
        self._watch.note(old)
        row = old or await plan.first_row(session)
        self._check_stream(row)
        # This also keeps a process that reaches its database, but not NATS, from holding the lease.
        mirror = await session.describe(session.deadline())
        if old is None and not ledger.durable:
            row = row._replace(state="clearing")
        row = await ledger.swap(old, row._replace(epoch=row.epoch + 1, owner=self._owner))
        if old and old.owner not in ("", self._owner):
            _logger.warning("projection %s takes over from silent worker %s", plan.name, old.owner)
        elif ledger.durable:
            _logger.info("projection %s is worked by %s", plan.name, self._owner)
        filtered = mirror.mirrors_part
        return Lease(ledger, row, self._publish), bool(filtered)

    def _check_stream(self, row: Row) -> None:
        """The row of a namesake in the same table or bucket is left as it is."""
        stream = self._session.stream
        if not stream.origin.same_name(Position.parse(row.position)):
            raise Replaced(
                f"the checkpoint of projection {self._plan.name} is from another stream than "
                f"{stream.name}; reset or rename it"
            )

    def _publish(self, row: Row) -> None:
        moved = self._watch.row is None or row.position != self._watch.row.position
        self._watch.observe(row)
        if moved and self._ledger.durable:
            live.announce(self._session, self._plan.name)

    async def _work(self, lease: Lease[T], filtered: bool) -> None:
        plan, session = self._plan, self._session
        if lease.row.state == "clearing":
            async with self.control.turn, lease.step() as step:
                await plan.run_clear(step.target)
                step.row = step.row._replace(state="")
        position = Position.parse(lease.row.position)
        if not session.stream.origin.owns(position):
            raise Replaced(
                f"the checkpoint of projection {plan.name} is from an earlier stream named "
                f"{session.stream.name}; reset or rename it"
            )
        tail = session.tail(">", position.sequence, Anchor(position.sequence, lease.row.time))
        applier = Applier(
            plan.name,
            session,
            plan.codecs,
            plan.handle,
            plan.on_error,
            lease,
            self.control,
            partial(self._report_lag, tail),
        )
        commits = Commits(position.sequence, allow_gaps=plan.allow_gaps, filtered=filtered)
        try:
            while not self.control.stopping:
                records = await tail.next()
                await applier.apply(commits.add(records) if records else commits.rest(tail.cursor))
                await self._check_history(commits, at_head=not records)
                if not self.control.stopping:
                    self.control.error = None
                    if lease.row.state:
                        await lease.write(state="", error="")
                await self._report_lag(tail, False)
        finally:
            await tail.close()

    async def _check_history(self, commits: Commits, at_head: bool) -> None:
        session = self._session
        if commits.gap:
            raise HistoryLost(
                f"stream {session.stream.name} lacks sequences {commits.gap[0]} to "
                f"{commits.gap[1]}, which projection {self._plan.name} has not seen; restore "
                "them, or pass allow_gaps=True"
            )
        if commits.torn:
            raise HistoryLost(str(describe_tear(session.stream.name, commits.torn)))
        if at_head and commits.unfinished:
            await session.check_not_torn(commits.unfinished, session.deadline())

    async def _report_lag(self, tail: Tail, stuck: bool) -> None:
        """A tail that is not being read hears of no new head, so then the leader is asked."""
        session, head = self._session, tail.head
        if stuck:
            try:
                head, _ = await session.head(">", Deadline.after(session.max_silence))
            except NatsocError:
                return
        session.telemetry.lag(self._plan.name, max(0, head - max(self._watch.shown, 0)))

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
