import asyncio
from datetime import UTC, datetime

import nats
import pytest

from natsoc import Log, atomically
from natsoc.testing import FaultProxy
from tests.cli.support import (
    FIXTURE,
    SUBJECTS,
    Paid,
    Placed,
    contents,
    exists,
    fill,
    finish,
    process,
    repository,
    write_export,
)
from tests.support import api


def many(tmp_path, count=1050):
    """Commits of seven, so that no batch of a thousand would end where a commit does."""
    messages = [
        (f"order.{n // 7 % 145}.Paid", str(n), {"Natsoc-Commit": f"c{n // 7} {n % 7 + 1} 7"})
        for n in range(count)
    ]
    return write_export(tmp_path / "many", messages)


async def numbers(url, stream):
    return [int(data) for subject, data, *_ in await contents(url, stream) if "Paid" in subject]


def never(*_):
    raise AssertionError("the key was not recognised")


@pytest.fixture(params=[1, 3], ids=["one node", "three replicas"])
def replicas(request):
    return request.param


@pytest.fixture
def url(replicas, request, natsoc_url):
    return request.getfixturevalue("natsoc_cluster").url if replicas > 1 else natsoc_url


async def test_everything_survives_into_a_stream_with_other_sequences(
    natsoc, url, replicas, natsoc_stream, tmp_path
):
    async def histories():
        keys = [(orders, "1"), (orders, "a.b"), (stock, "7")]
        events = [e for store, id in keys for e in (await store.read(id)).events]
        return [(e.data, e.version, e.event_id, e.time, e.metadata) for e in events]

    log, file = Log(natsoc_stream, subjects=SUBJECTS, replicas=replicas), tmp_path / "f"
    async with await nats.connect(url) as nc:
        async with log.connect(url):
            (orders, commands), (stock, _) = await fill(log, nc)
            before = await histories(), await contents(url, log.stream)
        (await natsoc("export", log.stream, file, "-s", url)).ok()
        await api(nc, f"STREAM.DELETE.{log.stream}")
    async with log.connect(url):
        await orders.append("other", [Placed()] * 3, expect=0)
        assert "Imported 9 messages" in (await natsoc("import", log.stream, file, "-s", url)).ok()
        assert (await histories(), (await contents(url, log.stream))[3:]) == before
        assert (await commands.execute("a.b", never, key="request-1")).duplicate
        assert (await atomically(log, never, key="checkout-1")).duplicate
        assert (await orders.append("1", [Paid()], expect=4)).version == 5
    (await natsoc("check", log.stream, "--deep", "--strict", "-s", url)).ok()
    again = (await natsoc("import", log.stream, file, "-s", url)).ok()
    assert "Imported 0 messages" in again and "9 already there" in again


async def test_a_file_of_format_1_is_imported_for_good(natsoc, natsoc_url, natsoc_stream):
    """Never change that file: it stands for those that users have kept."""
    assert "Created stream" in (await natsoc("import", natsoc_stream, FIXTURE)).ok()
    async with Log(natsoc_stream).connect(natsoc_url) as log:
        store, orders = repository(log)
        events = (await store.read("1")).events
        assert [e.data for e in events] == [Placed(sku="Zoë"), Paid(), Paid(cents=3), Paid(cents=4)]
        assert (events[0].event_id, events[0].metadata) == (
            "bca6dc93f6fc4430e6f8b8fe-1",
            {"by": "ann"},
        )
        assert events[0].time == datetime(2026, 12, 25, 5, 33, 25, 954477, tzinfo=UTC)
        blobs = [(r.data, r.headers) async for r in log.replay("blob.>")]
        assert blobs == [(b"\xfa\xfb\xfc\xfd\xfe\xff", {"Kind": "raw"}), (b"", {})]
        assert (await orders.execute("a.b", never, key="request-1")).duplicate
        assert (await atomically(log, never, key="checkout-1")).duplicate


async def test_a_later_export_adds_only_what_is_new(
    natsoc, nc, natsoc_url, filled, other, tmp_path
):
    (await natsoc("export", filled.stream, tmp_path / "old")).ok()
    async with Log(filled.stream).connect(nc) as log:
        await repository(log)[0].append("1", [Paid(), Paid()], expect=4)
    (await natsoc("export", filled.stream, tmp_path / "new")).ok()
    expected = await contents(natsoc_url, filled.stream)
    assert "Imported 0" in (await natsoc("import", filled.stream, tmp_path / "old")).ok()
    await api(nc, f"STREAM.DELETE.{filled.stream}")
    (await natsoc("import", other, tmp_path / "old")).ok()
    assert "Imported 2 messages" in (await natsoc("import", other, tmp_path / "new")).ok()
    assert await contents(natsoc_url, other) == expected


