"""jetstreamext: batched direct gets on nats-py."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module

import nats

from benchmarks.clients.client import PAGE, PATIENCE, Client, Handle

jetstreamext = import_module("jetstreamext")


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[list[Client]]:
    async def read(stream: str, filter: str, handle: Handle) -> None:
        last, seen = (await js.get_last_msg(stream, filter)).seq or 0, 0
        subject = None if filter == ">" else filter
        while seen < last:
            page = jetstreamext.get_batch(js, stream, batch=PAGE, seq=seen + 1, subject=subject)
            async for message in page:
                handle(message.data)
                seen = message.seq

    async with await nats.connect(url) as nc:
        js = nc.jetstream(timeout=PATIENCE)
        yield [Client("jetstreamext", read)]
