"""An event store on PostgreSQL by hand: Debian's server as it comes, and asyncpg with a pool."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from time import monotonic
from typing import Any

import asyncpg  # type: ignore[import-untyped]

from benchmarks.orders import PAYLOAD, Added, Order, evolve, next_line

_SCHEMA = """
    CREATE TABLE events (
        stream text NOT NULL, version int NOT NULL, key text UNIQUE, type text NOT NULL,
        data text NOT NULL, PRIMARY KEY (stream, version)
    );
    CREATE TABLE aggregates (stream text PRIMARY KEY, version int NOT NULL, cents bigint NOT NULL);
"""
_SELECT = "SELECT data FROM events WHERE stream = $1 ORDER BY version"
# Each lock is held for one round trip to Python and one commit.
_LOCK = "SELECT version, cents FROM aggregates WHERE stream = $1 FOR UPDATE"
_ADVANCE = """
    WITH state AS (UPDATE aggregates SET version = $2, cents = $5 WHERE stream = $1)
    INSERT INTO events VALUES ($1, $2, $3, 'Added', $4)
"""


class Postgres:
    def __init__(self, pool: Any) -> None:
        self.pool = pool

    async def append(self, stream: str, version: int, key: str, events: Sequence[Added]) -> None:
        """The writer keeps the version, so one statement is the whole command."""
        rows = (
            f"($1, $2 + {n + 1}, {'NULL' if n else '$3'}, 'Added', ${n + 4})"
            for n in range(len(events))
        )
        payloads = [event.model_dump_json() for event in events]
        insert = f"INSERT INTO events VALUES {', '.join(rows)}"
        await self.pool.execute(insert, stream, version, key, *payloads)

    async def execute(self, stream: str, key: str) -> None:
        """For a writer that does not know the version: select, fold, insert."""
        order = Order()
        for (data,) in await self.pool.fetch(_SELECT, stream):
            order = evolve(order, Added.model_validate_json(data))
        await self.append(stream, order.lines, key, [next_line(order)])

    async def fill(self, streams: Sequence[str], events: int) -> None:
        """Each one's events are spread evenly over the table."""
        rows = (
            (stream, version, None, "Added", PAYLOAD.decode())
            for version in range(1, events + 1)
            for stream in streams
        )
        await self.pool.copy_records_to_table("events", records=rows)
        await self.pool.execute("ANALYZE events")

    async def create(self, stream: str) -> None:
        await self.pool.execute("INSERT INTO aggregates VALUES ($1, 0, 0)", stream)

    async def execute_locked(self, stream: str, key: str, with_order: bool) -> None:
        """A new order goes in first, so that the lock is not held for it."""
        async with self.pool.acquire() as db, db.transaction():
            if with_order:
                placed = next_line(Order()).model_dump_json()
                await db.execute(
                    "INSERT INTO events VALUES ($1, 1, NULL, 'Added', $2)", key, placed
                )
            state = Order(*await db.fetchrow(_LOCK, stream))
            state = evolve(state, event := next_line(state))
            await db.execute(
                _ADVANCE, stream, state.lines, key, event.model_dump_json(), state.cents
            )

    async def count(self) -> int:
        return int(await self.pool.fetchval("SELECT count(*) FROM events"))


@asynccontextmanager
async def start() -> AsyncIterator[str]:
    """A new server on loopback, with its files beside nats-server's. Gives its URL."""
    found = sorted(
        Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: int(path.parent.name)
    )
    if not found:
        raise RuntimeError("this benchmark needs PostgreSQL; run: apt-get install postgresql")
    user = "postgres" if os.getuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory(prefix="natsoc-postgres-") as data:
        if user:
            shutil.chown(data, user)
        quietly: Any = {"user": user, "cwd": data, "stdout": subprocess.DEVNULL}
        create = [found[-1] / "initdb", "-D", data, "-U", "postgres", "-A", "trust", "--locale=C"]
        if await (await asyncio.create_subprocess_exec(*map(str, create), **quietly)).wait():
            raise RuntimeError("initdb failed")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = ["-D", data, "-h", "127.0.0.1", "-p", str(port), "-k", data]
        server = await asyncio.create_subprocess_exec(
            found[-1] / "postgres", *options, stderr=subprocess.DEVNULL, **quietly
        )
        try:
            db = await _connect_when_up(url := f"postgresql://postgres@127.0.0.1:{port}/postgres")
            await db.execute(_SCHEMA)
            await db.close()
            yield url
        finally:
            server.send_signal(signal.SIGINT)
            await server.wait()


@asynccontextmanager
async def connect(url: str, connections: int) -> AsyncIterator[Postgres]:
    async def keep(_: object) -> None:
        """By default the pool spends a round trip on resetting each connection that comes back."""

    sizes = {"min_size": connections, "max_size": connections}
    async with asyncpg.create_pool(url, reset=keep, **sizes) as pool:
        yield Postgres(pool)


async def _connect_when_up(url: str) -> Any:
    give_up = monotonic() + 60
    while True:
        try:
            return await asyncpg.connect(url)
        except (OSError, asyncpg.CannotConnectNowError):
            if monotonic() > give_up:
                raise
            await asyncio.sleep(0.05)
