"""What natsoc relies on the server to do, shown with plain nats-py.

If one of these fails on a new release, a guarantee may have gone with it.
"""

import asyncio
import json
from uuid import uuid4

import pytest

from natsoc._format.headers import from_lines
from natsoc._wire.acks import probe
from tests.log.support import on, once, one_and_three
from tests.support import eventually

LAST = "Nats-Expected-Last-Sequence"
ON_SUBJECT = "Nats-Expected-Last-Subject-Sequence"
FILTER = "Nats-Expected-Last-Subject-Sequence-Subject"
ID = "Nats-Msg-Id"


@pytest.fixture(autouse=True)
async def stream(site):
    await site.create()


def guard(filter, sequence):
    return {ON_SUBJECT: str(sequence), FILTER: filter}


def code(ack):
    return ack.get("error", {}).get("err_code")


async def send(site, subject, headers=None, nc=None):
    async def attempt():
        ack = json.loads((await (nc or site.nc).request(subject, b"", 30, headers=headers)).data)
        assert nc or code(ack) not in (10158, 10164), "a cluster says so for a moment after an ack"
        return ack

    return await eventually(attempt)


async def batch(site, *messages, id=None, commit="1", nc=None, skip=None):
    """Send `(subject, headers)` pairs, with a reply subject on the last alone."""
    nc, id = nc or site.nc, id or uuid4().hex
    for n, (subject, headers) in enumerate(messages, 1):
        headers = {"Nats-Batch-Id": id, "Nats-Batch-Sequence": str(n), **headers}
        if n == len(messages):
            return await send(site, subject, headers | {"Nats-Batch-Commit": commit}, nc)
        if n != skip:
            await nc.publish(subject, headers=headers)


async def page(site, **query):
    inbox = await site.nc.subscribe(site.nc.new_inbox())
    await site.nc.publish(
        f"$JS.API.DIRECT.GET.{site.stream}", json.dumps(query).encode(), inbox.subject
    )
    replies = [(await inbox.next_msg(30)).headers]
    while "Nats-Sequence" in replies[-1]:
        replies.append((await inbox.next_msg(30)).headers)
    return replies


@one_and_three
async def test_a_guard_is_compared_with_the_newest_surviving_match(site):
    for subject in ("order.1.a", "order.2.a", "order.1.b"):
        await send(site, subject)
    refusal = await send(site, "stock.7", guard("order.1.>", 2))
    assert code(refusal) == 10071 and refusal["error"]["description"].endswith(": 3")
    assert refusal["stream"] == site.stream
    await site.erase(3)
    assert (await send(site, "stock.7", guard("order.1.>", 1)))["seq"] == 4


@one_and_three
async def test_a_guard_that_is_malformed_or_outside_the_stream_passes(site):
    await send(site, "order.1.a")
    for headers in (guard("order..>", 0), guard("orders.1.>", 0), {ON_SUBJECT.lower(): "0"}):
        assert code(await send(site, "order.1.a", headers)) is None


@once
async def test_only_the_streams_own_guard_outlives_its_newest_message(site):
    await send(site, "order.1")
    await site.erase(1)
    assert code(await send(site, "order.1", {LAST: "0"})) == 10071
    assert code(await send(site, "order.1", guard(">", 0))) is None


@one_and_three
async def test_a_resent_write_is_refused_in_a_way_that_differs_by_its_kind(site):
    headers = {ID: "single", **guard("order.1.>", 0)}
    await send(site, "order.1.a", headers)
    again = await send(site, "order.1.a", headers)
    assert again.get("duplicate") if site.cluster else code(again) == 10071
    assert (await send(site, "stock.7", {ID: "single"}))["duplicate"], "ids are stream-wide"
    for expected in (None, 10201):
        assert code(await batch(site, ("order.2", {}), ("order.3", {ID: "batch"}))) == expected
    assert await site.count() == 3


@one_and_three
async def test_a_probe_finds_a_known_id_is_never_stored_and_blocks_no_id(site):
    async def ask(subject, id):
        subject, _, lines = probe(subject, b"", id)
        return await send(site, subject, from_lines(lines), site.nc)

    assert code(await ask("order.1", "single")) == 10111, "on an empty stream"
    assert (await send(site, "order.1", {ID: "single"}, site.nc))["seq"] == 1
    assert code(await ask("order.1", "batch")) == 10111
    assert (await batch(site, ("order.1", {}), ("order.1", {ID: "batch"})))["seq"] == 3
    await send(site, "order.1")

    async def answers():
        for subject in ("order.1", "stock.never"):
            for id, sequence in [("single", 1), ("batch", 3)]:
                ack = await ask(subject, id)
                assert (ack.get("duplicate"), ack["seq"]) == (True, sequence)
            assert code(await ask(subject, "unknown")) == 10111

    await eventually(answers)
    assert (await site.info())["state"]["last_seq"] == 4
    ack = await send(site, "order.1", {ID: "unknown"}, site.nc)
    assert (ack["seq"], ack.get("duplicate")) == (5, None)


