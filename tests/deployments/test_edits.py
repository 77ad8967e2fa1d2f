"""When a log looks at its stream, and what it makes of settings that are edited under it."""

import asyncio

import pytest

from natsoc import ANY, Behind, Guard, InvalidInput, KvCheckpoint, Message, Unsupported, atomically
from tests.changes import change
from tests.deployments.support import STREAM, Paid, Shop, edit_stream, new_log, pay
from tests.support import PATIENCE, api, client, running, soon, until

LOOK = f"$JS.API.STREAM.INFO.{STREAM}"
WRITE = "order.paid.a.Paid"


@pytest.fixture
async def shop(proxy):
    """Order `a` is in its cache."""
    async with new_log().connect(proxy.url) as log:
        shop = Shop(log)
        await shop.orders.execute("a", pay(1))
        yield shop


async def test_an_idle_log_sends_nothing_and_looks_just_before_its_next_write(proxy, monkeypatch):
    monkeypatch.undo()  # Here the look ages by the real clock.
    async with new_log().connect(proxy.url) as log:
        shop = Shop(log)
        await shop.orders.execute("a", pay(1))
        await anext(shop.store.ids())  # which waits for a new look, so that none is under way
        with proxy.record() as sent:
            await asyncio.sleep(2.5)
            assert sent == []
            await shop.orders.execute("a", pay(1))
        assert sent[:2] == [LOOK, WRITE]


async def test_an_idle_log_looks_in_the_round_trip_of_its_next_read(shop, proxy, pass_time):
    pass_time()
    proxy.stall(requests=False)
    with proxy.record() as sent:
        loading = asyncio.ensure_future(shop.orders.load("a"))
        await until(lambda: len(sent) == 2)
        proxy.resume()
        assert (await loading).version == 1
    assert sorted(sent) == [LOOK, f"$JS.API.STREAM.MSG.GET.{STREAM}"]


async def test_a_busy_log_renews_its_look_while_its_commands_go_on(shop, proxy, pass_time):
    pass_time(0.6)
    unanswered = proxy.drop_request(LOOK, count=10**6)
    with proxy.record() as sent:
        for _ in range(5):
            await shop.orders.execute("a", pay(1))
    assert [subject for subject in sent if subject != LOOK] == [WRITE] * 5 and LOOK in sent
    unanswered.cancel()


async def transact(log, *subjects, key=None):
    async with log.transaction(key=key) as tx:
        tx.expect(Guard("order.raw.none", 0))
        for subject in subjects:
            tx.publish(subject, b"")


async def follow(feed):
    async with feed:
        await anext(feed)


async def enter(feed):
    async with feed:
        pass


CALLS = {
    "publish": lambda shop: shop.log.publish("order.raw.1", b"", expect=None),
    "transaction": lambda shop: transact(shop.log, "order.raw.1", "order.raw.2"),
    "empty transaction": lambda shop: transact(shop.log),
    "ingest": lambda shop: shop.log.ingest([Message("order.raw.1", b"")]),
    "head": lambda shop: shop.log.head(),
    "guard": lambda shop: shop.log.guard("order.>"),
    "replay": lambda shop: anext(shop.log.replay()),
    "follow": lambda shop: follow(shop.log.follow()),
    "append": lambda shop: shop.store.append("a", [Paid(cents=1)], expect=ANY),
    "read": lambda shop: shop.store.read("a"),
    "ids": lambda shop: anext(shop.store.ids()),
    "feed": lambda shop: follow(shop.store.follow("a")),
    "load": lambda shop: shop.orders.load("a"),
    "command": lambda shop: shop.orders.execute("a", pay(1)),
    "no-op": lambda shop: shop.orders.execute("a", pay()),
    "unit": lambda shop: atomically(shop.log, lambda unit: unit.execute(shop.orders, "a", pay(1))),
}


@pytest.mark.parametrize(
    ("unfit", "cured"),
    [({"allow_atomic": False}, {"allow_atomic": True}), ({"max_age": 10**15}, {"max_age": 0})],
    ids=["allow_atomic", "max_age"],
)
async def test_every_new_call_is_refused_while_the_settings_are_unfit(
    place, pass_time, unfit, cured
):
    url, options = place
    async with client(url) as nc, new_log(**options).connect(url) as log:
        shop = Shop(log)
        await shop.orders.execute("a", pay(1))
        for name, call in CALLS.items():
            before = await log.head()
            await change(nc, log.stream, **unfit)
            pass_time()
            with pytest.raises(Unsupported, match=f"has {next(iter(unfit))}.*nats stream edit"):
                await soon(call(shop))
            await change(nc, log.stream, **cured)
            assert await log.head() == before, name
            await soon(call(shop))