async def test_an_export_with_an_erased_event_is_imported_only_as_is(
    natsoc, nc, filled, other, tmp_path
):
    await nc.jetstream().delete_msg(filled.stream, 1)
    before = (await natsoc("read", filled.stream, "--json")).objects
    ran = await natsoc("export", filled.stream, tmp_path / "f")
    assert ran.status == 0 and "without --as-is; at sequence 2, order.1.> starts at" in ran.err
    await api(nc, f"STREAM.DELETE.{filled.stream}")
    assert "--as-is" in (await natsoc("import", other, tmp_path / "f")).failure()
    for added in (8, 0):
        ran = await natsoc("import", other, tmp_path / "f", "--as-is")
        assert "line 2: order.1.> starts at version 2" in ran.err
        assert f"Imported {added}" in ran.out and "part of 1 commit, first at line 2" in ran.err
    after = (await natsoc("read", other, "--json")).objects
    assert [o["id"] for o in after] == [o["id"] for o in before]


@pytest.mark.parametrize("subject", ["order.1.Placed", "order.1.Other", "stock.7.x", "blob.bytes"])
async def test_it_does_not_mix_into_an_aggregate_with_other_events(natsoc, natsoc_log, subject):
    await natsoc_log.publish(subject, b"{}", expect=None)
    error = (await natsoc("import", natsoc_log.stream, FIXTURE)).failure()
    assert "other events" in error and ".".join(subject.split(".")[:2]) in error
    assert (await natsoc_log.head()).sequence == 1


async def test_an_event_with_the_same_id_but_other_data_is_another(natsoc, natsoc_log, tmp_path):
    for data in ("first", "edited"):
        file = write_export(tmp_path / "f", [("order.1.x", data, {})])
        ran = await natsoc("import", natsoc_log.stream, file)
    assert "line 2: the stream already has other events" in ran.failure()


async def test_a_commit_that_the_stream_has_in_part_is_refused(natsoc, nc, natsoc_log):
    (await natsoc("import", natsoc_log.stream, FIXTURE)).ok()
    await nc.jetstream().purge_stream(natsoc_log.stream, subject="stock.>")
    assert "only the part" in (await natsoc("import", natsoc_log.stream, FIXTURE)).failure()


async def test_aggregates_of_another_layout_are_told_apart(natsoc, nc, natsoc_log, tmp_path):
    store, _ = repository(natsoc_log, layout="order.eu.{id}.{type}")
    await store.append("1", [Placed()], expect=0)
    (await natsoc("export", natsoc_log.stream, tmp_path / "f")).ok()
    await nc.jetstream().purge_stream(natsoc_log.stream)
    await store.append("2", [Placed()], expect=0)
    assert "Imported 1 message " in (await natsoc("import", natsoc_log.stream, tmp_path / "f")).ok()
    bare = write_export(tmp_path / "bare", [("order.eu.3.Placed", "{}", {})])
    assert "--layout" in (await natsoc("import", natsoc_log.stream, bare)).failure()
    (await natsoc("import", natsoc_log.stream, bare, "--layout", "order.eu.{id}.{type}")).ok()


async def test_a_dry_run_writes_nothing(natsoc, nc, natsoc_stream):
    assert "Would import 9" in (await natsoc("import", natsoc_stream, FIXTURE, "--dry-run")).ok()
    assert not await exists(nc, natsoc_stream)
    async with Log(natsoc_stream, subjects=SUBJECTS).connect(nc) as log:
        assert "Would import 9" in (await natsoc("import", log.stream, FIXTURE, "--dry-run")).ok()
        assert (await log.head()).sequence == 0


async def test_a_file_without_subjects_needs_them_named(natsoc, natsoc_stream, tmp_path):
    file = write_export(tmp_path / "f", [("order.1.x", "", {})], subjects=[])
    assert "--subject" in (await natsoc("import", natsoc_stream, file)).failure()
    (await natsoc("import", natsoc_stream, file, "--subject", "order.>")).ok()


async def test_an_unfit_stream_is_refused_in_one_line(natsoc, nc, natsoc_stream):
    await api(nc, f"STREAM.CREATE.{natsoc_stream}", {"name": natsoc_stream, "subjects": SUBJECTS})
    error = (await natsoc("import", natsoc_stream, FIXTURE)).failure()
    assert "allow_atomic" in error and "allow_direct" in error


