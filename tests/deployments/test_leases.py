"""A leader that is cut off goes on answering for some seconds, after another has taken over."""

import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from time import monotonic
from typing import NamedTuple

import pytest

from natsoc import Guard, KvCheckpoint, OutcomeUnknown, Unavailable, atomically
from natsoc.testing import Cluster, FaultProxy
from tests.changes import begin_change, settled
from tests.deployments.support import STREAM, Paid, Shop, new_log, pay
from tests.support import (
    PATIENCE,
    api,
    client,
    eventually,
    hold_routes,
    routes_of,
    running,
    soon,
    until,
)

pytestmark = pytest.mark.long

BUCKET = f"KV_natsoc-checkpoints-{STREAM}"


@pytest.fixture(autouse=True)
def steady_traffic():
    """Looks age as they do for users."""


@pytest.fixture
async def cluster():
    async with Cluster(partitionable=True) as cluster:
        yield cluster


class Sides(NamedTuple):
    leader: object
    near: Shop
    """On the leader's node."""
    far: Shop


@pytest.fixture
async def sides(cluster):
    async with AsyncExitStack() as stack:
        async with new_log().connect(cluster.url) as log:
            await Shop(log).orders.execute("a", pay(1))
        leader = await cluster.leader(STREAM)
        other = next(server for server in cluster.servers if server is not leader)

        async def connect(url, timeout):
            return Shop(await stack.enter_async_context(new_log(timeout=timeout).connect(url)))

        near = await eventually(lambda: connect(leader.url, 2), Unavailable)
        await eventually(lambda: near.orders.load("a"), Unavailable)
        yield Sides(leader, near, await connect(other.url, 2 * PATIENCE))


def refuse(order):
    raise ValueError(order.cents)


async def assert_no_answer(shop):
    """Each of these would have an answer on the history without the deposit."""

    async def check_guard():
        async with shop.log.transaction() as tx:
            tx.expect(Guard(shop.store.filter("a"), 1))

    outcomes = await asyncio.gather(
        shop.orders.load("a"),
        shop.store.read("a"),
        shop.store.append("a", [Paid(cents=1)], expect=2),
        shop.orders.execute("a", refuse),
        shop.orders.execute("a", pay()),
        shop.log.head(),
        anext(shop.log.replay(since=datetime(2020, 1, 1, tzinfo=UTC))),
        anext(shop.store.ids()),
        check_guard(),
        return_exceptions=True,
    )
    assert all(isinstance(outcome, Unavailable) for outcome in outcomes), outcomes


async def assert_deposit_after_healing(cluster, shop):
    async def has_deposit():
        assert (await shop.orders.load("a")).state.cents == 101

    cluster.heal()
    await cluster.leader(STREAM)
    await eventually(has_deposit, Unavailable)


@pytest.mark.parametrize("frozen", [False, True], ids=["cut off", "idle and frozen too"])
async def test_no_answer_comes_from_a_leader_whose_successor_has_stored_a_write(
    cluster, sides, frozen
):
    if frozen:
        sides.leader.pause()
    hold_routes(cluster, sides.leader)
    await cluster.leader(STREAM)
    await sides.far.orders.execute("a", pay(100))
    if frozen:
        sides.leader.resume()
        # A heartbeat's answer can have been waiting for it, and counts as new for two seconds.
        await until(lambda: shows_no_majority(sides.leader))
    await assert_no_answer(sides.near)
    await assert_deposit_after_healing(cluster, sides.near)


async def shows_no_majority(server):
    async with client(server.url) as nc:
        peers = (await api(nc, f"STREAM.INFO.{STREAM}"))["cluster"]["replicas"]
    return not any(0 < peer["active"] < 2 * 10**9 for peer in peers)


async def test_a_leader_that_was_silent_is_not_believed_for_the_replies_that_it_finds_waiting(
    cluster, sides
):
    """It is frozen with a write in flight, whose replies then reach its sockets."""
    routes = routes_of(cluster, sides.leader)
    for relay, inwards in routes:
        relay.stalled.add(inwards)
    async with client(sides.leader.url) as nc:
        await nc.publish("order.raw.1", b"")
        await until(lambda: holds_a_raft_reply(routes))
    sides.leader.pause()
    for relay, _ in routes:
        relay.resume()
    hold_routes(cluster, sides.leader)
    with pytest.raises(Unavailable):
        await sides.near.log.head()
    await cluster.leader(STREAM)
    await sides.far.orders.execute("a", pay(100))
    sides.leader.resume()
    await assert_no_answer(sides.near)
    await assert_deposit_after_healing(cluster, sides.near)


async def transact(log, key):
    async with log.transaction(key=key) as tx:
        tx.expect(Guard("order.raw.2", 99))
        tx.publish("order.raw.2", b"")


