"""`natsoc purge`: what it deletes, what it refuses, and what its file and an export hold."""

import json
import os
import re

import pytest

from natsoc import (
    AggregateRemoved,
    EventStore,
    KeyReused,
    KvCheckpoint,
    Log,
    Message,
    Rejected,
    Removed,
    Repository,
    Snapshots,
)
from natsoc.testing import Server
from tests.domain.removal.support import (
    LEFT_BY_A_PURGE,
    PURGED,
    Bank,
    add,
    catch_up,
    entries,
    kept_in,
    recorded_in,
    stored,
    tear,
)
from tests.domain.support import Deposited, on_one_node_and_three
from tests.support import PATIENCE, eventually, running, until


@on_one_node_and_three
@pytest.mark.parametrize("config", [{}, {"deny_delete": True}], ids=["plain", "deny_delete"])
async def test_it_deletes_the_removed_histories_and_leaves_a_fit_stream(
    site, open_bank, natsoc, purge, tmp_path, config
):
    bank = await open_bank(config=config)
    await bank.fill()
    before = await stored(site)
    (rehearsed,) = (await purge("--to", tmp_path / "old", "--dry-run", "--json")).objects
    assert (await stored(site), os.listdir(tmp_path)) == (before, [])

    (outcome,) = (await purge("--to", tmp_path / "old", "--json")).objects
    assert outcome == rehearsed | {"dry_run": False}
    assert (outcome["aggregates"], outcome["events"]) == (3, PURGED)
    after = await stored(site)
    gone = before.keys() - after.keys()
    assert gone == recorded_in(after) and len(gone) == PURGED
    removed = {n: each for n, each in before.items() if re.match(r"\w+\.(a|b|o1)\.", each[0])}
    assert kept_in(tmp_path / "old") == removed
    assert await bank.rebuilt() == LEFT_BY_A_PURGE
    assert (await (await open_bank()).accounts.load("c")).state == 216
    for depth in ((), ("--deep",)):
        assert "0 errors, 0 warnings" in (await natsoc("check", *depth)).ok()
    assert "Purged 0 events" in (await purge("--to", tmp_path / "again")).ok()
    assert (await stored(site), os.listdir(tmp_path)) == (after, ["old"])


async def test_only_what_was_removed_before_the_time_goes(bank, natsoc):
    for id in "ab":
        await bank.pay(id, 1)
        await bank.remove(id)
    between = (await bank.store.read("b")).events[0].time.isoformat()
    assert "Purged 0 events" in (await natsoc("purge", "--before", "30d", "--discard")).ok()
    assert "Purged 1 event " in (await natsoc("purge", "--before", between, "--discard")).ok()
    assert [len((await bank.store.read(id)).events) for id in "ab"] == [1, 2]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--discard"],
        ["--before", "0s"],
        ["--before", "0s", "--discard", "--to", "file"],
        ["--before", "30", "--discard"],
        ["--before", "2030-01-01T00:00", "--discard"],
        ["--before", "0s", "--to", "-"],
        ["--before", "0s", "--to", os.devnull],
    ],
    ids=" ".join,
)
async def test_a_call_that_leaves_any_doubt_is_refused(site, bank, natsoc, arguments):
    await bank.pay("a", 1)
    await bank.remove("a")
    (await natsoc("purge", *arguments)).failure(2)
    assert await site.count() == 2


@on_one_node_and_three
async def test_the_purged_events_can_be_imported_elsewhere_and_read(bank, natsoc, purge, tmp_path):
    await bank.fill()
    was = {id: (await bank.store.read(id)).events for id in "ab"}
    (await purge("--to", tmp_path / "old")).ok()
    assert "other events" in (await natsoc("import", tmp_path / "old")).failure()
    async with Server() as server:
        (await natsoc("import", tmp_path / "old", url=server.url, stream="OLD")).ok()
        async with Log("OLD").connect(server.url) as log:
            archive = Bank(log)
            for id in "ab":
                events = (await archive.store.read(id)).events
                assert list(map(essence, events)) == list(map(essence, was[id]))
            assert (await archive.accounts.load("a", until=6)).state == 21
        assert "0 errors" in (await natsoc("check", "--deep", url=server.url, stream="OLD")).ok()


