import asyncio
import time
from contextlib import asynccontextmanager

import nats


@asynccontextmanager
async def client(url, **options):
    async def ignore(error):
        pass

    nc = await nats.connect(url, error_cb=ignore, reconnect_time_wait=0.02, **options)
    try:
        yield nc
    finally:
        await nc.close()


async def eventually(attempt, failure=AssertionError):
    """Repeat `attempt` until it stops raising `failure`."""
    deadline = time.monotonic() + 30
    while True:
        try:
            return await attempt()
        except failure:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.02)