@pytest.mark.parametrize("was_busy", [False, True], ids=["idle", "busy"])
async def test_a_deposed_leader_refuses_no_repeat_of_what_its_successor_has_stored(
    cluster, sides, was_busy
):
    """The near log never meets its silence, and so believes its reads."""
    routes = routes_of(cluster, sides.leader)
    if was_busy:
        for relay, inwards in routes:
            relay.stalled.add(inwards)
        async with client(sides.leader.url) as nc:
            await nc.publish("order.raw.1", b"")
            await until(lambda: holds_a_raft_reply(routes))
    sides.leader.pause()
    for relay, _ in routes:
        relay.resume()
    hold_routes(cluster, sides.leader)
    await cluster.leader(STREAM)
    far, near = sides.far, sides.near
    await far.orders.execute("a", pay(100), key="execute")
    await far.store.append("a", [Paid(cents=0)], expect=2, key="append")
    await far.log.publish("order.raw.2", b"", expect=None, key="publish")
    await atomically(far.log, lambda unit: unit.execute(far.orders, "b", pay(1)), key="unit")
    sides.leader.resume()

    outcomes = await asyncio.gather(
        near.orders.execute("a", refuse, key="execute"),
        near.orders.execute("a", pay(), key="execute"),
        near.orders.execute("a", pay(100), expect=7, key="execute"),
        near.store.append("a", [Paid(cents=0)], expect=2, key="append"),
        atomically(near.log, lambda unit: unit.execute(near.orders, "b", refuse), key="unit"),
        near.log.publish("order.raw.2", b"", expect=Guard("order.raw.2", 99), key="publish"),
        transact(near.log, key="unit"),
        return_exceptions=True,
    )
    assert all(isinstance(each, Unavailable | OutcomeUnknown) for each in outcomes), outcomes
    await assert_deposit_after_healing(cluster, near)
    repeat = await eventually(lambda: near.orders.execute("a", refuse, key="execute"), Unavailable)
    assert repeat.duplicate


def holds_a_raft_reply(routes):
    links = [link for relay, _ in routes for link in relay._links]
    return any(b"$NRG.R." in end._held for link in links for end in (link._client, link._target))


@pytest.mark.parametrize("proof", ["a stored write", "a majority a second later"])
async def test_a_leader_that_was_silent_is_believed_again_once_it_gives_proof(cluster, proof):
    async with FaultProxy(cluster.url) as proxy, new_log().connect(proxy.url) as log:
        look = log._connected()._look
        await log.publish("order.raw.1", b"", expect=None)
        lost = proxy.drop_request("STREAM.INFO", count=2)
        reading = asyncio.ensure_future(anext(Shop(log).store.ids(), None))
        await soon(lost)
        await until(lambda: look._doubt)
        doubted = look._doubt.since
        if proof == "a stored write":
            await log.publish("order.raw.1", b"", expect=None)
            assert not look._doubt
        await reading
        assert proof == "a stored write" or monotonic() >= doubted + 1


async def test_no_checkpoint_is_read_from_a_buckets_deposed_leader(cluster):
    async with new_log().connect(cluster.url) as log:
        view, _ = Shop(log).view(checkpoint=KvCheckpoint())
        async with running(view):
            await view.caught_up(PATIENCE)
    leader = await cluster.leader(BUCKET)
    other = next(server for server in cluster.servers if server is not leader)
    async with AsyncExitStack() as stack:
        near = await eventually(
            lambda: stack.enter_async_context(new_log(timeout=2).connect(leader.url)), Unavailable
        )
        far = await stack.enter_async_context(new_log(timeout=2 * PATIENCE).connect(other.url))
        stale, _ = Shop(near).view(checkpoint=KvCheckpoint())
        await eventually(stale.parked, Unavailable)
        hold_routes(cluster, leader)
        await cluster.leader(BUCKET)
        session = far._connected()
        await session.bucket("checkpoints", None).put("new", b"1", session.deadline())

        bucket, deadline = near._connected().bucket("checkpoints", None), near._connected().deadline
        reads = (
            bucket.get("new", deadline()),
            bucket.has("new", deadline()),
            bucket.keys(deadline()),
        )
        outcomes = await asyncio.gather(stale.parked(), *reads, return_exceptions=True)
        assert all(isinstance(outcome, Unavailable) for outcome in outcomes), outcomes


async def test_a_buckets_leader_is_doubted_after_an_unanswered_write(cluster):
    async with FaultProxy(cluster.url) as proxy:
        log = new_log(timeout=3)
        async with log.connect(proxy.url):
            session = log._connected()
            bucket = session.bucket("checkpoints", None)
            await eventually(lambda: bucket.put("a", b"1", session.deadline()), Unavailable)
            await eventually(lambda: bucket.describe_at_quorum(session.deadline()), Unavailable)
            proxy.stall()
            for _ in range(3):
                with pytest.raises(Unavailable):
                    await bucket.put("a", b"2", session.deadline())
            resumed = monotonic()
            proxy.resume()
            await eventually(lambda: bucket.get("a", session.deadline()), Unavailable)
            assert monotonic() >= resumed + 1


async def test_a_scale_up_stops_no_read_while_the_new_replicas_are_being_added(cluster):
    async with client(cluster.url) as nc, new_log(replicas=1).connect(cluster.url) as log:
        shop = Shop(log)
        await shop.orders.execute("a", pay(1))
        await begin_change(nc, STREAM, num_replicas=3)
        scaling = asyncio.ensure_future(settled(nc, STREAM))
        session, while_pending = log._connected(), 0
        while not scaling.done():
            stream = await session.look_again(session.deadline())
            while_pending += any(
                p.get("pending") for p in stream._info["cluster"].get("replicas", ())
            )
            assert (await shop.orders.load("a")).version == 1
        await scaling
    assert while_pending
