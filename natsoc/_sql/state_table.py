"""A table with one row for each aggregate."""

from collections.abc import Callable, Mapping
from inspect import iscoroutinefunction
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from natsoc._domain.event import E, Recorded
from natsoc._domain.history.isolation import S
from natsoc._domain.repository import Repository
from natsoc._errors import InvalidInput, Unavailable
from natsoc._format.subjects import check_name
from natsoc._projections.definition import Definition, OnError, check_function
from natsoc._projections.derived import digest_of
from natsoc._projections.handlers import Handler
from natsoc._projections.projection import Projection
from natsoc._projections.runnable import Runnable
from natsoc._projections.term import Term
from natsoc._sql.checkpoint import SqlCheckpoint
from natsoc._sql.claim import Claim
from natsoc._sql.filling import Filling
from natsoc._sql.rows import Rows

_BATCH = 1000
"""The batch size. No commit has more events, so a batch never splits one."""


class StateTable(Projection[AsyncConnection]):
    """Keeps one row of `table` for each aggregate of `repository`, with its id as the primary key.

    `row(state, event)` gets the state and the last event that was folded into it, and must change
    neither. It returns the row's columns, or `None` for no row. A column that it leaves out gets
    its default. `row` is not called for every event.

    The primary key is text, an integer or a `Uuid`. For a `per_tenant` store it has two such
    columns: first the tenant, then the id.

    When the code of `row` or of the repository changes, every row is refreshed in place. Raise
    `revision` for a change that natsoc cannot see in that code, as in a library. With
    `digest=False`, raise it for every change.

    The latest 25,000 states stay in memory (or as many as the repository's `cache`, if that is
    more), and so do another 1,000 that have long histories. Any other aggregate's history is read
    again at its next event.
    """

    def __init__(
        self,
        name: str,
        repository: Repository[S, E],
        table: sa.Table,
        row: Callable[[S, Recorded[E]], Mapping[str, Any] | None],
        *,
        checkpoint: SqlCheckpoint,
        on_error: OnError | None = None,
        park_after: int | None = None,
        allow_gaps: bool = False,
        revision: int = 1,
        digest: bool = True,
    ) -> None:
        name = check_name("projection", name)
        if not isinstance(repository, Repository):
            raise InvalidInput(f"a StateTable needs a Repository, not {type(repository).__name__}")
        if not isinstance(checkpoint, SqlCheckpoint):
            raise InvalidInput("a StateTable needs checkpoint=SqlCheckpoint(engine)")
        check_function("row", row, "state", "event", kind="a plain")
        if iscoroutinefunction(row):
            raise InvalidInput("row must not be async; it only turns a state into columns")
        engine = checkpoint._engine
        self._engine = engine
        self._repository: Repository[Any, Any] = repository
        self._row = row
        self._rows = Rows(table, engine.dialect, repository.store._tenancy.per_tenant)
        self._claim = Claim(name, table, engine, checkpoint._table, checkpoint._lease)
        code = digest_of(f"StateTable {name}", repository, row, revision, digest)
        definition = Definition(
            name=name,
            codecs={repository.store.name: repository.store._codec},
            on_error=on_error,
            clear=self._clear,
            allow_gaps=allow_gaps,
            batch_size=_BATCH,
            park_after=park_after,
            digest=lambda: f"{code()}.{table.fullname}",
        )
        Runnable.__init__(self, repository.store.log, definition, checkpoint)

    async def reset(self) -> None:
        """Empty the table, and move the checkpoint back to the beginning.

        Whichever process runs the projection then fills the table again.
        """
        try:
            await self._claim.wait_for_rivals(self._bind()[0].session)
        except (sa.exc.DBAPIError, OSError) as error:
            raise Unavailable(
                f"projection {self.name} cannot reach its database: {error!r}; reset it again"
            ) from error
        await super().reset()

    async def _begin_term(self, term: Term) -> Handler[AsyncConnection]:
        async with self._engine.connect() as db:
            name = await db.run_sync(self._claim.table_name)
            await self._rows.key.look_at_columns(db)
        if term.lease.stored.table != name:
            await self._claim.wait_for_rivals(term.session)
            state = term.state
            async with state.step_lock, state.store.step(term.lease, lambda: {"table": name}) as db:
                has_displaced = await self._claim.take(db, term.session)
                if has_displaced and term.lease.stored.state == "clearing":
                    await self._rows.clear(db)  # If that is refused, the other keeps the table.
        return Filling(term, self._repository, self._engine, self._rows, self._row)

    async def _clear(self, db: AsyncConnection) -> None:
        await self._claim.take(db, self._bind()[0].session)
        await self._rows.clear(db)
