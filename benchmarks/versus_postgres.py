"""natsoc against PostgreSQL by hand. Both sync before each ack, and every command has a key.

natsoc has one node with `sync_interval: always`, and an order is one `atomically`. PostgreSQL runs
as it comes, through asyncpg, and its events are unique by version and by key. It locks a hot
aggregate's row while Python decides, which allows one sync a command; otherwise a command is one
`INSERT`. A disk that syncs quickly is therefore its best case.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from time import perf_counter

from benchmarks import bare
from benchmarks.bare import BARE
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
    Work("Orders for one product", 3, events=2, is_hot=True, places_order=True),
    Work("1-event commands on one aggregate", 5, is_hot=True),
    Work("1-event commands on cached aggregates", 1.2),
    Work("One caller, 1-event commands", writers=1),
    Work("One caller, 3-event commands", writers=1, events=3),
]


async def postgres(setting: Setting) -> AsyncIterator[Result]:
    seconds = setting.sizes.seconds
    async with both_servers(setting) as (nats_url, postgres_url), all_pools(postgres_url) as pools:
        for work in WORKS:
            async with new_store(nats_url) as store, bare.connect(nats_url, store.name) as loop:
                orders = Repository(store, initial=Order, evolve=evolve)
                contenders: dict[str, Contender] = {NATSOC: partial(_natsoc, orders, work, seconds)}
                for name, pool in list(pools.items())[: work.writers]:
                    contenders[name] = partial(_by_hand, pool, work, seconds)
                if work.writers == WRITERS and not work.is_hot:
                    stored = partial(messages_in, store.log)
                    writer = partial(bare_writer, loop)
                    contenders[BARE] = partial(time_writers, writer, seconds, stored)
                costs = await race(contenders, setting.sizes.rounds)
            yield Result(
                f"{work.name}, synced; 1 process", best_pool(costs), at_least=work.at_least
            )


@asynccontextmanager
async def both_servers(setting: Setting) -> AsyncIterator[tuple[str, str]]:
    """The URLs of a nats-server that syncs, and of PostgreSQL."""
    server = Server(config="jetstream { sync_interval: always }", store=setting.folder / "synced")
    async with server, by_hand.start() as url:
        yield server.url, url


@asynccontextmanager
async def all_pools(url: str) -> AsyncIterator[dict[str, Postgres]]:
    async with AsyncExitStack() as stack:
        yield {
            pool_name(size): await stack.enter_async_context(by_hand.connect(url, size))
            for size in POOLS
        }


def pool_name(size: int) -> str:
    return f"PostgreSQL, pool of {size}"


def best_pool(costs: Mapping[str, list[float]]) -> dict[str, list[float]]:
    """natsoc's costs, those of the quickest pool, and any others."""
    pools = [name for name in costs if name.startswith("PostgreSQL")]
    best = min(pools, key=lambda name: median(costs[name]))
    others = {name: each for name, each in costs.items() if name not in pools}
    return {NATSOC: costs[NATSOC], best: costs[best]} | others


def bare_writer(loop: bare.Bare) -> Command:
    return partial(loop.execute, new_id())


async def place_order(orders: Repository[Order, Added], product: str, key: str) -> None:
    async def place(unit: UnitOfWork) -> None:
        await unit.execute(orders, key, next_line, expect=0)
        await unit.execute(orders, product, next_line)

    await atomically(orders.store.log, place, key=key)


async def _natsoc(orders: Repository[Order, Added], work: Work, seconds: float) -> float:
    hot = new_id()

    def decide(order: Order) -> list[Added]:
        return [next_line(order) for _ in range(work.events)]

    def writer() -> Command:
        if work.places_order:
            return partial(place_order, orders, hot)
        id = hot if work.is_hot else new_id()
        return lambda key: orders.execute(id, decide, key=key)

    markers = work.places_order  # one for each key
    count = partial(messages_in, orders.store.log)
    return await time_writers(writer, seconds, count, work.events + markers, work.writers)


async def _by_hand(db: Postgres, work: Work, seconds: float) -> float:
    hot = new_id()
    await db.create(hot)

    def writer() -> Command:
        if work.is_hot:
            return partial(db.execute_locked, hot, with_order=work.places_order)
        id = new_id()
        order = Order()

        async def append(key: str) -> None:
            nonlocal order
            events = [next_line(order) for _ in range(work.events)]
            await db.append(id, order.lines, key, events)
            for event in events:
                order = evolve(order, event)

        return append

    return await time_writers(writer, seconds, db.count, work.events, work.writers)


async def time_writers(
    writer: Callable[[], Command],
    seconds: float,
    count: Callable[[], Awaitable[int]],
    stored_each: int = 1,
    writers: int = WRITERS,
) -> float:
    """The seconds for each command. `count` tells how many messages or rows are stored."""

    async def write(command: Command) -> int:
        done = 0
        while perf_counter() < began + seconds:
            await command(new_id())
            done += 1
        return done

    before = await count()
    began = perf_counter()
    done = sum(await asyncio.gather(*[write(writer()) for _ in range(writers)]))
    elapsed = perf_counter() - began
    check(await count() - before, done * stored_each)
    return elapsed / done


async def messages_in(log: Log) -> int:
    return (await log.head()).sequence


def new_id() -> str:
    return os.urandom(8).hex()
