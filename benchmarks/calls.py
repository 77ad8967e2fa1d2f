"""Each other call that users make, from one caller: small and large, traced, and far away.

The baseline is one `js.publish` to the same server, which is about one round trip.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from datetime import datetime
from functools import partial
from time import perf_counter
from typing import Any
from unittest.mock import patch
from zoneinfo import ZoneInfo

import nats

from benchmarks.link import slow_link
from benchmarks.orders import PAYLOAD, Added, Order, evolve, next_line
from benchmarks.race import NATSOC, Result, check, race
from benchmarks.setting import Setting, new_store
from natsoc import ANY, Event, EventStore, Log, Repository, UnitOfWork, atomically

SMALL, LARGE = 3, 500
"""Events or messages."""
PUBLISH = "`js.publish`"

Call = Callable[[], Awaitable[object]]


class Booked(Event):
    at: datetime


class Refused(Exception):
    pass


async def calls(setting: Setting) -> AsyncIterator[Result]:
    # Importing it makes every later log look for a tracer.
    from opentelemetry.sdk.trace import TracerProvider

    async with AsyncExitStack() as stack:
        stream = (await stack.enter_async_context(new_store(setting.url))).name
        near = await stack.enter_async_context(Log(stream).connect(setting.url))
        link = await stack.enter_async_context(slow_link(setting.url, delay=0.02))
        far = await stack.enter_async_context(Log(stream).connect(link.url))
        with patch("opentelemetry.trace.get_tracer_provider", TracerProvider):
            traced = await stack.enter_async_context(Log(stream).connect(setting.url))
        nc = await stack.enter_async_context(await nats.connect(setting.url))
        publish = partial(nc.jetstream().publish, f"{stream}.raw.x", PAYLOAD)

        ways = {
            NATSOC: await _calls_on(near),
            "traced": await _calls_on(traced),
            "20 ms away": await _calls_on(far),
        }
        timed = partial(_time, seconds=setting.sizes.seconds / 4)
        for work in ways[NATSOC]:
            contenders = {name: partial(timed, each[work]) for name, each in ways.items()}
            ordered = {NATSOC: contenders.pop(NATSOC), PUBLISH: partial(timed, publish)}
            costs = await race(ordered | contenders, setting.sizes.long_rounds)
            yield Result(work, costs, "ms", at_most=float("inf"))


async def _calls_on(log: Log) -> dict[str, Call]:
    store: EventStore[Any] = EventStore(log, log.stream, Added | Booked)
    orders = Repository(store, initial=Order, evolve=evolve)
    uncached = Repository(store, initial=Order, evolve=evolve, cache=0)
    own = os.urandom(4).hex()

    async def append(id: str, size: int) -> None:
        await store.append(f"{own}-{id}", [next_line(Order())] * size, expect=ANY)

    async def append_zoned() -> None:
        event = Booked(at=datetime.now(ZoneInfo("Europe/Oslo")))
        await store.append(f"{own}-zoned", [event], expect=ANY)

    async def read(size: int) -> None:
        check(len((await store.read(f"{own}-{size}")).events), size)

    async def load(repository: Repository[Order, Added], size: int) -> None:
        check((await repository.load(f"{own}-{size}")).state.lines, size)

    async def transact(size: int) -> None:
        async with log.transaction() as transaction:
            for _ in range(size):
                transaction.publish(f"{store.name}.raw.x", PAYLOAD)

    async def on_ten(unit: UnitOfWork) -> None:
        for n in range(10):
            await unit.execute(orders, f"{own}-unit-{n}", next_line)

    async def repeat() -> None:
        check((await orders.execute(f"{own}-keyed", next_line, key="key")).duplicate, True)

    async def be_refused() -> None:
        with suppress(Refused):
            check(await orders.execute(f"{own}-{SMALL}", _refuse), None)

    await orders.execute(f"{own}-keyed", next_line, key="key")
    found: dict[str, Call] = {
        "`execute`": partial(orders.execute, f"{own}-executed", next_line),
        "`append` of 1 event": partial(append, "appended", 1),
        "`append` of 1 event with a named zone": append_zoned,
        f"`append` of {LARGE} events": partial(append, "appended", LARGE),
    }
    for size in SMALL, LARGE:
        await append(f"{size}", size)
        found[f"`read` of {size} events"] = partial(read, size)
        found[f"Cold `load` of {size} events"] = partial(load, uncached, size)
        found[f"`transaction` of {size} messages"] = partial(transact, size)
    return found | {
        "Cached `load`": partial(load, orders, LARGE),
        "A unit of ten aggregates": partial(atomically, log, on_ten),
        "A keyed repeat": repeat,
        "A refusal": be_refused,
    }


def _refuse(order: Order) -> list[Added]:
    raise Refused


async def _time(call: Call, seconds: float) -> float:
    """After one call, which may have to look at the stream."""
    await call()
    began = perf_counter()
    done = 0
    while not done or perf_counter() < began + seconds:
        await call()
        done += 1
    return (perf_counter() - began) / done
