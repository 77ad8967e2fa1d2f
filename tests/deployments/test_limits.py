"""A stream, an account or a server that is full, and streams that forbid deleting."""

import asyncio
import re
from uuid import uuid4

import pytest

from natsoc import (
    Event,
    EventStore,
    Guard,
    HistoryLost,
    KvCheckpoint,
    Log,
    Message,
    NatsocError,
    Rejected,
    Repository,
    atomically,
)
from natsoc.testing import Server
from tests.deployments.support import (
    PAGE,
    STREAM,
    Shop,
    edit_stream,
    new_log,
    pay,
    repair,
    use_everything,
    use_follow,
)
from tests.support import PATIENCE, api, client, running

BLOCK = b"x" * 10_000
STORES = {
    "server": "jetstream { max_file_store: 200KB }",
    "account": """accounts { A: { jetstream: { max_file: 200KB }, users: [{user: a}] } }
        no_auth_user: a""",
}


@pytest.mark.parametrize("limit", [{"max_msgs": 40}, {"max_bytes": 16_000}], ids=str)
async def test_a_full_stream_refuses_whole_commits_and_still_serves_reads(place, limit):
    url, options = place
    async with client(url) as nc, new_log(**options, config=limit).connect(nc) as log:
        shop = Shop(log)
        first = await shop.orders.execute("first", pay(1, 1), key="first")
        outcomes = await asyncio.gather(
            *(shop.orders.execute(n, pay(1, 2, 3)) for n in range(40)), return_exceptions=True
        )
        refused = [n for n, outcome in enumerate(outcomes) if isinstance(outcome, Exception)]
        assert 0 < len(refused) < 40
        for n in refused:
            assert isinstance(outcomes[n], Rejected), outcomes[n]
            assert outcomes[n].code == 10077 and "maximum" in str(outcomes[n])
        for n in range(40):
            assert (await shop.repository().load(n)).version == (0 if n in refused else 3)
        view, seen = shop.view()
        async with running(view):
            await view.caught_up()
        assert len(seen) == 2 + 3 * (40 - len(refused))
        assert (
            await shop.orders.execute("first", pay(1, 1), key="first")
        ).position == first.position

        await edit_stream(nc, log.stream, max_msgs=-1, max_bytes=-1)
        for n in refused:
            assert (await shop.orders.execute(n, pay(1, 2, 3))).version == 3


@pytest.mark.parametrize("size", [1, 2])
async def test_a_refusal_by_a_full_stream_does_not_use_up_the_key(place, size):
    url, options = place
    async with client(url) as nc, new_log(**options, config={"max_msgs": 1}).connect(nc) as log:
        shop = Shop(log)
        await shop.orders.execute("a", pay(1))
        with pytest.raises(Rejected):
            await shop.orders.execute("a", pay(*[1] * size), key="again")
        await edit_stream(nc, log.stream, max_msgs=-1)
        done = await shop.orders.execute("a", pay(*[1] * size), key="again")
        assert not done.duplicate
        assert (await shop.repository().load("a")).version == 1 + size


@pytest.mark.parametrize("guarded", [True, False])
async def test_a_full_stream_still_recognises_the_key_of_a_stored_write(place, guarded):
    url, options = place
    async with new_log(**options, config={"max_msgs": 2}).connect(url) as log:
        guard = Guard("order.1.>", 0) if guarded else None
        first = await log.publish("order.1.placed", b"", expect=guard, key="k")
        assert await log.publish("order.1.placed", b"", expect=guard, key="k") == first


async def test_an_ingest_into_a_full_stream_says_how_much_it_stored(place):
    url, options = place
    async with new_log(**options, config={"max_msgs": 1500}).connect(url) as log:
        with pytest.raises(Rejected) as caught:
            await log.ingest(Message("order.raw", b"%d" % n) for n in range(3000))
        assert [int(r.data) async for r in log.replay()] == list(range(caught.value.stored))


async def fill(log, size):
    """How many messages were acknowledged, and the error that came then."""
    for acknowledged in range(0, 100, size):
        try:
            async with log.transaction() as tx:
                for _ in range(size):
                    tx.publish("order.raw", BLOCK)
        except NatsocError as error:
            return acknowledged, error
    pytest.fail("the store never filled")


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
async def test_a_full_store_refuses_a_single_message(store):
    async with Server(config=store) as server, new_log().connect(server.url) as log:
        acknowledged, error = await fill(log, 1)
        assert isinstance(error, Rejected) and "resource" in str(error)
        assert len([record async for record in log.replay()]) == acknowledged > 0


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
async def test_a_full_store_tears_a_commit_on_one_node_and_the_writer_is_told(store):
    async with Server(config=store) as server, client(server.url) as nc:
        await api(nc, "STREAM.CREATE.BALLAST", {"name": "BALLAST"})
        await nc.jetstream().publish("BALLAST", BLOCK * 8)
        async with new_log().connect(nc) as log:
            acknowledged, error = await fill(log, 8)
        assert isinstance(error, HistoryLost), error
        await api(nc, "STREAM.PURGE.BALLAST")  # which makes room for the repair's record
        assert 0 < len(await repair(nc, STREAM)) < 8
        async with log.connect(nc):
            assert len([record async for record in log.replay()]) == acknowledged > 0


