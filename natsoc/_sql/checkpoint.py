"""A projection's checkpoint in the database of its read model."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from natsoc._checks import check_seconds
from natsoc._errors import InvalidInput, Unsupported
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._leases.lease import Changes, Deposed, Lease
from natsoc._log.session import Session
from natsoc._projections.sink import Checkpoint, CheckpointStore
from natsoc._sql.autocommit import transaction
from natsoc._sql.sqlite import file_lock
from natsoc._sql.table import ADD_DETAILS, CheckpointRow, define_table, find_columns
from natsoc._sql.witness import Witness
from natsoc._telemetry import logger


class SqlCheckpoint(Checkpoint[AsyncConnection]):
    """Keeps a projection's place in the SQL database of its read model.

    The handler gets a connection, and its effects through that connection happen exactly once,
    since the checkpoint moves in the same transaction. The checkpoint is a row of `table`, which is
    created if it is missing. The engine's `schema_translate_map` applies. A standby takes over
    after `lease` seconds of silence.

    Pass your `metadata` to have the table added to it, so that a tool for migrations does not drop
    the table. Without `metadata`, a projection that has no `clear` creates a view beside the table,
    by which it notices such a loss.

    Each connection is tested once, by inserting a row into `table` and rolling it back, and is
    refused if it cannot roll back. On a connection in autocommit, natsoc sends `BEGIN` itself.
    """

    def __init__(
        self,
        engine: AsyncEngine,
        *,
        table: str = "natsoc_checkpoints",
        schema: str | None = None,
        lease: float = 5.0,
        metadata: sa.MetaData | None = None,
    ) -> None:
        _check_engine(engine)
        _check_sql_name("table", table)
        if schema is not None:
            _check_sql_name("schema", schema)
        if not isinstance(metadata, sa.MetaData | None):
            raise InvalidInput(f"metadata must be a SQLAlchemy MetaData, not {metadata!r:.60}")
        self._engine = engine
        self._lease = check_seconds("lease", lease)
        self._table = define_table(table, schema, sa.MetaData())
        self._is_declared = metadata is not None
        if metadata and self._table.key not in metadata.tables:
            define_table(table, schema, metadata)

    def _check(self, *, concurrency: int, batch_size: int | None, has_clear: bool) -> None:
        if concurrency > 1:
            raise InvalidInput(
                "concurrency cannot go with SqlCheckpoint, whose handler has one transaction at a "
                "time; use batch_size for speed, or KvCheckpoint"
            )

    def _open(self, session: Session, name: str) -> CheckpointStore[AsyncConnection]:
        witness = None if self._is_declared else Witness(self._table, name, session.stream.origin)
        return _SqlStore(self._engine, self._table, name, self._lease, witness)


def _check_sql_name(kind: str, name: str) -> None:
    if not name or not isinstance(name, str):
        raise InvalidInput(f"{kind} must be a name, not {name!r:.60}")


def _check_engine(engine: AsyncEngine) -> None:
    if not isinstance(engine, AsyncEngine):
        raise InvalidInput("SqlCheckpoint takes an engine from create_async_engine")
    if isinstance(engine.pool, sa.StaticPool):
        raise InvalidInput(
            "this engine shares one connection among all its users (as in-memory SQLite does), so "
            "any of them could end the projection's transaction; use a database file"
        )


class _SqlStore(CheckpointStore[AsyncConnection]):
    transactional = True

    def __init__(
        self, engine: AsyncEngine, table: sa.Table, name: str, lease: float, witness: Witness | None
    ) -> None:
        self.lease = lease
        self._name = name
        self._witness = witness
        self._engine = engine
        self._table = table
        self._row = CheckpointRow(table, name)
        self._has_table = False
        loop = asyncio.get_running_loop()
        self._file_lock = file_lock(loop, engine.url.database) if engine.name == "sqlite" else None

    @property
    def address(self) -> Hashable:
        schemas = self._engine.get_execution_options().get("schema_translate_map") or {}
        schema = schemas.get(self._table.schema, self._table.schema)
        return self._engine.url, schema, self._table.name, self._name

    async def check_never_ran(self) -> None:
        if self._witness is None:
            return
        async with self._engine.connect() as db:
            view = await db.run_sync(self._witness.find)
        if view and await self.load() is None:  # Else another process has just begun.
            raise InvalidInput(
                f"projection {self._name} has run on this database, but its checkpoint in "
                f"{self._table.fullname} is gone, so its model would get every event again; "
                "restore that, give it clear= and reset it, or empty the model and run: "
                f"DROP VIEW {view}"
            )

    async def note_run(self) -> None:
        if self._witness is None:
            return
        try:
            async with self._turn(), self._engine.begin() as db:
                await db.run_sync(self._witness.leave)
        except sa.exc.DBAPIError as error:
            if not _is_denied(error):
                raise
            logger.warning(
                "projection %s may not create a view (%s), so it cannot notice if its checkpoint "
                "is dropped; give SqlCheckpoint metadata=, or the projection clear=",
                self._name,
                error.orig,
            )

    async def load(self) -> StoredCheckpoint | None:
        if not (self._has_table or await self._find_table()):
            return None
        try:
            async with self._engine.connect() as db:
                return await self._row.read(db)
        except sa.exc.DBAPIError:
            self._has_table = False  # It may have been dropped.
            raise

    async def swap(self, old: StoredCheckpoint | None, new: StoredCheckpoint) -> StoredCheckpoint:
        if old:
            async with self._begin() as db:
                return await self._compare_and_set(db, old, new)
        try:
            if not await self._find_table():
                async with self._turn(), self._engine.begin() as db:
                    await db.execute(sa.schema.CreateTable(self._table, if_not_exists=True))
            async with self._begin() as db:
                await self._row.insert(db, new)
        except sa.exc.IntegrityError:
            raise Deposed from None
        return new

    @asynccontextmanager
    async def step(self, lease: Lease, changes: Changes) -> AsyncIterator[AsyncConnection]:
        # The open transaction locks the row, which keeps rivals out better than a beat would.
        async with lease.writing:
            async with self._begin() as db:
                locked = await self._compare_and_set(db, lease.stored, lease.stored)
                with _commit_refused(db):
                    yield db
                stored = await self._finish(db, locked, locked._replace(**changes()))
            lease.note_write(stored)

    async def is_gone(self) -> bool:
        with suppress(sa.exc.DBAPIError, OSError):
            return not await self._find_table()
        return False

    def is_own_failure(self, error: Exception) -> bool:
        return isinstance(error, sa.exc.DBAPIError) and error.connection_invalidated

    async def reset(
        self,
        name: str,
        first: StoredCheckpoint,
        clear: Callable[[AsyncConnection], Awaitable[None]],
        on_write: Callable[[StoredCheckpoint], None],
    ) -> None:
        if await self.load() is None:
            with suppress(Deposed):
                await self.swap(None, first._replace(state="clearing"))
        async with self._begin() as db:
            await self._row.lock(db)
            locked = await self._row.read(db)
            if locked is None:
                raise LookupError("its row has just been deleted")
            with _commit_refused(db):
                await clear(db)
            new = first._replace(epoch=locked.epoch + 1, table=locked.table)
            stored = await self._finish(db, locked, new)
        on_write(stored)

    async def _finish(
        self, db: AsyncConnection, locked: StoredCheckpoint, new: StoredCheckpoint
    ) -> StoredCheckpoint:
        """Write the checkpoint at the end of the handler's transaction.

        This write fails if the handler hid an error or rolled back, which COMMIT would not report.
        """
        try:
            return await self._compare_and_set(db, locked, new)
        except Deposed:
            raise InvalidInput(
                "a handler must not roll back, nor write the checkpoint; raise an error instead"
            ) from None

    @asynccontextmanager
    async def _begin(self) -> AsyncIterator[AsyncConnection]:
        async with self._turn(), transaction(self._engine, self._table) as db:
            yield db

    def _turn(self) -> AbstractAsyncContextManager[None]:
        """On SQLite, a turn among this process's writers of the file."""
        return self._file_lock.hold() if self._file_lock else nullcontext()

    async def _compare_and_set(
        self, db: AsyncConnection, old: StoredCheckpoint, new: StoredCheckpoint
    ) -> StoredCheckpoint:
        new = new._replace(beat=old.beat + 1)
        if not await self._row.replace(db, old, new):
            raise Deposed
        return new

    async def _find_table(self) -> bool:
        """Return whether the checkpoints' table exists. If it lacks `details`, add that."""
        columns = await self._columns()
        if columns and "details" not in columns:
            await self._add_details()
        self._has_table = bool(columns)
        return self._has_table

    async def _columns(self) -> list[str]:
        async with self._engine.connect() as db:
            return await db.run_sync(find_columns, self._table)

    async def _add_details(self) -> None:
        statement = sa.DDL(ADD_DETAILS).against(self._table)  # type: ignore[no-untyped-call]
        try:
            async with self._turn(), self._engine.begin() as db:
                await db.execute(statement)
        except sa.exc.DBAPIError as error:
            if "details" in await self._columns():  # Another process has just added it.
                return
            if not _is_denied(error):
                raise
            cure = ADD_DETAILS % {"fullname": self._table.fullname}
            raise Unsupported(
                f"the checkpoints' table lacks a column that natsoc cannot add ({error.orig}); "
                f"have the table's owner run: {cure}"
            ) from error


def _is_denied(error: sa.exc.DBAPIError) -> bool:
    is_postgres_denial = isinstance(error, sa.exc.ProgrammingError)
    return is_postgres_denial or bool(re.search("read-?only", str(error.orig)))


@contextmanager
def _commit_refused(db: AsyncConnection) -> Iterator[None]:
    connection = db.sync_connection
    sa.event.listen(connection, "commit", _refuse_commit)
    try:
        yield
    finally:
        sa.event.remove(connection, "commit", _refuse_commit)


def _refuse_commit(connection: sa.Connection) -> None:
    # SQLAlchemy would take the transaction as ended, and leave it open in the driver.
    connection.invalidate()
    raise InvalidInput("a handler must not commit; natsoc commits its effects with the checkpoint")
