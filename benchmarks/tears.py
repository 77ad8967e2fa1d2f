"""What it costs a replay to make sure that no commit is torn.

Each commit has three messages. A filter that gives only the first has the last one read too. The
baseline is a `read_only` log, which does not look.
"""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from time import perf_counter

from benchmarks.orders import PAYLOAD
from benchmarks.race import NATSOC, Contender, Result, check, race
from benchmarks.setting import WRITERS, Setting, new_store
from natsoc import Log


async def tears(setting: Setting) -> AsyncIterator[Result]:
    commits = setting.sizes.ingested

    async def write(log: Log) -> None:
        for n in numbers:
            async with log.transaction() as tx:
                for place in ("first", "second", "third"):
                    tx.publish(f"{log.stream}.{place}.{n % 1000}", PAYLOAD)

    async def time(log: Log, filter: str, count: int) -> float:
        began = perf_counter()
        check(sum([1 async for _ in log.replay(filter)]), count)
        return (perf_counter() - began) / count

    numbers = iter(range(commits))
    async with new_store(setting.url) as store:
        await asyncio.gather(*[write(store.log) for _ in range(WRITERS)])
        async with Log(store.name, read_only=True).connect(setting.url) as unchecked:
            for what, filter, count in (
                ("whole commits", ">", 3 * commits),
                ("the first message of each commit", f"{store.name}.first.*", commits),
            ):
                contenders: dict[str, Contender] = {
                    NATSOC: partial(time, store.log, filter, count),
                    "`read_only`": partial(time, unchecked, filter, count),
                }
                costs = await race(contenders, setting.sizes.rounds)
                yield Result(f"`replay` of {what}, which stops at a torn one", costs)
