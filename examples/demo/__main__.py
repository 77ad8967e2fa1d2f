import asyncio
import sys

from natsoc.testing import Server

from . import guarantees
from .stage import act, say


async def main() -> None:
    act("Act one: the log")
    async with Server() as server:
        say(f"nats-server {server.version} is running at {server.url}. All results come from it.")
        await guarantees.play(server.url)

    act("The end")
    say("The server has stopped and its files are gone. The demo's code is in examples/demo.")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except KeyboardInterrupt:
        sys.exit(130)
