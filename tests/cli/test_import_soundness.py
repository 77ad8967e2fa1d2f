"""What import accepts, natsoc can read; and what natsoc stored, import accepts."""

import json

import pytest

from natsoc import Log, atomically
from natsoc._cli.shared.aggregates import Aggregates
from natsoc._cli.transfer.versions import check_versions
from natsoc.testing import Server
from tests.cli.support import FIXTURE, SUBJECTS, Paid, Placed, exists, repository, write_export
from tests.support import api

LAYOUTS = [
    "{store}.{id}.{type}",
    "{store}.{id}",
    "{store}.{type}.{id}",
    "{store}.eu.{id}",
    "{store}.bücher.{id}.{type}",
    "{store}.{id}.événements.{type}",
    "{store}.eu.{type}.{id}",
]


def event(subject, version=None, **headers):
    stated = {} if version is None else {"Natsoc-Version": str(version)}
    return subject, "{}", stated | {name.replace("_", "-"): v for name, v in headers.items()}


def history(*versions, id="1"):
    return [event(f"order.{id}.Paid", version) for version in versions]


UNSOUND = {
    "gap": (history(1, 2, 4), "line 4: order.1.> jumps from version 2 to 4"),
    "gap after a foreign event": (history(1, None, 4), "line 4: order.1.> jumps from version 2"),
    "gap beside a whole one": (
        [*history(1, 2, id="2"), *history(1, 3)],
        "line 5: order.1.> jumps from version 1 to 3",
    ),
    "years": (history(1991, 1992), "line 2: order.1.> starts at version 1991"),
    "repeat": (history(1, 2, 2), "line 4: order.1.> repeats version 2"),
    "two firsts": ([event("order.1.Placed", 1), *history(1)], "line 3: order.1.> repeats"),
    "unescaped id": (
        [*history(1, 2, id="Zoë"), *history(1)],
        "line 2: no id leads to order.Zoë.Paid",
    ),
    "numbered across aggregates": ([*history(1), *history(2, id="2")], "line 3: order.2.> starts"),
    "id in lower-case hex": (history(1, id="a%2eb"), "line 2: no id leads"),
    "long id": (history(1, id="x" * 257), "line 2: no id leads"),
    "metadata": ([event("order.1.Paid", Natsoc_Metadata="{'by': 1}")], "line 2: header Natsoc-M"),
    "metadata list": ([event("order.1.Paid", Natsoc_Metadata="[]")], "not a JSON object"),
    "key as text": ([event("order.1.Paid", Natsoc_Key="request-1")], "line 2: header Natsoc-Key"),
    "key in capitals": ([event("order.1.Paid", Natsoc_Key="AB" * 16)], "lower-case hex"),
    "letter case": ([event("order.1.Paid", natsoc_revision="2")], "spell it Natsoc-Revision"),
    "earliest first": (
        [*history(2), event("order.2.Paid", NATSOC_VERSION="1")],
        "line 2: order.1.> starts",
    ),
}


@pytest.mark.parametrize("fault", UNSOUND)
async def test_an_unsound_file_is_named_by_line_and_stored_only_as_is(
    natsoc, nc, natsoc_stream, tmp_path, fault
):
    messages, said = UNSOUND[fault]
    command = ["import", natsoc_stream, write_export(tmp_path / "f", messages)]
    assert said in (await natsoc(*command, "--dry-run")).failure()
    assert said in (await natsoc(*command)).failure()
    assert not await exists(nc, natsoc_stream)
    ran = await natsoc(*command, "--as-is")
    assert f"Imported {len(messages)} " in ran.out and said in ran.err


async def test_an_event_id_is_unique_in_the_whole_file(natsoc, natsoc_log, tmp_path):
    file = write_export(tmp_path / "f", [event(f"order.{n}.Paid", 1) for n in range(1500)])
    file.write_text(file.read_text().replace('"id-1400"', '"id-7"'))
    error = (await natsoc("import", natsoc_log.stream, file)).failure()
    assert "line 1401: an earlier message has the id 'id-7'" in error
    assert (await natsoc_log.head()).sequence == 0