@one_and_three
async def test_a_probe_with_a_ttl_finds_a_known_id_only_on_a_single_replica(site):
    await send(site, "order.1", {ID: "known"})
    known, unknown = [
        await send(site, "order.1", from_lines(probe("order.1", b"", id, with_ttl=True)[2]))
        for id in ("known", "unknown")
    ]
    if site.cluster:
        assert code(known) == code(unknown) == 10166
    else:
        assert (known["duplicate"], code(unknown)) == (True, 10111)


@one_and_three
async def test_a_batch_is_acknowledged_with_its_last_sequence_and_its_id_is_forgotten(site):
    for end in (2, 4):
        ack = await batch(site, ("order.1", {}), ("stock.7", {}), id="same")
        assert (ack["seq"], ack["batch"], ack["count"]) == (end, "same", 2)


@one_and_three
async def test_a_batch_with_a_hole_a_stale_guard_or_too_many_messages_stores_nothing(site):
    plain = ("order.1", {})
    assert code(await batch(site, plain, plain, plain, skip=2)) == 10176
    assert code(await batch(site, plain, ("nowhere", {}), plain)) == 10176
    assert code(await batch(site, plain, ("order.2", guard("stock.>", 1)), plain)) == 10071
    assert code(await batch(site, *[plain] * 1001)) == 10199
    assert (await site.info())["state"]["last_seq"] == 0


@one_and_three
async def test_the_guards_of_a_batch_see_the_state_before_it(site):
    new = guard("order.1.>", 0)
    assert (await batch(site, ("order.1.a", new), ("order.1.b", new)))["seq"] == 2


@one_and_three
async def test_some_guards_work_only_early_in_a_batch(site):
    assert code(await batch(site, ("order.1", {}), ("order.2", {LAST: "0"}))) is not None
    assert code(await batch(site, ("order.1", {}), ("order.2", guard("order.1", 0)))) == 10164
    assert (await batch(site, ("order.2", guard("order.1", 0)), ("order.1", {})))["seq"] == 2


@on("three")
async def test_of_batches_that_race_under_identical_filters_at_most_one_commits(site):
    clients = [await site.client(url) for url in site.urls]
    for n in range(30):
        messages = [(f"order.{n}.a", guard(f"order.{n}.>", 0)), *[(f"order.{n}.b", {})] * 2]
        acks = await asyncio.gather(*(batch(site, *messages, nc=nc) for nc in clients))
        codes = [code(ack) for ack in acks]
        assert codes.count(None) == 1 and set(codes) <= {None, 10071, 10164}


@one_and_three
async def test_the_leader_gives_the_newest_match_of_a_wildcard(site):
    await batch(site, ("order.1.a", {}), ("order.1.b", {}), ("order.2.a", {}))
    get = f"STREAM.MSG.GET.{site.stream}"
    assert (await site.api(get, {"last_by_subj": "order.1.>"}))["message"]["seq"] == 2
    assert code(await site.ask(get, {"last_by_subj": "order.3.>"})) == 10037


@once
async def test_a_page_is_a_chain_that_ends_with_a_status(site):
    for subject in ("order.1", "stock.7", "order.2", "order.3"):
        await send(site, subject)
    *messages, end = await page(site, seq=1, next_by_subj="order.>", batch=9)
    chain = [(m["Nats-Last-Sequence"], m["Nats-Sequence"]) for m in messages]
    assert (chain, end["Status"]) == ([("0", "1"), ("1", "3"), ("3", "4")], "204")
    assert {m["Nats-Stream"] for m in messages} == {site.stream}
    assert [r["Status"] for r in await page(site, seq=1, next_by_subj="stock.8", batch=9)] == [
        "404"
    ]


@once
async def test_a_stream_names_its_leaders_release_and_keeps_the_metadata_it_was_given(site):
    await site.update(metadata={"id": "kept"})
    metadata = (await site.info())["config"]["metadata"]
    assert metadata["id"] == "kept"
    assert metadata["_nats.ver"].startswith(f"2.{site.nc.connected_server_version.minor}.")
