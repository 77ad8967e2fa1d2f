import asyncio
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from natsoc import (
    ANY,
    EXISTS,
    Conflict,
    InvalidInput,
    Log,
    OutcomeUnknown,
    Unavailable,
    Unsupported,
)
from tests.domain.support import (
    Deposited,
    Withdrawn,
    accounts_on,
    amounts,
    deposit,
    deposits,
    on_one_node_and_three,
    on_three_nodes,
    store_on,
    versions,
)
from tests.log.support import outlast_the_duplicate_window
from tests.support import eventually, until


@on_one_node_and_three
async def test_events_come_back_as_they_were_appended(store):
    events = [Deposited(cents=5), Withdrawn(cents=2)]
    appended = await store.append("a", events, expect=0, metadata={"by": "ann"})
    history = await store.read("a")

    assert (appended.version, appended.duplicate, history.version) == (2, False, 2)
    first, second = history.events
    assert [first.data, second.data] == events
    assert (first.store, first.aggregate_id, first.version) == ("account", "a", 1)
    assert (first.subject, second.subject) == ("account.a.Deposited", "account.a.Withdrawn")
    assert first.position < second.position == appended.position
    assert first.metadata == second.metadata == {"by": "ann"}
    assert first.event_id != second.event_id
    assert abs(first.time - datetime.now(UTC)) < timedelta(minutes=10)
    assert (await store.read("a")).events == history.events


async def test_an_unknown_aggregate_is_empty_at_version_0(store):
    await store.append("10", deposits(1), expect=0)
    history = await store.read("1")
    assert (history.events, history.version) == ([], 0)


async def test_a_version_counts_the_aggregates_own_events(store):
    for id, expect in [("a", 0), ("b", 0), ("a", 1), ("b", 1), ("a", 2)]:
        appended = await store.append(id, deposits(1), expect=expect)
    assert (appended.version, appended.position.sequence) == (3, 5)


@on_one_node_and_three
async def test_a_wrong_version_is_a_conflict_in_versions(site, store):
    await store.append("other", deposits(1, 1, 1), expect=0)
    await store.append("a", deposits(1, 2), expect=0)
    for expect in (0, 1, 3, 5):
        with pytest.raises(Conflict) as caught:
            await store.append("a", deposits(3), expect=expect)
        error = caught.value
        assert (error.filter, error.aggregate_id) == ("account.a.>", "a")
        assert (error.expected, error.actual) == (expect, 2)
    assert await site.count() == 5


async def test_exists_needs_an_event_and_any_does_not(store):
    with pytest.raises(Conflict, match="to exist") as caught:
        await store.append("a", deposits(1), expect=EXISTS)
    assert (caught.value.expected, caught.value.actual) == (None, 0)
    assert (await store.append("a", deposits(1), expect=ANY)).version == 1
    assert (await store.append("a", deposits(1), expect=EXISTS)).version == 2


async def test_appending_nothing_checks_the_version_and_stores_nothing(site, store):
    assert (await store.append("a", [], expect=0)).position is None
    first = await store.append("a", deposits(1), expect=0)
    assert await store.append("a", [], expect=1) == first
    with pytest.raises(Conflict):
        await store.append("a", [], expect=0)
    assert await site.count() == 1


async def test_every_append_carries_the_aggregates_filter(site, store):
    for expect in (0, 1, EXISTS, ANY):
        sequence = (await store.append("a", deposits(1), expect=expect)).position.sequence
        _, _, headers = await site.message(sequence)
        assert headers["Nats-Expected-Last-Subject-Sequence-Subject"] == store.filter("a")
        assert headers["Nats-Expected-Last-Subject-Sequence"] == str(sequence - 1)


@on_one_node_and_three
async def test_of_racing_appends_at_one_version_one_wins(site):
    stores = [store_on(await site.log(url)) for url in (site.urls * 3)[:3]]
    for version in range(0, 20, 2):
        appends = [store.append("a", deposits(1, 2), expect=version) for store in stores]
        outcomes = await asyncio.gather(*appends, return_exceptions=True)
        names = sorted(type(outcome).__name__ for outcome in outcomes)
        assert names == ["Appended", "WrongVersion", "WrongVersion"]
    assert versions(await stores[0].read("a")) == list(range(1, 21))


