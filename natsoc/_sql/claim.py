"""Making sure that only one projection fills a table.

A `StateTable`'s checkpoint names its table. Before a projection first fills a table, it looks for
*rivals*: other checkpoints that name the same table.

A rival of another log is never displaced. A rival of the same log is displaced once it has no live
lease, as after a rename. Its checkpoint is then marked `superseded`, and it is refused from then
on.
"""

import asyncio
from time import monotonic
from typing import NamedTuple
from zlib import crc32

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from natsoc._errors import InvalidInput, Unavailable, Unsupported
from natsoc._format.checkpoints import StoredCheckpoint, describe_error
from natsoc._format.tokens import Position
from natsoc._leases.lease import Silence
from natsoc._log.session import Session
from natsoc._projections import live
from natsoc._sql.catalog import find_tables_with
from natsoc._sql.table import CheckpointRow, define_table, schema_of

_POLL_SECONDS = 0.1


class _Rival(NamedTuple):
    name: str
    checkpoints: sa.Table
    stored: StoredCheckpoint

    @property
    def where(self) -> tuple[str, str]:
        return self.checkpoints.fullname, self.name


class Claim:
    """One projection's claim on the table that it fills."""

    def __init__(
        self, name: str, table: sa.Table, engine: AsyncEngine, checkpoints: sa.Table, lease: float
    ) -> None:
        self._name = name
        self._table = table
        self._engine = engine
        self._checkpoints = checkpoints
        self._lease = lease
        self._lapsed: dict[tuple[str, str], StoredCheckpoint] = {}
        """The rivals' checkpoints that have stood still for a lease."""

    def table_name(self, connection: sa.Connection) -> str:
        """The table's name with its schema, as a checkpoint stores it."""
        return f"{schema_of(connection, self._table)}.{self._table.name}"

    async def wait_for_rivals(self, session: Session) -> None:
        """Wait until no rival holds its lease. Raises if one is alive, or is of another log."""
        silences: dict[tuple[str, str], tuple[StoredCheckpoint, Silence]] = {}
        while True:
            async with self._engine.connect() as db:
                rivals = await self._find_rivals(db, session)
            holders = [rival for rival in rivals if not self._is_free(rival)]
            if not holders:
                return
            for rival in holders:
                is_new = rival.where not in silences
                watch = rival.stored, Silence(self._lease, monotonic())
                first, silence = silences.setdefault(rival.where, watch)
                if rival.stored != first or (is_new and await self._answers(rival, session)):
                    raise InvalidInput(
                        f"table {self._table.name} is being filled by projection {rival.name}; "
                        f"stop that one before {self._name} takes over, or use another table"
                    )
                if silence.has_lasted(rival.stored, monotonic()):
                    self._lapsed[rival.where] = rival.stored
            await asyncio.sleep(_POLL_SECONDS)

    async def take(self, db: AsyncConnection, session: Session) -> bool:
        """Displace every rival, and return whether there was any.

        The transaction of `db` must already have written, since on SQLite that is what keeps all
        others out.
        """
        if db.dialect.name == "postgresql":
            name = await db.run_sync(self.table_name)
            await db.execute(sa.select(sa.func.pg_advisory_xact_lock(crc32(name.encode()))))
        error = InvalidInput(
            f"projection {self._name} has taken table {self._table.name} over; stop running this "
            "one, or stop that one and reset this one"
        )
        rivals = await self._find_rivals(db, session)
        for rival in rivals:
            old = rival.stored
            new = old._replace(epoch=old.epoch + 1, beat=old.beat + 1, owner="", table="")
            new = new._replace(state="superseded", error=describe_error(error))
            row = CheckpointRow(rival.checkpoints, rival.name)
            if not self._is_free(rival) or not await row.replace(db, old, new):
                raise Unavailable(
                    f"projection {rival.name} has just used table {self._table.name}; try again"
                )
        return bool(rivals)

    def _is_free(self, rival: _Rival) -> bool:
        return not rival.stored.owner or self._lapsed.get(rival.where) == rival.stored

    async def _answers(self, rival: _Rival, session: Session) -> bool:
        """Whether the rival's worker answers. Asking is quicker than waiting for its next write."""
        try:
            found = await live.ask_for_checkpoint(
                session, rival.name, session.connection.max_silence
            )
        except Unavailable:
            return False
        return found is not None and found.owner == rival.stored.owner

    async def _find_rivals(self, db: AsyncConnection, session: Session) -> list[_Rival]:
        rivals = await db.run_sync(self._read_rivals)
        for rival in rivals:
            if not session.stream.origin.same_name(Position.parse(rival.stored.position)):
                raise InvalidInput(
                    f"table {self._table.name} is filled by projection {rival.name} of another "
                    "log; use another table, or if that projection is gone for good, delete its "
                    f"row from {rival.checkpoints.fullname}"
                )
        return rivals

    def _read_rivals(self, connection: sa.Connection) -> list[_Rival]:
        table = self.table_name(connection)
        own = f"{schema_of(connection, self._checkpoints)}.{self._checkpoints.name}", self._name
        rivals = []
        for checkpoints in self._tables_of_checkpoints(connection):
            query = checkpoints.select().where(checkpoints.c.details.contains('"table":'))
            for row in connection.execute(query).mappings():
                try:
                    stored = StoredCheckpoint.from_row(row["name"], dict(row))
                except Unsupported:
                    continue
                rival = _Rival(row["name"], checkpoints, stored)
                if stored.table == table and rival.where != own:
                    rivals.append(rival)
        return rivals

    def _tables_of_checkpoints(self, connection: sa.Connection) -> list[sa.Table]:
        """The readable tables of checkpoints in which a rival could be.

        It looks in three schemas: that of its own checkpoints, that of the table, and the default.
        """
        schemas = {schema_of(connection, each) for each in (self._table, self._checkpoints)}
        schemas.add(connection.dialect.default_schema_name or "")
        found = []
        for schema in sorted(schemas):
            names = find_tables_with(connection, schema, self._checkpoints.c.keys())
            found += [define_table(name, schema, sa.MetaData()) for name in names]
        return found