def essence(event):
    return event.version, event.data, event.event_id, event.time


async def test_a_copy_of_a_purged_stream_keeps_its_removals_and_keys(bank, natsoc, purge, tmp_path):
    await bank.fill()
    (await purge()).ok()
    (await natsoc("export", tmp_path / "0")).ok()
    for copy in (0, 1):  # A copy of the copy too.
        async with Server() as server:
            there = {"url": server.url, "stream": "COPY"}
            assert "28 messages" in (await natsoc("import", tmp_path / str(copy), **there)).ok()
            assert "28 already" in (await natsoc("import", tmp_path / str(copy), **there)).ok()
            assert "0 errors, 0 warnings" in (await natsoc("check", "--deep", **there)).ok()
            (await natsoc("export", tmp_path / str(copy + 1), **there)).ok()
            async with Log("COPY").connect(server.url) as log:
                new = Bank(log)
                assert await new.rebuilt() == LEFT_BY_A_PURGE
                with pytest.raises(AggregateRemoved):
                    await new.pay("a", 1)
                assert [e.data for e in (await new.store.read("b")).events] == [Removed()]
                for key in ("first and last", "none left"):
                    assert (await new.pay_all("c", key=key)).duplicate
                with pytest.raises(KeyReused):
                    await new.pay_all("c", key="none left", fingerprint="y")


async def test_a_file_that_exists_is_never_written_and_limits_the_purge(
    site, bank, purge, tmp_path
):
    file = tmp_path / "old"
    await bank.pay("a", 1)
    await bank.remove("a")
    (await purge("--to", file)).ok()
    first = file.read_bytes()
    await bank.pay("b", 2)
    await bank.remove("b")
    before = await stored(site)
    assert "exists, and lacks 1 aggregate" in (await purge("--to", file)).failure()
    assert file.read_bytes() == first
    for text in (b"", b"my notes\n", first[:-10]):
        file.write_bytes(text)
        assert "another name" in (await purge("--to", file)).failure()
        assert file.read_bytes() == text
    assert await stored(site) == before


async def test_a_file_with_other_contents_for_the_same_events_is_not_trusted(
    site, bank, natsoc, purge, tmp_path
):
    file = tmp_path / "old"
    await bank.pay("a", 1234)
    await bank.remove("a")
    (await natsoc("export", file)).ok()
    whole = file.read_text()
    await bank.pay("b", 1)
    await bank.remove("b")
    file.write_text(whole.replace(":1234}", ":1}"))
    assert "lacks the message at sequence 1" in (await purge("--to", file)).failure()
    file.write_text(whole)
    (outcome,) = (await purge("--to", file, "--json")).objects
    assert (outcome["events"], outcome["left"]) == (1, 1)
    assert 3 in await stored(site)


@pytest.mark.parametrize("exists", [False, True])
async def test_nothing_is_recorded_or_deleted_unless_the_file_is_synced(
    site, bank, natsoc, purge, tmp_path, monkeypatch, exists
):
    def fail(_):
        raise OSError(5, "Input/output error")

    await bank.fill()
    if exists:
        (await natsoc("export", tmp_path / "old")).ok()
    before = await stored(site)
    monkeypatch.setattr(os, "fsync", fail)
    assert "Input/output error" in (await purge("--to", tmp_path / "old")).failure()
    assert (await stored(site), os.listdir(tmp_path)) == (before, ["old"] * exists)


async def refused(site, purge, tmp_path):
    """Why a purge and its dry run fail. They leave no trace."""
    before = await stored(site)
    why = (await purge("--to", tmp_path / "old")).failure()
    assert (await purge("--to", tmp_path / "old", "--dry-run")).failure() == why
    assert (await stored(site), os.listdir(tmp_path)) == (before, [])
    return why