@on_one_node_and_three
async def test_racing_appends_at_any_version_are_all_stored_without_a_gap(site):
    stores = [store_on(await site.log(url)) for url in (site.urls * 3)[:3]]
    appends = [stores[n % 3].append("a", deposits(n), expect=ANY) for n in range(45)]
    appended = await asyncio.gather(*appends)
    history = await stores[0].read("a")
    assert versions(history) == list(range(1, 46))
    assert [amounts(history)[each.version - 1] for each in appended] == list(range(45))


async def test_an_append_at_any_version_that_always_loses_says_how_often(site, store):
    proxy = await site.proxy()
    loser = store_on(await site.log(proxy.url, timeout=3))
    proxy.stall(replies=False)
    held = proxy.wait_for_request()
    appending = asyncio.create_task(loser.append("a", deposits(1), expect=ANY))
    while not appending.done():
        await asyncio.wait([held, appending], return_when=asyncio.FIRST_COMPLETED)
        await site.foreign_deposit("a", 2)  # before each request of the loser's
        held = proxy.wait_for_request()
        proxy.resume()
        proxy.stall(replies=False)
    with pytest.raises(Unavailable, match=r"each of \d+ attempts.*raise the log's timeout"):
        await appending
    assert set(amounts(await store.read("a"))) == {2}


@on_three_nodes
async def test_an_append_is_always_seen_through_another_node(site):
    logs = [await site.log(url) for url in site.urls]
    repositories = [accounts_on(log, cache=n) for n, log in enumerate(logs)]
    for n in range(500):
        id = n % 25
        version = n // 25
        await repositories[n % 3].store.append(id, deposits(1), expect=version)
        loaded = await repositories[(n + 1) % 3].load(id)
        assert (loaded.version, loaded.state.balance) == (version + 1, version + 1)


@pytest.mark.parametrize("writer", ["natsoc", "foreign"])
async def test_a_read_can_start_and_stop_at_versions(site, store, writer):
    for n in range(1, 7, 2):
        if writer == "natsoc":
            await store.append("a", deposits(n, n + 1), expect=ANY)
        else:
            await site.foreign_deposit("a", n)
            await site.foreign_deposit("a", n + 1)
    for options, wanted, version in [
        ({"after": 3}, [4, 5, 6], 6),
        ({"after": 6}, [], 6),
        ({"after": 9}, [], 6),
        ({"until": 3}, [1, 2, 3], 3),
        ({"until": 0}, [], 0),
        ({"until": 9}, [1, 2, 3, 4, 5, 6], 6),
        ({"after": 1, "until": 3}, [2, 3], 3),
        ({"after": 4, "until": 2}, [], 2),
        ({"last": 2}, [5, 6], 6),
        ({"last": 0}, [], 6),
        ({"last": 9}, [1, 2, 3, 4, 5, 6], 6),
        ({"last": 2, "until": 3}, [2, 3], 3),
        ({"last": 4, "after": 4}, [5, 6], 6),
    ]:
        history = await store.read("a", **options)
        assert (amounts(history), versions(history), history.version) == (wanted, wanted, version)


async def test_a_read_until_a_time_never_splits_a_commit(store):
    await store.append("a", deposits(1), expect=0)
    await store.append("a", deposits(*range(2, 200)), expect=1)
    await store.append("a", deposits(200), expect=199)
    times = [recorded.time for recorded in (await store.read("a")).events]

    assert (await store.read("a", until=times[0] - timedelta(microseconds=1))).version == 0
    assert (await store.read("a", until=times[0])).version == 1
    assert (await store.read("a", until=times[1])).version == 199
    assert amounts(await store.read("a", until=times[1], last=2)) == [198, 199]
    assert amounts(await store.read("a", until=times[-1], after=198)) == [199, 200]


