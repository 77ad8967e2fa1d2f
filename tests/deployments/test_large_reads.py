"""Reads cost what their own sizes ask, counted in requests and round trips."""

import asyncio
import time
from itertools import pairwise

import pytest

from natsoc import ANY, Executed, Message, Repository, Unavailable, atomically
from natsoc.testing import FaultProxy, Server
from tests.deployments.support import Order, Paid, Shop, new_log, pay
from tests.domain.support import measure
from tests.support import cancel, soon, until


@pytest.fixture
async def near(nc):
    async with new_log().connect(nc) as log:
        yield Shop(log)


@pytest.fixture
async def watched(proxy):
    async with new_log().connect(proxy.url) as log:
        yield Shop(log)


@pytest.mark.parametrize("writes", [True, False])
async def test_a_unit_rereads_only_what_is_stale(proxy, near, watched, writes):
    async def work(unit):
        total = sum([(await unit.load(watched.orders, id)).state.cents for id in range(100)])
        await unit.execute(watched.orders, 0, pay(*[0] * writes))
        return total

    await asyncio.gather(*(watched.orders.execute(id, pay(1)) for id in range(100)))
    await near.orders.execute(50, pay(1))
    traffic = await measure(proxy, atomically(watched.log, work, attempts=1))
    # Asking for 100 heads takes four, and the stale aggregate two. Two writes, of which the
    # first is refused, take one each. A unit that writes nothing asks for the heads again instead.
    assert (traffic.result.value, traffic.round_trips) == (101, 8 if writes else 10)


async def test_one_large_event_does_not_slow_the_small_ones(proxy, near, watched):
    await near.store.log.publish("order.paid.a.Paid", b'{"cents":0%600000s' % b"}", expect=None)
    for _ in range(500):
        await near.orders.execute("a", pay(1))
        await near.log.publish("order.raw", b"", expect=None)
    traffic = await measure(proxy, watched.orders.load("a"))
    assert traffic.result.state == Order(cents=500) and traffic.round_trips <= 5


async def test_many_large_events_are_still_fetched_a_few_at_a_time(proxy, near, watched):
    for _ in range(24):
        await near.log.publish("order.paid.a.Paid", b'{"cents":1%900000s' % b"}", expect=None)
    await near.orders.execute("a", pay(1))
    traffic = await measure(proxy, watched.orders.load("a"))
    assert traffic.result.state == Order(cents=25) and traffic.round_trips >= 4


async def test_cold_loads_at_once_share_one_read_and_let_other_tasks_run(proxy, near, watched):
    for _ in range(20):
        await near.store.append("a", [Paid(cents=1)] * 1000, expect=ANY)
    seen, loads = set(), asyncio.gather(*(watched.orders.load("a") for _ in range(5)))
    with proxy.record() as requests:
        while not loads.done():
            seen.add(watched.evolve.calls)
            await asyncio.sleep(0)
    assert {loaded.state for loaded in await loads} == {Order(cents=20_000)}
    assert watched.evolve.calls == 20_000 and len(requests) < 20_100
    assert max(b - a for a, b in pairwise(sorted(seen))) <= 500


async def test_a_load_that_shares_a_read_outlives_its_cancellation(proxy, near, watched):
    await near.store.append("a", [Paid(cents=1)] * 10, expect=0)
    lost = proxy.drop_request("DIRECT.GET")
    first, second = (asyncio.create_task(watched.orders.load("a")) for _ in range(2))
    await soon(lost)
    first.cancel()
    assert (await soon(second)).state == Order(cents=10)


@pytest.mark.parametrize("first_call", ["load", "execute"])
async def test_a_load_goes_on_when_all_its_callers_have_given_up(proxy, near, watched, first_call):
    await near.store.append("a", [Paid(cents=1)] * 10, expect=0)
    lost = proxy.drop_request("DIRECT.GET")
    arguments = ("a",) if first_call == "load" else ("a", pay(1))
    first = asyncio.create_task(getattr(watched.orders, first_call)(*arguments))
    await soon(lost)
    await cancel(first)
    await until(lambda: watched.evolve.calls == 10)
    traffic = await measure(proxy, watched.orders.load("a"))
    assert (traffic.result.state, len(traffic.requests)) == (Order(cents=10), 1)


async def test_small_loads_are_not_limited_by_the_largest_possible_message():
    async with Server(config="max_payload: 8MB") as server, FaultProxy(server.url) as proxy:
        async with new_log().connect(proxy.url) as log:
            orders = Shop(log).orders
            await asyncio.gather(*(orders.execute(id, pay(1)) for id in range(600)))
            traffic = await measure(proxy, asyncio.gather(*map(orders.load, range(600))))
    assert traffic.round_trips < 40  # Three at a time would take 200.


async def test_a_long_foreign_history_is_linked_by_the_next_commit(proxy, near, watched):
    subjects = ["order.paid.a.Paid", "order.raw"] * 2000
    await near.log.ingest(Message(subject, b'{"cents":1}') for subject in subjects)
    for version in (2001, 2002):
        await near.store.append("a", [Paid(cents=1)], expect=version - 1)
        traffic = await measure(proxy, watched.repository().load("a"))
        assert traffic.result.state == Order(cents=version)
        assert len(traffic.requests) == version and traffic.round_trips <= 6