async def test_it_refuses_under_deny_purge(site, open_bank, purge, tmp_path):
    await (await open_bank(config={"deny_purge": True})).fill()
    assert "deny_purge" in await refused(site, purge, tmp_path)


@pytest.mark.parametrize("is_buried", [False, True])
async def test_it_refuses_while_a_commit_is_torn(site, bank, purge, tmp_path, is_buried):
    await bank.pay("a", 1)
    await bank.remove("a")
    await tear(site, "account.c.Deposited", size=2)
    if is_buried:  # Purging this would make the torn commit pass for whole.
        await bank.pay("b", 1)
        await bank.remove("b")
    assert "natsoc repair" in await refused(site, purge, tmp_path)


@on_one_node_and_three
@pytest.mark.parametrize("setting", ["max_bytes", "max_msgs"])
async def test_a_full_stream_is_told_the_limit_that_it_needs(
    site, open_bank, purge, tmp_path, setting
):
    bank = await open_bank(config={setting: {"max_bytes": 40_000, "max_msgs": 80}[setting]})
    await bank.fill()
    with pytest.raises(Rejected):
        for _ in range(200):
            await bank.pay("c", 1)
    (needed,) = re.findall(rf"{setting} of (\d+)", await refused(site, purge, tmp_path))
    config = (await site.api("STREAM.INFO"))["config"]
    await site.api("STREAM.UPDATE", config | {setting: int(needed)})
    assert f"Purged {PURGED} events" in (await purge()).ok()


async def test_it_waits_for_a_stopped_projection_of_those_stores_only(site, bank, purge, tmp_path):
    behind, _ = bank.view("behind", stores=[bank.store], checkpoint=KvCheckpoint())
    apart, seen = bank.view("apart", stores=[bank.others.store], checkpoint=KvCheckpoint())
    await bank.pay("a", 1)
    for view in (behind, apart):
        await catch_up(view)
    await bank.pay_all("o1", "a", "o2", "a")
    await bank.remove("a")
    assert "projection behind" in await refused(site, purge, tmp_path)
    await catch_up(behind)
    (await purge()).ok()
    await catch_up(apart)
    assert seen == [("o1", 1), ("o2", 1)]


@pytest.mark.usefixtures("no_retries")
async def test_it_waits_for_a_running_projection_that_has_parked_one_of_the_events(bank, purge):
    async def fail(event):
        assert event.aggregate_id != "a"

    async def is_refused():
        assert "view has parked sequence 1" in (await purge("--dry-run", wait="0.5s")).err

    view, _ = bank.view(hook=fail, park_after=1)
    await bank.pay("a", 1)
    await bank.remove("a")
    async with running(view):
        await until(view.parked)
        await eventually(is_refused)


@pytest.mark.usefixtures("no_retries")
async def test_a_parked_event_of_another_aggregate_does_not_hold_it_back(bank, purge):
    async def fail(event):
        assert event.aggregate_id != "c"

    async def has_reached():
        return (await view.status()).position == last.position

    view, _ = bank.view(hook=fail, park_after=1, checkpoint=KvCheckpoint())
    await bank.pay_all("c", "a")
    last = await bank.remove("a")
    async with running(view):
        await until(has_reached)
    assert "Purged 1 event" in (await purge()).ok()


async def test_it_waits_for_a_projection_that_has_another_name_for_the_store(site, bank, purge):
    store = EventStore(await site.log(), "money", Deposited | Removed, layout="account.{id}.{type}")
    await catch_up(bank.view(stores=[store], checkpoint=KvCheckpoint())[0])
    await bank.pay("a", 1)
    await bank.remove("a")
    assert "projection view" in (await purge()).failure()


@pytest.mark.usefixtures("bank")
@pytest.mark.parametrize("option", ["--checkpoints", "--snapshots"])
async def test_a_named_bucket_must_exist(purge, option):
    assert "bucket typo does not exist" in (await purge(option, "typo")).failure()