@on_one_node_and_three
async def test_a_read_waits_for_the_position_that_it_must_include(site, store):
    reader = await site.accounts()
    reached = (await store.append("b", deposits(1), expect=0)).position
    name, _, incarnation = str(reached).split("-")
    ahead = type(reached).parse(f"{name}-{2:016x}-{incarnation}")

    async with asyncio.TaskGroup() as tasks:
        read = tasks.create_task(reader.store.read("a", at_least=ahead))
        load = tasks.create_task(reader.load("a", at_least=ahead))
        await reader.load("a", at_least=reached)
        assert not read.done() and not load.done()
        await store.append("a", deposits(7), expect=0)
    assert (amounts(read.result()), load.result().state.balance) == ([7], 7)


async def test_metadata_comes_back_equal(store):
    metadata = {
        " odd\r\nkey: ": " Zoë \x00\x7f\u2028 ",
        "Nats-Expected-Last-Subject-Sequence": 9,
        "nested": {"list": [1, 2.5, None, True, 10**30], "empty": {}},
    }
    await store.append("a", deposits(1), expect=0, metadata=metadata)
    await store.append("a", deposits(1), expect=1)
    assert [recorded.metadata for recorded in (await store.read("a")).events] == [metadata, {}]


async def test_any_text_a_uuid_or_an_int_is_an_id(store):
    ids = ["a.b@c.org", "a", "*", ">", "Zoë 1", "%2A", "é" * 128, "\x00\r\n", uuid4(), 42, -1]
    for n, id in enumerate(ids):
        await store.append(id, deposits(n), expect=0)
        await store.append(id, [Withdrawn(cents=n)], expect=1)
    for n, id in enumerate(ids):
        history = await store.read(str(id))
        assert (amounts(history), history.events[0].aggregate_id) == ([n, n], str(id))
    assert sorted([id async for id in store.ids()]) == sorted(map(str, ids))


async def test_ids_lists_only_the_stores_own(log, store):
    assert [id async for id in store.ids()] == []
    await log.publish("other.b.Deposited", b"", expect=None)
    await store.append("a", deposits(1), expect=0)
    assert [id async for id in store.ids()] == ["a"]


@on_one_node_and_three
@pytest.mark.parametrize("events", [deposits(1), deposits(1, 2)], ids=["single", "batch"])
async def test_the_first_append_under_a_key_wins(site, store, events):
    for n, expect in enumerate([0, 1, ANY, EXISTS]):
        id = f"a{n}"
        await store.append(id, deposits(9) if expect != 0 else [], expect=0)
        first = await store.append(id, events, expect=expect, key="k")
        for later in ([], deposits(9)):
            await store.append(id, later, expect=ANY)
            stored = await site.count()
            for repeat in (events, [Withdrawn(cents=7)], deposits(7, 7, 7), []):
                again = await store.append(id, repeat, expect=expect, key="k")
                assert (again.version, again.position) == (first.version, first.position)
                assert again.duplicate and not first.duplicate
            assert await site.count() == stored


@on_one_node_and_three
async def test_one_key_on_two_aggregates_makes_two_writes(site, accounts):
    for id in "ab":
        assert not (await accounts.store.append(id, deposits(1), expect=ANY, key="k")).duplicate
    for id in "cd":
        assert not (await accounts.execute(id, deposit(1), key="k")).duplicate
    assert await site.count() == 4


@on_one_node_and_three
async def test_a_key_repeated_after_the_duplicate_window_makes_one_write(site):
    accounts = accounts_on(await site.log(config={"duplicate_window": 10**8}))
    appended = await accounts.store.append("a", deposits(1, 2), expect=0, key="k")
    executed = await accounts.execute("b", deposit(1), key="k")
    await outlast_the_duplicate_window(site, "other.clock")
    stored = await site.count()
    for each in (accounts, await site.accounts()):
        again = await each.store.append("a", deposits(1, 2), expect=0, key="k")
        assert (again.duplicate, again.version, again.position) == (True, 2, appended.position)
        again = await each.execute("b", deposit(1), key="k")
        assert (again.duplicate, again.position) == (True, executed.position)
    assert await site.count() == stored


async def test_a_refused_append_records_no_key(store):
    with pytest.raises(Conflict):
        await store.append("a", deposits(1), expect=3, key="k")
    assert not (await store.append("a", [], expect=0, key="k")).duplicate
    assert not (await store.append("a", deposits(1), expect=0, key="k")).duplicate


