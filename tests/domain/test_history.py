"""Linked history, where the stream holds more or less than natsoc wrote."""

import asyncio

import pytest

from natsoc import (
    ANY,
    Conflict,
    DecodeError,
    Event,
    EventStore,
    HistoryLost,
    Log,
    Unavailable,
    atomically,
)
from natsoc._format.keys import generated_key
from natsoc.testing import Cluster
from tests.domain.support import (
    Account,
    accounts_on,
    amounts,
    deposit,
    deposits,
    measure,
    on_one_node_and_three,
    store_on,
    versions,
)
from tests.support import until


@on_one_node_and_three
async def test_foreign_events_are_read_and_counted_like_any_other(site, accounts):
    writers = "ffnnfanfnnnnnnnnnnnnnnnnnnnnnnffaaafnf"
    for n, writer in enumerate(writers, 1):
        if writer == "f":
            await site.foreign("account.a.Deposited", {"cents": n, "unknown": []})
        elif writer == "n":
            assert (await accounts.execute("a", deposit(n))).version == n
        else:
            await accounts.store.append("a", deposits(n), expect=n - 1)
        await site.foreign_deposit("b", 0)
        history = await accounts.store.read("a")
        assert amounts(history) == versions(history) == list(range(1, n + 1))
    assert len({recorded.event_id for recorded in history.events}) == len(writers)
    assert history.events[0].metadata == {}


async def test_a_long_foreign_history_can_be_continued(site, log, accounts):
    for n in range(1, 301):
        await site.foreign_deposit("a", n)
    for n in range(301, 330):
        await accounts.execute("a", deposit(n))
    assert amounts(await accounts.store.read("a")) == list(range(1, 330))
    assert amounts(await accounts.store.read("a", after=295, until=302)) == list(range(296, 303))


async def test_a_short_history_that_trickles_in_does_not_renew_the_timeout(site, log):
    """Each lost page costs a quarter of the timeout, and the leader then gives a few events."""
    for n in range(40):
        await site.foreign_deposit("a", n)
    proxy = await site.proxy()
    accounts = accounts_on(await site.log(proxy.url, timeout=2))
    proxy.drop_request("DIRECT.GET", count=5)
    with pytest.raises(Unavailable, match="in time"):
        await accounts.load("a")


async def test_a_foreign_event_moves_the_version(site, store):
    await store.append("a", deposits(1), expect=0)
    await site.foreign_deposit("a", 2, {"Trace": "abc"})
    with pytest.raises(Conflict) as caught:
        await store.append("a", deposits(3), expect=1)
    assert caught.value.actual == 2
    assert (await store.read("a")).events[1].headers == {"Trace": "abc"}


async def test_a_stored_version_lower_than_the_count_wins(site, accounts):
    await accounts.execute("a", deposit(1, 2, 3))
    await site.foreign_deposit("a", 4, {"Natsoc-Version": "2"})
    assert (await accounts.execute("a", deposit(5))).version == 3
    assert (await accounts.store.append("a", deposits(6), expect=3)).version == 4
    history = await accounts.store.read("a")
    assert (amounts(history), versions(history)) == ([1, 2, 3, 4, 5, 6], [1, 2, 3, 2, 3, 4])
    for each in (accounts, await site.accounts()):
        assert (await each.load("a")).state == Account(21)


async def test_a_stored_version_higher_than_the_count_is_a_gap(site, accounts):
    await accounts.execute("a", deposit(1))
    await site.foreign_deposit("a", 2, {"Natsoc-Version": "3"})
    with pytest.raises(HistoryLost, match="account.a.> jumps from version 1 to 3 at sequence 2"):
        await accounts.load("a")


@on_one_node_and_three
async def test_a_deleted_event_is_lost_history_wherever_it_was(site, accounts):
    for version in (1, 2, 3, 22, 29):
        for n in range(28):
            await accounts.execute(version, deposit(1, 1, 1) if n == 0 else deposit(1))
    reader = await site.accounts()
    for version in (1, 2, 3, 22, 29):
        await site.delete((await reader.store.read(version)).events[version - 1].position.sequence)

    async def deleted_everywhere():
        info = await site.api("STREAM.INFO")
        followers = info.get("cluster", {}).get("replicas", [])
        return all(each["current"] and not each.get("lag") for each in followers)

    await until(deleted_everywhere)
    for version in (1, 2, 3, 22, 29):
        for call in (reader.load, reader.store.read, lambda id: reader.execute(id, deposit(1))):
            with pytest.raises(HistoryLost, match=f"from version {version - 1} to {version + 1}"):
                await call(version)


