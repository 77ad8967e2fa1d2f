"""A process that erases one owner. Arguments: the URL, the stream and the owner."""

import asyncio
import sys

from natsoc import Log
from tests.privacy.support import Shop
from tests.support import PATIENCE


async def main(url, stream, owner):
    async with Log(stream, timeout=PATIENCE).connect(url) as log:
        await Shop(log).keyring.erase(owner)


asyncio.run(main(*sys.argv[1:]))
