"""The checkpoints' table, and the statements on it."""

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from natsoc._format.checkpoints import PARKED_PREFIX, StoredCheckpoint

ADD_DETAILS = "ALTER TABLE %(fullname)s ADD COLUMN details TEXT"
"""The one migration: the first release's table lacks this column."""
_POSTGRES_SCHEMA = sa.text("""
    SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE pg_class.oid = to_regclass(quote_ident(:name))
""")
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


def find_columns(connection: sa.Connection, table: sa.Table) -> list[str]:
    """The names of the columns that the table has in the database. Empty if it does not exist."""
    # Unlike a statement, the inspector does not apply a schema_translate_map by itself.
    schema = connection.schema_for_object(table)
    inspector = sa.inspect(connection)
    if not inspector.has_table(table.name, schema):
        return []
    return [column["name"] for column in inspector.get_columns(table.name, schema)]


def schema_of(connection: sa.Connection, table: sa.Table) -> str:
    """The schema that the table is in. On PostgreSQL, the search path decides if it names none."""
    schema = connection.schema_for_object(table)
    if schema is None and connection.dialect.name == "postgresql":
        schema = connection.scalar(_POSTGRES_SCHEMA, {"name": table.name})
    return schema or connection.dialect.default_schema_name or ""


def quoted(connection: sa.Connection, schema: str | None, name: str) -> str:
    """Quote a name, with its schema if any, for a statement that is given as text."""
    quote = connection.dialect.identifier_preparer.quote
    return f"{quote(schema)}.{quote(name)}" if schema else quote(name)


class CheckpointRow:
    """The statements on one projection's row."""

    def __init__(self, table: sa.Table, name: str) -> None:
        self._table = table
        self._name = name
        self._mine = table.c.name == name
        self._update = table.update().where(
            self._mine, *(table.c[field] == sa.bindparam(f"old_{field}") for field in _FENCE)
        )

    async def read(self, db: AsyncConnection) -> StoredCheckpoint | None:
        found = (await db.execute(self._table.select().where(self._mine))).mappings().first()
        return StoredCheckpoint.from_row(self._name, dict(found)) if found else None

    async def insert(self, db: AsyncConnection, new: StoredCheckpoint) -> None:
        await db.execute(self._table.insert(), {"name": self._name, **new.to_row()})

    async def lock(self, db: AsyncConnection) -> None:
        beat = self._table.c.beat
        await db.execute(self._table.update().where(self._mine).values(beat=beat + 1))

    async def replace(
        self, db: AsyncConnection, old: StoredCheckpoint, new: StoredCheckpoint
    ) -> bool:
        """Store `new` if `old` is what is stored, and return whether it was."""
        position = PARKED_PREFIX + old.position if old.parked else old.position
        fence = {"old_epoch": old.epoch, "old_position": position, "old_beat": old.beat}
        is_beat = new._replace(beat=old.beat) == old
        values = {"beat": new.beat} if is_beat else new.to_row()
        return (await db.execute(self._update, {**values, **fence})).rowcount == 1
