"""Domains behind leaf nodes, mirrors, and `republish`."""

import asyncio

import pytest

from natsoc import Conflict, Guard, InvalidInput, KvCheckpoint, Log, Unavailable, Unsupported
from tests.deployments.support import STREAM, Shop, new_log, pay, reaches, use_everything
from tests.support import PATIENCE, api, client, running, until


async def streams(url):
    async with client(url) as nc:
        return set((await api(nc, "STREAM.NAMES"))["streams"] or ())


async def mirror(nc, name="COPY", *, answers_for_origin=False, **origin):
    config = {"name": name, "mirror": {"name": STREAM, **origin}, "allow_direct": True}
    await api(nc, f"STREAM.CREATE.{name}", config | {"mirror_direct": answers_for_origin})


async def interleave(shop, rounds=10):
    for _ in range(rounds):
        for id in "ab":
            done = await shop.orders.execute(id, pay(1, 2))
    return done.position.sequence


async def check_reads(shop, rounds=10):
    for _ in range(6):
        assert len([record async for record in shop.log.replay()]) == 4 * rounds
        for id in "ab":
            assert len([r async for r in shop.log.replay(shop.store.filter(id))]) == 2 * rounds
            assert (await shop.repository().load(id)).state.cents == 3 * rounds
    view, seen = shop.view()
    async with running(view):
        await view.caught_up()
    assert len(seen) == 4 * rounds


@pytest.mark.usefixtures("no_fallback")
async def test_everything_works_in_a_domain_behind_a_leaf_node(hub, leaf):
    async with new_log(domain="hub").connect(leaf.url) as log:
        await use_everything(log)
    assert await streams(leaf.url) == set()
    assert await streams(hub.url) == {
        STREAM,
        f"KV_natsoc-snapshots-{STREAM}",
        f"KV_natsoc-checkpoints-{STREAM}",
        f"KV_natsoc-timers-{STREAM}",
        f"KV_natsoc-keys-{STREAM}",
    }


@pytest.mark.usefixtures("no_fallback")
async def test_everything_works_when_the_domain_is_the_servers_own(hub):
    async with new_log(domain="hub").connect(hub.url) as log:
        await use_everything(log)


async def test_a_wrong_domain_is_named_as_a_possible_cause(hub):
    with pytest.raises(Unavailable, match=r"(?s)\$JS\.bub\.API.*domain"):
        async with new_log(domain="bub", timeout=1).connect(hub.url):
            pass


async def test_a_write_through_a_leaf_node_waits_for_its_hub_to_return(hub, leaf):
    async with new_log(domain="hub").connect(leaf.url) as log:
        shop = Shop(log)
        view, seen = shop.view(checkpoint=KvCheckpoint())
        async with running(view):
            await view.wait((await shop.orders.execute("a", pay(1))).position)
            await hub.kill()
            done, _ = await asyncio.gather(shop.orders.execute("a", pay(2, 3)), hub.restart())
            await view.wait(done.position)
        assert [event.data.cents for event in (await shop.store.read("a")).events] == [1, 2, 3]
        assert seen[-2:] == [("a", 2, 2), ("a", 3, 3)]


async def test_a_mirror_serves_reads_and_projections_and_takes_no_writes(nc):
    async with new_log().connect(nc) as log:
        shop = await use_everything(log)
        await mirror(nc)
        await reaches(nc, "COPY", (await log.head()).sequence)
        async with Log("COPY", read_only=True, timeout=PATIENCE).connect(nc) as copied:
            copy = Shop(copied)
            assert [(r.sequence, r.subject, r.data) async for r in copied.replay()] == [
                (r.sequence, r.subject, r.data) async for r in log.replay()
            ]
            for id in [id async for id in shop.store.ids()]:
                assert (await copy.snapshotted.load(id)).state == (await shop.orders.load(id)).state
            view, seen = copy.view(checkpoint=KvCheckpoint())
            async with running(view):
                done = await shop.orders.execute("late", pay(1, 2))

                async def has_arrived():
                    return seen[-2:] == [("late", 1, 1), ("late", 2, 2)]

                await until(has_arrived)
                with pytest.raises(InvalidInput, match="not of stream COPY"):
                    await view.wait(done.position)
            with pytest.raises(Unsupported, match="read_only"):
                await copy.orders.execute("a", pay(1))
            with pytest.raises(Unsupported, match="read_only"):
                await copied.publish("order.raw.9", b"", expect=None)
        assert await log.head() == done.position


