"""Reading a whole stream, and what that does to the rest of the process.

Each payload is decoded by pydantic. The baseline is an ordered consumer with a callback, on the
same stream. The bare socket asks for natsoc's pages, and parses nothing. nats-py parses each
event's headers, which natsoc leaves as bytes, so messages with no headers would narrow the gap.
"""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from functools import partial
from time import perf_counter
from urllib.parse import urlsplit

from benchmarks.clients import connect_all
from benchmarks.clients.client import PAGE, PATIENCE, Client
from benchmarks.orders import PAYLOAD, Added
from benchmarks.race import BASELINE, NATSOC, Contender, Result, check, race
from benchmarks.setting import Setting, new_store
from natsoc import Log, Message


async def replay(setting: Setting) -> AsyncIterator[Result]:
    events, rounds = setting.sizes.small, setting.sizes.rounds
    log = (await setting.filled(events)).log
    async with connect_all(setting.url) as clients:
        contenders: dict[str, Contender] = {NATSOC: partial(_natsoc, log, events)}
        contenders |= {c.name: partial(_by_hand, c, log.stream, events) for c in clients if c.read}
        contenders["a bare socket"] = partial(_drain, setting.url, log.stream, events)
        await contenders[NATSOC]()  # brings the stream into the server's cache, for all
        costs = await race(contenders, rounds, warm_up=False)
        yield Result(f"`replay` of {events:,} events, each decoded", costs, at_least=2)

        stalls = {name: partial(_worst_stall, contenders[name]) for name in (NATSOC, BASELINE)}
        costs = await race(stalls, setting.sizes.long_rounds, warm_up=False)
        yield Result("The event loop's worst stall meanwhile", costs, "ms")


async def filtered(setting: Setting) -> AsyncIterator[Result]:
    """One message in a hundred is outside the filter."""
    subjects = setting.sizes.subjects
    async with new_store(setting.url) as store:
        log, name = store.log, store.name
        await log.ingest(
            Message(f"{name}.{'a' if n % 100 else 'b'}.{n}", PAYLOAD) for n in range(subjects)
        )
        contenders: dict[str, Contender] = {
            NATSOC: partial(_natsoc, log, subjects - subjects // 100, f"{name}.a.>"),
            "natsoc, unfiltered": partial(_natsoc, log, subjects),
        }
        costs = await race(contenders, setting.sizes.long_rounds, warm_up=False)
    work = f"`replay` filtered to nearly all of {subjects:,} subjects"
    yield Result(work, costs, at_least=0.7)


async def _natsoc(log: Log, events: int, filter: str | None = None) -> float:
    began, count = perf_counter(), 0
    async for record in log.replay(filter):
        Added.model_validate_json(record.data)
        count += 1
    check(count, events)
    return (perf_counter() - began) / events


async def _by_hand(client: Client, stream: str, events: int) -> float:
    count = 0

    def decode(data: bytes) -> None:
        nonlocal count
        Added.model_validate_json(data)
        count += 1

    assert client.read
    began = perf_counter()
    await client.read(stream, ">", decode)
    check(count, events)
    return (perf_counter() - began) / events


async def _drain(url: str, stream: str, events: int) -> float:
    """The limit: ask for the same pages, two at a time, and only count what comes."""
    address, end = urlsplit(url), b"NATS/1.0 204"
    starts = list(range(1, events + 1, PAGE))[::-1]

    def ask() -> None:
        if starts:
            query = json.dumps({"seq": starts.pop(), "batch": PAGE})
            link.sendall(f"PUB $JS.API.DIRECT.GET.{stream} in {len(query)}\r\n{query}\r\n".encode())

    with socket.create_connection((address.hostname, address.port), PATIENCE) as link:
        link.sendall(b'CONNECT {"headers":true,"verbose":false}\r\nSUB in 1\r\n')
        began, pages, tail = perf_counter(), len(starts), b""
        ask()
        ask()
        while pages:
            received = link.recv(2**20)
            check(bool(received), True)
            ended = (tail + received[: len(end) - 1]).count(end) + received.count(end)
            tail, pages = (tail + received[-len(end) :])[1 - len(end) :], pages - ended
            for _ in range(ended):
                ask()
        return (perf_counter() - began) / events


async def _worst_stall(work: Contender) -> float:
    """The longest that a task which wants to run every millisecond has to wait."""
    task, worst = asyncio.ensure_future(work()), 0.0
    while not task.done():
        due = perf_counter() + 0.001
        await asyncio.sleep(0.001)
        worst = max(worst, perf_counter() - due)
    await task
    return worst
