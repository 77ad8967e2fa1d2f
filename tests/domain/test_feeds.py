"""Following a store's events."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from natsoc import ANY, DecodeError, InvalidInput, Log, Message, Unavailable
from natsoc._log.read import hub
from tests.domain.support import deposits, on_one_node_and_three, store_on
from tests.support import soon, until


async def take(feed, count):
    return [(await soon(anext(feed))).data.cents for _ in range(count)]


async def consumers(site):
    return (await site.api("STREAM.INFO"))["state"]["consumer_count"]


async def until_consumers(site, count):
    async def check():
        return await consumers(site) == count

    await until(check)


@on_one_node_and_three
async def test_a_feed_gives_history_and_then_new_events_of_one_aggregate_or_all(store):
    first = await store.append("a.*", deposits(1), expect=0, key="k", metadata={"by": "me"})
    await store.append("b", deposits(2), expect=0)
    async with store.follow("a.*") as one, store.follow(after=first.position) as every:
        event = await anext(one)
        assert (event.aggregate_id, event.version, event.metadata) == ("a.*", 1, {"by": "me"})
        reading = asyncio.gather(take(one, 2), take(every, 4))
        await store.append("b", deposits(3), expect=ANY)
        await store.log.publish("other.x", b"", expect=None)
        await store.append("a.*", deposits(4, 5), expect=ANY)
        assert await reading == [[4, 5], [2, 3, 4, 5]]


@on_one_node_and_three
async def test_feeds_that_open_during_writes_share_one_consumer_and_miss_nothing(
    site, store, lasting_consumers
):
    writer = await site.store()

    async def write():
        for cents in range(30):
            await asyncio.gather(*(writer.append(id, deposits(cents), expect=ANY) for id in "abc"))

    async with AsyncExitStack() as stack:
        writing = asyncio.create_task(write())
        readers = []
        for id in "abc" * 20:
            feed = await stack.enter_async_context(store.follow(id))
            readers.append(asyncio.create_task(take(feed, 30)))
            await store.log.head()
        await writing
        assert await asyncio.gather(*readers) == [list(range(30))] * 60
        await until_consumers(site, 1)
    await until_consumers(site, 0)
    assert not [task for task in asyncio.all_tasks() if task.get_name() == "natsoc feeds"]


async def test_a_slow_feed_holds_up_no_other_keeps_little_and_loses_nothing(store):
    count = 3000
    data = b'{"cents": %d, "padding": "' + b"x" * 1000 + b'"}'
    await store.append("a", deposits(-1), expect=0)
    async with store.follow("a") as slow, store.follow("a") as quick:
        assert await take(slow, 1) == [-1]
        waiting = asyncio.create_task(take(slow, 1))
        reading = asyncio.create_task(take(quick, count + 1))
        await store.log.ingest(Message("account.a.Deposited", data % n) for n in range(count))
        assert await reading == list(range(-1, count))
        assert len(slow._feed._tail._buffer or ()) * 1000 < hub.BUFFER_BYTES
        assert await waiting + await take(slow, count - 1) == list(range(count))


async def test_feeds_outlast_a_cut_connection(site, proxy):
    store = store_on(await site.log(proxy.url))
    writer = await site.store()
    async with store.follow("a") as feed:
        pulling = proxy.wait_for_request(b"MSG.NEXT")
        reading = asyncio.create_task(take(feed, 2))
        await pulling
        proxy.cut()
        await writer.append("a", deposits(1, 2), expect=0)
        assert await reading == [1, 2]


async def test_caught_up_waits_for_the_loop_and_closing_ends_it(store):
    await store.append("a", deposits(1, 2), expect=0)
    seen = []

    async def read():
        async for event in feed:
            seen.append(event.data.cents)

    async with store.follow("a") as feed:
        reading = asyncio.create_task(read())
        await soon(feed.caught_up())
        assert seen == [1, 2]
    await soon(reading)


async def test_an_ignored_event_is_passed_over_and_an_unreadable_one_is_an_error(site):
    store = await site.store(ignore=["Viewed"])
    await site.foreign("account.a.Viewed", b"")
    await site.foreign("account.a.Deposited", b"{")
    await site.foreign_deposit("a", 5)
    async with store.follow("a") as feed:
        with pytest.raises(DecodeError):
            await anext(feed)
        event = await anext(feed)
    assert (event.data.cents, event.version) == (5, None)


async def test_a_feed_ends_with_an_error_when_its_log_is_closed(site, log):
    async with Log(site.stream).connect(site.urls[0]) as other:
        feed = await store_on(other).follow("a").__aenter__()
        reading = asyncio.create_task(anext(feed))
        await until_consumers(site, 1)
    with pytest.raises(Unavailable):
        await soon(reading)
    await feed.__aexit__()


@pytest.mark.parametrize("arguments", [{"id": ""}, {"id": 1.5}, {"after": -1}, {"after": "1"}])
async def test_bad_arguments_are_refused_at_once(store, arguments):
    with pytest.raises(InvalidInput):
        store.follow(**arguments)


@pytest.mark.parametrize("version", [0, 1, 3, 4, 5, 7])
async def test_a_feed_starts_after_a_version_also_one_that_is_yet_to_come(site, store, version):
    await store.append("b", deposits(*[0] * 20), expect=0)
    await store.append("a", deposits(1, 2, 3), expect=0)
    await site.foreign_deposit("a", 4)
    await store.append("a", deposits(5), expect=4)
    async with store.follow("a", after_version=version) as feed:
        await store.append("a", deposits(6, 7, 8), expect=5)
        assert await take(feed, 8 - version) == list(range(version + 1, 9))


async def test_a_feed_of_a_new_aggregate_starts_after_a_version(store):
    async with store.follow("a", after_version=2) as feed:
        await store.append("a", deposits(1, 2, 3), expect=0)
        assert await take(feed, 1) == [3]


@pytest.mark.parametrize(
    ("id", "start", "cure"),
    [
        ("a", {"after": 3}, "write after_version=3"),
        (None, {"after_version": 3}, "needs an aggregate's id"),
        ("a", {"after": 0, "after_version": 3}, "cannot go with after"),
        ("a", {"after_version": -1}, "after_version"),
        ("a", {"after_version": "3"}, "after_version"),
    ],
)
async def test_a_start_that_could_mean_two_things_is_refused(store, id, start, cure):
    with pytest.raises(InvalidInput, match=cure):
        store.follow(id, **start)


async def test_a_feed_of_one_aggregate_finds_its_history_by_links(site, proxy, store):
    for n in range(60):
        await store.append("a", deposits(n), expect=n)
        await store.append("b", deposits(-1), expect=n)
    watched = store_on(await site.log(proxy.url))
    await watched.read("none")  # which also reads the store's first event, once and for all
    scanned = proxy.wait_for_request("next_by_subj")
    positions = [None, *[record.position async for record in store.log.replay()]]
    for after, first in (0, 0), (1, 1), (44, 22), (45, 23), (118, 59):
        async with watched.follow("a", after=positions[after]) as feed:
            assert await take(feed, 60 - first) == list(range(first, 60))
        async with watched.follow("a", after_version=first) as feed:
            assert await take(feed, 60 - first) == list(range(first, 60))
    assert not scanned.done()


async def test_many_feeds_that_open_at_once_ask_no_more_than_reads(site, proxy, store):
    await asyncio.gather(*(store.append(id, deposits(id, id), expect=0) for id in range(100)))
    watched = store_on(await site.log(proxy.url))
    async with AsyncExitStack() as stack:
        feeds = [await stack.enter_async_context(watched.follow(id)) for id in range(100)]
        with proxy.record() as requests:
            taken = await asyncio.gather(*(take(feed, 2) for feed in feeds))
    assert taken == [[id, id] for id in range(100)] and len(requests) < 2.5 * 100


@pytest.mark.parametrize("damage", ["deleted", "foreign"])
async def test_a_feed_of_one_aggregate_does_without_links(site, store, damage):
    for n in range(3):
        await store.append("a", deposits(n), expect=n)
    if damage == "deleted":
        await site.delete(2)
        expected = [0, 2]
    else:
        await site.foreign_deposit("a", 3)
        expected = [0, 1, 2, 3]
    async with store.follow("a") as feed:
        assert await take(feed, len(expected)) == expected
