"""Events with a field that is marked `Personal`, against the same events without the mark.

The field has 64 characters, and the baseline has no keyring. The projection is in memory, and its
handler only counts, so nothing hides the cost.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from time import perf_counter
from typing import Annotated, Any

from benchmarks.orders import Added, Order, next_line
from benchmarks.race import NATSOC, Contender, Result, check, race
from benchmarks.setting import WRITERS, Setting, Sizes, new_store, run_to_the_head
from natsoc import EventStore, Log, Projection, Recorded, Repository
from natsoc.privacy import Erased, Keyring, Personal
from natsoc.testing import Cluster

_UNMARKED = "no mark"
_MASTER_KEY = os.urandom(32)
_LINE = next_line(Order()).model_dump()


class Marked(Added, name="Added"):
    note: Annotated[str, Personal("")]


class _Side:
    """One contender's store, on a stream of its own."""

    def __init__(self, log: Log, is_marked: bool) -> None:
        self.kind = Marked if is_marked else Added
        self.store: EventStore[Any] = (
            EventStore(log, log.stream, Marked | Erased, keyring=Keyring(log, [_MASTER_KEY]))
            if is_marked
            else EventStore(log, log.stream, Added)
        )
        self.lines = Repository(self.store, initial=int, evolve=lambda n, _: n + 1, cache=10**6)

    async def add(self, id: int) -> None:
        await self.lines.execute(id, lambda _: self.kind(**_LINE))


@asynccontextmanager
async def _sides(url: str, replicas: int = 1) -> AsyncIterator[dict[str, _Side]]:
    async with (
        new_store(url, replicas) as one,
        new_store(url, replicas) as other,
        Log(one.name, timeout=30).connect(url) as marked,
        Log(other.name, timeout=30).connect(url) as unmarked,
    ):
        yield {NATSOC: _Side(marked, True), _UNMARKED: _Side(unmarked, False)}


async def marked_commands(setting: Setting) -> AsyncIterator[Result]:
    work = "1-event commands"
    costs = await _commands(setting.url, 1, setting.sizes, is_new=False)
    yield Result(f"{work}, warm keys, one node", costs, at_least=0.7)
    async with Cluster(3) as cluster:
        costs = await _commands(cluster.url, 3, setting.sizes, is_new=False)
    yield Result(f"{work}, warm keys, three replicas", costs, at_least=0.7)
    costs = await _commands(setting.url, 1, setting.sizes, is_new=True)
    yield Result(f"{work}, new aggregates and keys, one node", costs)


async def _commands(url: str, replicas: int, sizes: Sizes, is_new: bool) -> dict[str, list[float]]:
    new_ids = count()

    async def write(side: _Side, id: int, until: float) -> int:
        done = 0
        while perf_counter() < until:
            await side.add(next(new_ids) if is_new else id)
            done += 1
        return done

    async def run(side: _Side) -> float:
        before, began = (await side.store.log.head()).sequence, perf_counter()
        writers = [write(side, id, began + sizes.seconds) for id in range(WRITERS)]
        done, elapsed = sum(await asyncio.gather(*writers)), perf_counter() - began
        check((await side.store.log.head()).sequence - before, done)
        return elapsed / done

    async with _sides(url, replicas) as sides:
        return await race({name: partial(run, side) for name, side in sides.items()}, sizes.rounds)


async def marked_projections(setting: Setting) -> AsyncIterator[Result]:
    events, rounds = setting.sizes.small, setting.sizes.rounds
    owners = events // 5
    async with _sides(setting.url) as sides:
        for side in sides.values():
            await _fill(side, events, owners)
        work = f"Projecting {events:,} events of {owners:,} owners"
        warm: dict[str, Contender] = {n: partial(_project, s, events) for n, s in sides.items()}
        yield Result(f"{work}, warm keys", await race(warm, rounds), at_least=0.5)
        cold: dict[str, Contender] = {
            name: partial(_project_afresh, setting.url, side, events)
            for name, side in sides.items()
        }
        yield Result(f"{work}, in a new process", await race(cold, rounds), at_least=0.5)


async def _fill(side: _Side, events: int, owners: int) -> None:
    async def write() -> None:
        for n in numbers:
            await side.add(n % owners)

    numbers = iter(range(events))
    await asyncio.gather(*[write() for _ in range(WRITERS)])


async def _project_afresh(url: str, side: _Side, events: int) -> float:
    async with Log(side.store.name, timeout=30).connect(url) as log:
        return await _project(_Side(log, side.kind is Marked), events)


async def _project(side: _Side, events: int) -> float:
    """The handler does next to nothing, so no work of its own hides natsoc's."""
    characters = 0

    async def handle(event: Recorded[Added], _: None) -> None:
        nonlocal characters
        characters += len(event.data.note)

    began = perf_counter()
    await run_to_the_head(Projection("notes", [side.store], handle))
    elapsed = perf_counter() - began
    check(characters, events * len(_LINE["note"]))
    return elapsed / events
