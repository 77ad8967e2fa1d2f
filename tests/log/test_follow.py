import asyncio

import pytest

from natsoc import HistoryLost, InvalidInput, Message, Unavailable
from tests.log.support import commit, everywhere, moved, on, once, one_and_three, put, read, take
from tests.support import cancel, eventually, soon, until

PULL = "CONSUMER.MSG.NEXT"


async def next_sequences(feed, count):
    return [record.sequence for record in await take(feed, count)]


async def waiting(proxy, feed, count=1):
    """Start reading, and return once the feed is through its history and asks for more."""
    pulled = proxy.wait_for_request(PULL)
    task = asyncio.create_task(next_sequences(feed, count))
    await soon(pulled)
    return task


@everywhere
async def test_a_feed_gives_history_and_then_new_messages(log, proxy, far):
    first, *_ = await put(log, "order.1", "order.2", "stock.7", "order.3")
    async with far.follow("order.>", after=first) as feed:
        reading = await waiting(proxy, feed, 5)
        await put(log, "stock.7", "order.4")
        await commit(log, "order.5", "stock.7", "order.6")
        assert await reading == [2, 4, 6, 7, 9]


@everywhere
async def test_a_feed_that_starts_under_a_busy_writer_has_no_gap_or_repeat(site, log):
    async def source():
        for n in range(1200):
            yield Message(f"order.{n % 2}", b"x" * 300)
            if n % 40 == 0:
                await asyncio.sleep(0.002)

    writing = asyncio.create_task((await site.log(site.urls[1])).ingest(source()))
    async with log.follow() as whole, log.follow("order.1") as half:
        results = await asyncio.gather(next_sequences(whole, 1200), next_sequences(half, 600))
    await writing
    assert results == [list(range(1, 1201)), list(range(2, 1201, 2))]


@everywhere
@pytest.mark.parametrize("lose", ["connection", "consumer"])
async def test_nothing_at_or_below_after_arrives_when_the_start_goes_wrong(
    site, log, proxy, far, lose
):
    await put(log, "order.1", "order.2", "order.3")
    async with far.follow(after=3) as feed:
        reading = await waiting(proxy, feed, 2)
        if lose == "connection":
            proxy.cut()
        else:
            (name,) = await site.consumers(1)
            await site.api(f"CONSUMER.DELETE.{site.stream}.{name}")
        await put(log, "order.4", "order.5")
        assert await reading == [4, 5]


async def test_a_feed_after_a_sequence_yet_to_come_skips_up_to_it(log, proxy, far):
    async with far.follow(after=2) as feed:
        reading = await waiting(proxy, feed)
        await put(log, "order.1", "order.2", "order.3")
        assert await reading == [3]


@everywhere
async def test_a_feed_survives_links_that_drop_in_mid_flow(log, proxy, far):
    async with far.follow() as feed:
        reading = await waiting(proxy, feed, 40)
        for n in range(40):
            await put(log, f"order.{n}")
            if n % 8 == 3:
                proxy.cut()
        assert await reading == list(range(1, 41))


@pytest.mark.parametrize(
    ("site", "lost"), [("hook", 1), ("public", 2), ("three", 2), ("hook", 3)], indirect=["site"]
)
async def test_a_delivery_that_is_lost_is_made_up_for(log, proxy, far, lost):
    async with far.follow() as feed:
        dropped = proxy.drop_reply(f"order.{lost} ")
        for first in range(1, 30, 3):  # until the consumer, not a scan, has brought them
            reading = await waiting(proxy, feed, 3)
            await put(log, "order.1", "order.2", "order.3")
            assert await reading == [first, first + 1, first + 2]
            if dropped.done():
                break
    assert dropped.done()


@once
async def test_a_feed_outlasts_an_outage_longer_than_the_timeout(site, log, proxy, caplog):
    hasty = await site.hasty_log(proxy.url, timeout=0.3)
    async with hasty.follow() as feed:
        reading = await waiting(proxy, feed)
        proxy.refuse()
        await put(log, "order.1")
        await until(lambda: "still following" in caplog.text)
        proxy.resume()
        assert await reading == [1]


@on("three")
async def test_a_feed_survives_leader_changes(site, log):
    async with (await site.log(site.urls[2])).follow("order.>") as feed:
        reading = asyncio.create_task(next_sequences(feed, 9))
        await put(log, "order.1", "order.2", "order.3")
        for _ in range(2):
            await site.cluster.step_down(site.stream)
            await commit(log, "order.1", "order.2", "order.3")
        assert await reading == list(range(1, 10))


async def test_live_messages_of_any_size_arrive(log, proxy, far):
    sizes = [0, 1_000_000, 1, 300_000, 300_000, 0]
    async with far.follow() as feed:
        pulled = proxy.wait_for_request(PULL)
        reading = asyncio.create_task(take(feed, len(sizes)))
        await soon(pulled)
        for size in sizes:
            await log.publish("order.1", b"x" * size, expect=None)
        assert [len(record.data) for record in await reading] == sizes


@once
async def test_a_feed_works_on_a_stream_that_admits_no_more_consumers(site, caplog):
    log = await site.log(config={"max_consumers": 1})
    await site.api(f"CONSUMER.CREATE.{site.stream}", {"stream_name": site.stream, "config": {}})
    async with log.follow() as feed:
        reading = asyncio.create_task(next_sequences(feed, 1))
        await until(lambda: "polling" in caplog.text)
        await put(log, "order.1")
        assert await reading == [1]


