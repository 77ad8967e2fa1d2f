"""A projection that calls a slow provider for each event.

It handles 3,200 events of 160 aggregates with `KvCheckpoint`, timed from start to stop. The
baseline is not run: it is 64 calls in each 0.2 s.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from functools import partial
from time import perf_counter

from benchmarks.link import slow_link
from benchmarks.orders import Added
from benchmarks.race import NATSOC, Contender, Result, check, race
from benchmarks.setting import Setting, run_to_the_head
from natsoc import EventStore, KvCheckpoint, Log, Projection, Recorded

_CALL_SECONDS, _CONCURRENCY = 0.2, 64


async def parallel(setting: Setting) -> AsyncIterator[Result]:
    events = setting.sizes.provider_calls
    stream = (await setting.filled(events)).log.stream

    async def possible() -> float:
        return _CALL_SECONDS / _CONCURRENCY

    for delay, where in ((0, ""), (0.02, ", 20 ms from the server")):
        async with slow_link(setting.url, delay) as link:
            url = link.url if delay else setting.url
            contenders: dict[str, Contender] = {
                NATSOC: partial(_project, url, stream, events),
                "the possible": possible,
            }
            costs = await race(contenders, setting.sizes.long_rounds, warm_up=False)
        yield Result(f"A 200 ms handler with `concurrency=64`{where}", costs, at_least=0.85)


async def _project(url: str, stream: str, events: int) -> float:
    versions: dict[str, int] = {}

    async def handle(event: Recorded[Added], _: None) -> None:
        await asyncio.sleep(_CALL_SECONDS)
        if event.version == versions.get(event.aggregate_id, 0) + 1:
            versions[event.aggregate_id] = event.version

    async with Log(stream).connect(url) as log:
        stores, name = [EventStore(log, stream, Added)], os.urandom(4).hex()
        view = Projection(name, stores, handle, checkpoint=KvCheckpoint(), concurrency=_CONCURRENCY)
        began = perf_counter()
        await run_to_the_head(view)
        elapsed = perf_counter() - began
    check(sum(versions.values()), events)
    return elapsed / events