@on_one_node_and_three
async def test_an_append_whose_ack_is_lost_is_stored_once_and_is_no_conflict(site):
    proxy = await site.proxy()
    store = store_on(await site.log(proxy.url, timeout=4))

    # One at a time, since appends that share a batch have only one ack to lose.
    appends = [("a", deposits(1), 0), ("b", deposits(1, 2), 0), ("c", deposits(1), ANY)]
    for id, events, expect in appends:
        lost = proxy.drop_reply(f'{{"stream":"{site.stream}","seq":')
        appended = await store.append(id, events, expect=expect)
        assert lost.done() and not appended.duplicate
    assert await site.count() == 4


async def test_an_append_of_unknown_outcome_is_finished_by_its_key(site, store):
    await store.append("first", deposits(1), expect=0)
    proxy = await site.proxy()
    hasty = store_on(await site.log(proxy.url, timeout=1))
    await eventually(lambda: hasty.read("a"), Unavailable)  # The write need not check its guard.
    proxy.stall(requests=False)
    with pytest.raises(OutcomeUnknown) as caught:
        await hasty.append("a", deposits(1, 2), expect=0)
    proxy.resume()
    again = await store.append("a", deposits(1, 2), expect=0, key=caught.value.key)
    assert (again.version, again.duplicate, await site.count()) == (2, True, 3)


async def test_a_store_is_built_before_its_log_connects_and_outlives_a_connection(site):
    log = Log(site.stream, subjects=["account.>"])
    accounts = accounts_on(log)
    with pytest.raises(Unavailable, match="not connected"):
        await accounts.store.read("a")
    for balance in (1, 2):
        async with log.connect(site.nc):
            assert (await accounts.execute("a", deposit(1))).state.balance == balance


async def test_a_mirror_is_read_and_refuses_writes(site, store):
    await store.append("a", deposits(1, 2), expect=0)
    name = site.another_stream("MIRROR")
    config = {"name": name, "mirror": {"name": site.stream}, "allow_direct": True}
    await site.api("STREAM.CREATE", config, stream=name)
    mirror = accounts_on(await site.log(stream=name, read_only=True))

    async def copied():
        return await site.count(name) == 2

    await until(copied)
    assert (await mirror.load("a")).state.balance == 3
    with pytest.raises(Unsupported, match="read_only"):
        await mirror.execute("a", deposit(1))
    with pytest.raises(Unsupported, match="read_only"):
        await mirror.store.append("b", deposits(1), expect=0)


async def test_a_commit_of_1000_events_is_stored_and_one_of_1001_refused(site, store):
    with pytest.raises(InvalidInput, match="1,001"):
        await store.append("a", deposits(*range(1001)), expect=0)
    assert await site.count() == 0
    await store.append("a", deposits(*range(1000)), expect=0)
    assert amounts(await store.read("a")) == list(range(1000))


@pytest.mark.parametrize("expect", [ANY, EXISTS])
async def test_a_stream_with_no_duplicate_window_still_knows_the_key_of_an_append(site, expect):
    sourcing = {"sources": [{"name": "ELSEWHERE"}], "duplicate_window": 0}
    with pytest.warns(UserWarning, match="duplicate_window"):
        store = store_on(await site.log(config=sourcing))
    for _ in range(2):
        assert (await store.append("a", deposits(1), expect=0, key="first")).version == 1
    for _ in range(2):
        assert (await store.append("a", deposits(2), expect=expect, key="second")).version == 2


@pytest.mark.parametrize("expect", [0, ANY])
async def test_a_keyed_append_outside_the_stream_is_refused_and_sends_nothing_there(site, expect):
    proxy = await site.proxy()
    store = store_on(await site.log(proxy.url, subjects=["account.*.Deposited"]))
    with proxy.record() as seen, pytest.raises(InvalidInput, match="account.a.Withdrawn"):
        await store.append("a", [Withdrawn(cents=1)], expect=expect, key="k")
    assert "account.a.Withdrawn" not in seen
