"""Read-your-writes: from a write's return until a read model in memory shows it.

The projection runs in the writer's process. The baseline is one publish to a stream that nobody
follows.
"""

from collections.abc import AsyncIterator
from statistics import quantiles
from time import perf_counter

import anyio

from benchmarks.orders import PAYLOAD, Added
from benchmarks.race import NATSOC, Result, check
from benchmarks.setting import Setting, new_store
from natsoc import Log, Projection, Recorded


async def wait(setting: Setting) -> AsyncIterator[Result]:
    shown, sizes = 0, setting.sizes

    async def handle(event: Recorded[Added], _: None) -> None:
        nonlocal shown
        shown = event.position.sequence

    rounds: dict[str, list[list[float]]] = {NATSOC: [], "one publish": []}
    async with new_store(setting.url) as store, new_store(setting.url) as unwatched:
        view = Projection("newest", [store], handle)
        async with anyio.create_task_group() as tasks:
            await tasks.start(view.run)
            for _ in range(sizes.rounds):
                waits = []
                for _ in range(sizes.waits):
                    position = await store.log.publish(
                        f"{store.name}.1.Added", PAYLOAD, expect=None
                    )
                    began = perf_counter()
                    await view.wait(position, timeout=10)
                    waits.append(perf_counter() - began)
                    check(shown, position.sequence)
                trips = [await _round_trip(unwatched.log) for _ in range(sizes.waits)]
                for percentiles, times in zip(rounds.values(), (waits, trips), strict=True):
                    percentiles.append(quantiles(times, n=100))
            await view.stop()
    for percent in (50, 99):
        costs = {name: [each[percent - 1] for each in found] for name, found in rounds.items()}
        work = f"`wait` after a write, p{percent}"
        yield Result(work, costs, "ms", at_most=3 if percent == 50 else float("inf"), is_aim=True)


async def _round_trip(log: Log) -> float:
    began = perf_counter()
    await log.publish(f"{log.stream}.1.Added", PAYLOAD, expect=None)
    return perf_counter() - began
