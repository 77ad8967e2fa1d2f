"""What the benchmarks run on: sizes, a server, and streams."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import nats

from benchmarks.orders import Added, Order, evolve, next_line
from natsoc import EventStore, Log, Repository, Runnable, running

HISTORY = 20
WRITERS = 48


@dataclass(frozen=True)
class Sizes:
    rounds: int = 5
    long_rounds: int = 3
    """For work that takes many seconds."""
    seconds: float = 1.0
    """Of one round, for work that has no natural end."""
    small: int = 100_000
    large: int = 1_000_000
    loads: int = 40
    ingested: int = 30_000
    waits: int = 1000
    subjects: int = 600_000
    overload_seconds: float = 12
    provider_calls: int = 3200
    firings: int = 10_000
    """And steps of a saga."""
    derived: int = 1400
    idle_logs: int = 50
    purged: int = 10_000
    """Aggregates, among a hundred times as many events; and then ten times both."""
    tenants: int = 10_000


TINY = Sizes(
    1,
    1,
    0.05,
    small=400,
    large=2000,
    loads=2,
    ingested=1500,
    waits=20,
    subjects=2000,
    overload_seconds=0.1,
    provider_calls=20,
    firings=50,
    derived=3,
    idle_logs=1,
    purged=10,
    tenants=20,
)


@dataclass
class Setting:
    url: str
    folder: Path
    sizes: Sizes
    resources: AsyncExitStack
    _filled: dict[int, EventStore[Added]] = field(default_factory=dict)

    async def filled(self, events: int) -> EventStore[Added]:
        if events not in self._filled:
            store = await self.resources.enter_async_context(new_store(self.url))
            await fill(store, events // HISTORY)
            self._filled[events] = store
        return self._filled[events]


async def fill(store: EventStore[Added], aggregates: int) -> None:
    """Aggregates of 20 events, each written by 20 commands spread evenly over the stream."""
    orders = Repository(store, initial=Order, evolve=evolve, cache=aggregates)

    async def write() -> None:
        for id in ids:
            await orders.execute(id, next_line)

    for _ in range(HISTORY):
        ids = iter(range(aggregates))
        await asyncio.gather(*[write() for _ in range(WRITERS)])


async def run_to_the_head(view: Runnable) -> None:
    async with running(view):
        await view.caught_up(timeout=600)


@asynccontextmanager
async def new_store(
    url: str, replicas: int = 1, timeout: float = 30, layout: str = "{store}.{id}.{type}"
) -> AsyncIterator[EventStore[Added]]:
    """A store on a stream of its own, both with the same random name."""
    name = f"o{os.urandom(2).hex()}"
    log = Log(name, subjects=[f"{name}.>"], replicas=replicas, timeout=timeout)
    async with await nats.connect(url) as nc:
        async with log.connect(nc):
            yield EventStore(log, name, Added, layout=layout)
        await nc.jetstream(timeout=30).delete_stream(name)
