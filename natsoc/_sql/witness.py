"""A sign in the database that a projection has run there, which outlasts its checkpoint.

Alembic's autogenerate drops every table that it does not know, including the checkpoints' table. A
model that cannot be cleared would then get every event again. Alembic leaves views alone, so the
sign is a view.
"""

from hashlib import sha256

import sqlalchemy as sa

from natsoc._format.tokens import Origin
from natsoc._sql.table import quoted


class Witness:
    def __init__(self, checkpoints: sa.Table, projection: str, stream: Origin) -> None:
        self._checkpoints = checkpoints
        whose = "\n".join([checkpoints.name, projection, *stream])
        self._name = f"natsoc_ran_{sha256(whose.encode()).hexdigest()[:16]}"

    def find(self, connection: sa.Connection) -> str | None:
        """The view's quoted name, or `None` if the view does not exist."""
        schema = connection.schema_for_object(self._checkpoints)
        is_there = sa.inspect(connection).has_table(self._name, schema)
        return quoted(connection, schema, self._name) if is_there else None

    def leave(self, connection: sa.Connection) -> None:
        if self.find(connection) is None:
            name = quoted(connection, connection.schema_for_object(self._checkpoints), self._name)
            connection.exec_driver_sql(f"CREATE VIEW {name} AS SELECT 1 AS ran")