async def test_no_load_or_projection_shows_a_unit_that_a_full_store_tore():
    async with Server(config=STORES["account"]) as server, new_log().connect(server.url) as log:
        shop = Shop(log)
        view, seen = shop.view()

        async def work(unit):
            for id in "abcdefgh":
                await unit.execute(shop.orders, id, pay(1), metadata={"pad": "x" * len(BLOCK)})

        async with running(view) as run:
            with pytest.raises(HistoryLost, match="only a first part"):
                for whole in range(100):  # noqa: B007
                    await atomically(log, work)
            with pytest.raises(HistoryLost, match="only a first part"):
                await asyncio.wait_for(run, PATIENCE)
        assert len(seen) == 8 * whole > 0
        with pytest.raises(HistoryLost, match="only a first part"):
            await shop.orders.load("a")


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
async def test_max_bytes_keeps_a_full_store_from_tearing_a_commit(store):
    async with Server(config=store) as server:
        async with new_log(config={"max_bytes": 190_000}).connect(server.url) as log:
            acknowledged, error = await fill(log, 8)
            assert isinstance(error, Rejected) and error.code == 10077
            assert len([record async for record in log.replay()]) == acknowledged > 0


async def test_feeds_poll_when_the_account_allows_no_more_consumers(caplog):
    async with Server(config=STORES["account"].replace("max_file: 200KB", "max_consumers: 1")) as s:
        async with client(s.url) as nc, new_log().connect(nc) as log:
            await nc.jetstream().add_consumer(STREAM, durable_name="other")
            await use_follow(Shop(log))
    assert "polling" in caplog.text


async def test_a_checkpoint_has_its_own_room_when_the_stream_is_full(nc):
    async with new_log(config={"max_msgs": 2}).connect(nc) as log:
        shop = Shop(log)
        done = await shop.orders.execute("a", pay(1, 2))
        view, _ = shop.view(checkpoint=KvCheckpoint())
        async with running(view):
            await view.wait(done.position)
            assert (await view.status()).position == done.position


@pytest.mark.usefixtures("no_fallback")
async def test_everything_works_with_the_hardened_settings_which_are_not_the_default(nc):
    hardened = {"deny_delete": True, "deny_purge": True}
    async with new_log("PLAIN", subjects=["plain"]).connect(nc):
        config = (await nc.jetstream().stream_info("PLAIN")).config
        assert not config.deny_delete and not config.deny_purge
    async with new_log(config=hardened | {"compression": "s2"}).connect(nc) as log:
        await use_everything(log)
    for setting in hardened:
        with pytest.raises(AssertionError, match="10052"):
            await edit_stream(nc, STREAM, **{setting: False})


async def test_an_event_takes_the_room_that_the_page_says(nc):
    class Paid(Event):
        note: str

    event = Paid(note="x" * 89)
    assert len(event.model_dump_json()) == 100
    rows = re.findall(r"^\| (\d) \| (yes|no) \| (\d+) \|$", PAGE.read_text(), re.MULTILINE)
    assert len(rows) == 4
    for events, keyed, stated in rows:
        stream = f"{STREAM}_{events}_{keyed}"
        async with new_log(stream).connect(nc) as log:
            orders = Repository(EventStore(log, "order", Paid), initial=int, evolve=lambda n, _: n)
            ids, commit = [uuid4() for _ in range(5)], [event] * int(events)
            for _ in range(20):
                key = uuid4() if keyed == "yes" else None
                await asyncio.gather(
                    *(orders.execute(id, lambda _, new=commit: new, key=key) for id in ids)
                )
        state = (await api(nc, f"STREAM.INFO.{stream}"))["state"]
        assert state["bytes"] / state["messages"] == pytest.approx(int(stated), abs=15)
        await api(nc, f"STREAM.DELETE.{stream}")


async def test_the_whole_commits_before_the_cut_of_a_chain_stand():
    async with Server(config=STORES["account"]) as server, client(server.url) as nc:
        async with new_log().connect(nc) as log:
            orders, metadata, results = Shop(log).orders, {"pad": "x" * (len(BLOCK) // 4)}, []
            while not any(isinstance(result, Exception) for result in results):
                calls = (orders.execute("a", pay(1, 1, 1), metadata=metadata) for _ in range(12))
                results += await asyncio.gather(*calls, return_exceptions=True)
            whole = [result for result in results if not isinstance(result, Exception)]
        async with Log(STREAM, read_only=True).connect(nc) as log:
            records = [record async for record in log.replay()]
        assert results[: len(whole)] == whole and len(records) // 3 == len(whole)
        assert [done.position for done in whole] == [r.position for r in records[2::3]]
        cut, *later = results[len(whole) :]
        assert isinstance(cut, HistoryLost if len(records) % 3 else Rejected)
        assert all(isinstance(error, HistoryLost | Rejected) for error in later)