async def test_an_aggregate_that_another_writer_went_on_with_is_left_alone(site, bank, purge):
    await bank.pay("a", 1)
    await bank.remove("a")
    await site.foreign_deposit("a", 2)
    await bank.pay("b", 1)
    copied = (await site.message(2))[2]["Natsoc-Removed"]
    await site.foreign("account.b.Removed", {}, {"Natsoc-Removed": copied})
    ran = await purge()
    assert "Purged 0 events" in ran.out and "account.a.> was written to" in ran.err
    assert await site.count() == 5
    assert (await bank.accounts.load("a")).state == 3
    await bank.remove("a")
    assert "Purged 3 events of 1 aggregate" in (await purge()).ok()


async def test_it_drops_replaced_snapshots_and_those_of_removed_aggregates(site, open_bank, purge):
    old = await open_bank(snapshots=Snapshots(int, every=1, digest=False))
    for id in "ab":
        await old.pay(id, 1)
    new = await open_bank(snapshots=Snapshots(int, every=1, revision=2, digest=False))
    floats = Snapshots(float, every=1, digest=False)
    await Repository(new.store, initial=float, evolve=add, snapshots=floats).load("b")
    await new.accounts.load("b")
    await (await open_bank()).remove("a")  # by a process that knows of no snapshots
    foreign = ["account.a.int.7", "account.b.int.8", "settings.of.one.a", "settings.of.one.b"]
    for key in foreign:
        await site.nc.request(f"$KV.natsoc-snapshots-{site.stream}.{key}", b"{}", PATIENCE)
    assert (await purge("--json")).objects[0]["snapshots"] == 2
    kept = {"account.b.float.1", "account.b.int.2", *foreign}
    assert set(await entries(site, "snapshots")) == kept


async def test_a_large_record_takes_several_markers_that_fit_the_stream(site, open_bank, purge):
    bank = await open_bank(config={"max_msg_size": 2000})
    await bank.log.ingest(
        Message(f"account.{'ac'[n % 2]}.Deposited", b'{"cents":1}') for n in range(1200)
    )
    await bank.remove("a")
    (await purge()).ok()
    assert await bank.rebuilt() == [*[("c", 1)] * 600, ("a", None)]
    assert json.loads((await site.message(1202))[1])["parts"] > 3
    async with Log(site.stream, timeout=PATIENCE).connect(site.urls[0]) as log:
        assert len([record async for record in log.replay()]) == 601


async def test_it_needs_only_the_permissions_that_the_page_lists(natsoc):
    reads = [f"$JS.API.{call}.S" for call in ("STREAM.INFO", "STREAM.MSG.GET", "DIRECT.GET")]
    own = ["_natsoc.S.gaps", "$JS.API.STREAM.MSG.DELETE.S", "_natsoc-live.S.status"]
    calls = {
        "checkpoints": ["STREAM.INFO", "STREAM.MSG.GET"],
        "snapshots": ["STREAM.INFO", "STREAM.MSG.GET", "DIRECT.GET", "STREAM.PURGE"],
    }
    buckets = [f"$JS.API.{call}.KV_natsoc-{name}-S" for name in calls for call in calls[name]]
    permissions = {"publish": reads + own + buckets, "subscribe": ["_INBOX.>"]}
    users = [{"user": "app"}, {"user": "purger", "password": "x", "permissions": permissions}]
    config = f"authorization: {json.dumps({'users': users})}\nno_auth_user: app"
    async with Server(config=config) as server:
        for revision in (1, 2):
            async with Log("S", subjects=["account.>"], timeout=PATIENCE).connect(
                server.url
            ) as log:
                bank = Bank(log, Snapshots(int, every=1, revision=revision))
                await bank.pay("kept", 1)
                await bank.pay(revision, 1)
                await bank.remove(revision)
                await catch_up(bank.view(checkpoint=KvCheckpoint())[0])
        login = "--user", "purger", "--password", "x"
        ran = await natsoc(
            "purge", "--before", "0s", "--discard", *login, url=server.url, stream="S"
        )
    assert "Purged 2 events" in ran.ok() and "1 snapshot." in ran.out
