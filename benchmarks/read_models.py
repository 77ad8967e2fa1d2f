"""Catching up into SQL: event by event, in batches, and as a table of states.

A batch is one `executemany` through SQLAlchemy, over 100,000 events. Its baseline is natsoc with
one `INSERT` an event, over 10,000. `StateTable` folds each event and upserts a batch's rows. Its
baseline is the batched inserts on the same stream, or itself on a tenth, where 1x is linear. A
single `INSERT` to PostgreSQL on loopback is cheap, so a batch has less to save than on SQLite.

By hand, asyncpg reads 500 rows of an events table, decodes them, and in one transaction makes the
same inserts and moves a checkpoint. The inserts alone go through SQLAlchemy, with nothing to read.
"""

import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from time import perf_counter
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from benchmarks.clients import postgres
from benchmarks.orders import PAYLOAD, Added, Order, evolve, next_line
from benchmarks.race import NATSOC, Contender, Result, check, race
from benchmarks.setting import HISTORY, Setting, new_store, run_to_the_head
from natsoc import EventStore, Projection, Recorded, Repository
from natsoc.sql import SqlCheckpoint, StateTable

_TABLES = sa.MetaData()
_LINES = sa.Table(
    "lines",
    _TABLES,
    sa.Column("id", sa.Text),
    sa.Column("sku", sa.Text),
    sa.Column("cents", sa.Integer),
)
_ORDERS = sa.Table(
    "orders",
    _TABLES,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("lines", sa.Integer),
    sa.Column("cents", sa.BigInteger),
)

_EVENTS_TABLE = """
    CREATE TABLE feed (position bigint PRIMARY KEY, stream text NOT NULL, data text NOT NULL);
    CREATE TABLE checkpoint AS SELECT 0::bigint AS position;
"""
_NEXT_EVENTS = "SELECT * FROM feed WHERE position > $1 ORDER BY position LIMIT 500"

Make = Callable[[str, EventStore[Added], SqlCheckpoint], Projection[AsyncConnection]]
Way = tuple[Make, EventStore[Added]]


