"""Calls that arrive at twice the capacity, whether or not earlier ones have ended.

They come for 12 s, with a timeout of 5 s, and those that succeed in that time count. Commands go to
1,000 aggregates. Loads are cold, and go to 10,000 aggregates of 20 events. The capacity is the rate
of 48 callers that each wait for their last call. A link of 400 kB/s makes the server the limit.
Where the client is the limit, the excess calls take CPU time from the others.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import count
from time import perf_counter

from benchmarks.link import slow_link
from benchmarks.orders import Order, evolve, next_line
from benchmarks.race import NATSOC, Result, check
from benchmarks.setting import HISTORY, WRITERS, Setting, Sizes, fill, new_store
from natsoc import OutcomeUnknown, Repository, Unavailable

Call = Callable[[], Awaitable[object]]


async def overload(setting: Setting) -> AsyncIterator[Result]:
    async with slow_link(setting.url, bytes_per_second=400_000) as link:
        yield await _measure(link.url, setting.sizes, "the server's", at_least=0.8)
    yield await _measure(setting.url, setting.sizes, "the client's", at_least=0.6)
    yield await _measure_loads(setting.url, setting.sizes)


async def _measure(url: str, sizes: Sizes, whose: str, at_least: float) -> Result:
    async with new_store(url, timeout=5) as store:
        orders, numbers = Repository(store, initial=Order, evolve=evolve), count()

        async def command() -> None:
            number = next(numbers)
            await orders.execute(number % 1000, next_line, key=f"{number}")

        await capacity_of(command, sizes.seconds * 3)  # which fills the cache
        capacity = await capacity_of(command, sizes.seconds * 2)
        before = (await store.log.head()).sequence
        outcomes, in_time = await offer(command, 2 * capacity, sizes.overload_seconds)
        stored = (await store.log.head()).sequence - before
        check(0 <= stored - outcomes["stored"] <= outcomes["unknown"], True)
        check(outcomes["unknown"] < outcomes.total() / 100, True)
    work = f"Commands offered at twice {whose} capacity ({outcomes['unknown']} unknown)"
    costs = {NATSOC: [sizes.overload_seconds / max(in_time, 1)], "the capacity": [1 / capacity]}
    return Result(work, costs, at_least=at_least)


async def _measure_loads(url: str, sizes: Sizes) -> Result:
    async with new_store(url, timeout=5) as store:
        aggregates = sizes.small // 10  # so many that loads do not share their reads
        await fill(store, aggregates)
        orders = Repository(store, initial=Order, evolve=evolve, cache=0)
        numbers = count()
        slowest = 0.0

        async def load() -> None:
            nonlocal slowest
            began = perf_counter()
            try:
                check((await orders.load(next(numbers) % aggregates)).version, HISTORY)
            finally:
                slowest = max(slowest, perf_counter() - began)

        capacity = await capacity_of(load, sizes.seconds * 2)
        _, in_time = await offer(load, 2 * capacity, sizes.overload_seconds)
    work = f"Loads offered at twice the client's capacity (the slowest took {slowest:.1f} s)"
    costs = {NATSOC: [sizes.overload_seconds / max(in_time, 1)], "the capacity": [1 / capacity]}
    return Result(work, costs, at_least=0.6)


async def capacity_of(call: Call, seconds: float) -> float:
    """Calls a second, from writers that each wait for their last."""

    async def write() -> int:
        done = 0
        while perf_counter() < began + seconds:
            await call()
            done += 1
        return done

    began = perf_counter()
    return sum(await asyncio.gather(*[write() for _ in range(WRITERS)])) / (perf_counter() - began)


async def offer(call: Call, rate: float, seconds: float) -> tuple[Counter[str], int]:
    """How all the calls ended, and how many had been stored when the last began."""
    outcomes: Counter[str] = Counter()

    async def one() -> None:
        try:
            await call()
            outcomes["stored"] += 1
        except OutcomeUnknown:
            outcomes["unknown"] += 1
        except Unavailable:
            outcomes["refused"] += 1

    async with asyncio.TaskGroup() as tasks:
        began, begun = perf_counter(), 0
        while (elapsed := perf_counter() - began) < seconds:
            while begun < elapsed * rate:
                tasks.create_task(one())
                begun += 1
            await asyncio.sleep(0.002)
        in_time = round(outcomes["stored"] * seconds / elapsed)
    return outcomes, in_time
