"""A stream that is deleted and made anew under a live process, and reaches the same sequences."""

import asyncio

import pytest

from natsoc import Guard, HistoryLost, NatsocError
from natsoc._wire import look
from natsoc.testing import FaultProxy
from tests.deployments.support import STREAM, Shop, back_up, edit_stream, new_log, pay, restore
from tests.support import api, client, routed, soon, until

ADOPTED = {"subjects": ["order.>"], "allow_atomic": True, "allow_direct": True}
ANEW = "deleted and created anew"


async def make_anew(nc, stream=STREAM, config=None, **options):
    """With order `a` at 1 cent, where the old stream had more at the same sequence."""
    await api(nc, f"STREAM.DELETE.{stream}")
    if config:
        await api(nc, f"STREAM.CREATE.{stream}", config | {"name": stream})
    async with new_log(stream, **options).connect(nc) as log:
        await routed(nc, "order.raw")
        await Shop(log).orders.execute("a", pay(1))


async def stored(nc, stream=STREAM):
    return (await api(nc, f"STREAM.INFO.{stream}"))["state"]["messages"]


async def reconnect(proxy, nc):
    reconnects = nc.stats["reconnects"]
    proxy.cut()
    await until(lambda: nc.stats["reconnects"] > reconnects and nc.is_connected)


async def test_it_is_noticed_by_a_busy_log_and_for_good(place, monkeypatch):
    monkeypatch.setattr(look, "TRUST_SECONDS", 0.1)
    url, options = place
    async with client(url) as nc, new_log(**options).connect(url) as log:
        shop = Shop(log)
        await shop.orders.execute("a", pay(100))
        await make_anew(nc, **options)

        async def is_noticed():
            (outcome,) = await asyncio.gather(log.head(), return_exceptions=True)
            return isinstance(outcome, HistoryLost)

        await until(is_noticed)
        for call in (
            shop.orders.execute("a", pay(-100)),
            shop.orders.load("a"),
            anext(shop.store.ids()),
            log.publish("order.raw", b"", expect=Guard.stream(1)),
        ):
            with pytest.raises(HistoryLost, match=ANEW):
                await call
        assert await stored(nc, log.stream) == 1
    async with log.connect(url):
        assert (await shop.orders.load("a")).state.cents == 1


async def test_a_write_waits_for_a_look_once_the_last_is_too_old(server, nc, monkeypatch):
    monkeypatch.setattr(look, "TRUST_SECONDS", 0)
    async with new_log().connect(server.url) as log:
        shop = Shop(log)
        await shop.orders.execute("a", pay(100))
        await make_anew(nc)
        with pytest.raises(HistoryLost, match=ANEW):
            await shop.orders.execute("a", pay(-100))


@pytest.mark.parametrize("seen_with_messages", [False, True])
@pytest.mark.parametrize(
    ("old", "new"), [(None, None), (None, ADOPTED), (ADOPTED, None), (ADOPTED, ADOPTED)]
)
async def test_it_is_noticed_at_a_reconnect(server, nc, old, new, seen_with_messages):
    if old:
        await api(nc, f"STREAM.CREATE.{STREAM}", old | {"name": STREAM})
    async with FaultProxy(server.url) as proxy, client(proxy.url) as far:
        async with new_log().connect(far) as log:
            shop = Shop(log)
            await shop.orders.execute("a", pay(100))
            if seen_with_messages:
                await reconnect(proxy, far)
                await log.head()
            await make_anew(nc, config=new)
            await reconnect(proxy, far)
            with pytest.raises(HistoryLost, match=ANEW):
                await shop.orders.execute("a", pay(-100))


