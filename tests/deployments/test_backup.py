"""Backup and restore through the server's snapshot API."""

import asyncio
from typing import Annotated

import pytest

from natsoc import (
    Behind,
    Event,
    EventStore,
    Guard,
    HistoryLost,
    KvCheckpoint,
    Log,
    Position,
    Unavailable,
    atomically,
)
from natsoc.privacy import Erased, Keyring, Personal
from natsoc.testing import Server
from tests.deployments.support import (
    SNAPSHOT_EVERY,
    STREAM,
    Shop,
    back_up,
    edit_stream,
    new_log,
    pay,
    repair,
    restore,
    roll_back,
    use_everything,
    use_snapshots,
)
from tests.support import PATIENCE, api, client, running

CHECKPOINTS = f"KV_natsoc-checkpoints-{STREAM}"
KEYS = f"KV_natsoc-keys-{STREAM}"
SNAPSHOTS = f"KV_natsoc-snapshots-{STREAM}"


async def test_a_restore_elsewhere_keeps_history_tokens_keys_snapshots_and_checkpoints(nc):
    async with new_log().connect(nc) as log:
        await use_everything(log)
        history, token = [record async for record in log.replay()], str(await log.head())
    backups = [await back_up(nc, stream) for stream in (CHECKPOINTS, SNAPSHOTS, STREAM)]

    async with Server() as elsewhere, client(elsewhere.url) as other:
        for backup in backups:
            await restore(other, backup)
        async with new_log().connect(other) as log:
            shop = Shop(log)
            assert [r async for r in log.replay(at_least=Position.parse(token))] == history
            assert (await atomically(log, lambda u: u.load(shop.orders, "a"), key="move")).duplicate
            cents, folded = await shop.load_cold("long")
            assert cents == SNAPSHOT_EVERY + 2 and folded <= 2
            view, seen = shop.view(checkpoint=KvCheckpoint())
            async with running(view):
                await view.wait((await shop.orders.execute("a", pay(1))).position)
            assert seen == [("a", 4, 1)]


@pytest.mark.parametrize("replicas", [1, 3])
async def test_a_backup_under_writes_is_whole_or_is_refused_until_repaired(
    replicas, natsoc_stream, request
):
    """The server does not wait for the end of a batch: about one of these backups in 20 is torn."""
    url = request.getfixturevalue("natsoc_url" if replicas == 1 else "natsoc_cluster")
    log, backups = new_log(natsoc_stream, replicas=replicas), []
    shop = Shop(log)
    async with client(getattr(url, "url", url)) as nc:
        async with log.connect(nc):
            await shop.orders.execute("a", pay(*[1] * 50))
            for _ in range(3):
                write = shop.orders.execute("a", pay(*[1] * 50))
                backups.append((await asyncio.gather(write, back_up(nc, natsoc_stream)))[1])
        for acknowledged, backup in enumerate(backups, 1):
            await roll_back(nc, backup)
            await repair(nc, natsoc_stream)
            async with log.connect(nc):
                loaded = await shop.orders.load("a")
                assert loaded.state.cents == loaded.version
                assert loaded.version in (50 * acknowledged, 50 * acknowledged + 50)


async def test_a_stream_that_ends_inside_a_commit_is_refused_until_repaired(nc):
    async def move(unit):
        await unit.execute(shop.orders, "a", pay(-5))
        await unit.execute(shop.orders, "b", pay(5))

    log = new_log()
    shop = Shop(log)
    async with log.connect(nc):
        await shop.orders.execute("a", pay(9))
        await atomically(log, move, key="move")
    # What a torn backup restores, made without a race: all but the last message.
    messages = [await nc.jetstream().get_msg(STREAM, sequence) for sequence in (1, 2, 3)]
    config = (await api(nc, f"STREAM.INFO.{STREAM}"))["config"]
    await api(nc, f"STREAM.DELETE.{STREAM}")
    await api(nc, f"STREAM.CREATE.{STREAM}", config)
    for message in messages:
        kept = {k: v for k, v in message.headers.items() if k.startswith("Natsoc-")}
        await nc.request(message.subject, message.data or b"", PATIENCE, headers=kept)

    with pytest.raises(HistoryLost, match="first part of the commit"):
        async with log.connect(nc):
            pass
    await edit_stream(nc, STREAM, subjects=["retired"])
    async with Log(STREAM, read_only=True).connect(nc) as old, new_log("NEW").connect(nc) as new:
        await new.ingest(old.replay(until=1))
        assert (await Shop(new).orders.load("a")).state.cents == 9
    await api(nc, "STREAM.DELETE.NEW")
    await edit_stream(nc, STREAM, subjects=config["subjects"])

    assert await repair(nc, STREAM) == [2, 3]
    async with log.connect(nc):
        assert (await shop.orders.load("a")).state.cents == 9
        done = await atomically(log, move, key="move")
        assert not done.duplicate
        view, seen = shop.view()
        async with running(view):
            await view.wait(done.position)
        assert seen == [("a", 1, 9), ("a", 2, -5), ("b", 1, 5)]


async def test_a_snapshot_of_the_lost_history_is_ignored(nc):
    async with new_log().connect(nc) as log:
        shop = Shop(log)
        await shop.orders.execute("other", pay(1))
        backup = await back_up(nc, STREAM)
        await use_snapshots(shop)
    await roll_back(nc, backup)
    async with new_log().connect(nc) as log:
        shop = Shop(log)
        for count in range(SNAPSHOT_EVERY + 4):
            assert await shop.load_cold("long") == (100 * count, count)
            await shop.orders.execute("long", pay(100))


