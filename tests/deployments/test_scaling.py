"""A stream that is scaled or moved under a connected log, and writes that a cluster must refuse."""

import asyncio
from contextlib import suppress
from itertools import count
from uuid import uuid4

import pytest
from nats.errors import NoRespondersError

from natsoc import ANY, Conflict, Guard, Log, NatsocError, OutcomeUnknown, Rejected, Unavailable
from natsoc._format.keys import generated_key
from natsoc._log.write.sequencer import Sequencer
from natsoc._wire import look
from natsoc.testing import Cluster
from tests.changes import (
    assert_healthy,
    begin_change,
    change,
    critical_errors,
    move,
    other_node,
    settled,
)
from tests.deployments.support import STREAM, Paid, Shop, new_log, pay
from tests.support import api, client, routed, until

NEW = Guard("order.raw.1", 0)


@pytest.fixture
async def cluster():
    """The test's own, since a failure leaves it broken for good."""
    async with Cluster() as cluster:
        yield cluster


@pytest.fixture
async def nc(cluster):
    async with client(cluster.url) as nc:
        yield nc


async def conflict_under_keys(log, store, key):
    """Each of these asks the stream whether it knows the key."""
    with pytest.raises(Conflict):
        await log.publish("order.raw.1", b"late", expect=NEW, key=key)
    with pytest.raises(Conflict):
        await store.append("a", [Paid(cents=1)], expect=0, key=key)


async def fill(log):
    store = Shop(log).store
    await log.publish("order.raw.1", b"first", expect=NEW, key="first")
    await store.append("a", [Paid(cents=1)], expect=0, key="first")
    return store


async def test_a_keyed_conflict_after_a_scale_up_leaves_the_stream_working(cluster, nc):
    async with new_log(replicas=1, timeout=10).connect(cluster.url) as log:
        store = await fill(log)
        await change(nc, STREAM, num_replicas=3)
        await conflict_under_keys(log, store, "second")
        await log.publish("order.raw.2", b"", expect=None)
        assert len([record async for record in log.replay()]) == 3
    await assert_healthy(cluster)


async def test_keyed_conflicts_during_a_move_leave_the_stream_working(cluster, nc):
    async with new_log(replicas=1).connect(cluster.url) as log:
        store = await fill(log)
        moving, keys = asyncio.create_task(move(nc, STREAM, cluster)), count()
        while not moving.done():
            await conflict_under_keys(log, store, f"key {next(keys)}")
            assert not any(map(critical_errors, cluster.servers))
        await moving
        await log.publish("order.raw.2", b"", expect=None)
        assert len([record async for record in log.replay()]) == 3
    await assert_healthy(cluster)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["a stale write", "a probe"])
async def test_nothing_slips_past_the_servers_checks_at_the_instant_of_a_scale_up(
    cluster, nc, kind
):
    """The server then stores the plain messages in its queue unchecked, so this keeps it full."""

    async def conflict():
        while not scaling.done():
            with pytest.raises((Conflict, Unavailable, OutcomeUnknown)):
                if kind == "a probe":
                    key = generated_key(uuid4().hex[:24], "order.raw.1")  # which has no marker
                    await log.publish("order.raw.1", b"late", expect=NEW, key=key)
                else:
                    await log.publish("order.raw.1", b"late", expect=Guard("order.raw.1", 1))
            ended.append(kind)

    async def scale_up_under_load():
        await until(lambda: len(ended) > 80)
        await change(nc, STREAM, num_replicas=3)

    async def hold_up_the_queue():
        """A single replica takes milliseconds over a batch, also one that it refuses."""
        refused = {"Nats-Batch-Sequence": "1", "Nats-Batch-Commit": "1", "Nats-Rollup": "none"}
        while not scaling.done():
            headers = refused | {"Nats-Batch-Id": uuid4().hex}
            with suppress(TimeoutError, NoRespondersError):
                await nc.request("order.raw.0", b"", 1, headers=headers)

    async with new_log(replicas=1).connect(cluster.url) as log:
        for _ in range(2):
            await log.publish("order.raw.1", b"", expect=None)
    for _ in range(4):
        async with new_log(timeout=10).connect(cluster.url) as log:
            ended = []
            scaling = asyncio.ensure_future(scale_up_under_load())
            load = [work() for work in (hold_up_the_queue, conflict) for _ in range(40)]
            await asyncio.gather(scaling, *load)
            assert len([record async for record in log.replay()]) == 2
        await settled(nc, STREAM)
        await change(nc, STREAM, num_replicas=1)


async def test_on_a_clusters_single_replica_every_write_is_a_batch_and_keys_still_work(
    natsoc_cluster, natsoc_stream
):
    async with new_log(natsoc_stream, replicas=1).connect(natsoc_cluster.url) as log:
        store = await fill(log)
        await conflict_under_keys(log, store, "second")
        for guard in (None, NEW, Guard("order.raw.1", 2)):
            assert (await log.publish("order.raw.1", b"", expect=guard, key="first")).sequence == 2
        assert (await store.append("a", [Paid(cents=1)], expect=ANY, key="first")).duplicate
        many = [log.publish(f"order.raw.{n}", b"", expect=None) for n in range(2, 52)]
        positions = await asyncio.gather(*many)
        records = [record async for record in log.replay()]
    assert {r.subject: r.position for r in records[2:]} == {
        f"order.raw.{n}": position for n, position in enumerate(positions, 2)
    }
    assert 2 < len({record.stored_headers["Nats-Batch-Id"] for record in records}) < 52