async def test_a_deleted_foreign_event_is_missed_by_the_version_after_it(site, accounts):
    sequence = await site.foreign_deposit("a", 1)
    await accounts.execute("a", deposit(2))
    await site.delete(sequence)
    with pytest.raises(HistoryLost):
        await accounts.store.read("a")


async def test_the_events_after_a_purged_start_can_still_be_read(site, store):
    for n in range(1, 6):
        await store.append("a", deposits(n), expect=ANY)
    await site.purge(store.filter("a"), keep=2)
    assert amounts(await store.read("a", after=3)) == [4, 5]
    with pytest.raises(HistoryLost):
        await store.read("a", after=2)


@pytest.mark.parametrize("knows_by", ["execute", "append", "load"])
async def test_the_loss_of_the_newest_events_is_noticed_by_a_log_that_knew_them(
    site, accounts, knows_by
):
    await accounts.execute("a", deposit(1))
    if knows_by == "execute":
        await accounts.execute("a", deposit(2))
    elif knows_by == "append":
        await accounts.store.append("a", deposits(2), expect=1)
    else:
        await site.foreign_deposit("a", 2)
        await accounts.load("a")
    await site.delete(2)
    for call in (
        accounts.load("a"),
        accounts.load("a", until=2),
        accounts.execute("a", deposit(8)),
        accounts.execute("a", lambda _: None),
        accounts.store.read("a"),
        accounts.store.append("a", deposits(8), expect=ANY),
        accounts.store.append("a", deposits(8), expect=1),
    ):
        with pytest.raises(HistoryLost, match="events were deleted"):
            await call


async def test_to_another_log_the_loss_of_the_newest_events_looks_like_an_earlier_state(
    site, accounts
):
    await accounts.execute("a", deposit(1))
    await site.foreign_deposit("a", 2)
    await site.delete(2)
    assert (await accounts.execute("a", deposit(8))).state == Account(9)


async def forge_torn_commit(site, commit, **headers):
    """The first of three messages, as a server that ran out of storage leaves it."""
    stamp = {"Natsoc-Commit": f"{commit} 1 3", "Natsoc-Version": "1"}
    await site.foreign_deposit("a", 1, stamp | headers)
    for _ in range(2):
        await site.foreign_deposit("b", 1)


async def test_an_aggregate_that_ends_in_a_torn_commit_is_neither_read_nor_continued(
    site, accounts
):
    await forge_torn_commit(site, "0" * 24)
    for call in (
        accounts.load("a"),
        accounts.execute("a", deposit(1)),
        accounts.store.read("a"),
        accounts.store.append("a", deposits(1), expect=ANY),
    ):
        with pytest.raises(HistoryLost, match="only a first part"):
            await call


@on_one_node_and_three
@pytest.mark.parametrize("buried", [False, True], ids=["at the end", "buried"])
async def test_a_debit_whose_credit_was_torn_off_is_neither_read_nor_continued(
    site, log, accounts, buried
):
    cold = await site.accounts()
    await accounts.execute("a", deposit(5))
    debit = {"Natsoc-Commit": f"{'0' * 24} 1 2", "Natsoc-Version": "2", "Natsoc-Links": "1 a 1"}
    await site.foreign_deposit("a", -5, debit)
    if buried:
        await site.foreign_deposit("c", 1)
    for call in (
        lambda: cold.load("a"),
        lambda: accounts.load("a"),
        lambda: accounts.execute("a", deposit(1)),
        lambda: accounts.store.read("a", last=1),
        lambda: accounts.store.append("a", deposits(1), expect=ANY),
        lambda: atomically(log, lambda unit: unit.execute(accounts, "a", deposit(1))),
    ):
        with pytest.raises(HistoryLost, match="only a first part of the commit at sequence 2"):
            await call()

    await site.delete(2)
    assert (await accounts.execute("a", deposit(1))).state == Account(6)


