"""Loading one aggregate that the process has not seen before.

There is no cache and no snapshot, and the server's cache is warm. The baseline gets the newest
message, and then reads with a filtered ordered consumer, which slows down as the stream grows.
"""

import random
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from statistics import median
from time import perf_counter

from benchmarks.clients import connect_all
from benchmarks.clients.client import Client
from benchmarks.orders import Added, Order, evolve
from benchmarks.race import NATSOC, Contender, Result, check, race
from benchmarks.setting import HISTORY, Setting
from natsoc import EventStore, Repository


async def load(setting: Setting) -> AsyncIterator[Result]:
    sizes = setting.sizes
    store = await setting.filled(sizes.small)
    async with connect_all(setting.url) as clients:
        contenders = {NATSOC: _natsoc(store, sizes.small, sizes.loads)}
        for client in clients:
            if client.read:
                by_hand = partial(_by_hand, client, store)
                contenders[client.name] = partial(_time, by_hand, sizes.small, sizes.loads)
        costs = await race(contenders, sizes.rounds)
    work = f"Cold `load` of {HISTORY} events among {sizes.small:,}"
    yield Result(work, costs, "ms", at_least=10)


async def scale(setting: Setting) -> AsyncIterator[Result]:
    sizes = setting.sizes
    contenders = {
        f"natsoc at {events:,}": _natsoc(await setting.filled(events), events, 10 * sizes.loads)
        for events in (sizes.large, sizes.small)
    }
    work = f"Cold `load` among {sizes.large:,}"
    yield Result(work, await race(contenders, sizes.rounds), "ms", at_most=1.5)


def _natsoc(store: EventStore[Added], events: int, loads: int) -> Contender:
    orders = Repository(store, initial=Order, evolve=evolve, cache=0)

    async def load(id: int) -> Order:
        return (await orders.load(id)).state

    return partial(_time, load, events, loads)


async def _by_hand(client: Client, store: EventStore[Added], id: int) -> Order:
    order = Order()

    def apply(data: bytes) -> None:
        nonlocal order
        order = evolve(order, Added.model_validate_json(data))

    assert client.read
    await client.read(store.log.stream, f"{store.name}.{id}.>", apply)
    return order


async def _time(load: Callable[[int], Awaitable[Order]], events: int, loads: int) -> float:
    times = []
    for id in random.choices(range(events // HISTORY), k=loads):
        began = perf_counter()
        order = await load(id)
        times.append(perf_counter() - began)
        check(order.lines, HISTORY)
    return median(times)
