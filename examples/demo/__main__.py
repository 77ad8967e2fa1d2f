import asyncio
import sys

from natsoc.testing import Server

from . import guarantees, service
from .stage import act, say


async def main() -> None:
    act("Act one: the log")
    async with Server() as server:
        say(f"nats-server {server.version} is running at {server.url}. All results come from it.")
        await guarantees.play(server.url)

    act("Act two: a service built on it")
    await service.play()

    act("The end")
    say("The servers have stopped, and their files are gone. The code is in examples/.")
    say("To try the service yourself, run `make orders`.")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except KeyboardInterrupt:
        sys.exit(130)
