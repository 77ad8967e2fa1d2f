"""natsoc against PostgreSQL by hand. Both sync before each ack, and every command has a key.

natsoc has one node with `sync_interval: always`, and an order is one `atomically`. PostgreSQL runs
as it comes, through asyncpg, and its events are unique by version and by key. It locks a hot
aggregate's row while Python decides, which allows one sync a command; otherwise a command is one
`INSERT`. A disk that syncs quickly is therefore its best case.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from time import perf_counter

from benchmarks.clients import postgres as by_hand
from benchmarks.clients.postgres import Postgres
from benchmarks.orders import Added, Order, evolve, next_line
from benchmarks.race import NATSOC, Contender, Result, check, race
from benchmarks.setting import WRITERS, Setting, new_store
from natsoc import Log, Repository, UnitOfWork, atomically
from natsoc.testing import Server

POOLS = (4, 16, WRITERS)
"""Each row runs with all of these, and the best is its baseline."""

Command = Callable[[str], Awaitable[object]]
"""One writer's, given a key."""


@dataclass(frozen=True)
class Work:
    name: str
    at_least: float | None = None
    writers: int = WRITERS
    events: int = 1
    is_hot: bool = False
    places_order: bool = False


WORKS = [
    Work(f"{WRITERS} writers, new orders that all reserve one product", 2, WRITERS, 2, True, True),
    Work(f"{WRITERS} writers, 1-event commands on one aggregate", 4, is_hot=True),
    Work(f"{WRITERS} writers, 1-event commands, an aggregate each", 1),
    Work("One writer, 1-event commands", writers=1),
    Work("One writer, 3-event commands", writers=1, events=3),
]


async def postgres(setting: Setting) -> AsyncIterator[Result]:
    server = Server(config="jetstream { sync_interval: always }", store=setting.folder / "synced")
    async with server, by_hand.start() as url, AsyncExitStack() as stack:
        pools = [await stack.enter_async_context(by_hand.connect(url, size)) for size in POOLS]
        for work in WORKS:
            async with new_store(server.url) as store:
                orders, timed = (
                    Repository(store, initial=Order, evolve=evolve),
                    setting.sizes.seconds,
                )
                contenders: dict[str, Contender] = {NATSOC: partial(_natsoc, orders, work, timed)}
                for size, pool in zip(POOLS, pools[: work.writers], strict=False):
                    contenders[f"PostgreSQL, pool of {size}"] = partial(_by_hand, pool, work, timed)
                costs = await race(contenders, setting.sizes.rounds)
            ours = costs.pop(NATSOC)
            best = min(costs, key=lambda name: median(costs[name]))
            row = Result(f"{work.name}, synced", {NATSOC: ours, best: costs[best]})
            yield replace(row, at_least=work.at_least)


async def _natsoc(orders: Repository[Order, Added], work: Work, seconds: float) -> float:
    log, hot = orders.store.log, _new_id()

    def decide(order: Order) -> list[Added]:
        return [next_line(order) for _ in range(work.events)]

    async def place_order(key: str) -> None:
        async def place(unit: UnitOfWork) -> None:
            await unit.execute(orders, key, next_line, expect=0)
            await unit.execute(orders, hot, next_line)

        await atomically(log, place, key=key)

    def writer() -> Command:
        id = hot if work.is_hot else _new_id()
        return place_order if work.places_order else lambda key: orders.execute(id, decide, key=key)

    markers = work.places_order  # one for each key
    return await _time(work, writer, seconds, partial(_messages, log), work.events + markers)


async def _by_hand(db: Postgres, work: Work, seconds: float) -> float:
    await db.create(hot := _new_id())

    def writer() -> Command:
        id, order = _new_id(), Order()

        async def append(key: str) -> None:
            nonlocal order
            await db.append(
                id, order.lines, key, events := [next_line(order) for _ in range(work.events)]
            )
            for event in events:
                order = evolve(order, event)

        return (
            partial(db.execute_locked, hot, with_order=work.places_order) if work.is_hot else append
        )

    return await _time(work, writer, seconds, db.count, work.events)


async def _time(
    work: Work,
    writer: Callable[[], Command],
    seconds: float,
    count: Callable[[], Awaitable[int]],
    stored_each: int,
) -> float:
    async def write(command: Command) -> int:
        done = 0
        while perf_counter() < began + seconds:
            await command(_new_id())
            done += 1
        return done

    before, began = await count(), perf_counter()
    done = sum(await asyncio.gather(*[write(writer()) for _ in range(work.writers)]))
    elapsed = perf_counter() - began
    check(await count() - before, done * stored_each)
    return elapsed / done


async def _messages(log: Log) -> int:
    return (await log.head()).sequence


def _new_id() -> str:
    return os.urandom(8).hex()