async def test_a_mirror_needs_read_only(nc):
    async with new_log().connect(nc):
        await mirror(nc)
    with pytest.raises(Unsupported, match="read_only=True"):
        async with Log("COPY").connect(nc):
            pass


async def test_a_mirror_of_the_same_name_in_another_domain_honours_its_origins_tokens(hub, leaf):
    async with new_log(domain="hub").connect(hub.url) as log, client(leaf.url) as edge:
        shop = Shop(log)
        await mirror(edge, STREAM, external={"api": "$JS.hub.API"})
        async with Log(STREAM, read_only=True, timeout=PATIENCE).connect(edge) as copied:
            copy = Shop(copied)
            view, seen = copy.view()
            async with running(view):
                for version in range(1, 21):
                    done = await shop.orders.execute("a", pay(1))
                    assert (await copy.orders.load("a", at_least=done.position)).version == version
                    await view.wait(done.position)
                    assert len(seen) == version


async def test_a_filtered_mirror_that_answers_direct_gets_hides_nothing(nc):
    async with new_log().connect(nc) as log:
        shop = Shop(log)
        await mirror(nc, answers_for_origin=True, filter_subject=shop.store.filter("b"))
        await reaches(nc, "COPY", await interleave(shop))

        async def mirror_answers():
            reply = await nc.request(f"$JS.API.DIRECT.GET.{STREAM}", b'{"seq":3}', PATIENCE)
            return reply.headers["Nats-Stream"] == "COPY"

        await until(mirror_answers)
        await check_reads(shop)


async def test_a_filtered_mirror_of_the_same_name_on_a_leaf_node_hides_nothing(hub, leaf):
    async with client(leaf.url) as edge, new_log(domain="hub").connect(edge) as log:
        shop = Shop(log)
        origin = {"external": {"api": "$JS.hub.API"}, "filter_subject": shop.store.filter("b")}
        await mirror(edge, STREAM, answers_for_origin=True, **origin)
        await reaches(edge, STREAM, await interleave(shop))
        await check_reads(shop)


async def test_a_filtered_mirror_serves_its_own_aggregates(nc):
    async with new_log().connect(nc) as log:
        shop = Shop(log)
        await mirror(nc, filter_subject=shop.store.filter("b"))
        await reaches(nc, "COPY", await interleave(shop))
    async with Log("COPY", read_only=True, timeout=PATIENCE).connect(nc) as copied:
        copy = Shop(copied)
        assert (await copy.orders.load("b")).state.cents == 30
        assert (await copy.orders.load("a")).version == 0
        view, seen = copy.view(allow_gaps=True)
        async with running(view):
            await view.caught_up()
        assert [(id, version) for id, version, _ in seen] == [("b", n) for n in range(1, 21)]


@pytest.mark.usefixtures("no_fallback")
async def test_republish_shows_plain_subscribers_only_what_was_stored(nc):
    subscription = await nc.subscribe("stored.>")
    config = {"republish": {"src": "order.>", "dest": "stored.order.>"}}
    async with new_log(config=config).connect(nc) as log:
        await use_everything(log)
        with pytest.raises(Conflict):
            async with log.transaction() as tx:
                tx.expect(Guard("order.raw.1.>", 0))
                tx.publish("order.raw.1.refused", b"")
                tx.publish("order.raw.1.refused", b"")
        await log.publish("order.raw.last", b"", expect=None)
        async for record in log.replay():
            message = await subscription.next_msg(PATIENCE)
            assert (message.subject, message.data) == (f"stored.{record.subject}", record.data)
            assert message.headers["Nats-Sequence"] == str(record.sequence)
