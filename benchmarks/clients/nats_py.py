"""The baseline."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import nats
from nats.aio.msg import Msg

from benchmarks.clients.client import PATIENCE, Client, Handle, Headers, Outgoing, stage
from benchmarks.race import BASELINE


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[list[Client]]:
    async def read(stream: str, filter: str, handle: Handle) -> None:
        last = str((await js.get_last_msg(stream, filter)).seq)
        done = asyncio.Event()

        async def receive(message: Msg) -> None:
            handle(message.data)
            if message.reply.split(".")[-4] == last:  # `message.metadata` is slower
                done.set()

        subscription = await js.subscribe(
            filter, stream=stream, cb=receive, ordered_consumer=True, inactive_threshold=1
        )
        await asyncio.wait_for(done.wait(), PATIENCE)
        await subscription.unsubscribe()

    async def publish(subject: str, data: bytes, headers: Headers) -> int:
        return (await js.publish(subject, data, headers=headers)).seq

    async def commit(messages: Sequence[Outgoing]) -> int:
        *staged, last = stage(messages)
        for subject, data, headers in staged:
            await nc.publish(subject, data, headers=headers)
        ack = await nc.request(last[0], last[1], PATIENCE, headers=last[2])
        return int(json.loads(ack.data)["seq"])

    async def ingest(messages: Sequence[tuple[str, bytes]]) -> None:
        for subject, data in messages:
            await js.publish_async(subject, data)
        await asyncio.wait_for(js.publish_async_completed(), PATIENCE)

    async with await nats.connect(url) as nc:
        js = nc.jetstream(timeout=PATIENCE)
        yield [Client(BASELINE, read, publish, commit, ingest)]
