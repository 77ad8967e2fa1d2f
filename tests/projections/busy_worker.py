"""A projection in a process of its own, for tests that kill it or make it block.

Without SQL, its effects are the lines of a file. The multiples of 37 fail until `cured` exists.
"""

import asyncio
import json
import logging
import os
import random
import sys
import time

from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import Log
from natsoc._projections import retries
from tests.projections.support import Boom, Model


async def main(url, stream, kind, database, schema, folder, blocks_for, options):
    async def hook(n, _):
        time.sleep(blocks_for)
        await asyncio.sleep(random.uniform(0, 0.002) * options.get("concurrency", 1))
        if options.get("park_after") and n % 37 == 0 and not os.path.exists(f"{folder}/cured"):
            raise Boom(n)
        os.write(effects, b"%d %d\n" % (os.getpid(), n))

    effects = os.open(f"{folder}/effects", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    logging.basicConfig(filename=f"{folder}/log")
    retries.FIRST_PAUSE = retries.LONGEST_PAUSE = 0.5
    async with Log(stream, timeout=30).connect(url) as log:
        model = Model(log, kind, create_async_engine(database) if database else None, schema)
        await model.projection(hook, lease=0.3, **options).run()


asyncio.run(main(**json.loads(sys.argv[1])))