async def test_a_write_that_buries_a_torn_commit_during_the_check_does_not_hide_it(site):
    proxy = await site.proxy()
    accounts = accounts_on(await site.log(proxy.url))
    await site.foreign_deposit("a", -5, {"Natsoc-Commit": f"{'0' * 24} 1 2"})
    with pytest.raises(HistoryLost):  # From here on, the log knows that the stream has reached it.
        await accounts.load("a")
    asked_for_the_head = proxy.drop_request('"last_by_subj":">"')
    loading = asyncio.create_task(accounts.load("a"))
    await asked_for_the_head  # It has found nothing at the commit's end, and will ask again.
    await site.foreign_deposit("c", 1)
    with pytest.raises(HistoryLost, match="only a first part"):
        await loading


async def test_the_part_of_a_commit_that_was_once_sourced_is_not_taken_for_torn(site, log):
    async with log.transaction() as tx:
        tx.publish("account.a.Deposited", b'{"cents": 1}')
        tx.publish("other.raw", b"")
    name = site.another_stream("COPY")
    source = {"name": site.stream, "filter_subject": "account.>"}
    await site.log(stream=name, subjects=["copy.>"], config={"sources": [source]})
    await until(lambda: site.count(name))
    config = (await site.api("STREAM.INFO", stream=name))["config"]
    await site.api("STREAM.DELETE")
    await site.api(
        "STREAM.UPDATE", config | {"sources": [], "subjects": ["account.>"]}, stream=name
    )

    copy = accounts_on(await site.log(stream=name, subjects=None))
    assert (await copy.execute("a", deposit(2))).state == Account(3)


@pytest.mark.parametrize("call", ["append", "execute", "atomically"])
async def test_a_torn_commit_is_never_reported_as_a_duplicate(site, log, accounts, call):
    await forge_torn_commit(site, "0" * 24)
    await site.foreign_deposit("a", 2)
    key = generated_key("0" * 24, ">" if call == "atomically" else "account.a.>")
    with pytest.raises(HistoryLost, match="only a first part"):
        if call == "append":
            await accounts.store.append("a", deposits(1), expect=0, key=key)
        elif call == "execute":
            await accounts.execute("a", deposit(1), key=key)
        else:
            await atomically(log, lambda unit: unit.execute(accounts, "a", deposit(1)), key=key)


@on_one_node_and_three
async def test_purging_the_aggregate_that_ends_the_streams_last_commit_harms_no_other(
    site, log, accounts
):
    async def work(unit):
        for id in "ab":
            await unit.execute(accounts, id, deposit(1))

    first = await atomically(log, work, key="k")
    await site.purge("account.b.>")
    later = await site.accounts()
    assert (await later.load("a")).state == Account(1)
    again = await atomically(log, work, key="k")
    assert (again.duplicate, again.position) == (True, first.position)


async def test_another_aggregates_deleted_events_do_not_matter(site, accounts):
    for _ in range(5):
        await accounts.execute("a", deposit(1))
        await accounts.execute("b", deposit(1))
    await site.purge("account.b.>")
    assert (await (await site.accounts()).load("a")).state == Account(5)


async def test_a_replica_that_lags_changes_no_load():
    log = Log("BANK", subjects=["account.>"], replicas=3, timeout=60)
    async with Cluster(3) as cluster:
        async with log.connect(cluster.url):
            leader = await cluster.leader("BANK")
        follower = next(server for server in cluster.servers if server is not leader)
        behind = Log("BANK", timeout=60)
        writer = accounts_on(log)
        reader = accounts_on(behind, cache=0)
        async with log.connect(leader.url), behind.connect(follower.url):
            for n in range(1, 6):
                follower.pause()
                for _ in range(10):
                    await writer.execute("a", deposit(*[1] * 10))
                follower.resume()
                assert (await reader.load("a")).state == Account(100 * n)


