"""The timer's public face."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from natsoc._checks import check_count, check_time
from natsoc._domain.context import NO_CONTEXT, current_context
from natsoc._domain.event import E
from natsoc._domain.history.isolation import S
from natsoc._domain.repository import Repository
from natsoc._domain.unit import UnitOfWork
from natsoc._errors import Behind, InvalidInput
from natsoc._format.subjects import check_name
from natsoc._format.timers import stored_name
from natsoc._leases.lease import Lease
from natsoc._projections.definition import check_function, check_size
from natsoc._projections.projection import Projection
from natsoc._projections.state import ProjectionState
from natsoc._tasks import background_task
from natsoc._workflows.agenda import Agenda
from natsoc._workflows.firings import Firings, fire_all
from natsoc._workflows.index import TimerCheckpoint, TimerStore
from natsoc._workflows.rule import Rule

_BATCH = 256
"""So many aggregates may be loaded at once."""


class Timer(Projection[None]):
    """Runs `await work(unit, id, now)` for each aggregate whose time, `due(state)`, has come.

    The unit guards the aggregate, and `work` must leave it due later or not at all. `due` is pure,
    and gives a time with a zone, or `None`. Raise `revision` when its answers change.

    Up to `concurrency` aggregates fire at once. `work` has no time limit, and `stop` waits for it.
    No two timers in a bucket may share a name. A timer passes gaps in the stream. Its `wait` and
    `caught_up` are about the index of due times, not about firings.
    """

    _decodes = False  # An unreadable event must hold up only its own aggregate.

    def __init__(
        self,
        name: str,
        repository: Repository[S, E],
        *,
        due: Callable[[S], datetime | None],
        work: Callable[[UnitOfWork, str, datetime], Awaitable[object]],
        revision: int = 1,
        concurrency: int = 16,
        bucket: str | None = None,
        lease: float = 5.0,
    ) -> None:
        if not isinstance(repository, Repository):
            raise InvalidInput(f"a Timer needs a Repository, not {type(repository).__name__}")
        check_function("due", due, "state", kind="a plain")
        if iscoroutinefunction(due):
            raise InvalidInput("due must not be async; it only reads a time from the state")
        check_function("work", work, "unit", "id", "now")
        self._name = check_name("timer", name)
        if "@" in name:
            raise InvalidInput(
                f"timer name {name!r} has an @, which marks a revision; leave it out"
            )
        self._rule = Rule(repository, due, work)
        self._slots = check_size("concurrency", concurrency)
        self._lease_seconds = lease
        self._firings: Firings | None = None
        self._make_another = partial(
            Timer,
            name,
            repository,
            due=due,
            work=work,
            revision=revision,
            bucket=bucket,
            lease=lease,
        )
        super().__init__(
            stored_name(self._name, check_count("revision", revision, least=1)),
            [repository.store],
            self._update,
            checkpoint=TimerCheckpoint(repository.store.name, bucket, lease),
            allow_gaps=True,
            batch_size=_BATCH,
        )

    @property
    def name(self) -> str:
        return self._name

    async def fire_due(self, *, now: datetime | None = None) -> int:
        """Catch up, and fire until nothing is due at `now`. Returns the number of firings.

        It is for tests, and needs no `run`. A firing's failure is raised once the others are done.
        """
        now = datetime.now(UTC) if now is None else check_time("now", now)
        # A second worker, which fires nothing, keeps the index; or stands by, if another does that.
        indexer = self._make_another()
        indexer._slots = 0
        async with (
            background_task(indexer.run()) as running,
            background_task(self._fire_in_rounds(indexer, now)) as firing,
        ):
            await asyncio.wait([running, firing], return_when=asyncio.FIRST_COMPLETED)
            if running.done():
                running.result()
            return await firing

    async def _fire_in_rounds(self, indexer: "Timer", now: datetime) -> int:
        """A firing can make another aggregate due, which only the index then shows."""
        current_context.set(NO_CONTEXT)
        state, _ = indexer._bind()
        assert isinstance(state.store, TimerStore)
        with suppress(Behind):  # The lease of a worker that was killed has to run out.
            await indexer.caught_up(2 * self._lease_seconds)
        total, failures = 0, dict[str, Exception]()
        while True:
            await indexer.caught_up()
            agenda = Agenda(self._slots)
            beat = state.checkpoint.beat if state.checkpoint else 0
            async for entry in state.store.entries(beat):
                agenda.set(entry.id, None if entry.id in failures else entry.due)
            if not (fired := await fire_all(self._rule, agenda, now, failures)):
                break
            total += fired
        if failures:
            raise next(iter(failures.values()))
        return total

    async def _begin_term(self, state: ProjectionState, lease: Lease) -> Firings:
        self._firings = Firings(self._rule, state, lease, self._slots)
        await self._firings.load()
        return self._firings

    async def _update(self, events: list[Any], _: None) -> None:
        assert self._firings
        await self._firings.update(events)
