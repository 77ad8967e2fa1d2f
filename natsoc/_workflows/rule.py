"""A timer's `due` and `work`, applied to one aggregate."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime
from inspect import isawaitable
from typing import Any, Generic, NamedTuple

from natsoc._checks import check_time
from natsoc._domain.history.isolation import S
from natsoc._domain.history.loading import at_head
from natsoc._domain.repository import Repository
from natsoc._domain.unit import UnitOfWork, atomically
from natsoc._errors import InvalidInput
from natsoc._format.times import to_nanoseconds
from natsoc._log.session import Session
from natsoc._tasks import is_cancelled
from natsoc._workflows.agenda import AT_ONCE


class Look(NamedTuple):
    fired: bool
    due: int | None
    """When the aggregate is due next."""


@dataclass(frozen=True, slots=True)
class Rule(Generic[S]):
    repository: Repository[S, Any]
    due: Callable[[S], datetime | None]
    work: Callable[[UnitOfWork, str, datetime], Awaitable[object]]

    async def due_after(self, session: Session, id: str, sequence: int) -> int | None:
        """The aggregate's time, from its state at the event at `sequence` or a later one."""
        states = self.repository._states
        try:
            view = states.cached(session, id)
            if not view or view.tip.sequence < sequence:
                view, _ = await at_head(states, session, id, session.deadline(), at_least=sequence)
            return self._time(view.state.lend(), view.tip.version)
        except Exception:
            return AT_ONCE  # A look meets the error again, where it holds up no other aggregate.

    async def look(self, id: str, now: datetime) -> Look:
        """Fire, if the aggregate is due at `now` and stays as it is until the commit."""

        async def due_in(unit: UnitOfWork) -> int | None:
            loaded = await unit.load(self.repository, id)
            return self._time(loaded.state, loaded.version)

        async def fire(unit: UnitOfWork) -> Look:
            before = await due_in(unit)
            if before is None or before > to_nanoseconds(now):
                return Look(False, before)
            if not isawaitable(working := self.work(unit, id, now)):
                raise InvalidInput("work must be an async function; write `async def`")
            try:
                await working
            except asyncio.CancelledError as error:
                if is_cancelled():
                    raise
                raise RuntimeError("work awaited something cancelled") from error
            after = await due_in(unit)
            if after is not None and after <= before:
                raise InvalidInput(
                    f"work left {self.repository.store.name} {id!r} due, so nothing was stored; "
                    "add an event to it after which due gives None, or a later time"
                )
            return Look(True, after)

        return (await atomically(self.repository.store.log, fire)).value

    def _time(self, state: S, version: int) -> int | None:
        """A number, since datetimes of one zone compare by the wall clock, which can go back."""
        time = self.due(state) if version else None  # An aggregate with no events was purged.
        return None if time is None else to_nanoseconds(check_time("the result of due", time))