async def test_a_copy_of_the_old_configuration_does_not_hide_it(server, nc, monkeypatch):
    monkeypatch.setattr(look, "TRUST_SECONDS", 0)
    async with new_log().connect(server.url) as log:
        shop = Shop(log)
        await shop.orders.execute("a", pay(100))
        await log.head()
        await make_anew(nc, config=(await api(nc, f"STREAM.INFO.{STREAM}"))["config"])
        with pytest.raises(HistoryLost, match=ANEW):
            await shop.orders.execute("a", pay(-100))


@pytest.mark.parametrize(
    ("adopted", "looks"), [(True, 1), (True, 2), (False, 2)], ids=["adopted", "twice", "copied"]
)
async def test_it_is_noticed_by_a_log_that_found_the_stream_empty_and_has_only_read(
    server, nc, monkeypatch, adopted, looks
):
    if adopted:
        await api(nc, f"STREAM.CREATE.{STREAM}", ADOPTED | {"name": STREAM})
    async with FaultProxy(server.url) as proxy, client(proxy.url) as far:
        async with new_log().connect(far) as log, new_log().connect(nc) as other:
            shop = Shop(log)
            await Shop(other).orders.execute("a", pay(100))
            assert (await shop.orders.load("a")).state.cents == 100
            if looks == 2:
                await reconnect(proxy, far)
                await log.head()
            await make_anew(nc, config=(await api(nc, f"STREAM.INFO.{STREAM}"))["config"])
            await reconnect(proxy, far)
            with pytest.raises(HistoryLost, match=ANEW):
                await shop.orders.execute("a", pay(-100))


@pytest.mark.parametrize("amounts", [(-100,), (-50, -50)], ids=["single", "batch"])
@pytest.mark.parametrize("sent", [False, True], ids=["made while away", "lost on the way"])
async def test_a_write_that_waits_for_the_link_is_not_sent_to_the_new_stream(
    server, nc, amounts, sent
):
    async with FaultProxy(server.url) as proxy, client(proxy.url, max_reconnect_attempts=-1) as far:
        async with new_log().connect(far) as log:
            shop = Shop(log)
            await shop.orders.execute("a", pay(100))
            lost = proxy.drop_request("Natsoc-Commit", count=10**6)
            if not sent:
                proxy.refuse()
                await until(lambda: not far.is_connected)
            seen = proxy.wait_for_request("Natsoc-Commit")
            writing = asyncio.ensure_future(shop.orders.execute("a", pay(*amounts)))
            if sent:
                await soon(seen)
                proxy.refuse()
            await make_anew(nc)
            lost.cancel()
            proxy.resume()
            with pytest.raises(HistoryLost, match=ANEW):
                await writing
    assert await stored(nc) == 1


async def test_an_edit_a_restart_a_purge_and_a_restore_are_not_taken_for_it(
    server, nc, monkeypatch
):
    monkeypatch.setattr(look, "TRUST_SECONDS", 0)

    async def edit_and_restart(**changes):
        await edit_stream(nc, STREAM, **changes)
        await server.restart()
        await until(lambda: nc.is_connected)

    async def back_up_and_restore():
        backup = await back_up(nc, STREAM)
        await api(nc, f"STREAM.DELETE.{STREAM}")
        await restore(nc, backup)

    async with new_log().connect(nc) as log:
        shop = Shop(log)
        for n, change in enumerate(
            [
                lambda: edit_and_restart(description="while it is empty"),
                lambda: edit_and_restart(metadata={}),
                back_up_and_restore,
                lambda: api(nc, f"STREAM.PURGE.{STREAM}"),
                lambda: edit_and_restart(description="after its first message has gone"),
            ],
            start=1,
        ):
            await change()
            assert (await shop.orders.execute(n, pay(1))).position.sequence == n


async def test_a_deleted_stream_is_reported_as_before(server, nc, monkeypatch):
    monkeypatch.setattr(look, "TRUST_SECONDS", 0)
    async with new_log().connect(server.url) as log:
        await api(nc, f"STREAM.DELETE.{STREAM}")
        with pytest.raises(NatsocError, match="stream not found"):
            await log.head()
