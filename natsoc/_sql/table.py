"""The checkpoints' table, which may be missing, or lack the column `details`."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from natsoc._format.checkpoints import PARKED_PREFIX, StoredCheckpoint

ADD_DETAILS = "ALTER TABLE %(fullname)s ADD COLUMN details TEXT"
_FENCE = ("epoch", "position", "beat")


def define_table(name: str, schema: str | None, metadata: sa.MetaData) -> sa.Table:
    return sa.Table(
        name,
        metadata,
        sa.Column("name", sa.String(200), primary_key=True),
        sa.Column("position", sa.String(100), nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("time", "epoch", "beat")),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("owner", "state", "error")),
        sa.Column("details", sa.Text),
        # The default schema of `metadata` must not move the table away from its checkpoints.
        schema=schema or sa.BLANK_SCHEMA,
    )


class CheckpointRow:
    """The statements on one projection's row."""

    def __init__(self, table: sa.Table, name: str) -> None:
        self._table = table
        self._name = name
        self._mine = table.c.name == name
        self._columns: list[str] = []
        """Those that the table was last seen to have."""
        self._is_stale = True
        self._update = table.update().where(
            self._mine, *(table.c[field] == sa.bindparam(f"old_{field}") for field in _FENCE)
        )

    @property
    def has_details(self) -> bool:
        return "details" in self._columns

    async def table_exists(self, db: AsyncConnection, *, look_again: bool = False) -> bool:
        if look_again or self._is_stale or not self._columns:
            self._columns, self._is_stale = await db.run_sync(self._find_columns), False
        return bool(self._columns)

    async def read(self, db: AsyncConnection) -> StoredCheckpoint | None:
        if not await self.table_exists(db):
            return None
        wanted = [c for c in self._table.c if c.name != "details" or self.has_details]
        try:
            found = (await db.execute(sa.select(*wanted).where(self._mine))).mappings().first()
        except sa.exc.DBAPIError:
            self._is_stale = True  # The table may have been dropped.
            raise
        if found and not self.has_details and found["position"].startswith(PARKED_PREFIX):
            await self.table_exists(db, look_again=True)  # Another process has added the column.
            if self.has_details:
                return await self.read(db)
        return StoredCheckpoint.from_row(self._name, dict(found)) if found else None

    async def insert(self, db: AsyncConnection, new: StoredCheckpoint) -> None:
        await db.execute(self._table.insert(), {"name": self._name, **self._fitted(new.to_row())})

    async def lock(self, db: AsyncConnection) -> None:
        beat = self._table.c.beat
        await db.execute(self._table.update().where(self._mine).values(beat=beat + 1))

    async def replace(
        self, db: AsyncConnection, old: StoredCheckpoint, new: StoredCheckpoint
    ) -> bool:
        """Whether `old` was what is stored."""
        position = PARKED_PREFIX + old.position if old.parked else old.position
        fence = {"old_epoch": old.epoch, "old_position": position, "old_beat": old.beat}
        is_beat = new._replace(beat=old.beat) == old
        values = {"beat": new.beat} if is_beat else self._fitted(new.to_row())
        return (await db.execute(self._update, {**values, **fence})).rowcount == 1

    async def add_details(self, db: AsyncConnection) -> None:
        await db.execute(sa.DDL(ADD_DETAILS).against(self._table))  # type: ignore[no-untyped-call]

    def _fitted(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {name: row[name] for name in row if name != "details" or self.has_details}

    def _find_columns(self, connection: sa.Connection) -> list[str]:
        # Unlike a statement, the inspector does not apply a schema_translate_map by itself.
        name, schema = self._table.name, connection.schema_for_object(self._table)
        inspector = sa.inspect(connection)
        if not inspector.has_table(name, schema):
            return []
        return [column["name"] for column in inspector.get_columns(name, schema)]
