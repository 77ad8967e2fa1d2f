"""What tenants cost.

Three streams each have 10,000 aggregates of five events: in a shared store, in one tenant, and in a
tenant each. Every call is made in a `context` of its own, as a request's is. For `ids`, a further
tenant has 100 aggregates, of which ten are removed: among the 10,000 others, or alone.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from time import perf_counter, process_time

import nats

from benchmarks.orders import Added, Order, evolve, next_line
from benchmarks.race import NATSOC, Result, check, race
from benchmarks.setting import WRITERS, Setting, run_to_the_head
from natsoc import (
    ANY,
    EventStore,
    Log,
    Projection,
    Removed,
    Repository,
    context,
    running,
)

_EVENTS = 5
_LISTED = 100
_ONE = "one tenant"
_SHARED = "a shared store"


@dataclass(slots=True)
class _Shop:
    orders: Repository[Order, Added | Removed]
    aggregates: int
    tenants: int
    """0 for a shared store."""
    events: int = 0

    def tenant_of(self, number: int) -> str | None:
        return f"t{number % self.tenants:05}" if self.tenants else None

    async def command_each(self) -> float:
        async def command(number: int) -> None:
            with context(tenant=self.tenant_of(number), correlation_id="request"):
                await self.orders.execute(number, next_line)

        self.events += self.aggregates
        return await time_each(command, range(self.aggregates))

    async def project(self) -> float:
        handled = count()

        async def handle(*_: object) -> None:
            next(handled)

        began = perf_counter()
        await run_to_the_head(Projection("view", [self.orders.store], handle))
        elapsed = perf_counter() - began
        check(next(handled), self.events)
        return elapsed / self.events

    async def add_listed_tenant(self) -> None:
        with context(tenant="listed"):
            for id in range(_LISTED):
                await self.orders.execute(id, next_line)
                if id % 10 == 0:
                    await self.orders.store.remove(id, expect=ANY)

    async def list_ids(self, times: int) -> float:
        began = perf_counter()
        with context(tenant="listed"):
            for _ in range(times):
                check(len([id async for id in self.orders.store.ids()]), _LISTED * 9 // 10)
        return (perf_counter() - began) / times

    async def idle(self, seconds: float) -> float:
        async def ignore(*_: object) -> None:
            return

        view = Projection("view", [self.orders.store], ignore, start="now")
        async with running(view):
            await view.caught_up()
            used = process_time()
            await asyncio.sleep(seconds)
            return (process_time() - used) / seconds


async def many_tenants(setting: Setting) -> AsyncIterator[Result]:
    sizes = setting.sizes
    many = f"{sizes.tenants:,} tenants"
    async with AsyncExitStack() as stack:
        alone, shared, one, each = [
            await stack.enter_async_context(_shop(setting.url, sizes.tenants, number))
            for number in (1, 0, 1, sizes.tenants)
        ]
        for shop in (shared, one, each) * _EVENTS:
            await shop.command_each()

        for work, measure in (
            ("Catching up in memory, for each event", _Shop.project),
            ("A cached command", _Shop.command_each),
        ):
            costs = await race(
                {
                    NATSOC: partial(measure, each),
                    _ONE: partial(measure, one),
                    _SHARED: partial(measure, shared),
                },
                2 * sizes.rounds - 1,
            )
            yield Result(f"{work}, {many}", costs, "µs", at_most=1.1)

        for shop in (alone, each):
            await shop.add_listed_tenant()
        listings = {
            NATSOC: partial(each.list_ids, sizes.loads),
            _ONE: partial(alone.list_ids, sizes.loads),
        }
        costs = await race(listings, 2 * sizes.rounds - 1)
        yield Result(f"`ids` of a tenant with {_LISTED}, among {many}", costs, "ms", at_most=1.1)

        idling = {
            NATSOC: partial(each.idle, 2 * sizes.seconds),
            _ONE: partial(one.idle, 2 * sizes.seconds),
        }
        costs = await race(idling, sizes.rounds, warm_up=False)
        yield Result(f"An idle projection, {many}", costs, "% of a core", at_most=float("inf"))


async def time_each(call: Callable[[int], Awaitable[None]], numbers: Iterable[int]) -> float:
    """For each, from 48 callers."""
    given = list(numbers)
    left = iter(given)

    async def caller() -> None:
        for number in left:
            await call(number)

    began = perf_counter()
    await asyncio.gather(*[caller() for _ in range(WRITERS)])
    return (perf_counter() - began) / len(given)


def _evolve(order: Order, event: Added | Removed) -> Order:
    return evolve(order, event) if isinstance(event, Added) else order


@asynccontextmanager
async def _shop(url: str, aggregates: int, tenants: int) -> AsyncIterator[_Shop]:
    name = f"t{os.urandom(2).hex()}"
    log = Log(name, subjects=[f"{name}.>"], timeout=30)
    store: EventStore[Added | Removed]
    store = EventStore(log, name, Added | Removed, per_tenant=tenants > 0)
    async with await nats.connect(url) as nc:
        async with log.connect(nc):
            orders = Repository(store, initial=Order, evolve=_evolve, cache=aggregates)
            yield _Shop(orders, aggregates, tenants)
        await nc.jetstream(timeout=30).delete_stream(name)
