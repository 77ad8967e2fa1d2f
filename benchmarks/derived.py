"""Whether a timer and a `StateTable` cost the same for each event, however much history there is.

The aggregates take turns, and each event has a personal value. For each 500 events, one
aggregate's owner is erased, and it gets a new one. Each starts from nothing, and the table is on
SQLite. The baseline is the same on 1,400 aggregates of 20 events, so 1x is linear.

A refresh is that table's, after its `revision` was raised. Its baseline is the first filling.
"""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.race import NATSOC, Contender, Result, check, race
from benchmarks.setting import HISTORY, WRITERS, Setting, new_store, run_to_the_head
from natsoc import Event, EventStore, Log, Repository, Timer
from natsoc.privacy import Erased, Keyring, Personal
from natsoc.sql import SqlCheckpoint, StateTable

_EVENTS_FOR_AN_ERASURE = 500
_FAR_OFF = datetime(2200, 1, 1, tzinfo=UTC)
_TABLE = sa.Table(
    "accounts",
    sa.MetaData(),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("notes", sa.Integer),
)


class Noted(Event):
    by: str
    text: Annotated[str, Personal("", owner="by")]


def _count(notes: int, event: Noted | Erased) -> int:
    return notes + isinstance(event, Noted)


def _due(notes: int) -> datetime:
    return _FAR_OFF + timedelta(days=notes)


class _History:
    def __init__(self, log: Log, aggregates: int, length: int) -> None:
        self.keyring = Keyring(log, [os.urandom(32)])
        self.store = EventStore(log, log.stream, Noted | Erased, keyring=self.keyring)
        self.aggregates = aggregates
        self.length = length
        self.events = aggregates * length

    def repository(self, cache: int = 1024) -> Repository[int, Noted | Erased]:
        return Repository(self.store, initial=int, evolve=_count, cache=cache)

    async def fill(self) -> None:
        accounts = self.repository(self.aggregates)
        owners = dict.fromkeys(range(self.aggregates), 0)
        written = 0

        async def write() -> None:
            nonlocal written
            for id in ids:
                owner = f"{id}-{owners[id]}"
                await accounts.execute(id, lambda _: Noted(by=owner, text="private"))  # noqa: B023
                written += 1
                if written % _EVENTS_FOR_AN_ERASURE == 0:
                    owners[id] += 1
                    await self.keyring.erase(owner)

        for _ in range(self.length):
            ids = iter(range(self.aggregates))
            await asyncio.gather(*[write() for _ in range(WRITERS)])


async def derived(setting: Setting) -> AsyncIterator[Result]:
    few = setting.sizes.derived
    async with AsyncExitStack() as stack:

        async def history(aggregates: int, length: int) -> _History:
            name = (await stack.enter_async_context(new_store(setting.url))).name
            log = await stack.enter_async_context(Log(name, timeout=30).connect(setting.url))
            await (made := _History(log, aggregates, length)).fill()
            return made

        base = await history(few, HISTORY)
        larger = {
            "ten times the aggregates": await history(10 * few, HISTORY),
            "ten times the events": await history(few, 10 * HISTORY),
        }
        rounds = setting.sizes.long_rounds
        table = partial(_table, setting.folder)
        ways: dict[str, Callable[[_History], Awaitable[float]]] = {
            "A new timer": _timer,
            "A new `StateTable`": table,
        }
        for work, way in ways.items():
            for shape, large in larger.items():
                contenders: dict[str, Contender] = {
                    NATSOC: partial(way, large),
                    f"natsoc at {base.events:,}": partial(way, base),
                }
                costs = await race(contenders, rounds, warm_up=False)
                yield Result(f"{work} with erasures, at {shape}", costs, at_most=1.3)
        contenders = {
            NATSOC: partial(table, base, refresh=True),
            "filling it": partial(table, base),
        }
        costs = await race(contenders, rounds, warm_up=False)
        yield Result(f"Refreshing that table of {few:,} rows in place", costs, at_most=math.inf)


async def _timer(history: _History) -> float:
    async def work(*_: object) -> None:
        raise RuntimeError("nothing is due")

    bucket = os.urandom(4).hex()
    timer = Timer("far", history.repository(), due=_due, work=work, bucket=bucket)
    began = perf_counter()
    await run_to_the_head(timer)
    elapsed = perf_counter() - began
    session = history.store.log._connected()
    entries = await session.bucket("timers", bucket).describe(session.deadline())
    check(entries.messages, history.aggregates + 1)
    return elapsed / history.events


async def _table(folder: Path, history: _History, refresh: bool = False) -> float:
    def row(notes: int, _: Any) -> dict[str, int]:
        return {"notes": notes}

    engine = create_async_engine(f"sqlite+aiosqlite:///{folder}/{os.urandom(4).hex()}.db")
    async with engine.begin() as db:
        await db.execute(sa.text("PRAGMA journal_mode = WAL"))
        await db.run_sync(_TABLE.create)
    make = partial(StateTable, "notes", history.repository(), _TABLE, row)
    if refresh:
        await run_to_the_head(make(checkpoint=SqlCheckpoint(engine)))
        async with engine.begin() as db:
            await db.execute(_TABLE.update().values(notes=0))
    began = perf_counter()
    await run_to_the_head(make(checkpoint=SqlCheckpoint(engine), revision=2))
    elapsed = perf_counter() - began
    async with engine.connect() as db:
        check(await db.scalar(sa.select(sa.func.sum(_TABLE.c.notes))), history.events)
    await engine.dispose()
    return elapsed / history.events
