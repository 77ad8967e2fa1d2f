"""A real SQL transaction, also on a connection whose driver is in autocommit.

SQLAlchemy leaves BEGIN to the driver, and such a driver sends none, so a rollback undoes nothing.
No setting shows this for sure, since a listener may send BEGIN in the driver's place. So each
connection gets one trial: a row is inserted and rolled back. If the row stays, natsoc sends BEGIN
itself. The connection's settings are left alone, since the application shares the pool and relies
on them.
"""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from natsoc._errors import InvalidInput
from natsoc._format.checkpoints import StoredCheckpoint

_Begin = Callable[[AsyncConnection], AbstractAsyncContextManager[object]]


class _Undo(Exception):
    """Ends the trial's transaction as a failing handler would."""


@asynccontextmanager
async def transaction(engine: AsyncEngine, table: sa.Table) -> AsyncIterator[AsyncConnection]:
    """Like `engine.begin()`. `table` is the checkpoints' table, which must exist."""
    async with engine.connect() as db:
        driver = (await db.get_raw_connection()).dbapi_connection
        # `db.info` lasts as long as the physical connection. Another user of the pool may change
        # its settings meanwhile, or reach it through an engine with other listeners.
        settings = (getattr(driver, name, None) for name in ("autocommit", "isolation_level"))
        key = (__name__, engine.sync_engine, *settings)
        if key not in db.info:
            db.info[key] = await _choose_begin(db, table)
        async with db.info[key](db):
            yield db


async def _choose_begin(db: AsyncConnection, table: sa.Table) -> _Begin:
    for begin in (AsyncConnection.begin, _begin_by_statement):
        if await _rolls_back(db, table, begin):
            return begin
    raise InvalidInput(
        f"a rollback does not undo a write to {table.fullname}, even after BEGIN, so events would "
        "take effect twice; give SqlCheckpoint an engine without autocommit, on a database and "
        "tables that have transactions"
    )


async def _rolls_back(db: AsyncConnection, table: sa.Table, begin: _Begin) -> bool:
    name = f"trial.{os.urandom(8).hex()}"  # No projection's name has a dot.
    row = StoredCheckpoint("").to_row()
    del row["details"]  # which the table may lack
    with suppress(_Undo):
        async with begin(db):
            await db.execute(table.insert(), {"name": name, **row})
            raise _Undo
    async with db.begin():
        kept = await db.scalar(sa.select(table.c.name).where(table.c.name == name))
        if kept:
            await db.execute(table.delete().where(table.c.name == name))
    return not kept


@asynccontextmanager
async def _begin_by_statement(db: AsyncConnection) -> AsyncIterator[None]:
    """Send BEGIN, COMMIT and ROLLBACK as text. In autocommit, most drivers send none of them."""
    async with db.begin():
        try:
            await db.exec_driver_sql("BEGIN")
            yield
            await db.exec_driver_sql("COMMIT")
        except BaseException:
            try:
                await db.exec_driver_sql("ROLLBACK")
            except Exception:  # The pool must not get a connection with an open transaction.
                await db.invalidate()
            raise
