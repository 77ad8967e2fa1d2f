"""Handing commits to the handler, and deciding what follows a failure."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, Generic, Literal

from natsoc._domain.codec import Codec
from natsoc._domain.recorded import Recorded, stored_version
from natsoc._errors import InvalidInput
from natsoc._log.record import Record, block_of, is_marker, stored_time
from natsoc._log.session import Session
from natsoc._projections.checkpoint import Deposed, T, TransactionalLedger
from natsoc._projections.commits import Whole
from natsoc._projections.lease import Lease
from natsoc._wire.clock import jitter

Answer = Literal["retry", "skip", "stop"]
OnError = Callable[[Exception, Record, int], Awaitable[Answer | None]]

_STEP_SECONDS = 0.25
_logger = logging.getLogger("natsoc")


class Stopped(Exception):
    """`on_error` has ended the projection, over the error that is the cause."""


@dataclass(slots=True)
class Control:
    """What the worker shares with those who watch or interrupt it."""

    turn: asyncio.Lock
    """Held during each step. Whoever holds it may cancel the worker without harm."""
    stopping: bool = False
    error: Exception | None = None


@dataclass(slots=True)
class Applier(Generic[T]):
    name: str
    session: Session
    codecs: Sequence[Codec[Any]]
    handle: Callable[[Recorded[Any], T], Awaitable[object]]
    on_error: OnError | None
    lease: Lease[T]
    control: Control
    _in_hand: Record | None = None
    _tried: Record | None = None

    async def apply(self, commits: list[Whole]) -> None:
        """Return once the checkpoint has passed all of `commits`, or a stop is asked for."""
        passed: set[int] = set()
        """Events that must not reach the handler again: skipped, or done beyond recall."""
        done, limit, failing, attempt = 0, len(commits), 0, 0
        while done < len(commits) and not self.control.stopping:
            try:
                async with self.control.turn:
                    done = await self._step(commits, done, limit, passed)
                limit, self.control.error = limit if done < limit else len(commits), None
                continue
            except Deposed:
                raise
            except Exception as caught:
                error = caught
            record = self._in_hand
            if record and (blamed := _index_of(commits, record, done)) > done:
                limit = blamed  # Keep what came before it. Without a transaction that is done.
                if self._transactional:
                    continue
                async with self.control.turn:
                    done = await self._step(commits, done, limit, passed)
                limit = len(commits)
            elif record is None and self._tried and self._transactional and limit - done > 1:
                limit = done + 1  # It failed as it committed: find the commit that causes that.
                continue
            culprit = record or self._tried or next(iter(commits[done].records), None)
            if culprit is None:
                raise error
            failing, attempt = culprit.sequence, attempt + 1 if culprit.sequence == failing else 1
            answer = await self._consult(error, culprit, attempt)
            if answer == "skip" and (record or (self._tried and self._transactional)):
                passed.update(
                    [record.sequence] if record else (r.sequence for r in commits[done].records)
                )
            else:
                await asyncio.sleep(jitter(attempt, 0.025, 5))

    @property
    def _transactional(self) -> bool:
        return isinstance(self.lease.ledger, TransactionalLedger)

    async def _step(self, commits: list[Whole], start: int, limit: int, passed: set[int]) -> int:
        """Handle some commits from `start` and move the checkpoint. Returns where it got to."""
        telemetry, transactional = self.session.telemetry, self._transactional
        # Effects that cannot be rolled back are recorded commit by commit, to repeat the fewest.
        singly = self.lease.ledger.durable and not transactional
        self._in_hand = self._tried = None
        cut = monotonic() + _STEP_SECONDS
        with telemetry.span("project", self.name):
            async with self.lease.step() as step:
                for index in range(start, limit):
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
                self._in_hand = self._tried = record
                if (event := codec.decode(record)) is not None:
                    id = codec.layout.id_in(record.subject)
                    with self.session.telemetry.handling(self.name, block_of(record)):
                        await self.handle(
                            Recorded(record, event, codec.store, id, stored_version(record)), target
                        )
                self._in_hand = None
                return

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
        if answer == "skip":
            _logger.warning("%s, and on_error skips it", where)
        return answer


def describe(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}"[:1000]
    return text.replace("\0", "").encode(errors="replace").decode()


def _index_of(commits: list[Whole], record: Record, start: int) -> int:
    return next(n for n in range(start, len(commits)) if commits[n].end >= record.sequence)
