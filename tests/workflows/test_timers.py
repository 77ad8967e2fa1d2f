"""Timers: when they fire, and what a failure does."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from natsoc import DecodeError, InvalidInput, Log, NatsocError, Runnable, Timer, context
from natsoc._time import Backoff
from natsoc._workflows import firings
from tests.domain.support import on_one_node_and_three
from tests.support import PATIENCE, as_rival, in_state, running, soon, until
from tests.workflows.support import (
    DAY,
    NOON,
    Boom,
    Counted,
    Placed,
    Shop,
    after,
    pay,
    unpaid_until,
)


def renewing(shop, period):
    async def renew(unit, id, now):
        shop.calls.append(id)
        await unit.execute(shop.orders, id, lambda order: Placed(pay_by=order.pay_by + period))

    return renew


@on_one_node_and_three
async def test_only_an_order_that_is_still_due_fires_and_never_early(shop, open_shop):
    async def expire(unit, id, now):
        times[id] = now, datetime.now(UTC)
        await shop.expire(unit, id, now)

    times = {}
    other = await open_shop()
    timer = shop.timer(work=expire)
    async with running(timer):
        await timer.wait(await other.place("put off", after(3600)))
        await other.place("paid", after(3600))
        await other.orders.execute("paid", pay)
        await timer.wait(await other.place("brought forward", after(3600)))
        due = after(0.2)
        await other.place("brought forward", due)
        await other.place("unpaid", due)
        await until(lambda: shop.has_expired("unpaid", "brought forward"))
    assert all(due <= given <= clock for given, clock in times.values()) and len(times) == 2


@on_one_node_and_three
async def test_a_payment_during_the_firing_wins_and_nothing_of_the_firing_is_stored(
    shop, open_shop
):
    async def expire(unit, id, now):
        await shop.expire(unit, id, now)
        await as_rival(other.orders.execute(id, pay))

    other = await open_shop()
    await shop.place("a", NOON)
    assert await shop.timer(work=expire).fire_due(now=NOON) == 0
    assert (await shop.orders.load("a")).state.ends == ("Paid",)
    assert shop.calls == ["a"] and await shop.expired() == []


async def test_what_fell_due_while_no_worker_ran_fires_oldest_first(shop):
    ages = {str(n): (n * 37) % 300 for n in range(300)}
    for id in list(ages)[:20]:
        await shop.place(id, after(-60 - 60 * ages[id]))
    assert await shop.timer().fire_due(now=after(-(10**6))) == 0  # These are in the index.
    for id in list(ages)[20:]:
        await shop.place(id, after(-60 - 60 * ages[id]))

    async def postpone(unit, id, now):
        shop.calls.append(id)
        await unit.execute(shop.orders, id, lambda _: Placed(pay_by=NOON))

    async with running(shop.timer(concurrency=1, work=postpone)):
        await until(lambda: len(shop.calls) == len(ages))
    assert shop.calls == sorted(ages, key=ages.get, reverse=True)


@on_one_node_and_three
async def test_a_recurring_timer_fires_once_for_each_period_of_a_long_outage(shop):
    first = after(3600) - 40 * DAY
    await shop.place("a", first)
    timer = shop.timer(work=renewing(shop, DAY))
    async with running(timer):

        async def is_ahead():
            return (await shop.orders.load("a")).state.pay_by > after(0)

        await until(is_ahead)
        await timer.caught_up()
    loaded = await shop.orders.load("a")
    assert (loaded.version, loaded.state.pay_by) == (41, first + 40 * DAY)


async def test_fire_due_fires_in_order_until_nothing_is_due_and_counts(shop):
    timer = shop.timer(work=renewing(shop, 2 * DAY))
    assert await timer.fire_due() == 0
    await shop.place("a", NOON)
    await shop.place("b", NOON + DAY)
    assert await timer.fire_due(now=NOON - timedelta(microseconds=1)) == 0
    assert await timer.fire_due(now=NOON + 4 * DAY) == 5
    assert shop.calls == list("ababa") and await timer.fire_due(now=NOON + 4 * DAY) == 0
    status = await timer.status()
    assert (status.state, status.lag) == ("stopped", 0)


async def test_fire_due_also_fires_what_a_firing_makes_due(shop):
    async def expire(unit, id, now):
        await shop.expire(unit, id, now)
        if len(id) < 3:
            await unit.execute(shop.orders, id + "x", lambda _: Placed(pay_by=now))

    await shop.place("x", NOON)
    assert await shop.timer(work=expire).fire_due(now=NOON) == 3


async def test_fire_due_works_beside_a_running_timer(shop, open_shop):
    timer = shop.timer()
    async with running(timer):
        await in_state(timer, "working")
        for id, asker in {"a": timer, "b": (await open_shop()).timer()}.items():
            await shop.place(id, NOON)
            assert await asker.fire_due(now=NOON) == 1
        assert (await timer.status()).state == "working"
    assert await shop.expired() == ["a", "b"]


async def test_a_firing_has_no_context_but_its_own(shop):
    with context(correlation_id="request", metadata={"user": "ann"}):
        await shop.place("a", NOON)
        await shop.timer().fire_due(now=NOON)
        await shop.place("b", after(0))
        async with running(shop.timer()):
            await until(lambda: shop.has_expired("a", "b"))
    for event in (await shop.stock.store.read("sku")).events:
        assert (event.correlation_id, event.causation_id, event.metadata) == (None, None, {})


async def test_an_hour_that_occurs_twice_is_two_times(shop):
    first = datetime(2100, 10, 31, 2, 30, tzinfo=ZoneInfo("Europe/Oslo"))
    second = first.replace(fold=1)

    async def work(unit, id, now):
        await unit.execute(shop.orders, id, lambda order: Placed(pay_by=NOON + DAY))

    timer = shop.timer(due=lambda order: first if order.pay_by == NOON else second, work=work)
    await shop.place("a", NOON)
    assert await timer.fire_due(now=first) == 1


def failing_for(shop, kind, broken):
    """A timer's options, with which it fails for the orders in `broken`, due at an odd second."""

    def due(order):
        if order.pay_by.second == 1 and broken and kind == "due raises":
            raise Boom
        if order.pay_by.second == 1 and broken and kind == "no zone":
            return order.pay_by.replace(tzinfo=None)
        return unpaid_until(order)

    async def work(unit, id, now):
        if id not in broken or kind in ("due raises", "no zone"):
            return await shop.expire(unit, id, now)
        await unit.execute(shop.stock, "sku", lambda _: Counted(order=id))
        if kind == "work raises":
            raise Boom
        if kind == "moves earlier":
            await unit.execute(shop.orders, id, lambda order: Placed(pay_by=order.pay_by - DAY))
        if kind == "awaits something cancelled":
            future = asyncio.Future()
            future.cancel()
            await future

    return {"due": due, "work": work}


