"""docs/outbox.md, in processes that are killed and frozen."""

import asyncio
import json
import signal
from datetime import UTC, datetime
from functools import partial
from urllib.parse import unquote

import pytest

from natsoc import EventStore, Log, context
from natsoc.testing import recorded
from tests.recipes.page import load
from tests.support import PATIENCE, routed, soon, until

pytestmark = [pytest.mark.long, pytest.mark.timeout(10 * PATIENCE)]

TRACE = {
    "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
    "tracestate": "shop=1",
}


@pytest.fixture
def outbox():
    return load("outbox")


@pytest.fixture
async def orders(outbox, servers, nc, js, replicas):
    """Their duplicate window is the shortest that there is, so that message ids hide no repeat."""
    await js.add_stream(
        name="EVENTS", subjects=["events.>"], num_replicas=replicas, duplicate_window=0.1
    )
    await routed(nc, "events.orders.shipped")
    log = Log("ORDERS", subjects=["order.>"], timeout=PATIENCE)
    async with log.connect(servers.url):
        yield EventStore(log, "order", outbox.Placed | outbox.Shipped, headers=lambda _: TRACE)


async def ship(outbox, orders, numbers):
    for n in numbers:
        events = [outbox.Placed(sku="a"), *(outbox.Shipped(parcel=f"{n}{end}") for end in "ab")]
        with context(correlation_id=f"request\r\n{n}"):
            await orders.append(n, events, expect=0)


async def received_up_to(js, parcel):
    """Every message of their stream, once the newest is that parcel's."""

    async def is_newest():
        last = (await js.stream_info("EVENTS")).state.last_seq
        return last and parcel_of(await js.get_msg("EVENTS", last)) == parcel and last

    last = await until(is_newest, 3 * PATIENCE)
    return [await js.get_msg("EVENTS", sequence) for sequence in range(1, last + 1)]


def parcel_of(message):
    return json.loads(message.data)["parcel"]


def parcels(numbers):
    return [f"{n}{end}" for n in numbers for end in "ab"]


async def test_each_event_is_sent_once_and_in_order_although_workers_are_killed_or_frozen(
    outbox, orders, js, start, proxy
):
    frozen = []
    for wave, fault in enumerate([signal.SIGKILL, signal.SIGSTOP, signal.SIGKILL]):
        await ship(outbox, orders, range(40 * wave, 40 * wave + 40))
        # The message is stored, and the worker meets its fault before it knows that.
        lost_ack = proxy.drop_reply(containing='"stream":"EVENTS"')
        worker = await start("outbox", "serve")
        await soon(lost_ack)
        worker.send_signal(fault)
        if fault == signal.SIGSTOP:
            frozen.append(worker)
    await start("outbox", "serve")
    await received_up_to(js, "119b")
    frozen[0].send_signal(signal.SIGCONT)
    await ship(outbox, orders, range(120, 160))

    messages = await received_up_to(js, "159b")
    assert list(map(parcel_of, messages)) == parcels(range(160))
    for message in messages:
        order = json.loads(message.data)["order"]
        assert unquote(message.headers["Correlation-Id"]) == f"request\r\n{order}"
        assert message.headers.items() >= TRACE.items()


async def test_a_worker_that_wakes_between_its_read_and_its_publish_sends_nothing(
    outbox, orders, js
):
    await ship(outbox, orders, [1])
    _, first, second = (await orders.read(1)).events
    has_read, may_go_on = asyncio.Event(), asyncio.Event()

    class Slow:
        get_last_msg = js.get_last_msg

        async def publish(self, *arguments, headers, **options):
            has_read.set()
            await may_go_on.wait()
            del headers["Nats-Msg-Id"]  # as if their duplicate window had passed
            await js.publish(*arguments, headers=headers, **options)

    late = asyncio.create_task(outbox.announce(Slow(), first, None))
    await soon(has_read.wait())
    for event in (first, second):
        await outbox.announce(js, event, None)
    may_go_on.set()
    with pytest.raises(Exception, match="wrong last sequence"):
        await late
    await outbox.announce(js, first, None)  # Its retry finds the event sent.
    assert list(map(parcel_of, await received_up_to(js, "1b"))) == parcels([1])


@pytest.mark.parametrize("replicas", [1])
async def test_an_event_is_sent_although_an_earlier_one_had_its_sequence(
    outbox, orders, js, servers
):
    """As after a restore from a backup."""
    announce = partial(outbox.announce, js)
    await ship(outbox, orders, [1])
    for event in (await orders.read(1)).events:
        await announce(event, None)

    await js.delete_stream("ORDERS")
    async with Log("ORDERS", subjects=["order.>"], timeout=PATIENCE).connect(servers.url) as log:
        again = EventStore(log, "order", outbox.Placed | outbox.Shipped)
        await ship(outbox, again, [2])
        for event in (await again.read(2)).events:
            await announce(event, None)
    assert list(map(parcel_of, await received_up_to(js, "2b"))) == parcels([1, 2])


@pytest.mark.parametrize("replicas", [1])
async def test_a_reset_repeats_nothing_although_the_newest_event_is_not_the_latest(
    outbox, orders, js
):
    """An imported event keeps the time at which it was first stored."""
    events = [
        recorded(outbox.Shipped(parcel=str(n)), version=n, time=datetime(year, 1, 1, tzinfo=UTC))
        for n, year in enumerate([2030, 2020], 1)
    ]
    for event in events:
        await outbox.announce(js, event, None)
    for n, event in enumerate(events, 1):  # With other ids, as if their window had passed.
        again = recorded(event.data, version=n, time=event.time)
        await outbox.announce(js, again, None)
    assert list(map(parcel_of, await received_up_to(js, "2"))) == ["1", "2"]
