"""A SQL read model that starts from nothing.

The handler does one `INSERT` an event, through SQLAlchemy, to SQLite in WAL mode. The baseline does
the same, and a checkpoint and a commit for each event. Its pace is steady, so it is timed on 5,000
events, and the inserts alone on 20,000. An `INSERT` through aiosqlite is mostly spent in passing
between threads, which bounds the ratio.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import nats
from nats.aio.msg import Msg
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from benchmarks.orders import Added
from benchmarks.race import BASELINE, NATSOC, Contender, Result, check, race
from benchmarks.setting import Setting, run_to_the_head
from natsoc import EventStore, Projection, Recorded
from natsoc.sql import SqlCheckpoint

_INSERT = text("INSERT INTO lines VALUES (:id, :sku, :cents)")
_CHECKPOINT = text("UPDATE checkpoint SET sequence = :sequence")


async def catch_up(setting: Setting) -> AsyncIterator[Result]:
    events = setting.sizes.small
    store = await setting.filled(events)
    # The pace of the others is steady, so they are timed over fewer.
    few = events // 20
    short = await setting.filled(few)
    contenders: dict[str, Contender] = {
        NATSOC: partial(_time, setting.folder, events, partial(_natsoc, store)),
        BASELINE: partial(_time, setting.folder, few, partial(_by_hand, setting, short, few)),
        "the inserts alone": partial(_time, setting.folder, 4 * few, partial(_insert, 4 * few)),
    }
    costs = await race(contenders, setting.sizes.long_rounds, warm_up=False)
    yield Result(f"A SQLite projection catching up on {events:,} events", costs, at_least=5)


async def _natsoc(store: EventStore[Added], engine: AsyncEngine) -> None:
    async def handle(event: Recorded[Added], db: AsyncConnection) -> None:
        line = event.data
        await db.execute(_INSERT, {"id": event.aggregate_id, "sku": line.sku, "cents": line.cents})

    await run_to_the_head(Projection("lines", [store], handle, checkpoint=SqlCheckpoint(engine)))


async def _by_hand(
    setting: Setting, store: EventStore[Added], events: int, engine: AsyncEngine
) -> None:
    async def handle(message: Msg) -> None:
        line, sequence = Added.model_validate_json(message.data), message.metadata.sequence.stream
        id = message.subject.split(".")[1]
        await db.execute(_INSERT, {"id": id, "sku": line.sku, "cents": line.cents})
        await db.execute(_CHECKPOINT, {"sequence": sequence})
        await db.commit()
        if sequence == events:
            done.set()

    done = asyncio.Event()
    async with engine.connect() as db, await nats.connect(setting.url) as nc:
        await nc.jetstream().subscribe(
            ">", stream=store.log.stream, cb=handle, ordered_consumer=True, inactive_threshold=1
        )
        await asyncio.wait_for(done.wait(), 600)


async def _insert(events: int, engine: AsyncEngine) -> None:
    """The limit: the handler's own work in one transaction, with nothing to read or decode."""
    async with engine.begin() as db:
        for n in range(events):
            await db.execute(_INSERT, {"id": str(n), "sku": "sku-00000000", "cents": 1999})


async def _time(
    folder: Path, events: int, project: Callable[[AsyncEngine], Awaitable[None]]
) -> float:
    engine = create_async_engine(f"sqlite+aiosqlite:///{folder}/{os.urandom(4).hex()}.db")
    async with engine.begin() as db:
        await db.execute(text("PRAGMA journal_mode = WAL"))  # the fastest commits that are durable
        await db.execute(text("CREATE TABLE lines (id TEXT, sku TEXT, cents INTEGER)"))
        await db.execute(text("CREATE TABLE checkpoint AS SELECT 0 AS sequence"))
    began = perf_counter()
    await project(engine)
    elapsed = perf_counter() - began
    async with engine.connect() as db:
        check(await db.scalar(text("SELECT count(*) FROM lines")), events)
    await engine.dispose()
    return elapsed / events
