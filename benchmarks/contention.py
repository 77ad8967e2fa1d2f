"""Shared batches at their worst: many writers moving money between few accounts.

Each guarded transaction is repeated after a conflict. The baseline is the same code with the
sharing of batches patched out.
"""

import asyncio
import random
from collections.abc import AsyncIterator
from functools import partial
from time import perf_counter
from unittest.mock import patch

from benchmarks.orders import PAYLOAD
from benchmarks.race import NATSOC, Result, race
from benchmarks.setting import WRITERS, Setting, new_store
from natsoc import Conflict, Log
from natsoc._log.write.sequencer import Sequencer

ACCOUNTS = 8


async def contention(setting: Setting) -> AsyncIterator[Result]:
    async with new_store(setting.url) as store:
        shared = partial(_time, store.log, setting.sizes.seconds)

        async def apart() -> float:
            # There is no setting for this: nobody should want it.
            with patch.object(Sequencer, "_may_share", lambda *_: False):
                return await shared()

        costs = await race({NATSOC: shared, "natsoc, not sharing": apart}, setting.sizes.rounds)
    work = f"Transactions over 2 of {ACCOUNTS} aggregates; 1 process"
    yield Result(work, costs, at_least=1)


async def _time(log: Log, seconds: float) -> float:
    async def transfer() -> int:
        stored = 0
        while perf_counter() < began + seconds:
            accounts = [f"{log.stream}.{n}" for n in random.sample(range(ACCOUNTS), 2)]
            try:
                async with log.transaction() as tx:
                    for account in accounts:
                        tx.expect(await log.guard(f"{account}.>"))
                        tx.publish(f"{account}.Added", PAYLOAD)
            except Conflict:
                continue
            stored += 1
        return stored

    began = perf_counter()
    counts = await asyncio.gather(*[transfer() for _ in range(WRITERS)])
    return (perf_counter() - began) / sum(counts)
