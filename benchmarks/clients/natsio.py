"""natsio. It needs Python 3.13."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from importlib import import_module
from typing import Any

from benchmarks.clients.client import PAGE, PATIENCE, Client, Handle, Headers, Outgoing, stage

natsio = import_module("natsio")


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[list[Client]]:
    streams: dict[str, Any] = {}

    async def read(stream: str, filter: str, handle: Handle) -> None:
        if stream not in streams:
            streams[stream] = await js.stream(stream)
        consumer = streams[stream].ordered_consumer(
            filter_subjects=None if filter == ">" else [filter]
        )
        async with aclosing(consumer.messages(max_messages=PAGE, until_drained=True)) as messages:
            async for message in messages:
                handle(message.payload)

    async def publish(subject: str, data: bytes, headers: Headers) -> int:
        return int((await js.publish(subject, data, headers=headers)).seq)

    async def commit(messages: Sequence[Outgoing]) -> int:
        *staged, last = stage(messages)
        for subject, data, headers in staged:
            await nc.publish(subject, data, headers=headers)
        ack = await nc.request(last[0], last[1], timeout=PATIENCE, headers=last[2])
        return int(json.loads(ack.payload)["seq"])

    async def ingest(messages: Sequence[tuple[str, bytes]]) -> None:
        for subject, data in messages:
            await js.publish_async(subject, data)
        await js.publish_async_complete(PATIENCE)

    nc = await natsio.connect(url)
    try:
        js = nc.jetstream(timeout=PATIENCE, publish_async_stall_wait=PATIENCE)
        yield [Client("natsio", read, publish, commit, ingest)]
    finally:
        await nc.close()
