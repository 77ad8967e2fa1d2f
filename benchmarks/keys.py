"""What it costs to keep a key for good. Each call is held against the same call without a key."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import perf_counter
from uuid import UUID, uuid4

from benchmarks.orders import PAYLOAD, Added, Order, evolve, next_line
from benchmarks.race import LIMIT, NATSOC, Contender, Result, check, race
from benchmarks.setting import HISTORY, WRITERS, Setting, Sizes, new_store
from natsoc import ANY, Appended, EventStore, Executed, Log, Repository, Snapshots, WrongVersion
from natsoc.testing import Cluster, Server

_LINE = next_line(Order())

Call = Callable[[UUID | None], Awaitable[object]]
"""It takes the key."""
Write = Callable[[str, UUID | None], Awaitable[Appended | Executed[Order, Added]]]
"""It takes the id and the key."""


async def keyed_calls(setting: Setting) -> AsyncIterator[Result]:
    async with new_store(setting.url) as store:
        async for result in _publishes(store, "one node", setting.sizes):
            yield result
    async with Cluster(3) as cluster, new_store(cluster.url, 3) as store:
        async for result in _publishes(store, "three replicas", setting.sizes):
            yield result
        await store.append("1", [_LINE], expect=0)
        refusal = partial(_be_refused, store)
        yield await _compare("A refusal, three replicas", refusal, setting.sizes)


async def cold_keys(setting: Setting) -> AsyncIterator[Result]:
    sizes = setting.sizes
    long = sizes.small // 5
    for commits in HISTORY, long // 20, long:
        costs = await _cold(setting, commits, _append)
        yield Result(f"A cold `append` after {commits:,} commits", costs, "ms", at_most=inf)
    costs = await _cold(setting, long, _execute_from_snapshot)
    yield Result(f"A cold `execute` on a snapshot of {long:,} commits", costs, "ms", at_most=inf)


async def key_memory(setting: Setting) -> AsyncIterator[Result]:
    count = setting.sizes.large // 2
    with_keys = await _resident_bytes(count, is_keyed=True)
    without = await _resident_bytes(count, is_keyed=False)
    costs = {NATSOC: [(with_keys - without) / count], LIMIT: [500.0]}
    yield Result(
        f"The server's memory for each of {count:,} key markers", costs, "bytes", at_most=1
    )


async def _publishes(store: EventStore[Added], where: str, sizes: Sizes) -> AsyncIterator[Result]:
    async def publish(key: UUID | None) -> None:
        subject = f"{store.name}.raw.{os.urandom(1).hex()}"
        await store.log.publish(subject, PAYLOAD, expect=None, key=key)

    yield await _compare(f"`publish`, one caller, {where}", publish, sizes)
    yield await _compare(f"`publish`, {WRITERS} callers, {where}", publish, sizes, WRITERS)


async def _be_refused(store: EventStore[Added], key: UUID | None) -> None:
    with suppress(WrongVersion):
        check(await store.append("1", [_LINE], expect=0, key=key), None)


async def _compare(work: str, call: Call, sizes: Sizes, callers: int = 1) -> Result:
    async def measure(is_keyed: bool) -> float:
        async def keep_calling() -> int:
            done = 0
            while not done or perf_counter() < began + sizes.seconds:
                await call(uuid4() if is_keyed else None)
                done += 1
            return done

        began = perf_counter()
        counts = await asyncio.gather(*(keep_calling() for _ in range(callers)))
        return (perf_counter() - began) / sum(counts)

    return Result(work, await race(_with_and_without(measure), sizes.rounds))


def _append(store: EventStore[Added]) -> Write:
    return lambda id, key: store.append(id, [_LINE], expect=ANY, key=key)


def _execute_from_snapshot(store: EventStore[Added]) -> Write:
    orders = Repository(store, initial=Order, evolve=evolve, snapshots=Snapshots(Order))
    return lambda id, key: orders.execute(id, next_line, key=key)


async def _cold(
    setting: Setting, commits: int, writer: Callable[[EventStore[Added]], Write]
) -> dict[str, list[float]]:
    """Each commit of the history has a key. Each round has a new log, which has not read it."""

    async def measure(is_keyed: bool) -> float:
        async with Log(store.name, timeout=30).connect(setting.url) as log:
            write = writer(EventStore(log, store.name, Added))
            await write("another", uuid4())
            began = perf_counter()
            written = await write("long", uuid4() if is_keyed else None)
            seconds = perf_counter() - began
        check(written.version > commits, True)
        return seconds

    async with new_store(setting.url) as store:
        await _call_often(partial(writer(store), "long"), commits, is_keyed=True)
        return await race(_with_and_without(measure), setting.sizes.rounds * 3)


async def _resident_bytes(count: int, *, is_keyed: bool) -> int:
    """Of a server that has started on a stream with so many publishes, all past their window."""
    async with Server() as server:
        log = Log("KEYS", subjects=["raw"], timeout=30, config={"duplicate_window": 10**8})
        async with log.connect(server.url):
            await _call_often(
                lambda key: log.publish("raw", PAYLOAD, expect=None, key=key), count, is_keyed
            )
        await server.stop()
        await server.restart()
        async with log.connect(server.url):
            check((await log.head()).sequence, count * (1 + is_keyed))
        resident: int = (await server._monitor("/varz"))["mem"]
        return resident


async def _call_often(call: Call, count: int, is_keyed: bool) -> None:
    async def keep_calling() -> None:
        for _ in remaining:
            await call(uuid4() if is_keyed else None)

    remaining = iter(range(count))
    await asyncio.gather(*(keep_calling() for _ in range(10 * WRITERS)))


def _with_and_without(measure: Callable[[bool], Awaitable[float]]) -> dict[str, Contender]:
    return {NATSOC: partial(measure, True), "no key": partial(measure, False)}
