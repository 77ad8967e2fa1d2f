"""The timer's public face."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import copy
from datetime import UTC, datetime
from inspect import iscoroutinefunction

from natsoc._checks import check_time
from natsoc._domain.context import NO_CONTEXT, current_context
from natsoc._domain.event import E
from natsoc._domain.history.isolation import S
from natsoc._domain.repository import Repository
from natsoc._domain.unit import UnitOfWork
from natsoc._errors import Behind, InvalidInput
from natsoc._format.subjects import check_name
from natsoc._format.timers import stored_name
from natsoc._projections.definition import Definition, check_function, check_size
from natsoc._projections.derived import digest_of
from natsoc._projections.handlers import Handler
from natsoc._projections.runnable import Runnable
from natsoc._projections.term import Term
from natsoc._tasks import background_task
from natsoc._workflows.agenda import Agenda
from natsoc._workflows.deadlines import Deadlines
from natsoc._workflows.firings import Firings, fire_all
from natsoc._workflows.index import TimerCheckpoint, TimerStore
from natsoc._workflows.rule import Rule

_BATCH = 1000


class Timer(Runnable):
    """Runs `await work(unit, id, now)` for each aggregate whose time, `due(state)`, has come.

    `due` must be pure, and returns a time with a zone, or `None`. `work` must leave the aggregate
    due later, or not at all. Its commit is stored only if the aggregate has not changed meanwhile.

    When the code of `due` or of the repository changes, every due time is worked out again. Raise
    `revision` for a change that natsoc cannot see in that code, as in a library. With
    `digest=False`, raise it for every change.

    Up to `concurrency` aggregates fire at once, each in its own tenant. `work` has no time limit,
    and `stop` waits for it.

    No two timers in a bucket may share a name. A gap in the stream does not stop a timer. `wait`
    and `caught_up` wait until the due times are up to date, not until anything has fired.
    """

    def __init__(
        self,
        name: str,
        repository: Repository[S, E],
        *,
        due: Callable[[S], datetime | None],
        work: Callable[[UnitOfWork, str, datetime], Awaitable[object]],
        revision: int = 1,
        digest: bool = True,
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
        code = digest_of(f"timer {name}", repository, due, revision, digest)
        definition: Definition[None] = Definition(
            name=stored_name(self._name, revision),
            codecs={repository.store.name: repository.store._codec},
            kind="timer",
            allow_gaps=True,
            drops_torn=True,
            batch_size=_BATCH,
            digest=code,
        )
        checkpoint = TimerCheckpoint(bucket=bucket, lease=lease)
        super().__init__(repository.store.log, definition, checkpoint)

    @property
    def name(self) -> str:
        """The name that the timer was given."""
        return self._name

    async def fire_due(self, *, now: datetime | None = None) -> int:
        """Catch up, and fire until nothing is due at `now`. Returns the number of firings.

        It is meant for tests, and the timer need not be running. If a firing fails, its error is
        raised once the other firings are done.
        """
        now = datetime.now(UTC) if now is None else check_time("now", now)
        # A second worker, which fires nothing, keeps the index. It stands by if another does so.
        indexer = copy(self)
        Runnable.__init__(indexer, self._log, self._definition, self._checkpoint)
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
        """Fire until a round finds nothing, since a firing can make another aggregate due."""
        current_context.set(NO_CONTEXT)
        state, _ = indexer._bind()
        assert isinstance(state.store, TimerStore)
        with suppress(Behind):  # The lease of a worker that was killed has to run out.
            await indexer.caught_up(2 * self._lease_seconds)
        total = 0
        failures: dict[str, Exception] = {}
        while True:
            await indexer.caught_up()
            agenda = Agenda(self._slots)
            beat = state.checkpoint.beat if state.checkpoint else 0
            async for entry in state.store.entries(beat):
                agenda.set(entry.id, None if entry.id in failures else entry.due)
            fired = await fire_all(self._rule, agenda, now, failures)
            if not fired:
                break
            total += fired
        if failures:
            raise next(iter(failures.values()))
        return total

    async def _begin_term(self, term: Term) -> Handler[None]:
        deadlines = Deadlines(term, self._rule, Agenda(self._slots))
        await deadlines.load()
        term.chores.append(Firings(term, self._rule, deadlines.agenda, deadlines.index))
        return deadlines
