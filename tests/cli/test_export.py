import asyncio
import json
import os
import sqlite3

import pytest

from natsoc import Log
from natsoc.testing import FaultProxy, Server
from tests.cli.support import FIXTURE, flood


async def test_a_file_is_the_json_lines_between_an_opening_and_a_closing(natsoc, filled, tmp_path):
    assert "Exported 9 messages" in (await natsoc("export", filled.stream, tmp_path / "f")).ok()
    opening, *messages, closing = map(json.loads, (tmp_path / "f").read_text().splitlines())
    subjects = ["order.>", "stock.>", "blob.>"]
    assert opening == {"natsoc_export": 1, "stream": filled.stream, "subjects": subjects}
    assert messages == (await natsoc("read", filled.stream, "--json")).objects
    assert closing == {"natsoc_end": True, "messages": 9}
    assert (await natsoc("export", filled.stream, "-")).ok() == (tmp_path / "f").read_text()
    assert os.listdir(tmp_path) == ["f"] and (tmp_path / "f").stat().st_mode & 0o077 == 0


async def test_a_file_is_replaced_only_when_forced(natsoc, natsoc_log, tmp_path):
    file, link = tmp_path / "f", tmp_path / "link"
    file.write_text("good")
    file.chmod(0o640)
    link.symlink_to(file)
    assert "--force" in (await natsoc("export", natsoc_log.stream, file)).failure()
    assert file.read_text() == "good"
    (await natsoc("export", natsoc_log.stream, link, "--force")).ok()
    assert "natsoc_end" in file.read_text() and file.stat().st_mode & 0o777 == 0o640
    assert link.is_symlink()


async def test_a_file_that_appears_meanwhile_is_kept(natsoc, natsoc_url, filled, tmp_path):
    async with FaultProxy(natsoc_url) as proxy:
        reading = proxy.drop_request(b"DIRECT.GET")
        options = ["-s", proxy.url, "--timeout", 3]
        exporting = asyncio.create_task(natsoc("export", filled.stream, tmp_path / "f", *options))
        await reading
        (tmp_path / "f").write_text("another's")
        assert "--force" in (await exporting).failure()
    assert (tmp_path / "f").read_text() == "another's" and os.listdir(tmp_path) == ["f"]


async def test_a_failed_export_leaves_the_good_file(natsoc, natsoc_url, natsoc_log, tmp_path):
    await flood(natsoc_log, 1500)
    (tmp_path / "f").write_text("good")
    async with FaultProxy(natsoc_url) as proxy:
        second_page = proxy.drop_request(b'"seq":1001')
        second_page.add_done_callback(lambda _: proxy.refuse())
        options = ["--force", "-s", proxy.url, "--timeout", 1]
        (await natsoc("export", natsoc_log.stream, tmp_path / "f", *options)).failure()
        assert second_page.done()
    assert (tmp_path / "f").read_text() == "good" and os.listdir(tmp_path) == ["f"]


@pytest.mark.parametrize(("name", "said"), [("no/f", "No such file"), ("", "Is a directory")])
async def test_an_impossible_path_is_named(natsoc, natsoc_log, tmp_path, name, said):
    error = (await natsoc("export", natsoc_log.stream, tmp_path / name)).failure()
    assert f"{tmp_path / name}: {said}" in error


async def test_it_warns_of_what_import_would_refuse(natsoc, nc, natsoc_log, tmp_path):
    await nc.jetstream().publish("order.1.x", b"", headers={"Note": "a\x01b"})
    ran = await natsoc("export", natsoc_log.stream, tmp_path / "f")
    assert ran.status == 0 and "1 message cannot be imported exactly; at sequence 1" in ran.err


async def test_a_commit_that_never_ended_is_not_copied_or_buried(natsoc, nc, filled):
    await nc.jetstream().publish("stock.9.x", b"", headers={"Natsoc-Commit": "abc 1 2"})
    ran = await natsoc("export", filled.stream, "-")
    assert ran.status == 0 and "commit at sequence 12 is left out" in ran.err
    assert "stock.9" not in ran.out and '"messages":9' in ran.out
    assert "only a first part" in (await natsoc("import", filled.stream, FIXTURE)).failure()
    checked = await natsoc("check", filled.stream)
    assert checked.status == 1 and "only a first part" in checked.out


async def test_a_commit_whose_end_was_erased_is_copied(natsoc, nc, natsoc_log):
    async with natsoc_log.transaction() as tx:
        tx.publish("order.1.kept", b"")
        tx.publish("order.2.erased", b"")
    await nc.jetstream().delete_msg(natsoc_log.stream, 2)
    assert "order.1.kept" in (await natsoc("export", natsoc_log.stream, "-")).ok()


async def test_a_full_temporary_folder_stops_an_import_but_no_export(
    natsoc, natsoc_log, tmp_path, monkeypatch
):
    def connect_with_little_room(name, connect=sqlite3.connect):
        notes = connect(name)
        notes.execute("PRAGMA max_page_count = 3")
        return notes

    await flood(natsoc_log, 500)
    monkeypatch.setattr(sqlite3, "connect", connect_with_little_room)
    ran = await natsoc("export", natsoc_log.stream, tmp_path / "f")
    assert "Exported 500" in ran.out and "were not checked" in ran.err
    assert "set TMPDIR" in (await natsoc("import", natsoc_log.stream, tmp_path / "f")).failure()


async def test_the_markers_of_keyed_publishes_and_refusals_trouble_no_command(
    natsoc, natsoc_log, nc, tmp_path
):
    stream, file = natsoc_log.stream, tmp_path / "export.jsonl"
    for key in ("one", "two"):
        await natsoc_log.publish("blob.1", b"", expect=None, key=key)
        await nc.jetstream().publish(f"_natsoc.{stream}.guard", headers={"Nats-Msg-Id": key})
    assert (await natsoc("check", stream, "--deep", "--strict")).status == 0
    assert len((await natsoc("read", stream, "--json")).objects) == 2
    assert (await natsoc("export", stream, file)).status == 0
    async with Server() as elsewhere:
        assert (await natsoc("import", stream, file, "--server", elsewhere.url)).status == 0
        async with Log(stream).connect(elsewhere.url) as copy:
            end = await copy.head()
            assert await copy.publish("blob.1", b"", expect=None, key="two") == end