async def test_repeated_commit_ids_message_ids_and_keys_lose_nothing(natsoc, natsoc_log, tmp_path):
    """Two filtered copies of one commit share its id, and its key."""
    same = {"Natsoc_Commit": "c 1 1", "Nats_Msg_Id": "m", "Natsoc_Key": f"{'a' * 32} permanent"}
    file = write_export(tmp_path / "f", [event("order.1.Paid", n, **same) for n in (1, 2, 3)])
    (await natsoc("import", natsoc_log.stream, file)).ok()
    events = (await repository(natsoc_log)[0].read("1")).events
    assert [(e.version, e.event_id) for e in events] == [(n, f"id-{n}") for n in (1, 2, 3)]


@pytest.mark.parametrize("versions", [(None, None, 3), (1, None, 2, 3)], ids=["seen", "unseen"])
async def test_other_writers_events_need_no_versions(natsoc, natsoc_log, tmp_path, versions):
    raw = event("blob.Zoë.x", Natsoc_Later="anything")
    file = write_export(tmp_path / "f", [*history(*versions), raw])
    (await natsoc("import", natsoc_log.stream, file)).ok()
    read = await repository(natsoc_log)[0].read("1")
    assert (read.version, len(read.events)) == (3, len(versions))


async def test_new_versions_do_not_go_on_from_others_in_the_stream(natsoc, natsoc_log, tmp_path):
    command = ["import", natsoc_log.stream, write_export(tmp_path / "f", history(1, 1))]
    assert (await natsoc(*command, "--as-is")).status == 0
    write_export(tmp_path / "f", history(1, 2, 3))
    assert "already has other events" in (await natsoc(*command)).failure()


async def fill_in_layout(log, nc, layout):
    """Another writer comes first, so that the layout shows only late."""
    store, orders = repository(log, layout=layout)
    for id in ("1", "2"):
        subject = layout.format(store="order", id=id, type="Paid")
        await nc.jetstream().publish(subject, b"{}", headers={"Natsoc-Type": "Paid"})
    await repository(log, "stock")[0].append("1", [Placed(), Paid()], expect=0)
    for id in ("1", "2", "Zoë"):
        await orders.execute(id, lambda _: [Placed(), Paid()], key="k")

    async def pay_all(unit):
        for id in ("1", "2", "3"):
            await unit.execute(orders, id, lambda _: [Paid()])

    await atomically(log, pay_all, key="all")
    return {id: (await store.read(id)).version async for id in store.ids()}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_what_natsoc_stored_is_imported_also_from_a_copy_without_guards(
    natsoc, nc, natsoc_log, tmp_path, layout
):
    versions, file = await fill_in_layout(natsoc_log, nc, layout), tmp_path / "f"
    async with Server() as elsewhere:
        there = ["-s", elsewhere.url]
        async with Log("COPY", subjects=SUBJECTS).connect(elsewhere.url) as copy:
            store, _ = repository(copy, layout=layout)
            await copy.ingest(natsoc_log.replay())
            (await natsoc("export", "COPY", file, *there)).ok()
            assert "Imported 0" in (await natsoc("import", natsoc_log.stream, file)).out
            await nc.jetstream().purge_stream(natsoc_log.stream)
            assert "Imported 13" in (await natsoc("import", natsoc_log.stream, file)).out
            named = layout.replace("{store}", "order")
            (await natsoc("import", natsoc_log.stream, file, "--layout", named)).ok()
            (await natsoc("export", natsoc_log.stream, file, "--force")).ok()
            assert "13 already there" in (await natsoc("import", "COPY", file, *there)).out
            assert {id: (await store.read(id)).version for id in versions} == versions


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_a_commit_cut_from_the_middle_is_noticed_in_any_layout(
    natsoc, nc, natsoc_log, tmp_path, layout
):
    versions, file = await fill_in_layout(natsoc_log, nc, layout), tmp_path / "f"
    whole = (await natsoc("export", natsoc_log.stream, "-")).objects
    await nc.jetstream().purge_stream(natsoc_log.stream)
    cut = [*whole[:7], *whole[9:-1], {"natsoc_end": True, "messages": 11}]
    file.write_text("\n".join(map(json.dumps, cut)))
    error = (await natsoc("import", natsoc_log.stream, file)).failure()
    assert "line 11" in error and "jumps from version 1 to 4" in error and "--layout" not in error
    file.write_text("\n".join(map(json.dumps, whole)))
    (await natsoc("import", natsoc_log.stream, file)).ok()
    async with Log(natsoc_log.stream).connect(nc) as log:
        store, _ = repository(log, layout=layout)
        assert {id: (await store.read(id)).version for id in versions} == versions