async def test_at_the_end_of_a_move_only_single_messages_are_sent(cluster, nc, monkeypatch):
    """As the stream leaves its Raft group, the server can drop the first part of a batch. In about
    one run of thirty it also drops a write, and goes on refusing that write's message id."""

    def note_send(self, batch, expires):
        if self._look.stream.can_tear_batches:
            sizes.append(len(batch.frames))
        return send(self, batch, expires)

    async def pay_until_moved(id, *amounts):
        while not moving.done():
            paid.append(sum(amounts))
            await shop.orders.execute(id, pay(*amounts))

    monkeypatch.setattr(look, "TRUST_SECONDS", 0.2)
    async with new_log(replicas=1).connect(cluster.url) as log:
        shop, sizes, paid, send = Shop(log), [], [], Sequencer._new_write
        await begin_change(nc, STREAM, placement={"tags": [await other_node(nc, STREAM, cluster)]})
        await until(lambda: sees_the_move(log))
        monkeypatch.setattr(Sequencer, "_new_write", note_send)
        moving = asyncio.ensure_future(settled(nc, STREAM))
        work = [pay_until_moved(id, *[1] * size) for id in "ab" for size in (1, 1, 3)]
        await asyncio.gather(moving, *work)
        totals = [(await shop.orders.load(id)).state.cents for id in "ab"]
    assert set(sizes) <= {1} and sum(totals) == sum(paid) and 3 in paid


async def sees_the_move(log):
    await log.head()
    return log._connected().stream.can_tear_batches


async def test_a_key_is_recognised_after_a_scale_down(cluster, nc):
    async with new_log(replicas=3).connect(cluster.url) as log:
        store = await fill(log)
        newer = await log.publish("order.raw.1", b"second", expect=Guard("order.raw.1", 2))
        await log.publish("order.raw.1", b"third", expect=Guard("order.raw.1", newer.sequence))
        await change(nc, STREAM, num_replicas=1)
        stale = Guard("order.raw.1", newer.sequence)
        assert (await log.publish("order.raw.1", b"", expect=stale, key="first")).sequence == 2
        assert (await store.append("a", [Paid(cents=1)], expect=7, key="first")).duplicate
        assert (await store.append("a", [Paid(cents=1)], expect=ANY, key="first")).duplicate


async def transact(log, guard, size=2, data=b"", key=None):
    async with log.transaction(key=key) as tx:
        tx.expect(guard)
        for _ in range(size):
            tx.publish("order.raw.1", data)


@pytest.mark.parametrize("rollups", [False, True], ids=["plain", "with rollups"])
@pytest.mark.filterwarnings("ignore:.*allow_rollup_hdrs")
async def test_no_write_that_a_cluster_refuses_harms_it(cluster, nc, rollups):
    """The log has not seen the edits, so it is the server that has to refuse."""
    config = {"allow_rollup_hdrs": rollups}
    async with new_log(replicas=3, config=config).connect(cluster.url) as log:
        store = await fill(log)
        await conflict_under_keys(log, store, "second")
        for guard in (NEW, Guard("order.raw.>", 99), Guard.stream(1), Guard.stream(2**62)):
            for key in (None, "k"):
                with pytest.raises(Conflict):
                    await log.publish("order.raw.1", b"", expect=guard, key=key)
                with pytest.raises(Conflict):
                    await transact(log, guard, key=key)
        holds = Guard("order.raw.1", 2)
        for limit in ({"max_msg_size": 1000}, {"max_msg_size": -1, "max_bytes": 5000}):
            await change(nc, STREAM, **limit)
            await conflict_under_keys(log, store, "third")
            with pytest.raises(Rejected):
                await log.publish("order.raw.1", b"x" * 6000, expect=holds, key="k")
            with pytest.raises(Rejected):
                await transact(log, holds, data=b"x" * 6000)
        await change(nc, STREAM, max_bytes=-1, allow_atomic=False)
        with pytest.raises(NatsocError, match="allow_atomic"):
            await transact(log, holds)
        await log.publish("order.raw.1", b"", expect=holds)
        assert len([record async for record in log.replay()]) == 3
    await assert_healthy(cluster)


async def test_a_copy_does_not_pass_on_the_header_that_stops_a_cluster(cluster, nc, server):
    """On one node another writer can use it, and it is stored with the message."""
    async with client(server.url) as single:
        settings = {"name": "OLD", "subjects": ["order.>"], "allow_direct": True}
        await api(single, "STREAM.CREATE.OLD", settings)
        await single.request("order.raw.1", b"1", headers={"Nats-Msg-Id": "one"})
        await single.request("order.raw.1", b"2", headers={"Nats-Expected-Last-Msg-Id": "one"})
    async with Log("OLD", read_only=True).connect(server.url) as old:
        async with new_log(replicas=3).connect(cluster.url) as log:
            await routed(nc, "order.raw.0")
            await log.ingest(old.replay(after=1))
            (copy,) = [record async for record in log.replay()]
    assert copy.data == b"2" and "Nats-Expected-Last-Msg-Id" not in copy.stored_headers
    await assert_healthy(cluster)
