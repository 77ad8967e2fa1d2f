"""A projection in a process of its own, which says so and then hangs at one event."""

import asyncio
import json
import sys

from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import Log
from tests.projections.support import Model


async def main(url, stream, kind, database, schema, hang_at):
    async def hook(n, _):
        print(n, flush=True)
        if n == hang_at:
            await asyncio.Event().wait()

    async with Log(stream, timeout=30).connect(url) as log:
        model = Model(log, kind, create_async_engine(database) if database else None, schema)
        await model.projection(hook, lease=0.5).run()


asyncio.run(main(**json.loads(sys.argv[1])))
