"""A projection in a process of its own, which one event kills. It ends once it has caught up."""

import asyncio
import json
import os
import signal
import sys

from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import Log, running
from tests.projections.support import Model
from tests.support import until


async def main(url, stream, kind, database, schema, how, options):
    async def hook(n, _):
        await asyncio.sleep(0)
        if n == 201:
            sys.exit(9) if how == "exit" else os.kill(os.getpid(), signal.SIGKILL)

    async def is_through():
        status = await view.status()
        return status.state == "working" and not status.lag and status.parked == 2

    engine = create_async_engine(database) if database else None
    async with Log(stream, timeout=30).connect(url) as log:
        view = Model(log, kind, engine, schema).projection(hook, lease=0.3, **options)
        try:
            async with running(view):
                await until(is_through)
        finally:
            await engine.dispose() if engine else None


asyncio.run(main(**json.loads(sys.argv[1])))
