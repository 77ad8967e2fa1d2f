"""Many commands at once, and many in a row."""

import asyncio
import gc
import logging
import sys
import weakref
from collections import Counter
from contextlib import asynccontextmanager, suppress
from functools import partial

import psutil
import pytest
from pydantic_core import from_json, to_json

from natsoc import (
    ANY,
    Conflict,
    Guard,
    KvCheckpoint,
    Message,
    OutcomeUnknown,
    Projection,
    Snapshots,
    Unavailable,
    atomically,
)
from natsoc._domain.history import tips
from natsoc._log.read import era
from natsoc._log.write import unsettled
from natsoc._wire import absence
from natsoc.testing import FaultProxy
from tests.deployments.support import STREAM, Order, Shop, new_log, pay
from tests.support import api, client, eventually, running, until

COMMANDS = 10_000
BYTES_PER_COMMAND = 20_000


@pytest.fixture(autouse=True)
def quiet(caplog):
    """pytest keeps every log record, and with it whatever the record refers to."""
    caplog.set_level(logging.CRITICAL, "natsoc")


@asynccontextmanager
async def growing_at_most(limit):
    process = psutil.Process()
    start = peak = process.memory_info().rss

    async def watch():
        nonlocal peak
        while True:
            await asyncio.sleep(0.05)
            peak = max(peak, process.memory_info().rss)

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        await asyncio.wait([watcher])
    assert max(peak, process.memory_info().rss) - start < limit


def allocations():
    """Two bounded caches would pass for a leak: fill pydantic's of strings, and empty Python's."""
    from_json(to_json([f"filler {n}" for n in range(100_000)]))
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    # So would the cancelled timers that asyncio keeps for a while, each with a time and a context.
    timers = sum(
        type(each) is asyncio.TimerHandle and each.cancelled() for each in gc.get_objects()
    )
    return sys.getallocatedblocks() - 3 * timers


async def outcome_of(call):
    """Not the error itself, whose traceback holds on to the whole call."""
    try:
        await call
    except OutcomeUnknown:
        return "unknown"
    except Unavailable:
        return "not stored"
    return "stored"


async def stored_numbers(log, after=None):
    records = log.replay(after=after)
    return [Order.model_validate_json(record.data).cents async for record in records]


@pytest.mark.long
async def test_ten_thousand_commands_at_once_are_all_stored_once(nc):
    """Nine in ten have an aggregate to themselves; the others queue for a few, with two events."""
    sizes = [1 if n % 10 else 2 for n in range(COMMANDS)]
    async with new_log(timeout=100).connect(nc) as log:
        orders = Shop(log).orders
        calls = (
            orders.execute(n if size == 1 else n % 200, pay(*[n] * size))
            for n, size in enumerate(sizes)
        )
        async with growing_at_most(COMMANDS * BYTES_PER_COMMAND):
            assert set(await asyncio.gather(*map(outcome_of, calls))) == {"stored"}
        assert Counter(await stored_numbers(log)) == dict(enumerate(sizes))


@pytest.mark.long
async def test_ten_thousand_commands_on_a_stalled_link_fail_clearly_and_leave_little(
    server, monkeypatch
):
    monkeypatch.setattr(tips, "_CACHED", 4)
    monkeypatch.setattr(unsettled, "_MOST_BYTES", 0)  # What a bounded cache keeps is no leak.
    metadata = {"note": "x" * 2000}
    async with FaultProxy(server.url) as proxy, client(proxy.url) as nc:
        async with new_log(timeout=3).connect(nc) as log:
            shop = Shop(log)

            def command(n):
                if n % 3 == 0:  # This one must load first; the others write at once.
                    return shop.orders.execute(n, pay(n), key="k")
                events = pay(*[n] * (n % 3))(None)
                return shop.store.append(n, events, expect=0, key="k", metadata=metadata)

            for n in range(COMMANDS):  # Else an append would first check that it is new.
                if n % 3:
                    await eventually(partial(log.guard, shop.store.filter(n)), Unavailable)
            # From now on the log listens for turns, and the store has seen its first event.
            first = (await shop.orders.execute("first", pay(0))).position
            await shop.store.read("none")
            tasks, before = len(asyncio.all_tasks()), allocations()
            proxy.stall()
            async with growing_at_most(COMMANDS * BYTES_PER_COMMAND * 1.5):
                outcomes = await asyncio.gather(*(outcome_of(command(n)) for n in range(COMMANDS)))
            assert set(outcomes) == {"unknown", "not stored"}

            async def little_is_left():
                return len(asyncio.all_tasks()) <= tasks and allocations() - before < 2 * COMMANDS

            await until(little_is_left, 10)
            assert nc.pending_data_size < 4 * 2**20
            proxy.resume()

            async def works_again():
                return await outcome_of(log.head()) == "stored"

            await until(works_again)
        async with new_log().connect(nc) as log:
            shop = Shop(log)
            unknown = [n for n, outcome in enumerate(outcomes) if outcome == "unknown"]
            assert set(await stored_numbers(log, first)) <= set(unknown)
            await asyncio.gather(*map(command, unknown[:100]))
            stored = Counter(await stored_numbers(log, first))
            assert all(stored[n] == n % 3 for n in {*unknown[:100], *stored})