FAILURES = {
    "due raises": (Boom, ""),
    "no zone": (InvalidInput, "the result of due must be a datetime with a time zone"),
    "work raises": (Boom, ""),
    "stays due": (InvalidInput, "work left order 'bad' due"),
    "moves earlier": (InvalidInput, "work left order 'bad' due"),
    "awaits something cancelled": (RuntimeError, "awaited something cancelled"),
}
LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize("kind", FAILURES)
async def test_a_failure_stores_nothing_shows_holds_up_no_other_and_is_retried(
    shop, open_shop, kind, quick_retries
):
    broken = {"bad"}
    error, text = FAILURES[kind]
    watcher = (await open_shop()).timer()
    await shop.place("bad", LONG_AGO.replace(second=1))
    await shop.place("a", LONG_AGO.replace(second=2))
    timer = shop.timer(concurrency=1, **failing_for(shop, kind, broken))
    async with running(timer):
        found = (await in_state(timer, "failing")).error
        assert type(found) is error and text in str(found)
        await timer.wait(await shop.place("b", LONG_AGO))
        await until(lambda: shop.has_expired("a", "b"))

        async def seen_elsewhere():
            return (await watcher.status()).error

        seen = await until(seen_elsewhere)
        assert type(seen) is NatsocError and str(seen).startswith(error.__name__)
        broken.clear()
        await until(lambda: shop.has_expired("a", "b", "bad"))
        await in_state(timer, "working")