async def test_a_run_that_was_cut_off_is_completed(natsoc, url, replicas, natsoc_stream, tmp_path):
    command = ["import", natsoc_stream, many(tmp_path), "--replicas", replicas]
    async with FaultProxy(url) as proxy:
        cut = proxy.drop_request(b"Natsoc-Id: id-1020\r")
        cut.add_done_callback(lambda _: proxy.refuse())
        error = (await natsoc(*command, "-s", proxy.url, "--timeout", 2)).failure()
    assert "994 messages known to be added; run the import again" in error and "key=" not in error
    assert await numbers(url, natsoc_stream) == list(range(994))
    assert "Imported 56 messages" in (await natsoc(*command, "-s", url)).ok()
    assert await numbers(url, natsoc_stream) == list(range(1050))


async def test_a_lost_acknowledgement_adds_no_copy(natsoc, url, replicas, natsoc_stream, tmp_path):
    command = ["import", natsoc_stream, many(tmp_path), "--replicas", replicas]
    async with FaultProxy(url) as proxy:
        lost = proxy.drop_reply(b'"count":994', cut=True)
        assert "Imported 1,050" in (await natsoc(*command, "-s", proxy.url, "--timeout", 20)).ok()
        assert lost.done()
    assert await numbers(url, natsoc_stream) == list(range(1050))


async def test_imports_at_once_store_each_message_once(
    natsoc, url, replicas, natsoc_stream, tmp_path
):
    command = ["import", natsoc_stream, many(tmp_path), "--replicas", replicas, "--timeout", 20]
    async with FaultProxy(url) as proxy:
        # The first has made its plan when its batch is lost; it resends after the second's run.
        planned = proxy.drop_request(b"Nats-Batch-Commit")
        planned.add_done_callback(lambda _: proxy.refuse())
        async with process(proxy.url, *command) as first:
            await planned
            (await natsoc(*command, "-s", url)).ok()
            proxy.resume()
            assert "another writer or import" in (await finish(first)).failure()
    assert await numbers(url, natsoc_stream) == list(range(1050))


@pytest.mark.parametrize(("id", "status", "stored"), [("144", 1, 994), ("elsewhere", 0, 1050)])
async def test_a_live_writer_stops_it_only_in_its_own_aggregates(
    natsoc, natsoc_url, natsoc_log, tmp_path, id, status, stored
):
    async with FaultProxy(natsoc_url) as proxy:
        writing = proxy.wait_for_request(b"Nats-Batch-Id")
        writing.add_done_callback(lambda _: proxy.stall(requests=False))
        options = [many(tmp_path), "-s", proxy.url, "--timeout", 30]
        importing = asyncio.create_task(natsoc("import", natsoc_log.stream, *options))
        await writing
        await repository(natsoc_log)[0].append(id, [Placed()], expect=0)
        proxy.resume()
        assert (await importing).status == status
    assert await numbers(natsoc_url, natsoc_log.stream) == list(range(stored))


async def test_a_file_that_changes_under_it_stops_it(natsoc, natsoc_url, natsoc_log, tmp_path):
    file = many(tmp_path)
    async with FaultProxy(natsoc_url) as proxy:
        writing = proxy.wait_for_request(b"Nats-Batch-Id")
        writing.add_done_callback(lambda _: proxy.stall(requests=False))
        options = [file, "-s", proxy.url, "--timeout", 30]
        importing = asyncio.create_task(natsoc("import", natsoc_log.stream, *options))
        await writing
        with file.open("a") as opened:
            opened.write("\n")
        proxy.resume()
        assert "changed during the import" in (await importing).failure()


async def test_an_aggregates_guard_rides_on_its_last_message_of_the_batch(natsoc, natsoc_log):
    """On an earlier one, a cluster would let a rival in before the rest is stored."""
    (await natsoc("import", natsoc_log.stream, FIXTURE)).ok()
    for filter in ("order.1.>", "order.a%2Eb.>"):
        name = "Nats-Expected-Last-Subject-Sequence-Subject"
        *earlier, last = [r.stored_headers.get(name) async for r in natsoc_log.replay(filter)]
        assert (set(earlier), last) == ({None}, filter)


@pytest.mark.parametrize("parts", [1, 2], ids=["at once", "resumed"])
async def test_an_imported_history_is_read_by_its_links(natsoc, natsoc_url, other, tmp_path, parts):
    messages = [
        (f"order.{n % 3}.Paid", '{"cents":1}', {"Natsoc-Version": str(n // 3 + 1)})
        for n in range(1500)
    ]
    for part in range(1, parts + 1):
        file = write_export(tmp_path / "linked", messages[: 1500 * part // parts])
        assert (await natsoc("import", other, file)).status == 0
    async with FaultProxy(natsoc_url) as proxy, Log(other).connect(proxy.url) as log:
        scanned = proxy.wait_for_request("next_by_subj")
        assert (await repository(log)[1].load("1")).version == 500
        assert not scanned.done()
