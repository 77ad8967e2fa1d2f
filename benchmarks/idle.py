"""What projections cost while nothing happens: six on each of many logs, on one connection.

The cost is the process's CPU time, once all have caught up. In memory there is no lease to renew.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from time import perf_counter, process_time

import nats

from benchmarks.orders import Added, Order, next_line
from benchmarks.race import LIMIT, NATSOC, Result
from benchmarks.setting import Setting
from natsoc import EventStore, KvCheckpoint, Log, Projection, running

_EACH = 6


async def idle(setting: Setting) -> AsyncIterator[Result]:
    few = setting.sizes.idle_logs
    for logs, checkpoint, limit in (
        (few, None, 0.06),
        (4 * few, None, 0.2),
        (few, KvCheckpoint(), 0.06),
        (4 * few, KvCheckpoint(), 0.2),
    ):
        shares, consumers = await _measure(setting, logs, checkpoint)
        where = "with `KvCheckpoint`" if checkpoint else "in memory"
        work = (
            f"{_EACH * logs:,} idle projections {where} on {logs} logs, with {consumers} consumers"
        )
        yield Result(work, {NATSOC: shares, LIMIT: [limit] * len(shares)}, "% of a core", at_most=1)


async def _ignore(*_: object) -> None:
    return


async def _measure(
    setting: Setting, count: int, checkpoint: KvCheckpoint | None
) -> tuple[list[float], int]:
    names = [f"i{os.urandom(4).hex()}" for _ in range(count)]
    async with await nats.connect(setting.url) as nc, AsyncExitStack() as stack:
        jetstream = nc.jetstream(timeout=30)
        for name in names:
            stack.push_async_callback(jetstream.delete_stream, name)
            log = Log(name, subjects=[f"{name}.>"], timeout=30)
            await stack.enter_async_context(log.connect(nc))
            store = EventStore(log, name, Added)
            await store.append("1", [next_line(Order())], expect=0)
            views = [
                Projection(f"view{n}", [store], _ignore, checkpoint=checkpoint)
                for n in range(_EACH)
            ]
            await stack.enter_async_context(running(*views))
            for view in views:
                await view.caught_up()
        shares = [await _share(4 * setting.sizes.seconds) for _ in range(setting.sizes.long_rounds)]
        infos = [await jetstream.stream_info(name) for name in names]
    return shares, sum(info.state.consumer_count for info in infos)


async def _share(seconds: float) -> float:
    began = perf_counter()
    used = process_time()
    await asyncio.sleep(seconds)
    return (process_time() - used) / (perf_counter() - began)