@pytest.mark.parametrize("kind", FAILURES)
async def test_fire_due_raises_a_failure_after_the_other_firings_and_forgets_nothing(shop, kind):
    broken = {"bad"}
    error, text = FAILURES[kind]
    await shop.place("bad", LONG_AGO.replace(second=1))
    await shop.place("a", LONG_AGO.replace(second=2))
    with pytest.raises(error, match=text or None):
        await shop.timer(**failing_for(shop, kind, broken)).fire_due()
    assert await shop.expired() == ["a"]
    assert await shop.timer().fire_due() == 1


async def test_retries_wait_longer_and_longer(shop, caplog):
    async def work(unit, id, now):
        times.append(asyncio.get_running_loop().time())
        raise Boom

    times = []
    await shop.place("a", LONG_AGO)
    async with running(shop.timer(work=work)):
        await until(lambda: len(times) >= 5)
    assert times[4] - times[3] >= 0.3 * 0.025 * 2**4 - 0.01
    assert "timer expiry failed on 'a', attempt 4" in caplog.text


async def test_an_unreadable_event_holds_up_only_its_aggregate(shop, site, quick_retries):
    await shop.place("bad", LONG_AGO)
    sequence = await site.foreign("order.bad.Paid", b"not JSON", {"Natsoc-Version": "x"})
    await shop.place("a", LONG_AGO)
    timer = shop.timer()
    async with running(timer):
        assert isinstance((await in_state(timer, "failing")).error, DecodeError)
        await until(lambda: shop.has_expired("a"))
        await site.delete(sequence)
        await until(lambda: shop.has_expired("a", "bad"))


async def test_a_failure_ends_when_an_event_takes_the_deadline_away(shop, monkeypatch):

    monkeypatch.setattr(firings, "AFTER_FAILURE", Backoff(3600, 3600))
    await shop.place("bad", LONG_AGO)
    timer = shop.timer(**failing_for(shop, "work raises", {"bad"}))
    async with running(timer):
        await in_state(timer, "failing")
        await shop.orders.execute("bad", pay)
        await in_state(timer, "working")


async def test_concurrency_bounds_the_firings_and_stop_finishes_those_in_hand(shop):
    async def work(unit, id, now):
        held.add(id)
        await go.wait()
        await shop.expire(unit, id, now)

    held = set()
    go = asyncio.Event()
    for id in range(9):
        await shop.place(id, LONG_AGO)
    timer = shop.timer(work=work, concurrency=3)
    async with running(timer):
        await until(lambda: len(held) == 3)
        await timer.wait(await shop.place("new", NOON))  # The index is kept meanwhile.
        stopping = asyncio.create_task(timer.stop())
        await asyncio.sleep(0)
        go.set()
        await soon(stopping)
    assert len(held) == 3 and await shop.has_expired(*held)


async def test_pending_timers_cost_no_requests(open_shop, shop, proxy):
    for id in range(50):
        await shop.place(id, NOON)
    timer = (await open_shop(proxy.url)).timer(lease=0.5)
    async with running(timer):
        await timer.caught_up(PATIENCE)
        with proxy.record() as subjects:
            await until(lambda: sum(each.endswith(".expiry") for each in subjects) >= 12)
    assert len([each for each in subjects if not each.endswith(".expiry")]) < 25


def test_arguments_that_cannot_work_are_refused():
    async def async_due(order): ...

    shop = Shop(Log("S"))
    cases = {
        "needs a Repository": lambda: Timer("t", shop.store, due=unpaid_until, work=shop.expire),
        "due must not be async": lambda: shop.timer(due=async_due),
        r"due must be a plain function of \(state\)": lambda: shop.timer(due=NOON),
        r"work must be .*\(unit, id, now\)": lambda: shop.timer(work=async_due),
        "revision": lambda: shop.timer(revision=0),
        "concurrency": lambda: shop.timer(concurrency=0),
        "lease": lambda: shop.timer(lease=-1),
        "bucket name": lambda: shop.timer(bucket="a b"),
        "timer name": lambda: shop.timer("a.b"),
        "has an @": lambda: shop.timer("expiry@2"),
    }
    for message, make in cases.items():
        with pytest.raises(InvalidInput, match=message):
            make()


