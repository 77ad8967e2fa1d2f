"""A small service that uses every layer, and the operator's side of a server."""

import asyncio
import json
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import anyio
import pytest
from nats.errors import NoRespondersError
from pydantic import BaseModel

from natsoc import (
    Conflict,
    Event,
    EventStore,
    Guard,
    KvCheckpoint,
    Log,
    LogCheckpoint,
    Message,
    Projection,
    Repository,
    Snapshots,
    Timer,
    atomically,
)
from natsoc.privacy import Erased, Keyring, Personal
from tests.cli.support import finish, process
from tests.support import PATIENCE, api, running, until

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"
STREAM = "ORDERS"
SUBJECTS = ["order.>"]
SNAPSHOT_EVERY = 5


class Paid(Event):
    cents: int


class Order(BaseModel, frozen=True):
    cents: int = 0


def pay(*amounts):
    return lambda _: [Paid(cents=cents) for cents in amounts]


def new_log(stream=STREAM, **options):
    return Log(stream, **{"subjects": SUBJECTS, "timeout": PATIENCE, **options})


class Counting:
    """An `evolve` that counts its calls."""

    calls = 0

    def __call__(self, order, event):
        self.calls += 1
        return Order(cents=order.cents + event.cents)


class Shop:
    """Orders are `order.paid.<id>.<type>`, which leaves `order.raw.>` to plain messages."""

    def __init__(self, log):
        self.log = log
        self.store = EventStore(log, "order", Paid, layout="order.paid.{id}.{type}")
        self.evolve = Counting()
        self.orders = Repository(self.store, initial=Order, evolve=self.evolve)
        self.snapshotted = self.repository(snapshots=Snapshots(Order, every=SNAPSHOT_EVERY))

    def repository(self, **options):
        return Repository(self.store, initial=Order, evolve=Counting(), **options)

    async def load_cold(self, id):
        """An order's cents as a new process finds them, and how many events it had to fold."""
        evolve = Counting()
        snapshots = Snapshots(Order, every=10**6)
        cold = Repository(self.store, initial=Order, evolve=evolve, snapshots=snapshots)
        return (await cold.load(id)).state.cents, evolve.calls

    def view(self, name="totals", **options):
        """A projection, and the (id, version, cents) that it has handled."""
        seen = []

        async def handle(event, _):
            seen.append((event.aggregate_id, event.version, event.data.cents))

        async def clear(_):
            seen.clear()

        return Projection(name, [self.store], handle, clear=clear, **options), seen


async def use_writes(shop):
    log, new = shop.log, Guard("order.raw.1.>", 0)
    first = await log.publish("order.raw.1.placed", b"1", expect=new, key="place")
    assert await log.publish("order.raw.1.placed", b"1", expect=new, key="place") == first
    with pytest.raises(Conflict):
        await log.publish("order.raw.1.placed", b"rival", expect=new)
    async with log.transaction(key="split") as tx:
        for other in "234":
            tx.expect(Guard(f"order.raw.{other}.>", 0))
        tx.expect(Guard(new.filter, first.sequence))
        tx.publish("order.raw.1.split", b"2")
        tx.publish("order.raw.2.placed", b"3")
    last = await log.ingest(Message("order.raw.3.noted", data) for data in (b"4", b"5"))
    assert [r.data async for r in log.replay("order.raw.>")] == [b"1", b"2", b"3", b"4", b"5"]
    assert await log.head() == last

    async def move(unit):
        await unit.execute(shop.orders, "a", pay(-3))
        await unit.execute(shop.orders, "b", pay(3))

    await shop.orders.execute("a", pay(4, 6))
    assert not (await atomically(log, move, key="move")).duplicate
    assert (await atomically(log, move, key="move")).duplicate
    assert (await shop.repository().load("a")).state.cents == 7
    assert {id async for id in shop.store.ids()} >= {"a", "b"}


async def use_follow(shop):
    log = shop.log
    async with log.follow("order.raw.live", after=await log.head()) as feed:
        with anyio.fail_after(PATIENCE):
            for data in (b"1", b"2", b"3"):
                arrival = asyncio.ensure_future(anext(feed))
                try:
                    await feed.caught_up()
                    await log.publish("order.raw.live", data, expect=None)
                    assert (await arrival).data == data
                finally:
                    arrival.cancel()
                    await asyncio.gather(arrival, return_exceptions=True)


async def use_snapshots(shop):
    for _ in range(SNAPSHOT_EVERY + 2):
        await shop.snapshotted.execute("long", pay(1))

    async def is_saved():  # A save gives up quickly, so on a busy machine it may take another.
        await shop.repository(snapshots=Snapshots(Order, every=SNAPSHOT_EVERY)).load("long")
        cents, folded = await shop.load_cold("long")
        assert cents == SNAPSHOT_EVERY + 2
        return folded <= 2

    await until(is_saved, shop.log._timeout)


