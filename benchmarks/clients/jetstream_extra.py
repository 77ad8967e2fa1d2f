"""nats-jetstream-extra, on nats-core and nats-jetstream. It needs Python 3.13."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from importlib import import_module

from benchmarks.clients.client import PAGE, PATIENCE, Client, Handle, Headers, Outgoing

core, jetstream, extra = map(
    import_module, ("nats.client", "nats.jetstream", "nats.jetstream_extra")
)
NAME = "nats-jetstream-extra"


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[list[Client]]:
    async def read(stream: str, filter: str, handle: Handle) -> None:
        last, seen = (await js.get_last_message_for_subject(stream, filter)).sequence, 0
        subject = None if filter == ">" else filter
        while seen < last:
            page = extra.get_batch(js, stream, PAGE, seq=seen + 1, next_by_subject=subject)
            async for message in page:
                handle(message.data)
                seen = message.sequence

    async def publish(subject: str, data: bytes, headers: Headers) -> int:
        return int((await js.publish(subject, data, headers=headers)).sequence)

    async def commit(messages: Sequence[Outgoing], ack_first: bool = False) -> int:
        batch = [extra.BatchMessage(s, data, headers or None) for s, data, headers in messages]
        ack = await extra.publish_batch(js, batch, ack_first=ack_first, timeout=PATIENCE)
        return int(ack.sequence)

    async def ingest(messages: Sequence[tuple[str, bytes]]) -> None:
        for start in range(0, len(messages), PAGE):
            await commit([(subject, data, {}) for subject, data in messages[start : start + PAGE]])

    async with await core.connect(url) as nc:
        js = jetstream.new(nc)
        yield [
            Client(NAME, read, publish, commit, ingest),
            Client(f"{NAME}, ack_first", commit=partial(commit, ack_first=True)),
        ]