async def test_a_cancelled_step_loses_no_record(log):
    seen = []

    async def step():
        seen.append((await anext(feed)).sequence)

    async with log.follow() as feed:
        for steps in range(40):
            task = asyncio.create_task(step())
            writing = asyncio.create_task(put(log, "order.1"))
            for _ in range(steps):
                await asyncio.sleep(0)
            if not task.done():
                await cancel(task)
            await writing
        seen += await next_sequences(feed, 40 - len(seen))
    assert seen == list(range(1, 41))


@everywhere
async def test_caught_up_returns_once_the_loop_has_finished_with_all_that_is_stored(log):
    handled = []

    async def handle():
        async for record in feed:
            await asyncio.sleep(0.005)
            handled.append(record.sequence)

    async with log.follow("order.>") as feed:
        await soon(feed.caught_up())
        await put(log, "order.1", "order.2", "stock.7")
        handling = asyncio.create_task(handle())
        await soon(feed.caught_up())
        assert handled == [1, 2]
        await put(log, "order.3")
        await soon(feed.caught_up())
        assert handled == [1, 2, 4]
    await soon(handling)


@once
async def test_caught_up_never_waits_for_what_cannot_happen(log):
    await put(log, "order.1", "order.2")
    async with log.follow() as feed:
        await anext(feed)
        with pytest.raises(InvalidInput, match="task that reads"):
            await soon(feed.caught_up())
        waiter = asyncio.create_task(feed.caught_up())
        await log.head()
    with pytest.raises(Unavailable, match="closed"):
        await soon(waiter)


@once
async def test_a_feed_used_out_of_turn_says_so(proxy, far):
    feed = far.follow()
    with pytest.raises(InvalidInput, match="async with"):
        await anext(feed)
    async with feed:
        reading = await waiting(proxy, feed)
        with pytest.raises(InvalidInput, match="two tasks"):
            await anext(feed)
        await cancel(reading)
    assert await read(feed) == []
    with pytest.raises(InvalidInput, match="once"):
        await feed.__aenter__()


async def test_a_feed_ends_with_an_error_when_its_connection_is_closed(site, proxy):
    nc = await site.client(proxy.url)
    async with (await site.log(nc)).follow() as feed:
        reading = await waiting(proxy, feed)
        await nc.close()
        with pytest.raises(Unavailable, match="closed"):
            await reading


@one_and_three
async def test_a_feed_does_not_go_on_in_a_stream_that_was_created_anew(site, log):
    await put(log, "order.1", "order.2")
    async with log.follow() as feed:
        await take(feed, 2)
        await site.api(f"STREAM.DELETE.{site.stream}")
        await put(await site.log(), "order.1", "order.2", "order.3")
        with pytest.raises(HistoryLost, match=site.stream):
            await take(feed, 1)


@once
async def test_a_feed_after_a_position_beyond_the_head_reports_lost_history(log):
    (first,) = await put(log, "order.1")
    async with log.follow(after=moved(first, 5)) as feed:
        with pytest.raises(HistoryLost):
            await take(feed, 1)


@once
async def test_a_feed_starts_after_a_position_that_has_been_purged(site, log):
    (first,) = await put(log, "order.1")
    await site.api(f"STREAM.PURGE.{site.stream}")
    await put(log, "order.2")
    async with log.follow(after=first) as feed:
        assert await next_sequences(feed, 1) == [2]


@one_and_three
@pytest.mark.usefixtures("lasting_consumers")
async def test_a_feed_deletes_its_consumer_before_its_connection_closes(site, proxy):
    async with site.new_log().connect(proxy.url) as log, log.follow() as feed:
        reading = await waiting(proxy, feed)
        await site.consumers(1)
        await cancel(reading)
    await site.consumers(0)


@pytest.mark.usefixtures("lasting_consumers")
@pytest.mark.parametrize(
    ("site", "rounds"), [("hook", 100), ("public", 12), ("three", 12)], indirect=["site"]
)
async def test_replays_and_feeds_leave_nothing_behind_however_they_end(site, proxy, rounds):
    nc = await site.client(proxy.url)
    log = await site.log(nc)
    await log.ingest(Message("order.1", b"") for _ in range(1100))
    await site.consumers(0)  # The site's first request starts a task, which is not natsoc's.
    before = asyncio.all_tasks(), len(nc._subs)

    async def use(n):
        ending = n % 4
        if ending == 0:
            await read(log.replay(after=1090))
        else:
            await anext(log.replay(after=1090 if n > 2 else 0))
        async with log.follow(after=1099) as feed:
            await anext(feed)
            if ending == 0:
                return
            reading = await waiting(proxy, feed)
            if ending == 1:
                await cancel(reading)
                raise ZeroDivisionError
            readers.append(reading)
            if ending == 2:
                asyncio.current_task().cancel()
                await asyncio.Event().wait()

    readers, endings = [], []
    for n in range(rounds):
        endings += await asyncio.gather(use(n), return_exceptions=True)
    await asyncio.gather(*readers, return_exceptions=True)
    kinds = [type(None), ZeroDivisionError, asyncio.CancelledError, type(None)]
    assert [type(ending) for ending in endings] == kinds * (rounds // 4)
    await site.consumers(0)

    async def settled():
        assert asyncio.all_tasks() - before[0] == set()
        assert len(nc._subs) == before[1]

    await eventually(settled)
