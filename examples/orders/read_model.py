"""The orders as a SQL table, for queries that a log cannot answer.

For most tables, natsoc's `StateTable` is simpler, since it needs no handler. It builds a row from
an aggregate's state and last event. This table needs the first event too: its sequence is the order
in which the orders are listed.
"""

from itertools import count
from typing import assert_never

import anyio
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from natsoc import EventStore, Projection, Recorded
from natsoc.privacy import Erased
from natsoc.sql import SqlCheckpoint

from . import upgrade
from .domain.order import Addressed, Cancelled, Expired, OrderEvent, Paid, Placed, Shipped, Status

orders = sa.Table(
    "orders",
    sa.MetaData(),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("customer", sa.Text, nullable=False),
    sa.Column("lines", sa.JSON, nullable=False),
    sa.Column("sequence", sa.BigInteger, nullable=False),  # The Placed event's place in the log.
    sa.Column("pay_by", sa.Text),
    sa.Column("address", sa.Text),
    sa.Index("orders_by_sequence", "sequence"),
    sa.Index("orders_by_status", "status", "sequence"),
    sa.Index("orders_by_customer", "customer", "sequence"),
)


class ReadModel:
    """The queries on the table, and the projection that fills it."""

    def __init__(self, engine: AsyncEngine, store: EventStore[OrderEvent], *, lease: float) -> None:
        self._engine = engine
        self.projection = Projection(
            "orders", [store], _apply, checkpoint=SqlCheckpoint(engine, lease=lease), clear=_clear
        )

    async def create_tables(self) -> None:
        # Copies that start together can collide even with IF NOT EXISTS. The loser tries again.
        for attempt in count(1):
            try:
                async with self._engine.begin() as db:
                    return await _create_tables(db)
            except sa.exc.DBAPIError:
                if attempt == 5:
                    raise
                await anyio.sleep(0.1 * attempt)

    async def get(self, id: str) -> sa.RowMapping | None:
        async with self._engine.connect() as db:
            result = await db.execute(orders.select().where(orders.c.id == id))
            return result.mappings().first()

    async def newest(
        self, limit: int, *, before: int | None, customer: str | None, status: Status | None
    ) -> list[sa.RowMapping]:
        query = orders.select().order_by(orders.c.sequence.desc()).limit(limit)
        if before is not None:
            query = query.where(orders.c.sequence < before)
        if customer is not None:
            query = query.where(orders.c.customer == customer)
        if status is not None:
            query = query.where(orders.c.status == status)
        async with self._engine.connect() as db:
            result = await db.execute(query)
            return list(result.mappings())


async def _apply(event: Recorded[OrderEvent], db: AsyncConnection) -> None:
    """natsoc commits these changes with the checkpoint, so each event is applied exactly once."""
    update = orders.update().where(orders.c.id == event.aggregate_id).values(version=event.version)
    match event.data:
        case Placed():
            row = {
                "id": event.aggregate_id,
                "version": event.version,
                "status": "placed",
                "sequence": event.position.sequence,
            }
            details = event.data.model_dump(mode="json", include={"customer", "lines", "pay_by"})
            await db.execute(orders.insert(), row | details)
        case Paid() | Shipped() | Cancelled() | Expired():
            await db.execute(update.values(status=type(event.data).__name__.lower()))
        case Addressed():
            await db.execute(update.values(address=event.data.address))
        case Erased():
            await db.execute(update.values(address=None))
        case _:
            assert_never(event.data)


async def _clear(db: AsyncConnection) -> None:
    await db.execute(orders.delete())


async def _create_tables(db: AsyncConnection) -> None:
    if db.dialect.name == "sqlite":
        await db.exec_driver_sql("PRAGMA journal_mode=WAL")  # Readers never wait for the writer.
    await db.execute(sa.schema.CreateTable(orders, if_not_exists=True))
    await db.run_sync(upgrade.add_columns)
    for index in orders.indexes:
        await db.execute(sa.schema.CreateIndex(index, if_not_exists=True))
