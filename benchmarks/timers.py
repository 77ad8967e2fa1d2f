"""Timers: how late they are, how fast many fire, and what many pending ones cost.

Lateness runs from the due time until the firing's event is stored, for 40 timers a tenth of a
second apart.

When many are due at once, each firing loads its aggregate and stores one event, 16 at a time. That
counts from the start of `run` until the index has caught up with the firings. The baseline is the
same `work` in 16 tasks.

A takeover runs from `kill -9` of the worker, with a lease of 5 s, until the standby has stored an
overdue firing. Memory is the growth of each process's resident size.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median
from time import perf_counter
from uuid import UUID

import anyio
import psutil

from benchmarks.race import LIMIT, NATSOC, Contender, Result, check, race
from benchmarks.setting import WRITERS, Setting, new_store
from natsoc import Event, EventStore, Log, Repository, Timer, UnitOfWork, atomically

_CONCURRENCY, _LEASE = 16, 5
_LONG_AGO, _FAR_OFF = datetime(2000, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)


class Placed(Event):
    pay_by: datetime


class Expired(Event):
    pass


class Shop:
    """An order's state is its deadline."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.store = EventStore(log, log.stream, Placed | Expired)
        self.orders: Repository[datetime | None, Placed | Expired] = Repository(
            self.store, initial=lambda: None, evolve=lambda _, event: getattr(event, "pay_by", None)
        )
        self.timer = Timer("expiry", self.orders, due=lambda pay_by: pay_by, work=self.expire)
        self.calls = 0

    async def expire(self, unit: UnitOfWork, id: str, now: datetime) -> None:
        await unit.execute(self.orders, id, lambda _: Expired())
        self.calls += 1

    async def place(self, times: Iterable[datetime], first: int = 0) -> None:
        async def write() -> None:
            for n, time in numbered:
                await self.store.append(UUID(int=n), [Placed(pay_by=time)], expect=0)

        numbered = enumerate(times, first)
        await asyncio.gather(*[write() for _ in range(WRITERS)])

    async def until_stored(self, events: int) -> None:
        async with asyncio.timeout(600):
            while (await self.log.head()).sequence < events:
                await asyncio.sleep(0.02)


@asynccontextmanager
async def _new_shop(url: str) -> AsyncIterator[Shop]:
    async with new_store(url) as store, Log(store.name, timeout=30).connect(url) as log:
        yield Shop(log)


async def timers(setting: Setting) -> AsyncIterator[Result]:
    url, sizes = setting.url, setting.sizes
    late = [await _lateness(url, sizes.loads) for _ in range(sizes.rounds)]
    yield _against_limit("An idle timer's median lateness", late, 0.05, "ms")
    contenders: dict[str, Contender] = {
        NATSOC: partial(_burst, url, sizes.firings, by_timer=True),
        "`atomically`": partial(_burst, url, sizes.firings, by_timer=False),
    }
    costs = await race(contenders, sizes.long_rounds, warm_up=False)
    yield Result(f"{sizes.firings:,} timers due at one instant", costs, at_least=0.5)


def _against_limit(work: str, costs: list[float], limit: float, unit: str) -> Result:
    return Result(work, {NATSOC: costs, LIMIT: [limit] * len(costs)}, unit, at_most=1)


async def _lateness(url: str, count: int) -> float:
    """Until the firing's event is stored."""
    async with _new_shop(url) as shop, anyio.create_task_group() as tasks:
        await tasks.start(shop.timer.run)
        times = [datetime.now(UTC) + timedelta(seconds=0.5 + 0.107 * n) for n in range(count)]
        await shop.place(times)
        await shop.until_stored(2 * count)
        await shop.timer.stop()
        histories = [await shop.store.read(UUID(int=n)) for n in range(count)]
    pairs = zip(histories, times, strict=True)
    return median((history.events[1].time - time).total_seconds() for history, time in pairs)


async def _burst(url: str, count: int, by_timer: bool) -> float:
    async def call() -> None:
        for id in ids:
            await atomically(shop.log, partial(shop.expire, id=id, now=_LONG_AGO))

    async with _new_shop(url) as shop, anyio.create_task_group() as tasks:
        await shop.place([_LONG_AGO] * count)
        await shop.timer.fire_due(now=_LONG_AGO - timedelta(1))  # which only builds the index
        ids, began = (str(UUID(int=n)) for n in range(count)), perf_counter()
        if by_timer:
            await tasks.start(shop.timer.run)
            await shop.until_stored(2 * count)
            await shop.timer.caught_up()
            await shop.timer.stop()
        else:
            await asyncio.gather(*[call() for _ in range(_CONCURRENCY)])
        elapsed = perf_counter() - began
        check((shop.calls, (await shop.log.head()).sequence), (count, 2 * count))
    return elapsed / count


async def pending(setting: Setting) -> AsyncIterator[Result]:
    """One worker builds the index and is killed. The other takes over, and fires what is due."""
    count, sizes = setting.sizes.small, {}
    async with _new_shop(setting.url) as shop:
        async with _worker(setting.url, shop) as first, _worker(setting.url, shop) as second:
            before = [worker.memory_info().rss for worker in (first, second)]
            await shop.place(_FAR_OFF + timedelta(seconds=n) for n in range(count))
            await shop.timer.caught_up()
            sizes["the worker that indexed them"] = first.memory_info().rss - before[0]
            first.kill()
            began = perf_counter()
            await shop.place([_LONG_AGO], count)
            await shop.until_stored(count + 2)
            elapsed = perf_counter() - began
            sizes["its successor"] = second.memory_info().rss - before[1]
    yield _against_limit(f"A takeover with {count:,} pending timers", [elapsed], _LEASE + 5, "ms")
    for whose, size in sizes.items():
        yield _against_limit(f"Memory for each of them in {whose}", [size / count], 500, "bytes")


@asynccontextmanager
async def _worker(url: str, shop: Shop) -> AsyncIterator[psutil.Process]:
    """Once it works or stands by."""
    command = [sys.executable, "-m", __name__, url, shop.log.stream]
    async with await anyio.open_process(command, stderr=None) as process:
        try:
            assert process.stdout
            await process.stdout.receive()
            yield psutil.Process(process.pid)
        finally:
            if process.returncode is None:
                process.kill()


async def _work(url: str, stream: str) -> None:
    async with Log(stream).connect(url) as log, anyio.create_task_group() as tasks:
        await tasks.start(Shop(log).timer.run)
        print("started", flush=True)


if __name__ == "__main__":
    asyncio.run(_work(*sys.argv[1:]))
