"""What a service with several workers does: its aggregates are contested, stale, new or cold.

The servers are those of `versus_postgres`. Where PostgreSQL cannot know the version, its command
selects the aggregate's events, folds them, and inserts the next. There are 48 callers in all.
"""

import asyncio
import multiprocessing
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from itertools import count, islice
from multiprocessing.synchronize import Barrier
from statistics import quantiles
from time import perf_counter

from benchmarks import bare
from benchmarks.bare import BARE
from benchmarks.clients import postgres as by_hand
from benchmarks.orders import Added, Order, evolve, next_line
from benchmarks.race import LIMIT, NATSOC, Contender, Result, check, race
from benchmarks.setting import HISTORY, WRITERS, Setting, Sizes, fill, new_store
from benchmarks.versus_postgres import (
    POOLS,
    Command,
    all_pools,
    best_pool,
    both_servers,
    messages_in,
    new_id,
    place_order,
    pool_name,
    time_writers,
)
from natsoc import EventStore, Log, NatsocError, Repository

PROCESSES = 4
LIFE = 6
"""How many commands an aggregate gets, where two logs take turns."""

Execute = Callable[[str, str], Awaitable[object]]
"""Stores one more event of an aggregate, given its id and a key."""
Connect = Callable[[str], AbstractAsyncContextManager[Command]]
"""In a worker: gives the command that orders this product."""


