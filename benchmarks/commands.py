"""Many writers, each sending commands to an aggregate of its own.

natsoc calls `execute`. The baselines keep the state and the guard in variables, and pipeline a
batch with a reply on its last message only. For 3-event commands on one node, their payloads are
encoded beforehand. They wait for the disk there and natsoc for the interpreter, so a faster disk or
a slower Python shrinks that ratio.

natsoc does more than they do: it checks that each event reads back, keeps versions, links and keys,
guards its cache, and is ready to settle a lost ack. A new aggregate also costs it a request, which
confirms that it is new.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from time import perf_counter

from benchmarks import bare
from benchmarks.clients import connect_all
from benchmarks.clients.client import Client, Outgoing
from benchmarks.orders import PAYLOAD, Added, Order, evolve, next_line
from benchmarks.race import NATSOC, Contender, Result, check, race
from benchmarks.setting import WRITERS, Setting, Sizes, new_store
from natsoc import EventStore, Repository
from natsoc.testing import Cluster

Writer = Callable[[str, float], Awaitable[int]]
"""Sends commands to a new aggregate until a time, and returns how many."""


async def commands(setting: Setting) -> AsyncIterator[Result]:
    costs = await _compare(setting.url, setting.sizes, events=3, encode=False)
    yield Result("3-event commands, one node; 1 process", costs, at_least=8)


async def singles(setting: Setting) -> AsyncIterator[Result]:
    costs = await _compare(setting.url, setting.sizes, events=1)
    yield Result("1-event commands, one node; 1 process", costs, at_least=1.25)
    async with Cluster(3) as cluster:
        costs = await _compare(cluster.url, setting.sizes, events=1, replicas=3)
    yield Result("1-event commands, three replicas; 1 process", costs, at_least=1.25)


async def replicated(setting: Setting) -> AsyncIterator[Result]:
    async with Cluster(3) as cluster:
        costs = await _compare(cluster.url, setting.sizes, events=3, replicas=3)
    yield Result("3-event commands, three replicas; 1 process", costs, at_least=1.3)


async def _compare(
    url: str, sizes: Sizes, events: int, replicas: int = 1, encode: bool = True
) -> dict[str, list[float]]:
    async with (
        new_store(url, replicas) as store,
        connect_all(url) as clients,
        bare.connect(url, store.name, shares=replicas > 1) as loop,
    ):
        # A cluster's node learns of a new stream late, and the writers by hand do not retry.
        await store.append("first", [next_line(Order())], expect=0)
        writers: dict[str, Writer] = {NATSOC: _natsoc(store, events)}
        for client in clients:
            if client.commit if events > 1 else client.publish:
                writers[client.name] = partial(_by_hand, client, store.name, events, encode)
        if events == 1:
            writers[bare.BARE] = partial(_on_bare_loop, loop)
        contenders: dict[str, Contender] = {
            name: partial(_time, writer, store, events, sizes.seconds)
            for name, writer in writers.items()
        }
        return await race(contenders, sizes.rounds)


def _natsoc(store: EventStore[Added], events: int) -> Writer:
    orders = Repository(store, initial=Order, evolve=evolve)

    def decide(order: Order) -> list[Added]:
        return [next_line(order) for _ in range(events)]

    async def write(id: str, until: float) -> int:
        count = 0
        while perf_counter() < until:
            await orders.execute(id, decide)
            count += 1
        return count

    return write


async def _on_bare_loop(loop: bare.Bare, id: str, until: float) -> int:
    count = 0
    while perf_counter() < until:
        await loop.execute(id, os.urandom(12).hex())
        count += 1
    return count


async def _by_hand(
    client: Client, store: str, events: int, encode: bool, id: str, until: float
) -> int:
    """The state and the sequence stay in variables: no load, no conflict, no lost ack."""
    order, sequence, count = Order(), 0, 0
    subject, filter = f"{store}.{id}.Added", f"{store}.{id}.>"
    while perf_counter() < until:
        lines = [next_line(order) for _ in range(events)] if encode else []
        payloads = [line.model_dump_json().encode() for line in lines] or [PAYLOAD] * events
        messages: list[Outgoing] = [(subject, payload, {}) for payload in payloads]
        messages[0][2]["Nats-Expected-Last-Subject-Sequence"] = str(sequence)
        messages[0][2]["Nats-Expected-Last-Subject-Sequence-Subject"] = filter
        messages[-1][2]["Nats-Msg-Id"] = os.urandom(12).hex()
        stored = 0  # which is also what the reply to a refused batch says
        try:
            if events == 1 and client.publish:
                stored = await client.publish(*messages[0])
            elif client.commit:
                stored = await client.commit(messages)
        except Exception as error:
            # Now and then a cluster takes the writer's own last write for one still in flight.
            if "wrong last sequence" not in str(error):
                raise
        if stored:
            sequence, count = stored, count + 1
            for line in lines:
                order = evolve(order, line)
    return count


async def _time(write: Writer, store: EventStore[Added], events: int, seconds: float) -> float:
    before, began = (await store.log.head()).sequence, perf_counter()
    counts = await asyncio.gather(
        *[write(os.urandom(4).hex(), began + seconds) for _ in range(WRITERS)]
    )
    elapsed = perf_counter() - began
    check((await store.log.head()).sequence - before, sum(counts) * events)
    return elapsed / sum(counts)