async def use_checkpoints(shop):
    """A durable projection resumes where it stopped, and a process that only reads can wait."""
    reader, _ = shop.view(checkpoint=KvCheckpoint())
    for version in (1, 2):
        view, seen = shop.view(checkpoint=KvCheckpoint())
        async with running(view):
            for cents in (1, 2):
                done = await shop.orders.execute(f"viewed-{cents}", pay(cents))
                await reader.wait(done.position)
            await view.stop()
        assert seen[-2:] == [("viewed-1", version, 1), ("viewed-2", version, 2)]
    assert len(seen) == 2


async def use_timers(shop):
    async def work(unit, id, now):
        await unit.execute(shop.orders, id, pay(1))

    def due(order):
        return datetime(2020, 1, 1, tzinfo=UTC) if order.cents == 999 else None

    for id in ("timed-1", "timed-2"):  # The second run finds a bucket.
        await shop.orders.execute(id, pay(999))
        assert await Timer("rounding", shop.orders, due=due, work=work).fire_due() == 1


async def use_sagas(shop):
    async def tip(event, unit):
        if event.aggregate_id == "generous":
            await unit.execute(shop.orders, "tips", pay(event.data.cents))

    async with running(
        saga := Projection("tips", [shop.store], tip, checkpoint=LogCheckpoint(shop.log))
    ):
        for _ in range(2):
            await saga.wait((await shop.orders.execute("generous", pay(1))).position)
    assert (await shop.orders.load("tips")).state.cents == 2


class Named(Event):
    name: Annotated[str, Personal("")]


async def use_keyring(shop):
    old, new = bytes(32), bytes(range(32))
    keyring = Keyring(shop.log, [old])
    layout = "order.people.{id}.{type}"
    people = EventStore(shop.log, "person", Named | Erased, layout=layout, keyring=keyring)
    for id in ("p1", "p2"):
        await people.append(id, [Named(name="Zoë")], expect=0)
    assert await keyring.erase("p1")
    assert await Keyring(shop.log, [new, old]).rotate() == 1
    assert [(await people.read(id)).events[0].data.name for id in ("p1", "p2")] == ["", "Zoë"]


async def use_everything(log):
    shop = Shop(log)
    uses = (
        use_writes,
        use_follow,
        use_keyring,
        use_snapshots,
        use_timers,
        use_sagas,
        use_checkpoints,
    )
    for use in uses:
        await use(shop)
    return shop


async def edit_stream(nc, stream, **changes):
    config = (await api(nc, f"STREAM.INFO.{stream}"))["config"]
    await api(nc, f"STREAM.UPDATE.{stream}", config | changes)


async def reaches(nc, stream, sequence):
    async def has_copied():
        return (await api(nc, f"STREAM.INFO.{stream}"))["state"]["last_seq"] >= sequence

    await until(has_copied)


async def back_up(nc, stream):
    """What `nats stream backup` does."""
    inbox, chunks = nc.new_inbox(), []
    subscription = await nc.subscribe(inbox)
    request = {"deliver_subject": inbox, "no_consumers": True, "jsck": True}
    about = await api(nc, f"STREAM.SNAPSHOT.{stream}", request)
    while (chunk := await subscription.next_msg(PATIENCE)).data:
        chunks.append(chunk.data)
        if chunk.reply:
            await nc.publish(chunk.reply)
    await subscription.unsubscribe()
    return {"config": about["config"], "state": about["state"]}, chunks


async def restore(nc, backup, half_way=None):
    """What `nats stream restore` does. The stream must not exist."""
    about, chunks = backup
    target = (await api(nc, f"STREAM.RESTORE.{about['config']['name']}", about))["deliver_subject"]

    async def is_taken():  # On a cluster, the subscription may reach this node after the reply.
        with suppress(NoRespondersError):
            return await nc.request(target, chunks[0], timeout=PATIENCE)

    await until(is_taken)
    for n, chunk in enumerate((*chunks[1:], b""), 1):
        if half_way and n == len(chunks) // 2:
            await half_way()
        answer = await nc.request(target, chunk, timeout=PATIENCE)
    assert "error" not in json.loads(answer.data), answer.data


async def roll_back(nc, backup):
    await api(nc, f"STREAM.DELETE.{backup[0]['config']['name']}")
    await restore(nc, backup)


async def repair(nc, stream):
    """Runs `natsoc repair`, and returns the sequences that it deleted."""
    async with process(nc.connected_url.geturl(), "repair", stream, "--yes", "--json") as child:
        (outcome,) = (await finish(child)).objects
    return outcome["deleted"]