@pytest.mark.long
@pytest.mark.usefixtures("lasting_consumers")
async def test_a_long_mixed_run_leaks_no_task_subscription_consumer_or_memory(
    server, nc, monkeypatch
):
    monkeypatch.setattr(absence, "RECENT_SECONDS", 0)  # What is kept for a moment is no leak.
    monkeypatch.setattr(era, "REMEMBERED", 4)
    monkeypatch.setattr(tips, "_CACHED", 4)
    log = new_log()
    shop = Shop(log)
    orders = shop.repository(cache=4, snapshots=Snapshots(Order, every=2))

    async def handle(event, _):
        pass

    view = Projection("all", [shop.store], handle, checkpoint=KvCheckpoint())

    async def cancelled(call, turns):
        task = asyncio.ensure_future(call)
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    async def follow(subject):
        async with log.follow(subject) as feed:
            await anext(feed)

    async def mixed(n):
        async def move(unit):
            await unit.execute(orders, f"a{n}", pay(-1))
            await unit.execute(orders, f"b{n}", pay(1))

        await orders.execute(f"a{n}", pay(1), key="k")
        await atomically(log, move, key=f"k{n}")
        await view.wait((await shop.store.append(f"b{n}", pay(1)(None), expect=ANY)).position)
        await orders.load(f"b{n}")
        await asyncio.gather(follow(f"order.raw.{n}"), log.ingest([Message(f"order.raw.{n}", b"")]))
        with suppress(Conflict):
            await log.publish(f"order.raw.{n}", b"", expect=Guard(f"order.raw.{n}", 0))
        await anext(log.replay(after=max(0, (await log.head()).sequence - 20)))
        await cancelled(orders.execute(f"c{n}", pay(1, 1)), n % 12)
        await cancelled(follow("order.raw.never"), n % 40)

    async def run(rounds):
        async with running(view):
            for start in range(0, len(rounds), 20):
                await asyncio.gather(*map(mixed, rounds[start : start + 20]))
            await view.stop()

    async def census():
        consumers = (await api(nc, f"STREAM.INFO.{STREAM}"))["state"]["consumer_count"]
        (connection,) = (await server._monitor("/connz"))["connections"]
        return len(asyncio.all_tasks()), connection["subscriptions"], consumers

    async def returns_to(expected):
        async def is_back():
            return await census() == expected

        with suppress(AssertionError):
            await until(is_back)
        assert await census() == expected

    async with log.connect(nc):
        pass
    unconnected = await census()
    async with log.connect(nc):
        await run(range(40))

        async def has_no_consumer():
            return (await census())[2] == 0

        await until(has_no_consumer)
        warm, before = await census(), allocations()
        rounds = range(
            40, 520
        )  # With no leak the count drifts by up to 200, however many they are.
        await run(rounds)
        await returns_to(warm)
        assert allocations() - before < len(rounds), "an object is kept for each round"
    await returns_to(unconnected)
    assert "_process_msg" not in vars(nc)


async def test_an_idle_log_does_not_keep_its_last_large_write(nc):
    data = b"x" * 500_000
    async with new_log().connect(nc) as log:
        before = sys.getrefcount(data)
        await log.publish("order.large", data, expect=None)

        async def is_let_go():
            gc.collect()
            return sys.getrefcount(data) == before

        await until(is_let_go, 10)


async def test_a_write_stuck_in_the_socket_does_not_keep_its_failed_caller(server):
    async def call(callers_own):
        async with log.transaction() as transaction:
            for _ in range(30):
                transaction.publish("order.large", b"x" * 1_000_000)

    async def is_let_go():
        gc.collect()
        return not watched

    async with FaultProxy(server.url) as proxy, new_log(timeout=2).connect(proxy.url) as log:
        proxy.stall()
        watched = weakref.WeakSet([callers_own := asyncio.Event()])
        assert await outcome_of(call(callers_own)) != "stored"
        del callers_own
        await until(is_let_go, 10)
        proxy.resume()
