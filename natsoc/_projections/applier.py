"""Handing commits to the handler, and deciding what follows a failure."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Generic, Literal, NamedTuple

from natsoc._domain.codec import Codec
from natsoc._domain.recorded import Recorded
from natsoc._errors import InvalidInput, Unavailable
from natsoc._format.commits import is_marker
from natsoc._format.events import stored_version
from natsoc._format.record import Record, stored_time
from natsoc._log.session import Session
from natsoc._projections.checkpoint import Deposed, T, TransactionalLedger
from natsoc._projections.commits import Whole
from natsoc._projections.lease import Lease
from natsoc._time import AFTER_HANDLER_FAILURE

Answer = Literal["retry", "skip", "stop"]
OnError = Callable[[Exception, Record, int], Awaitable[Answer | None]]

_TRANSACTION_SECONDS = 0.25
_STEP_SECONDS = 0.02
"""A handler that never awaits holds the event loop for a step."""
_logger = logging.getLogger("natsoc")


class Stopped(Exception):
    """The run ends, over the error that is the cause."""


@dataclass(slots=True)
class Control:
    """What the worker shares with those who watch or interrupt it."""

    turn: asyncio.Lock
    """Held during each step. Whoever holds it may cancel the worker without harm."""
    stopping: bool = False
    error: Exception | None = None


class _Failure(NamedTuple):
    error: Exception
    commit: int
    """The index of the commit that cannot be passed."""
    record: Record
    skippable: Sequence[Record]
    """What "skip" leaves out: nothing, if the fault lies with the checkpoint store alone."""


@dataclass(slots=True)
class Applier(Generic[T]):
    name: str
    session: Session
    codecs: Sequence[Codec[Any]]
    handle: Callable[[Recorded[Any], T], Awaitable[object]]
    on_error: OnError | None
    lease: Lease[T]
    control: Control
    report_lag: Callable[[bool], Awaitable[None]]
    """Called after each step, and with `True` after each failure."""
    _passed: set[int] = field(default_factory=set)
    """Events that must not reach the handler again: skipped, or done beyond recall."""
    _reached: int = 0
    """The index of the last commit that this step has begun."""
    _tried: bool = False
    """Whether this step has met an event."""
    _in_hand: Record | None = None

    async def apply(self, commits: list[Whole]) -> None:
        """Return once the checkpoint has passed all of `commits`, or a stop is asked for."""
        self._passed.clear()
        done, limit, failing, attempt = 0, len(commits), 0, 0
        failure: _Failure | None = None
        while done < len(commits) and not self.control.stopping:
            if done == limit:  # All that came before a failure is kept by now.
                if failure:
                    attempt = attempt + 1 if failure.record.sequence == failing else 1
                    failing = failure.record.sequence
                    await self._answer(failure, attempt)
                failure, limit = None, len(commits)
                continue
            try:
                async with self.control.turn:
                    done = await self._step(commits, done, limit)
                self.control.error = None
                await self.report_lag(False)
            except (Deposed, Stopped):
                raise
            except Exception as error:
                failure = self._blame(error, commits, done)
                limit = failure.commit if failure else (done + self._reached + 1) // 2
            if done < len(commits):
                await asyncio.sleep(0)

    @property
    def _transactional(self) -> bool:
        return isinstance(self.lease.ledger, TransactionalLedger)

    async def _step(self, commits: list[Whole], start: int, limit: int) -> int:
        """Handle some commits from `start` and move the checkpoint. Returns where it got to."""
        passed, transactional = self._passed, self._transactional
        # Effects that cannot be rolled back are recorded commit by commit, to repeat the fewest.
        singly = self.lease.ledger.durable and not transactional
        self._reached, self._tried, self._in_hand = start, False, None
        with self.session.telemetry.span("project", self.name):
            async with self.lease.step() as step:
                cut = monotonic() + (_TRANSACTION_SECONDS if transactional else _STEP_SECONDS)
                for index in range(start, limit):
                    self._reached = index
                    for record in commits[index].records:
                        if record.sequence not in passed:
                            await self._handle(record, step.target)
                            if not transactional:
                                passed.add(record.sequence)
                    if (singly and self._tried) or self.control.stopping or monotonic() > cut:
                        break
                records, end = commits[index]
                step.row = step.row._replace(
                    position=str(self.session.position(end)),
                    time=stored_time(records[-1]) if records else 0,
                    state="",
                    error="",
                )
        return index + 1

    async def _handle(self, record: Record, target: T) -> None:
        for codec in self.codecs:
            if codec.layout.matches(record.subject) and not is_marker(record):
                break
        else:
            return
        self._in_hand, self._tried = record, True
        if (data := codec.decode(record)) is not None:
            id = codec.layout.id_in(record.subject)
            event = Recorded(record, data, codec.store, id, stored_version(record))
            with self.session.telemetry.handling(self.name, record):
                try:
                    await _awaitable(self.handle(event, target))
                except asyncio.CancelledError as error:
                    if self.control.stopping or _is_cancelled():
                        raise
                    raise RuntimeError("the handler awaited something cancelled") from error
        self._in_hand = None

    def _blame(self, error: Exception, commits: list[Whole], start: int) -> _Failure | None:
        """`None` if any of several commits may be the cause: half of them are tried next."""
        if self._in_hand:
            return _Failure(error, self._reached, self._in_hand, [self._in_hand])
        refused = self._tried and self._transactional  # by a deferred constraint, say
        if refused and self._reached > start:
            _logger.warning("projection %s will retry a batch in halves: %r", self.name, error)
            return None
        index = self._reached if self._tried else start
        records = [record for record in commits[index].records if not is_marker(record)]
        if not records:
            raise error
        return _Failure(error, start, records[-1], records if refused else [])

    async def _answer(self, failure: _Failure, attempt: int) -> None:
        check_open(self.name, self.session)  # The closing may be the cause, and not the event.
        answer = await self._consult(failure.error, failure.record, attempt)
        if answer == "skip" and failure.skippable:
            for record in failure.skippable:
                _logger.warning("projection %s skips sequence %d", self.name, record.sequence)
                self._passed.add(record.sequence)
        else:
            await self.report_lag(True)
            await AFTER_HANDLER_FAILURE.pause(attempt)

    async def _consult(self, error: Exception, record: Record, attempt: int) -> Answer:
        self.control.error = error
        where = f"projection {self.name} failed at sequence {record.sequence} ({record.subject})"
        _logger.error(
            "%s, attempt %d: %r", where, attempt, error, exc_info=error if attempt == 1 else None
        )
        try:
            await self.lease.write(state="failing", error=describe(error))
        except Deposed:
            raise
        except Exception as unwritten:
            _logger.debug("could not store that failure: %r", unwritten)
        try:
            answer = (
                await self.on_error(error, record, attempt) if self.on_error else None
            ) or "retry"
            if answer not in ("retry", "skip", "stop"):
                raise InvalidInput(
                    f'on_error must answer "retry", "skip" or "stop", not {answer!r}'
                )
        except Exception as broken:
            raise Stopped from broken
        if answer == "stop":
            raise Stopped from error
        return answer


def check_open(name: str, session: Session) -> None:
    """For the loops that could go on without ever asking NATS anything."""
    if session.closed:
        raise Unavailable(
            f"projection {name} has ended, as the connection of its log is closed; stop it before "
            "leaving `log.connect`, and run it again after connecting"
        )


def describe(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}"[:1000]
    return text.replace("\0", "").encode(errors="replace").decode()


def _awaitable(result: Awaitable[object]) -> Awaitable[object]:
    """A plain function has had its effects by now, and a retry would only repeat them."""
    if not inspect.isawaitable(result):
        raise Stopped from InvalidInput("handle must be an async function; write `async def`")
    return result


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