async def test_a_write_that_was_sent_is_settled_although_the_settings_have_become_unfit(
    shop, proxy, nc, pass_time
):
    proxy.stall(requests=False)
    writing = asyncio.ensure_future(shop.orders.execute("a", pay(2, 3)))

    async def is_stored():
        return (await api(nc, f"STREAM.INFO.{STREAM}"))["state"]["last_seq"] == 3

    await until(is_stored)
    await edit_stream(nc, STREAM, allow_atomic=False)
    pass_time()
    proxy.cut()
    proxy.resume()
    assert (await writing).state.cents == 6
    with pytest.raises(Unsupported):
        await shop.orders.load("a")


async def test_running_feeds_and_projections_go_on_while_the_settings_are_unfit(
    shop, proxy, nc, pass_time
):
    view, seen = shop.view(checkpoint=KvCheckpoint())
    async with running(view) as run, shop.store.follow("a") as feed:
        await view.caught_up(PATIENCE)
        await anext(feed)
        await edit_stream(nc, STREAM, allow_atomic=False)
        pass_time()
        proxy.cut()
        await nc.request(WRITE, b'{"cents":5}')
        assert (await soon(anext(feed))).data.cents == 5
        await until(lambda: seen[-1][2] == 5)
        assert not run.done()


async def test_what_an_edit_adds_is_used_by_the_next_call(server, nc, pass_time):
    config = {"name": STREAM, "subjects": ["order.raw.>"], "allow_atomic": True}
    await api(nc, f"STREAM.CREATE.{STREAM}", config | {"allow_direct": True})
    async with new_log(subjects=None).connect(server.url) as log:
        shop, subjects = Shop(log), ["order.raw.>"]
        for subject, call in [
            ("stock.>", lambda: log.publish("stock.1", b"", expect=None)),
            ("order.paid.a.*", lambda: shop.orders.load("a")),
            ("order.paid.b.*", lambda: shop.orders.execute("b", pay(1))),
            ("cell.>", lambda: log.guard("cell.1")),
            ("pair.>", lambda: transact(log, "pair.1")),
            ("order.paid.c.*", lambda: enter(shop.store.follow("c"))),
            (f"_natsoc.{STREAM}.>", lambda: atomically(log, lambda _: asyncio.sleep(0), key="k")),
        ]:
            with pytest.raises((ValueError, Unsupported)):
                await call()
            subjects.append(subject)
            await edit_stream(nc, STREAM, subjects=subjects)
            pass_time()
            await call()


@pytest.mark.parametrize("call", ["publish", "transaction", "guarded"])
async def test_a_subject_that_an_edit_gives_to_another_stream_is_refused(
    server, nc, pass_time, call
):
    async with new_log(subjects=["order.>", "stock.>"]).connect(nc):
        pass
    async with new_log(subjects=None).connect(server.url) as log:
        await edit_stream(nc, STREAM, subjects=["order.>"])
        await api(nc, "STREAM.CREATE.STOCK", {"name": "STOCK", "subjects": ["stock.>"]})
        with pytest.raises(InvalidInput, match="outside stream"):
            if call == "transaction":
                async with log.transaction() as tx:
                    tx.publish("stock.1", b"")
                    pass_time()
            pass_time()
            subject = "order.1" if call == "guarded" else "stock.1"
            await log.publish(
                subject, b"", expect=Guard("stock.1", 0) if call == "guarded" else None
            )
    for stream in (STREAM, "STOCK"):
        assert (await api(nc, f"STREAM.INFO.{stream}"))["state"]["messages"] == 0


async def test_a_wait_that_the_stream_does_not_confirm_is_behind(shop, proxy, pass_time):
    view, _ = shop.view()
    async with running(view):
        position = await shop.log.head()
        await view.wait(position)
        pass_time()
        proxy.stall()
        for timeout in (0, 0.05):
            with pytest.raises(Behind, match="does not confirm"):
                await asyncio.wait_for(view.wait(position, timeout), PATIENCE / 2)
        proxy.resume()


async def test_tokens_stay_the_same_when_an_edit_drops_the_metadata(shop, nc, pass_time):
    before = await shop.log.head()
    await edit_stream(nc, STREAM, metadata={})
    pass_time()
    assert str(await shop.log.head()) == str(before)
