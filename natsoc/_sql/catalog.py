"""Questions to the database about its tables, since a `Table` may not declare all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from natsoc._sql.table import quoted, schema_of

_POSTGRES_TABLE_ID = "to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(:name)))"
_POSTGRES_TIES = sa.text(f"""
    WITH own AS (SELECT {_POSTGRES_TABLE_ID} AS id)
    SELECT
        EXISTS (SELECT FROM pg_index WHERE indrelid = id
                AND (indisunique OR indisexclusion) AND NOT indisprimary),
        EXISTS (SELECT FROM pg_constraint WHERE confrelid = id)
        OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = id AND NOT tgisinternal)
    FROM own
""")
_POSTGRES_CASCADES = sa.text(f"""
    SELECT nspname, relname, attname
    FROM pg_constraint
    JOIN pg_class ON pg_class.oid = conrelid
    JOIN pg_namespace ON pg_namespace.oid = relnamespace
    JOIN pg_attribute ON attrelid = conrelid AND attnum = conkey[1]
    WHERE confrelid = {_POSTGRES_TABLE_ID}
        AND conrelid <> confrelid AND confdeltype IN ('c', 'n', 'd')
""")
_POSTGRES_PLAIN_TEXT = sa.text(f"""
    SELECT count(*) FROM pg_attribute JOIN pg_collation ON pg_collation.oid = attcollation
    WHERE attrelid = {_POSTGRES_TABLE_ID}
        AND attname = :key AND atttypid IN ('text'::regtype, 'varchar'::regtype)
        AND collisdeterministic
""")
_SQLITE_PLAIN_TEXT = """
    SELECT count(*)
    FROM pragma_table_info(:name, :schema) AS own, pragma_index_list(:name, :schema) AS list,
        pragma_index_xinfo(list.name, :schema) AS part
    WHERE own.name = :key AND (own.type LIKE 'TEXT%' OR own.type LIKE 'VARCHAR%')
        AND list.origin = 'pk' AND part.name = :key AND part.coll = 'BINARY'
"""
_POSTGRES_TABLES = sa.text("""
    SELECT relname
    FROM pg_class
    JOIN pg_namespace ON pg_namespace.oid = relnamespace
    JOIN pg_attribute ON attrelid = pg_class.oid
    WHERE nspname = :schema AND relkind = 'r' AND attname IN :columns
        AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(attrelid, 'SELECT')
    GROUP BY relname HAVING count(*) = :count
""")
_SQLITE_TABLES = """
    SELECT other.name FROM {master} AS other, pragma_table_info(other.name, :schema) AS info
    WHERE other.type = 'table' AND other.sql NOT LIKE 'CREATE VIRTUAL%' AND info.name IN :columns
    GROUP BY other.name HAVING count(*) = :count
"""
_SQLITE_REFERENCES = """
    FROM {master} AS other, pragma_foreign_key_list(other.name, :schema) AS reference
    WHERE other.type = 'table' AND reference."table" = :name COLLATE NOCASE
"""
_SQLITE_TIES = f"""
    SELECT
        EXISTS (SELECT 1 FROM pragma_index_list(:name, :schema) WHERE "unique" AND origin <> 'pk'),
        EXISTS (SELECT 1 {_SQLITE_REFERENCES})
        OR EXISTS (SELECT 1 FROM {{master}}
                   WHERE type = 'trigger' AND tbl_name = :name COLLATE NOCASE)
"""
_SQLITE_CASCADES = f"""
    SELECT :schema, other.name, reference."from" {_SQLITE_REFERENCES}
        AND other.name <> :name COLLATE NOCASE
        AND reference.on_delete NOT IN ('NO ACTION', 'RESTRICT')
"""


class Ties(NamedTuple):
    """How a table's rows depend on each other, or on other tables."""

    has_unique: bool
    """Whether a constraint other than the primary key lets one row's values keep out another's."""
    is_watched: bool
    """Whether the table has a trigger, or any foreign key refers to it, even one of its own."""


def find_ties(connection: sa.Connection, table: sa.Table) -> Ties:
    has_unique, is_watched = _ask(connection, table, _POSTGRES_TIES, _SQLITE_TIES).one()
    return Ties(bool(has_unique), bool(is_watched))


def is_plain_text(connection: sa.Connection, key: sa.Column[Any]) -> bool:
    """Whether the column holds text, and treats no two different texts as equal."""
    found = _ask(connection, key.table, _POSTGRES_PLAIN_TEXT, _SQLITE_PLAIN_TEXT, key=key.name)
    return bool(found.scalar())


def count_dependants(connection: sa.Connection, table: sa.Table) -> dict[str, int]:
    """For each other table that a deletion would cascade to: how many rows refer to `table`."""
    counts: dict[str, int] = {}
    for schema, name, column in _ask(connection, table, _POSTGRES_CASCADES, _SQLITE_CASCADES).all():
        counting = f"SELECT count({quoted(connection, None, column)})"
        count = connection.exec_driver_sql(f"{counting} FROM {quoted(connection, schema, name)}")
        counts[name] = counts.get(name, 0) + count.scalar_one()
    return counts


def find_tables_with(connection: sa.Connection, schema: str, columns: Sequence[str]) -> list[str]:
    """The names of the schema's tables that have all these columns, and may be read."""
    is_postgres = connection.dialect.name == "postgresql"
    query = _POSTGRES_TABLES if is_postgres else _on_sqlite(connection, schema, _SQLITE_TABLES)
    query = query.bindparams(sa.bindparam("columns", columns, expanding=True))
    return list(connection.scalars(query, {"schema": schema, "count": len(columns)}))


def _ask(
    connection: sa.Connection, table: sa.Table, postgres: sa.TextClause, sqlite: str, **more: str
) -> Any:
    if connection.dialect.name == "postgresql":  # With no schema, it goes by the search path.
        names = {"schema": connection.schema_for_object(table), "name": table.name}
        return connection.execute(postgres, names | more)
    schema = schema_of(connection, table)
    names = {"schema": schema, "name": table.name}
    return connection.execute(_on_sqlite(connection, schema, sqlite), names | more)


def _on_sqlite(connection: sa.Connection, schema: str, query: str) -> sa.TextClause:
    master = quoted(connection, schema, "sqlite_master")
    return sa.text(query.format(master=master.replace(":", r"\:")))