async def test_a_mirror_that_answers_for_the_stream_and_lacks_events_changes_no_load(
    site, accounts
):
    name = site.another_stream("MIRROR")
    mirror = {"name": site.stream, "filter_subject": "account.*.Withdrawn"}
    config = {"name": name, "mirror": mirror, "allow_direct": True, "mirror_direct": True}
    await site.api("STREAM.CREATE", config, stream=name)
    await accounts.execute("a", deposit(*range(30)))
    await site.foreign("account.b.Withdrawn", {"cents": 0})
    for n in range(30):
        await site.foreign_deposit("b", n)

    async def mirror_answers():
        reply = await site.nc.request(f"$JS.API.DIRECT.GET.{site.stream}", b'{"seq":1}', 30)
        return not reply.data

    await until(mirror_answers)
    for _ in range(10):
        assert amounts(await accounts.store.read("a")) == list(range(30))
        assert amounts(await accounts.store.read("b")) == [0, *range(30)]


async def test_a_stream_filled_by_sourcing_another_is_read_and_continued(site, log, accounts):
    for n in range(30):
        await log.publish("other.x", b"", expect=None)
        await accounts.execute("a", deposit(n), key=f"k{n}")
        await accounts.execute("b", deposit(-n, -n))
    name = site.another_stream("COPY")
    source = {"name": site.stream, "filter_subject": "account.>"}
    await site.log(stream=name, subjects=["copy.>"], config={"sources": [source]})

    async def copied():
        return await site.count(name) == 90

    await until(copied)
    await site.api("STREAM.DELETE")
    config = (await site.api("STREAM.INFO", stream=name))["config"]
    config |= {"sources": [], "subjects": [*config["subjects"], "account.>"]}
    await site.api("STREAM.UPDATE", config, stream=name)

    proxy = await site.proxy()
    copy = accounts_on(await site.log(proxy.url, stream=name, subjects=None), cache=0)
    traffic = await measure(proxy, copy.store.read("a"))
    assert amounts(traffic.result) == list(range(30))
    assert len(traffic.requests) == 2, "the head and one page: its links are not followed"
    assert amounts(await copy.store.read("a", after=10, until=12)) == [10, 11]
    again = await copy.execute("a", deposit(99), key="k7")
    assert (again.duplicate, again.events, again.position.sequence) == (True, deposits(7), 22)

    await copy.store.append("a", deposits(30), expect=30)
    traffic = await measure(proxy, copy.store.read("a"))
    assert (amounts(traffic.result), traffic.round_trips) == (list(range(31)), 2)


async def test_an_ingested_copy_keeps_versions_ids_times_and_keys(site, log, accounts):
    await log.publish("other.x", b"", expect=None)
    await accounts.execute("a", deposit(1, 2), key="k", metadata={"by": "ann"})
    await site.foreign_deposit("a", 3)
    await accounts.execute("a", deposit(4))

    def facts(history):
        return [(r.data, r.version, r.event_id, r.time, r.metadata) for r in history.events]

    before = facts(await accounts.store.read("a"))
    records = [record async for record in log.replay("account.>")]
    await site.api("STREAM.DELETE")
    copy = await site.accounts()
    await copy.store.log.ingest(records)
    assert facts(await copy.store.read("a")) == before
    assert (await copy.execute("a", deposit(9), key="k")).events == deposits(1, 2)
    assert (await copy.execute("a", deposit(5))).version == 5


async def test_large_events_are_fetched_a_few_at_a_time(site):
    class Blob(Event):
        text: str

    proxy = await site.proxy()
    store = EventStore(await site.log(proxy.url), "other", Blob)
    for n in range(20):
        await store.append("a", [Blob(text=f"{n:>600000}" if n < 19 else "19")], expect=n)
    traffic = await measure(proxy, store.read("a"))
    assert [int(recorded.data.text) for recorded in traffic.result.events] == [*range(20)]
    assert traffic.round_trips >= 4


HOSTILE_LINKS = {
    "empty": "",
    "not a number": "1 a zz",
    "negative": "1 a -1,-1",
    "huge list": "1 a " + ",".join(["1"] * 30_000),
    "huge step": "1 a " + "f" * 400,
    "huge run": "1 a 3e8:3e8",
    "huge own run": "fff a",
    "empty own run": "0 a 1,2,2",
    "huge scale": "1 ff 1,2,2",
    "only levels": "1 a " + ";" * 480,
    "itself": "1 a 1,2,4",
    "a cycle": "1 a 7:1:2",
    "standing still": "1 a 1,0,0",
    "the future": "1 a 1,2,ff",
    "another aggregate": "1 a 2,2,2",
    "wrong versions": "1 a 5:3",
    "too few": "1 a 1",
    "none": "1 a",
}


