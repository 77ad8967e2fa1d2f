"""A link to a server that is far away, or slow to take what it is sent."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from urllib.parse import urlsplit


@dataclass
class Link:
    """Both settings may be changed while it runs."""

    url: str
    delay: float
    """Of every reply, in seconds."""
    bytes_per_second: float
    """Towards the server. What is sent faster queues up, as it does in a busy server."""


@asynccontextmanager
async def slow_link(
    url: str, delay: float = 0, bytes_per_second: float = math.inf
) -> AsyncIterator[Link]:
    target, tasks = urlsplit(url), set[asyncio.Task[None]]()

    async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, up: bool) -> None:
        held: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            while (next := await held.get())[1]:
                if (wait := next[0] - monotonic()) > 0:
                    await asyncio.sleep(wait)
                sink.write(next[1])

        delivering, due = asyncio.create_task(deliver()), 0.0
        try:
            with suppress(ConnectionError):
                while data := await source.read(4096 if up else 2**18):
                    if up:
                        due = max(due, monotonic()) + len(data) / link.bytes_per_second
                    held.put_nowait((due if up else monotonic() + link.delay, data))
            held.put_nowait((0, b""))
            await delivering
        finally:
            delivering.cancel()
            sink.close()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(target.hostname, target.port)
        tasks.add(asyncio.create_task(carry(reader, to_server, up=True)))
        tasks.add(asyncio.create_task(carry(from_server, writer, up=False)))

    listener = await asyncio.start_server(serve, "127.0.0.1", 0)
    link = Link(f"nats://127.0.0.1:{listener.sockets[0].getsockname()[1]}", delay, bytes_per_second)
    try:
        yield link
    finally:
        listener.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