async def test_fire_due_refuses_a_time_with_no_zone_and_a_plain_work(shop):
    with pytest.raises(InvalidInput, match="now must be a datetime with a time zone"):
        await shop.timer().fire_due(now=datetime(2100, 1, 1))
    await shop.place("a", NOON)
    with pytest.raises(InvalidInput, match="async def"):
        await shop.timer(work=lambda unit, id, now: None).fire_due(now=NOON)


async def test_a_failure_does_not_harm_a_task_that_shares_its_error(shop):
    async def helper():
        try:
            raise Boom
        except Boom as error:
            shared.set_exception(error)
        await go.wait()
        return "alive"

    shared = asyncio.Future()
    go = asyncio.Event()
    task = asyncio.create_task(helper())
    await shop.place("a", LONG_AGO)
    timer = shop.timer(work=lambda unit, id, now: shared)
    async with running(timer):
        await in_state(timer, "failing")
    go.set()
    assert await soon(task) == "alive"


async def test_what_falls_due_while_nats_is_away_fires_oldest_first_with_no_long_pause(
    open_shop, shop, proxy, monkeypatch, caplog
):
    async def work(unit, id, now):
        await far.expire(unit, id, now)
        if len(far.calls) == 1:
            proxy.refuse()

    monkeypatch.setattr(firings, "AFTER_FAILURE", Backoff(3600, 3600))
    far = await open_shop(proxy.url, timeout=3)
    ids = [str(n) for n in range(8)]
    for id in ids:
        await shop.place(id, LONG_AGO + int(id) * DAY)
    timer = far.timer(work=work, concurrency=1, lease=2)
    async with running(timer):
        await until(lambda: "timer expiry failed on '0'" in caplog.text)
        proxy.resume()
        await until(lambda: shop.has_expired(*ids))
        await timer.stop()
    assert await shop.expired() == ids


async def test_a_name_that_a_timer_on_another_store_has_is_refused(shop):
    await shop.timer().fire_due()
    namesake = Timer("expiry", shop.stock, due=lambda _: None, work=shop.expire)
    with pytest.raises(InvalidInput, match="timer expiry belongs to store order"):
        await soon(namesake.run())


@on_one_node_and_three
async def test_a_slow_firing_gets_its_turn_on_an_aggregate_that_another_process_keeps_busy(
    shop, open_shop
):
    async def expire(unit, id, now):
        await shop.expire(unit, id, now)
        await asyncio.sleep(0.05)

    async def keep_busy():
        while not await other.has_expired("busy"):
            await other.orders.execute(
                "busy", lambda order: None if order.ends else Placed(pay_by=due)
            )

    other = await open_shop()
    due = after(0)
    async with running(shop.timer(work=expire)):
        await soon(asyncio.gather(keep_busy(), keep_busy()))
    assert len(shop.calls) <= 8


async def test_the_pause_after_a_failure_does_not_depend_on_the_clock(shop, monkeypatch):
    async def work(unit, id, now):
        if not attempts:
            attempts.append(now)
            asyncio.get_running_loop().call_soon(set_the_clock_back)
            raise Boom
        await shop.expire(unit, id, now)

    def set_the_clock_back():
        monkeypatch.setattr(firings, "time_ns", lambda: time.time_ns() - 3600 * 10**9)

    attempts = []
    await shop.place("a", LONG_AGO)
    async with running(shop.timer(work=work)):
        await until(lambda: shop.has_expired("a"))


def test_a_timer_has_no_calls_for_parking():
    timer = Shop(Log("S")).timer()
    assert isinstance(timer, Runnable) and not {"parked", "skip"} & set(dir(timer))