async def test_hostile_links_end_in_the_fallback(site):
    proxy = await site.proxy()
    # A name that is deleted twice in quick succession can come back with its old messages.
    streams = [site.another_stream(n) for n in range(len(HOSTILE_LINKS))]
    for stream, (name, links) in zip(streams, HOSTILE_LINKS.items(), strict=True):
        site.stream = stream
        accounts = accounts_on(await site.log(proxy.url), cache=0)
        for n in (1, 2, 3):
            await accounts.execute("a", deposit(n))
            await accounts.execute("b", deposit(0))
        await site.foreign_deposit("a", 4, {"Natsoc-Version": "4", "Natsoc-Links": links})
        with proxy.record() as requests:
            assert amounts(await accounts.store.read("a")) == [1, 2, 3, 4], name
        assert len(requests) < 10, name
        await accounts.store.append("a", deposits(5), expect=4)
        await accounts.execute("a", deposit(6))
        assert amounts(await accounts.store.read("a")) == [1, 2, 3, 4, 5, 6], name
        await site.api("STREAM.DELETE")


async def test_links_that_name_one_event_at_a_time_are_given_up_for_a_scan(site):
    proxy = await site.proxy()
    store = store_on(await site.log(proxy.url))
    for n in range(1, 201):
        links = f"1 a {n - 1:x}:1:{n - 2:x}" if n > 1 else "1 a"
        await site.foreign_deposit("a", n, {"Natsoc-Version": str(n), "Natsoc-Links": links})
    with proxy.record() as requests:
        assert amounts(await store.read("a")) == list(range(1, 201))
    assert len(requests) < 25


@pytest.mark.parametrize("header", ["Natsoc-Version", "Natsoc-Revision"])
async def test_a_bad_number_is_a_decode_error_that_says_where(site, accounts, header):
    for id, value in enumerate(["", "0", "-1", "1.0", "+1", "1_0", "٣", "9" * 5000]):
        sequence = await site.foreign_deposit(id, 1, {header: value})
        with pytest.raises(DecodeError, match=header) as caught:
            await accounts.load(id)
        error = caught.value
        assert (error.subject, error.sequence) == (f"account.{id}.Deposited", sequence)
        assert len(str(error)) < 300


async def test_a_huge_version_is_a_gap_and_no_long_search(site, accounts):
    links = f"1 a {10**17:x}:1:{10**17 - 2:x}"
    await site.foreign_deposit("a", 1, {"Natsoc-Version": str(10**17), "Natsoc-Links": links})
    for call in (accounts.load("a"), accounts.store.append("a", deposits(1), expect=ANY)):
        with pytest.raises(HistoryLost):
            await call


async def test_a_damaged_commit_key_or_time_leaves_the_event_readable(site, accounts):
    values = ["", "x", "x 2 1", "x 1 99999999999", "x -5 3", "x 1 1000", "é" * 5000]
    for value in values:
        names = ("Natsoc-Commit", "Natsoc-Key", "Natsoc-Time", "Natsoc-Id", "Natsoc-Unknown")
        await site.foreign_deposit("a", 1, dict.fromkeys(names, value))
    result = await accounts.execute("a", deposit(1), key="x")
    assert (result.duplicate, result.state) == (False, Account(len(values) + 1))
    events = (await accounts.store.read("a")).events
    assert [recorded.time for recorded in events] == sorted(recorded.time for recorded in events)


async def test_damaged_metadata_fails_only_when_it_is_asked_for(site, accounts):
    for value in ("{", "[1]", "[" * 30_000, '{"n":' + "9" * 30_000 + "}"):
        await site.foreign_deposit("a", 1, {"Natsoc-Metadata": value})
    assert (await accounts.load("a")).state == Account(4)
    for recorded in (await accounts.store.read("a")).events:
        with pytest.raises(DecodeError, match="Natsoc-Metadata"):
            _ = recorded.metadata
