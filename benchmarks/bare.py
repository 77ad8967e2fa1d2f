"""A bare loop: the requests that natsoc's commands make, over a plain socket, and nothing else.

It shows what the server and the protocol allow. It checks no argument or event, keeps no deadline,
version or link, takes no turn, and cannot settle a lost ack or a conflict. Where natsoc follows
links, it remembers each event's sequence. Its writes share one atomic batch at a time, or else go
as plain publishes.
"""

import asyncio
import json
import re
from base64 import b64decode
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from urllib.parse import urlsplit

from benchmarks.orders import Added, Order, evolve, next_line

BARE = "a bare loop"

_MESSAGE = re.compile(rb"H?MSG r\.(\d+) 1 (?:(\d+) )?(\d+)\r\n")


class Bare(asyncio.Protocol):
    def __init__(self, store: str, shares: bool) -> None:
        self._store = store
        self._shares = shares
        self._loop = asyncio.get_running_loop()
        self._numbers = count()
        self._replies: dict[int, asyncio.Future[bytes]] = {}
        self._received = b""
        self._unsent: list[str] = []
        self._queued: list[tuple[str, str, str, asyncio.Future[int]]] = []
        self._batches: asyncio.Task[None] | None = None
        self._sequences: defaultdict[str, list[int]] = defaultdict(list)
        self._states: defaultdict[str, Order] = defaultdict(Order)

    async def execute(self, id: str, key: str) -> None:
        """On the state in memory."""
        sequences = self._sequences[id]
        event = next_line(self._states[id])
        self._states[id] = evolve(self._states[id], event)
        headers = (
            f"Nats-Expected-Last-Subject-Sequence: {sequences[-1] if sequences else 0}\r\n"
            f"Nats-Expected-Last-Subject-Sequence-Subject: {self._store}.{id}.>\r\n"
            f"Nats-Msg-Id: {key}\r\n"
        )
        write = self._share if self._shares else self._publish
        sequences.append(await write(f"{self._store}.{id}.Added", event.model_dump_json(), headers))

    async def create(self, id: str, key: str) -> None:
        """After confirming that the aggregate is new."""
        query = f'{{"subjects_filter":"{self._store}.{id}.>","offset":{2**31 - 1}}}'
        json.loads(await self._request(f"$JS.API.STREAM.INFO.{self._store}", query))
        await self.execute(id, key)

    async def load_and_execute(self, fetched: int, id: str, key: str) -> None:
        """After reading the head, and so many of the events before it."""
        if not (sequences := self._sequences[id]):
            return await self.create(id, key)
        query = f'{{"last_by_subj":"{self._store}.{id}.>"}}'
        head = json.loads(await self._request(f"$JS.API.STREAM.MSG.GET.{self._store}", query))
        direct = f"$JS.API.DIRECT.GET.{self._store}"
        replies = [self._request(direct, f'{{"seq":{n}}}') for n in sequences[-1 - fetched : -1]]
        order = Order()
        for data in [*[await reply for reply in replies], b64decode(head["message"]["data"])]:
            order = evolve(order, Added.model_validate_json(data))
        await self.execute(id, key)

    async def _publish(self, subject: str, data: str, headers: str) -> int:
        return _sequence_in(await self._request(subject, data, headers))

    def _share(self, subject: str, data: str, headers: str) -> "asyncio.Future[int]":
        stored: asyncio.Future[int] = self._loop.create_future()
        self._queued.append((subject, data, headers, stored))
        if self._batches is None or self._batches.done():
            self._batches = self._loop.create_task(self._send_batches())
        return stored

    async def _send_batches(self) -> None:
        while self._queued:
            batch, self._queued = self._queued, []
            staged = f"Nats-Batch-Id: {next(self._numbers)}\r\nNats-Batch-Sequence: "
            for place, (subject, data, headers, _) in enumerate(batch[:-1], 1):
                self._send(subject, "", data, f"{staged}{place}\r\n{headers}")
            subject, data, headers, _ = batch[-1]
            last = f"{staged}{len(batch)}\r\nNats-Batch-Commit: 1\r\n{headers}"
            end = await self._publish(subject, data, last)
            for sequence, (*_, stored) in enumerate(batch, end - len(batch) + 1):
                stored.set_result(sequence)

    def _request(self, subject: str, data: str, headers: str = "") -> "asyncio.Future[bytes]":
        number = next(self._numbers)
        reply = self._replies[number] = self._loop.create_future()
        self._send(subject, f"r.{number}", data, headers)
        return reply

    def _send(self, subject: str, reply: str, data: str, headers: str) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        block = headers and f"NATS/1.0\r\n{headers}\r\n"
        sizes = f"{len(block)} {len(block) + len(data)}"
        self._unsent.append(f"HPUB {subject} {reply} {sizes}\r\n{block}{data}\r\n")

    def _flush(self) -> None:
        self.transport.write("".join(self._unsent).encode())
        self._unsent.clear()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport
        transport.write(b'CONNECT {"verbose":false,"headers":true}\r\nSUB r.* 1\r\n')

    def data_received(self, data: bytes) -> None:
        data = self._received + data
        at = 0
        while (line_end := data.find(b"\r\n", at)) >= 0:
            if message := _MESSAGE.match(data, at):
                end = message.end() + int(message[3])
                if end + 2 > len(data):
                    break
                payload = data[message.end() + int(message[2] or 0) : end]
                self._replies.pop(int(message[1])).set_result(payload)
                line_end = end
            elif data.startswith(b"PING", at):
                self.transport.write(b"PONG\r\n")
            at = line_end + 2
        self._received = data[at:]


def _sequence_in(ack: bytes) -> int:
    return int(json.loads(ack)["seq"])


@asynccontextmanager
async def connect(url: str, store: str, shares: bool = True) -> AsyncIterator[Bare]:
    """`store` is also the name of its stream."""
    address = urlsplit(url)
    loop = asyncio.get_running_loop()
    assert address.hostname and address.port
    transport, bare = await loop.create_connection(
        lambda: Bare(store, shares), address.hostname, address.port
    )
    try:
        yield bare
    finally:
        transport.close()