async def read_models(setting: Setting) -> AsyncIterator[Result]:
    events, rounds = setting.sizes.small, setting.sizes.long_rounds
    async with postgres.start() as url, AsyncExitStack() as stack:
        sqlite = create_async_engine(f"sqlite+aiosqlite:///{setting.folder}/read-models.db")
        server = create_async_engine(url.replace("postgresql", "postgresql+asyncpg"))
        for engine in (sqlite, server):
            stack.push_async_callback(engine.dispose)
        async with sqlite.begin() as db:
            await db.execute(sa.text("PRAGMA journal_mode = WAL"))
        many, few = await setting.filled(events), await setting.filled(events // 10)
        long, shorter = [await _one_history(setting, stack, n) for n in (events, events // 10)]

        async def compare(
            engine: AsyncEngine, ours: Way, name: str, other: Way
        ) -> dict[str, list[float]]:
            contenders: dict[str, Contender] = {
                NATSOC: partial(_time, engine, *ours),
                name: partial(_time, engine, *other),
            }
            return await race(contenders, rounds, warm_up=False)

        for name, engine in (("SQLite", sqlite), ("PostgreSQL", server)):
            costs = await compare(engine, (_batched, many), "single events", (_single, few))
            yield Result(f"Catching up into {name} with `batch_size=500`", costs, at_least=8)
            for store, shape in ((many, f"histories of {HISTORY}"), (long, "one history")):
                costs = await compare(engine, (_states, store), "batches", (_batched, store))
                yield Result(
                    f"`StateTable` on {name}: {events:,} events, {shape}", costs, at_most=3
                )
        for store, tenth, shape in ((many, few, "many histories"), (long, shorter, "one history")):
            name = f"natsoc at {events // 10:,}"
            costs = await compare(sqlite, (_states, store), name, (_states, tenth))
            yield Result(f"`StateTable`'s cost for each event, {shape}", costs, at_most=math.inf)


async def by_hand(setting: Setting) -> AsyncIterator[Result]:
    events = setting.sizes.small
    store = await setting.filled(events)
    async with postgres.start() as url, postgres.connect(url, 1) as client:
        await client.pool.execute(_EVENTS_TABLE)
        rows = ((n, str(n % (events // HISTORY)), PAYLOAD.decode()) for n in range(1, events + 1))
        await client.pool.copy_records_to_table("feed", records=rows)
        engine = create_async_engine(url.replace("postgresql", "postgresql+asyncpg"))
        contenders: dict[str, Contender] = {
            NATSOC: partial(_time, engine, _batched, store),
            "asyncpg by hand": partial(_time_work, engine, events, partial(_asyncpg, client.pool)),
            "the inserts alone": partial(
                _time_work, engine, events, partial(_insert, engine, events)
            ),
        }
        try:
            costs = await race(contenders, setting.sizes.long_rounds, warm_up=False)
        finally:
            await engine.dispose()
    yield Result("A read model catching up into PostgreSQL, in batches of 500", costs)


async def _asyncpg(pool: Any) -> None:
    position = 0
    async with pool.acquire() as db:
        while rows := await db.fetch(_NEXT_EVENTS, position):
            events = [(id, Added.model_validate_json(data)) for _, id, data in rows]
            position = rows[-1][0]
            async with db.transaction():
                lines = [(id, event.sku, event.cents) for id, event in events]
                await db.executemany("INSERT INTO lines VALUES ($1, $2, $3)", lines)
                await db.execute("UPDATE checkpoint SET position = $1", position)


async def _insert(engine: AsyncEngine, events: int) -> None:
    insert = _LINES.insert()
    async with engine.begin() as db:
        for start in range(0, events, 500):
            numbers = range(start, min(start + 500, events))
            await db.execute(insert, [{"id": str(n), "sku": "sku", "cents": 1999} for n in numbers])


async def _one_history(setting: Setting, stack: AsyncExitStack, events: int) -> EventStore[Added]:
    store = await stack.enter_async_context(new_store(setting.url))
    for version in range(0, events, HISTORY):
        await store.append("1", [next_line(Order())] * HISTORY, expect=version)
    return store


def _line(event: Recorded[Added]) -> dict[str, Any]:
    return {"id": event.aggregate_id, "sku": event.data.sku, "cents": event.data.cents}


def _single(name: str, store: EventStore[Added], checkpoint: SqlCheckpoint) -> Projection[Any]:
    async def handle(event: Recorded[Added], db: AsyncConnection) -> None:
        await db.execute(insert, _line(event))

    insert = _LINES.insert()
    return Projection(name, [store], handle, checkpoint=checkpoint)


def _batched(name: str, store: EventStore[Added], checkpoint: SqlCheckpoint) -> Projection[Any]:
    async def handle(events: list[Recorded[Added]], db: AsyncConnection) -> None:
        await db.execute(insert, [_line(event) for event in events])

    insert = _LINES.insert()
    return Projection(name, [store], handle, checkpoint=checkpoint, batch_size=500)


def _states(name: str, store: EventStore[Added], checkpoint: SqlCheckpoint) -> Projection[Any]:
    def row(order: Order, _: Recorded[Added]) -> dict[str, int]:
        return {"lines": order.lines, "cents": order.cents}

    orders = Repository(store, initial=Order, evolve=evolve)
    return StateTable(name, orders, _ORDERS, row, checkpoint=checkpoint)


async def _time(engine: AsyncEngine, make: Make, store: EventStore[Added]) -> float:
    view = make(os.urandom(4).hex(), store, SqlCheckpoint(engine, metadata=_TABLES))
    events = (await store.log.head()).sequence
    return await _time_work(engine, events, partial(run_to_the_head, view))


async def _time_work(
    engine: AsyncEngine, events: int, work: Callable[[], Awaitable[None]]
) -> float:
    async with engine.begin() as db:
        await db.run_sync(_TABLES.drop_all)
        await db.run_sync(_TABLES.create_all)
    began = perf_counter()
    await work()
    elapsed = perf_counter() - began
    async with engine.connect() as db:
        inserted = await db.scalar(sa.select(sa.func.count()).select_from(_LINES))
        check(inserted or await db.scalar(sa.select(sa.func.sum(_ORDERS.c.lines))), events)
    return elapsed / events