async def test_whole_aggregates_can_be_picked_from_a_file(natsoc, natsoc_log, tmp_path):
    opening, *lines = FIXTURE.read_text().splitlines()
    picked = [line for line in lines if '"subject":"order.1.' in line]
    (tmp_path / "f").write_text("\n".join([opening, *picked, '{"natsoc_end":true,"messages":4}']))
    (await natsoc("import", natsoc_log.stream, tmp_path / "f")).ok()
    assert (await repository(natsoc_log)[0].read("1")).version == 4


def test_a_layout_that_nothing_names_is_told_of_and_a_given_one_decides():
    rows = [(1, "a.b.1.X", 1, False), (2, "a.b.2.X", 1, False), (3, "a.b.1.Y", 2, False)]
    assert check_versions(lambda: rows, Aggregates(None, "S")) == ([], ["a"])
    assert check_versions(lambda: rows, Aggregates(["a.b.{id}.{type}"], "S")) == ([], [])
    ((place, _),), _ = check_versions(lambda: rows, Aggregates(["a.b.{type}.{id}"], "S"))
    assert place == 2


@pytest.mark.parametrize(
    "headers", [{"Natsoc-Version": "7"}, {"natsoc-version": "1"}, {"Natsoc-Metadata": "x"}]
)
async def test_export_says_what_import_will_refuse(natsoc, nc, natsoc_log, tmp_path, headers):
    await nc.jetstream().publish("order.1.x", b"", headers=headers)
    ran = await natsoc("export", natsoc_log.stream, tmp_path / "f")
    warning, _, cause = ran.err.strip().partition("; at sequence 1, ")
    assert ran.status == 0 and "import will refuse this file" in warning
    assert (
        f"line 2: {cause}" in (await natsoc("import", natsoc_log.stream, tmp_path / "f")).failure()
    )


async def test_export_says_when_joining_spoils_a_header(natsoc, nc, natsoc_log, tmp_path):
    twice = {"Natsoc-Version": "1", " Natsoc-Version": "1"}  # nats-py trims the name
    await nc.jetstream().publish("order.1.x", b"", headers=twice)
    ran = await natsoc("export", natsoc_log.stream, tmp_path / "f")
    assert ran.status == 0 and "header Natsoc-Version is repeated" in ran.err
    assert "line 2" in (await natsoc("import", natsoc_log.stream, tmp_path / "f")).failure()


async def test_export_says_when_the_stream_no_longer_has_a_subject(natsoc, nc, filled, tmp_path):
    config = (await api(nc, f"STREAM.INFO.{filled.stream}"))["config"]
    config["subjects"].remove("blob.>")
    await api(nc, f"STREAM.UPDATE.{filled.stream}", config)
    ran = await natsoc("export", filled.stream, tmp_path / "f")
    assert ran.status == 0 and "need --subject" in ran.err and "blob.bytes" in ran.err


async def test_a_second_import_may_not_bring_an_event_id_that_the_stream_has(
    natsoc, natsoc_log, tmp_path
):
    """A saga would take the second event for a repeat of the first."""
    first = write_export(tmp_path / "first", history(1, id="1"))
    second = write_export(tmp_path / "second", history(1, id="2"))
    for _ in range(2):
        assert (await natsoc("import", natsoc_log.stream, first)).status == 0
    refused = (await natsoc("import", natsoc_log.stream, second)).failure()
    assert "line 2: the stream has, at sequence 1, another message with the id 'id-1'" in refused
    assert (await natsoc_log.head()).sequence == 1

    anyway = await natsoc("import", natsoc_log.stream, second, "--as-is")
    assert anyway.status == 0 and "warning" in anyway.err and "'id-1'" in anyway.err


async def test_an_import_may_not_bring_a_commit_whose_key_the_stream_has(
    natsoc, natsoc_log, tmp_path
):
    async with natsoc_log.transaction(key="checkout") as tx:
        tx.publish("order.1.Paid", b"{}")
    key = (await anext(natsoc_log.replay())).stored_headers["Natsoc-Key"]
    again = event("order.2.Paid", Natsoc_Commit=f"{'0' * 24} 1 1", Natsoc_Key=key)
    file = write_export(tmp_path / "file", [again])
    refused = (await natsoc("import", natsoc_log.stream, file)).failure()
    assert "line 2" in refused and "another commit with this one's key" in refused
    assert await natsoc_log.head() == tx.position
