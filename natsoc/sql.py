"""Read models in SQL, with their checkpoints in the same database. Needs the `sql` extra."""

try:
    import sqlalchemy.ext.asyncio  # noqa: F401
except ImportError as error:
    raise ImportError('natsoc.sql needs SQLAlchemy; install natsoc with its "sql" extra') from error

from natsoc._sql.checkpoint import SqlCheckpoint
from natsoc._sql.state_table import StateTable

__all__ = ["SqlCheckpoint", "StateTable"]
