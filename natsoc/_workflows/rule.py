"""A timer's `due` and `work`, applied to one aggregate."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from inspect import isawaitable
from typing import Any, Generic, NamedTuple

from natsoc._checks import check_time
from natsoc._domain.context import context
from natsoc._domain.history.isolation import S
from natsoc._domain.repository import Repository
from natsoc._domain.unit import UnitOfWork, atomically
from natsoc._errors import AggregateRemoved, InvalidInput
from natsoc._format.tenants import own_id, tenant_of
from natsoc._format.times import to_nanoseconds
from natsoc._tasks import is_cancelled


class DueCheck(NamedTuple):
    fired: bool
    due: int | None
    """When the aggregate is due next."""


@dataclass(frozen=True, slots=True)
class Rule(Generic[S]):
    repository: Repository[S, Any]
    due: Callable[[S], datetime | None]
    work: Callable[[UnitOfWork, str, datetime], Awaitable[object]]

    def time_of(self, state: S) -> int | None:
        """When an aggregate in this state is due, in nanoseconds since 1970.

        Datetimes would not do: those of one zone compare by their wall clock, which can go back.
        """
        time = self.due(state)
        return None if time is None else to_nanoseconds(check_time("the result of due", time))

    async def look(self, id: str, now: datetime) -> DueCheck:
        """Fire, if the aggregate is due at `now` and stays as it is until the commit."""
        tenant = tenant_of(id)
        if (tenant is not None) != self.repository.store._tenancy.per_tenant:
            return DueCheck(False, None)  # The entry is left from another store that the timer had.
        with nullcontext() if tenant is None else context(tenant=tenant):
            return await self._look(own_id(id), now)

    async def _look(self, id: str, now: datetime) -> DueCheck:
        async def due_in(unit: UnitOfWork) -> int | None:
            try:
                loaded = await unit.load(self.repository, id)
            except AggregateRemoved:
                return None
            if not loaded.version:  # All its events have been deleted.
                return None
            return self.time_of(loaded.state)

        async def fire(unit: UnitOfWork) -> DueCheck:
            before = await due_in(unit)
            if before is None or before > to_nanoseconds(now):
                return DueCheck(False, before)
            working = self.work(unit, id, now)
            if not isawaitable(working):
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
            return DueCheck(True, after)

        return (await atomically(self.repository.store.log, fire)).value
