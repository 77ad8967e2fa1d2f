"""A saga or a timer in a process of its own. It notes each call of its handler in a file."""

import asyncio
import logging
import os
import random
import sys

from natsoc import Log
from tests.workflows.support import Shop


async def main(kind, url, stream, folder):
    async def note(id):
        os.write(calls, f"{os.getpid()} {id}\n".encode())
        await asyncio.sleep(random.uniform(0, 0.02))

    async def award(event, unit):
        await shop.award(event, unit)
        await note(event.aggregate_id)

    async def expire(unit, id, now):
        await shop.expire(unit, id, now)
        await note(id)

    calls = os.open(f"{folder}/calls", os.O_WRONLY | os.O_APPEND)
    logging.basicConfig(filename=f"{folder}/log")
    async with Log(stream, timeout=30).connect(url, reconnect_time_wait=0.01) as log:
        shop = Shop(log)
        if kind == "saga":
            await shop.saga(award, lease=0.5, concurrency=8).run()
        else:
            await shop.timer(work=expire, lease=0.5).run()


asyncio.run(main(*sys.argv[1:]))