@pytest.mark.parametrize(
    ("pattern", "filtered"),
    [("a" * 99 + "b", 0), ("a" + "b" * 99, 1), ("b" * 6000 + "a" * 6000, 1)],
    ids=["nearly all", "few", "only the later"],
)
async def test_the_server_filters_only_where_few_messages_match(proxy, watched, pattern, filtered):
    kinds = pattern * (12_000 // len(pattern))
    await watched.log.ingest(Message(f"order.{kind}.{n}", b"") for n, kind in enumerate(kinds))
    asked = [proxy.wait_for_request("next_by_subj")]
    with proxy.record() as requests:
        sequences = [record.sequence async for record in watched.log.replay("order.a.>")]
    assert sequences == [n for n, kind in enumerate(kinds, 1) if kind == "a"]
    assert asked[0].done() == filtered and len(requests) < 20


async def test_an_idle_feed_does_not_have_the_server_search_its_subjects(proxy, watched):
    log = watched.log
    await log.ingest([Message("order.a.1", b""), Message("order.b.1", b"")])
    async with log.follow("order.a.>") as feed:
        await anext(feed)
        reading = asyncio.create_task(anext(feed))
        await soon(proxy.wait_for_request("CONSUMER.MSG.NEXT"))
        searched = proxy.wait_for_request('"last_by_subj":"order.a.>"')
        for _ in range(2):
            await soon(proxy.wait_for_request("CONSUMER.MSG.NEXT"))
        assert not searched.done()
        await log.publish("order.a.2", b"", expect=None)
        assert (await soon(reading)).sequence == 3


async def test_a_load_that_shares_a_later_calls_read_ends_in_its_own_time(proxy, near):
    await near.store.append("a", [Paid(cents=1)] * 10, expect=0)
    async with new_log(timeout=3).connect(proxy.url) as log:
        orders = Shop(log).orders
        proxy.drop_request("DIRECT.GET", count=10**6)
        proxy.drop_request('{"seq":', count=10**6)
        reading = proxy.wait_for_request("DIRECT.GET")
        early = asyncio.create_task(orders.load("a", at_least=log._session.position(11)))
        for _ in range(8):
            await soon(proxy.wait_for_request('"last_by_subj":">"'))
        late = asyncio.create_task(orders.load("a"))
        await soon(reading)
        await near.log.publish("order.raw", b"", expect=None)
        errors = await asyncio.gather(early, late, return_exceptions=True)
    assert [type(error) for error in errors] == [Unavailable] * 2
    assert "not read in time" in str(errors[0])


@pytest.mark.parametrize(("events", "is_long"), [(10, False), (900, False), (1001, True)])
async def test_sharing_a_slow_fold_gives_a_command_more_time_only_if_it_is_long(
    proxy, near, events, is_long
):
    def evolve(cents, event):
        if not cents:
            time.sleep(3)  # It outlasts the timeout of every call.
        return cents + event.cents

    await near.store.append("a", [Paid(cents=1)], expect=0)
    await near.store.append("a", [Paid(cents=1)] * (events - 1), expect=1)
    async with new_log(timeout=3).connect(proxy.url) as log:
        orders = Repository(Shop(log).store, initial=int, evolve=evolve)
        lost = proxy.drop_request("DIRECT.GET")
        first = asyncio.create_task(orders.load("a"))
        await soon(lost)
        calls = first, orders.load("a"), orders.execute("a", pay(1))
        *loads, command = await asyncio.gather(*calls, return_exceptions=True)
    assert [loaded.state for loaded in loads] == [events] * 2
    assert type(command) is (Executed if is_long else Unavailable)
    assert (await near.orders.load("a")).version == events + is_long


async def test_a_load_that_shares_a_read_counts_its_time_from_the_last_progress(proxy, near):
    for _ in range(2):
        await near.store.append("a", [Paid(cents=1)] * 501, expect=ANY)
    async with new_log(timeout=3).connect(proxy.url) as log:
        orders = Shop(log).orders
        lost = proxy.drop_request('{"seq":1}')
        stuck = proxy.drop_request('{"seq":1001}', count=10**6)  # It follows the first thousand.
        first = asyncio.create_task(orders.load("a"))
        await soon(lost)
        second = asyncio.create_task(orders.load("a"))
        with pytest.raises(Unavailable):
            await first
        stuck.cancel()
        with pytest.raises(Unavailable):
            await second


async def test_large_replies_right_after_small_ones_do_not_close_the_connection(nc, near):
    log = near.log
    await log.publish("order.small", b"", expect=None)
    await log.publish("order.large", b"x" * 1_000_000, expect=None)
    subjects = ["order.small"] * 200 + ["order.large"] * 150
    await asyncio.gather(*map(log.guard, subjects))
    assert nc.stats["reconnects"] == 0
