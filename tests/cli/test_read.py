import asyncio
import base64
from datetime import datetime

import pytest

from tests.support import api, until


async def sequences(natsoc, log, *arguments):
    return [o["sequence"] for o in (await natsoc("read", log.stream, "--json", *arguments)).objects]


async def test_json_has_every_message_exactly_and_no_marker(natsoc, filled):
    objects = (await natsoc("read", filled.stream, "--json")).objects
    records = [record async for record in filled.replay()]
    assert len(records) == 9
    for line, record in zip(objects, records, strict=True):
        data = line["data"].encode() if "data" in line else base64.b64decode(line["data_base64"])
        assert (line["sequence"], line["subject"]) == (record.sequence, record.subject)
        assert (data, line["headers"]) == (record.data, record.stored_headers)
        assert datetime.fromisoformat(line["time"]) == record.time


async def test_the_table_groups_messages_by_commit(natsoc, filled):
    titles, *rows = (await natsoc("read", filled.stream)).ok().splitlines()
    assert titles.split()[:2] == ["COMMIT", "SEQUENCE"]
    marks = [row.split()[0] for row in rows]
    assert [mark if len(mark) < 8 else "c" for mark in marks] == list("c+cc+cc-c")
    assert rows[0].split()[-3:] == ["order.1.Placed", "1", '{"sku":"Zoë"}']
    assert rows[5].endswith("<6 bytes: fa fb fc fd fe ff>")


async def test_it_starts_and_stops_where_a_replay_does(natsoc, natsoc_log):
    log = natsoc_log
    at = [await log.publish(f"order.{n % 2}.x", b"", expect=None) for n in range(5)]
    times = [record.time.isoformat() async for record in log.replay()]
    for arguments, expected in [
        (["order.1.>"], [2, 4]),
        (["nothing.>"], []),
        (["--after", 1, "--until", 3], [2, 3]),
        (["--after", at[1], "--until", at[3]], [3, 4]),
        (["--since", times[2], "--until", times[3]], [3, 4]),
        (["--since", "1h", "--limit", 2], [1, 2]),
        (["--until", 0], []),
        (["--limit", 0, "--follow"], []),
    ]:
        assert await sequences(natsoc, log, *arguments) == expected, arguments


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--since", "2026-01-31T12:00"], "with its zone"),
        (["--since", f"{10**30}d"], "an age"),
        (["--after", "yesterday"], "a sequence"),
        (["--limit", "-1"], "--limit"),
        (["--follow", "--until", "3"], "cannot go together"),
    ],
)
async def test_a_bad_start_or_stop_is_a_usage_error(natsoc, arguments, said):
    assert said in (await natsoc("read", "ORDERS", *arguments)).failure(2)


async def test_a_malformed_filter_is_named(natsoc, natsoc_log):
    assert "malformed" in (await natsoc("read", natsoc_log.stream, "a..b")).failure()


async def test_follow_goes_from_history_to_new_messages(natsoc, nc, natsoc_log):
    for subject in ("order.1.a", "order.1.b", "stock.1.a"):
        await natsoc_log.publish(subject, b"", expect=None)
    options = ["order.>", "--follow", "--after", 1, "--limit", 3]
    reading = asyncio.create_task(sequences(natsoc, natsoc_log, *options))

    async def is_following():
        assert not reading.done()
        return (await nc.jetstream().stream_info(natsoc_log.stream)).state.consumer_count

    await until(is_following)
    for subject in ("order.1.c", "stock.1.b", "order.1.d"):
        await natsoc_log.publish(subject, b"", expect=None)
    assert await reading == [2, 4, 6]


async def test_a_work_queue_is_read_without_being_consumed(natsoc, nc, natsoc_stream):
    config = {"name": natsoc_stream, "subjects": ["order.>"], "retention": "workqueue"}
    await api(nc, f"STREAM.CREATE.{natsoc_stream}", config)
    for _ in range(3):
        await nc.jetstream().publish("order.1.x", b"job")
    assert "would delete" in (await natsoc("read", natsoc_stream, "--follow")).failure()
    for _ in range(2):
        assert len((await natsoc("read", natsoc_stream, "--json")).objects) == 3


@pytest.mark.parametrize("command", [["read"], ["read", "--json"], ["check", "--deep"]])
async def test_stored_text_is_neither_an_escape_nor_markup(natsoc, nc, natsoc_log, command):
    text = "\x1b[2J\x9b\x7f\u202e[red]x[/bold]:smile:"
    await nc.jetstream().publish(
        f"order.{text}.x", f"{text}\r\nforged".encode(), headers={"Natsoc-Version": text}
    )
    ran = await natsoc(command[0], natsoc_log.stream, *command[1:])
    assert ran.err == "" and "[red]x[/bold]:smile:" in ran.out
    assert ran.out.replace("\n", "").isprintable() and "\nforged" not in ran.out


async def test_metadata_has_a_column_if_it_is_asked_for(natsoc, filled):
    titles, *rows = (await natsoc("read", filled.stream, "--metadata")).ok().splitlines()
    assert titles.split()[-2:] == ["METADATA", "DATA"]
    assert [row.split()[-2] for row in rows[:3]] == ['{"by":"ann"}', '{"by":"ann"}', "-"]


async def test_an_aggregates_name_alone_gets_a_suggestion(natsoc, filled):
    for options in ([], ["--json"]):
        ran = await natsoc("read", filled.stream, "order.1", *options)
        assert ran == (0, "", "natsoc: nothing matches order.1; try 'order.1.>'\n")
    for arguments in (["order.9"], ["order.1.Paid", "--limit", 0], ["order.9.>"]):
        assert (await natsoc("read", filled.stream, *arguments)).ok() == ""