@pytest.mark.parametrize("overtaken", [False, True], ids=["ahead", "overtaken by new events"])
async def test_a_checkpoint_of_the_lost_history_stops_its_projection_until_a_reset(nc, overtaken):
    async with new_log().connect(nc) as log:
        shop = Shop(log)
        await shop.orders.execute("a", pay(1))
        backup = await back_up(nc, STREAM)
        view, seen = shop.view(checkpoint=KvCheckpoint())
        async with running(view):
            await view.wait((await shop.orders.execute("a", pay(2))).position)
    await roll_back(nc, backup)
    async with log.connect(nc):
        done = await shop.orders.execute("a", pay(*[30, 40] * overtaken))
        async with asyncio.timeout(PATIENCE):
            with pytest.raises(HistoryLost, match="restored"):
                await view.run()
        with pytest.raises(Behind):
            await view.wait(done.position, timeout=0.2)
        await view.reset()
        async with running(view):
            await view.wait(done.position)
        assert [cents for *_, cents in seen] == [1, *[30, 40] * overtaken]


async def test_a_token_of_the_lost_history_is_waited_for_and_later_names_another_write(nc):
    async with new_log().connect(nc) as log:
        await log.publish("order.1", b"kept", expect=None)
        backup = await back_up(nc, STREAM)
        lost = await log.publish("order.1", b"lost", expect=None)
    await roll_back(nc, backup)
    async with new_log(timeout=1).connect(nc) as log:
        with pytest.raises(Unavailable, match="restored"):
            await anext(log.replay(at_least=lost))
    async with new_log().connect(nc) as log:
        assert await log.publish("order.1", b"new", expect=Guard("order.1", 1)) == lost


async def test_feeds_and_projections_that_run_through_a_restore_end_with_history_lost(nc):
    async with new_log().connect(nc) as log:
        shop = Shop(log)
        await shop.orders.execute("a", pay(1))
        backup = await back_up(nc, STREAM)
        done = await shop.orders.execute("a", pay(2))
        view, seen = shop.view()
        async with running(view) as run, log.follow() as feed, asyncio.timeout(2 * PATIENCE):
            await view.wait(done.position)
            assert [(await anext(feed)).sequence for _ in range(2)] == [1, 2]
            await roll_back(nc, backup)
            async with new_log().connect(nc) as other:
                await Shop(other).orders.execute("a", pay(30, 40))
            with pytest.raises(HistoryLost):
                await anext(feed)
            with pytest.raises(HistoryLost):
                await run
        assert seen == [("a", 1, 1), ("a", 2, 2)]


class Named(Event):
    name: Annotated[str, Personal("")]
    padding: str = ""


def people(log):
    layout, keyring = "order.people.{id}.{type}", Keyring(log, [bytes(32)])
    return EventStore(log, "person", Named | Erased, layout=layout, keyring=keyring)


async def restore_as_the_page_says(nc, backup):
    """Returns whether the restored stream has all that the backup should have."""
    about, chunks = backup
    config = about["config"] | {"max_msg_size": -1}
    await restore(nc, (about | {"config": config}, chunks))
    state = (await api(nc, f"STREAM.INFO.{config['name']}"))["state"]
    return all(state[figure] >= about["state"][figure] for figure in ("messages", "last_seq"))


async def test_the_pages_steps_lose_nothing_under_writes_and_after_max_msg_size_was_lowered(nc):
    async def register(first, count):
        for start in range(first, first + count, 50):
            ids = range(start, start + 50)
            await asyncio.gather(*(store.append(n, [Named(name=f"{n}")], expect=0) for n in ids))

    async with new_log().connect(nc) as log:
        store = people(log)
        await store.append("large", [Named(name="large", padding="x" * 9000)], expect=0)
        await register(0, 1000)
        await edit_stream(nc, STREAM, max_msg_size=4096)
        writing = asyncio.ensure_future(register(1000, 1000))
        backups = [await back_up(nc, stream) for stream in (STREAM, KEYS)]
        await writing

    async with Server() as elsewhere, client(elsewhere.url) as other:
        assert [await restore_as_the_page_says(other, backup) for backup in backups] == [True] * 2
        async with new_log().connect(other) as log:
            store = people(log)
            ids = [id async for id in store.ids()]
            assert {"large", *map(str, range(1000))} <= set(ids)
            histories = await asyncio.gather(*map(store.read, ids))
            assert [history.events[0].data.name for history in histories] == ids


async def test_the_pages_check_tells_whether_a_bucket_that_was_being_rewritten_is_whole(nc):
    """2.15 leaves out an entry that is rewritten before its turn, and reports no error."""

    async def write_all(order):
        for n in order:
            await nc.publish(f"$KV.b.{n}", b"x" * 200)
            if n % 500 == 0:
                await nc.request(f"$KV.b.{n}", b"x" * 200, PATIENCE)

    config = {"name": "KV_b", "subjects": ["$KV.b.>"], "max_msgs_per_subject": 1}
    await api(nc, "STREAM.CREATE.KV_b", config)
    await write_all(range(1, 20_001))
    backup, _ = await asyncio.gather(back_up(nc, "KV_b"), write_all(range(20_000, 10_000, -1)))
    async with Server() as elsewhere, client(elsewhere.url) as other:
        passes = await restore_as_the_page_says(other, backup)
        keys = (await api(other, "STREAM.INFO.KV_b"))["state"]["num_subjects"]
    assert passes == (keys == 20_000)
