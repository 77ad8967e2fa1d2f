"""A SQL read model that every client runs: one works it, and the others stand by."""

from pathlib import Path

from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine

from natsoc import Position, Projection, Recorded
from natsoc.sql import SqlCheckpoint
from tests.faults.bank import Bank, Moved


async def _handle(event: Recorded[Moved], db: AsyncConnection) -> None:
    # Not idempotent, so that an event applied twice shows. A trigger keeps the balances.
    row = (event.position.sequence, f"account.{event.aggregate_id}", event.data.amount)
    # The same connection and transaction, without aiosqlite's three trips to its thread: with
    # those, the model cannot keep up with the soak's writers.
    sqlite = (await db.get_raw_connection()).driver_connection._conn
    sqlite.execute("INSERT INTO applied VALUES (?, ?, ?)", row)


class Model:
    def __init__(self, bank: Bank, path: Path) -> None:
        self.engine = create_async_engine(
            f"sqlite+aiosqlite:///{path}", connect_args={"check_same_thread": False}
        )
        checkpoint = SqlCheckpoint(self.engine, lease=2)
        self.projection = Projection("balances", [bank.store], _handle, checkpoint=checkpoint)

    async def wait(self, position: Position | None, timeout: float) -> dict:
        await self.projection.wait(position, timeout=timeout)
        return {}

    async def newest(self) -> int:
        async with self.engine.connect() as db:
            query = "SELECT sequence FROM applied ORDER BY rowid DESC LIMIT 1"
            return (await db.exec_driver_sql(query)).scalar() or 0
