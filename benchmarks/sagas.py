"""A saga's steps, against the same keyed units of work with no projection round them.

It is timed from start to stop. Each step is one event on one of 500 aggregates, in the stream that
is read, so the saga also reads its own commits back. The baseline runs as many tasks as the saga's
`concurrency`. The bare loop adds to that what any saga has to do: it reads and decodes each event,
makes it the cause of its step, and reads the steps back. It keeps no checkpoint, and no order.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from functools import partial
from time import perf_counter

from benchmarks.orders import PAYLOAD, Added, Order, evolve, next_line
from benchmarks.race import NATSOC, Contender, Result, check, race
from benchmarks.setting import Setting, new_store
from natsoc import (
    EventStore,
    LogCheckpoint,
    Message,
    Projection,
    Record,
    Recorded,
    Repository,
    UnitOfWork,
    atomically,
    context,
    running,
)
from natsoc.testing import Cluster

_CUSTOMERS = 500


async def sagas(setting: Setting) -> AsyncIterator[Result]:
    async with Cluster(3) as cluster:
        for url, replicas, where in (
            (setting.url, 1, "one node"),
            (cluster.url, 3, "three replicas"),
        ):
            for concurrency, steps in (
                (16, setting.sizes.firings),
                (1, setting.sizes.firings // 10),
            ):
                run = partial(_steps, url, replicas, concurrency, steps)
                contenders: dict[str, Contender] = {
                    NATSOC: partial(run, "saga"),
                    "`atomically`": partial(run, "calls"),
                    "the bare loop": partial(run, "bare"),
                }
                costs = await race(contenders, setting.sizes.long_rounds, warm_up=False)
                work = f"Saga steps, `concurrency={concurrency}`, {where}"
                yield Result(work, costs, at_least=0.7)


async def _steps(url: str, replicas: int, concurrency: int, steps: int, way: str) -> float:
    async def award(id: str, unit: UnitOfWork) -> None:
        await unit.execute(customers, int(id) % _CUSTOMERS, next_line)

    async def handle(event: Recorded[Added], unit: UnitOfWork) -> None:
        await award(event.aggregate_id, unit)

    async def call() -> None:
        for id in ids:
            await atomically(log, partial(award, id), key=f"loyalty:{id}")

    async def call_for(records: Iterator[Record]) -> None:
        for record in records:
            id = record.subject.split(".")[2]
            event = Recorded(record, Added.model_validate_json(record.data), name, id, None)
            with context(caused_by=event):
                await atomically(log, partial(award, id), key=f"loyalty:{event.event_id}")

    async with new_store(url, replicas, layout="{store}.order.{id}.{type}") as orders:
        log, name, ids = orders.log, orders.name, map(str, range(steps))
        store = EventStore(log, "customer", Added, layout=name + ".{store}.{id}.{type}")
        customers = Repository(store, initial=Order, evolve=evolve)
        await log.ingest(Message(f"{name}.order.{n}.Added", PAYLOAD) for n in range(steps))
        began = perf_counter()
        if way == "saga":
            saga = LogCheckpoint(log)
            view = Projection("loyalty", [orders], handle, checkpoint=saga, concurrency=concurrency)
            async with running(view):
                await view.caught_up(600)
                await view.caught_up(600)  # with its own commits
        elif way == "bare":
            records = iter([record async for record in log.replay()])
            await asyncio.gather(*[call_for(records) for _ in range(concurrency)])
            check(len([record async for record in log.replay(after=steps)]), steps)
        else:
            await asyncio.gather(*[call() for _ in range(concurrency)])
        elapsed = perf_counter() - began
        check(sum([(await customers.load(id)).version for id in range(_CUSTOMERS)]), steps)
    return elapsed / steps