async def contested(setting: Setting) -> AsyncIterator[Result]:
    spawn = multiprocessing.get_context("spawn")
    processes = ProcessPoolExecutor(PROCESSES, spawn, _keep_barrier, (spawn.Barrier(PROCESSES),))
    slowest: list[float] = []
    failures = 0

    async def order(connect: Connect, product: str) -> tuple[float, list[float], int]:
        loop = asyncio.get_running_loop()
        run = partial(_run_worker, connect, product, 2 * setting.sizes.seconds)
        reports = await asyncio.gather(
            *(loop.run_in_executor(processes, run) for _ in range(PROCESSES))
        )
        latencies = [each for _, some, _ in reports for each in some]
        elapsed = max(seconds for seconds, _, _ in reports)
        return elapsed / len(latencies), latencies, sum(failed for _, _, failed in reports)

    async def with_natsoc() -> float:
        nonlocal failures
        product = new_id()
        cost, latencies, failed = await order(partial(_on_nats, nats_url, store.name), product)
        check((await store.read(product, last=1)).version, len(latencies))
        slowest.append(quantiles(latencies, n=100)[-1])
        failures += failed
        return cost

    async def with_postgres(size: int) -> float:
        product = new_id()
        await db.create(product)
        before = await db.count()
        cost, latencies, _ = await order(partial(_on_postgres, postgres_url, size), product)
        check(await db.count() - before, 2 * len(latencies))
        return cost

    async with (
        both_servers(setting) as (nats_url, postgres_url),
        new_store(nats_url) as store,
        by_hand.connect(postgres_url, 1) as db,
    ):
        contenders: dict[str, Contender] = {NATSOC: with_natsoc}
        for size in POOLS:
            contenders[pool_name(size)] = partial(with_postgres, size // PROCESSES)
        with processes:
            costs = await race(contenders, setting.sizes.rounds)
    work = f"Orders for one product, synced; {PROCESSES} processes"
    yield Result(work, best_pool(costs), at_least=1)
    latency = {NATSOC: slowest[1:], LIMIT: [0.2] * setting.sizes.rounds}
    yield Result(f"The p99 of those orders ({failures} failed)", latency, "ms", at_most=1)


_barrier: Barrier


def _keep_barrier(barrier: Barrier) -> None:
    global _barrier
    _barrier = barrier


def _run_worker(connect: Connect, product: str, seconds: float) -> tuple[float, list[float], int]:
    """How long it ran, how long each stored order took, and how many failed."""
    latencies: list[float] = []
    failures = 0

    async def call(command: Command, until: float) -> None:
        nonlocal failures
        while (began := perf_counter()) < until:
            try:
                await command(new_id())
                latencies.append(perf_counter() - began)
            except NatsocError:
                failures += 1

    async def work() -> float:
        async with connect(product) as command:
            await asyncio.to_thread(_barrier.wait, 60)
            began = perf_counter()
            callers = range(WRITERS // PROCESSES)
            await asyncio.gather(*(call(command, began + seconds) for _ in callers))
            return perf_counter() - began

    return asyncio.run(work()), latencies, failures


@asynccontextmanager
async def _another_store(url: str, name: str) -> AsyncIterator[EventStore[Added]]:
    """On a log with default settings and a connection of its own."""
    async with Log(name).connect(url) as log:
        yield EventStore(log, name, Added)


@asynccontextmanager
async def _on_nats(url: str, name: str, product: str) -> AsyncIterator[Command]:
    async with _another_store(url, name) as store:
        yield partial(place_order, Repository(store, initial=Order, evolve=evolve), product)


@asynccontextmanager
async def _on_postgres(url: str, size: int, product: str) -> AsyncIterator[Command]:
    async with by_hand.connect(url, size) as db:
        yield partial(db.execute_locked, product, with_order=True)


async def stale(setting: Setting) -> AsyncIterator[Result]:
    def taking_turns(first: Execute, second: Execute) -> Callable[[], Command]:
        def writer() -> Command:
            prefix = new_id()
            numbers = count()

            def command(key: str) -> Awaitable[object]:
                life, turn = divmod(next(numbers), LIFE)
                return (second if turn % 2 else first)(f"{prefix}{life}", key)

            return command

        return writer

    timed = partial(time_writers, seconds=setting.sizes.seconds)
    async with (
        both_servers(setting) as (nats_url, postgres_url),
        all_pools(postgres_url) as pools,
        new_store(nats_url) as store,
        _another_store(nats_url, store.name) as twin,
        bare.connect(nats_url, store.name) as loop,
    ):
        stored = partial(messages_in, store.log)
        contenders: dict[str, Contender] = {}
        for name, cache in (NATSOC, 1024), ("natsoc, cache=0", 0):
            writer = taking_turns(_executing(store, cache), _executing(twin, cache))
            contenders[name] = partial(timed, writer, count=stored)
        catch_up = partial(loop.load_and_execute, 1)
        contenders[BARE] = partial(timed, taking_turns(catch_up, catch_up), count=stored)
        for name, db in pools.items():
            contenders[name] = partial(timed, taking_turns(db.execute, db.execute), count=db.count)
        costs = await race(contenders, setting.sizes.rounds)
    work = f"Two logs take turns on each aggregate, {LIFE} commands to a life, synced; 1 process"
    yield Result(work, best_pool(costs), at_least=1)


async def created(setting: Setting) -> AsyncIterator[Result]:
    def on_nats() -> Command:
        return lambda key: orders.execute(key, next_line, key=key, expect=0)

    def on_bare_loop() -> Command:
        return lambda key: loop.create(key, key)

    def on_postgres(db: by_hand.Postgres) -> Command:
        return lambda key: db.append(key, 0, key, [next_line(Order())])

    timed = partial(time_writers, seconds=setting.sizes.seconds)
    async with (
        both_servers(setting) as (nats_url, postgres_url),
        all_pools(postgres_url) as pools,
        new_store(nats_url) as store,
        bare.connect(nats_url, store.name) as loop,
    ):
        orders = Repository(store, initial=Order, evolve=evolve)
        stored = partial(messages_in, store.log)
        contenders: dict[str, Contender] = {
            NATSOC: partial(timed, on_nats, count=stored),
            BARE: partial(timed, on_bare_loop, count=stored),
        }
        for name, db in pools.items():
            contenders[name] = partial(timed, partial(on_postgres, db), count=db.count)
        costs = await race(contenders, setting.sizes.rounds)
    work = "Commands that each create an aggregate, synced; 1 process"
    yield Result(work, best_pool(costs), at_least=0.9)


async def uncached(setting: Setting) -> AsyncIterator[Result]:
    """Each round takes aggregates that no earlier one has touched."""
    sizes = setting.sizes
    aggregates = _aggregates_in_a_round(sizes) * (sizes.rounds + 1)
    async with (
        both_servers(setting) as (nats_url, postgres_url),
        all_pools(postgres_url) as pools,
        new_store(nats_url) as store,
        bare.connect(nats_url, store.name) as loop,
    ):
        await fill(store, aggregates)
        stored = partial(messages_in, store.log)
        ids = map(str, range(aggregates))
        contenders: dict[str, Contender] = {
            NATSOC: partial(_once_each, _executing(store), ids, sizes, stored)
        }
        own = [f"bare{n}" for n in range(aggregates)]
        for _ in range(HISTORY):
            for first in range(0, aggregates, 500):
                await asyncio.gather(
                    *(loop.execute(id, new_id()) for id in own[first : first + 500])
                )
        load_all = partial(loop.load_and_execute, HISTORY - 1)
        contenders[BARE] = partial(_once_each, load_all, iter(own), sizes, stored)
        for name, db in pools.items():
            own = [f"{name} {n}" for n in range(aggregates)]
            await db.fill(own, HISTORY)
            contenders[name] = partial(_once_each, db.execute, iter(own), sizes, db.count)
        costs = await race(contenders, sizes.rounds)
    work = f"Commands on uncached aggregates of {HISTORY} events, synced; 1 process"
    yield Result(work, best_pool(costs), at_least=0.75)


def _aggregates_in_a_round(sizes: Sizes) -> int:
    return sizes.small // 100


def _executing(store: EventStore[Added], cache: int = 1024) -> Execute:
    orders = Repository(store, initial=Order, evolve=evolve, cache=cache)
    return lambda id, key: orders.execute(id, next_line, key=key)


async def _once_each(
    execute: Execute, ids: Iterator[str], sizes: Sizes, stored: Callable[[], Awaitable[int]]
) -> float:
    async def write() -> None:
        for id in some:
            await execute(id, new_id())

    commands = _aggregates_in_a_round(sizes)
    some = islice(ids, commands)
    before = await stored()
    began = perf_counter()
    await asyncio.gather(*(write() for _ in range(WRITERS)))
    elapsed = perf_counter() - began
    check(await stored() - before, commands)
    return elapsed / commands
