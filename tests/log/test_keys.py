import asyncio
from uuid import uuid4

import pytest

from natsoc import Conflict, Guard, Rejected, Unsupported
from natsoc._format.keys import generated_key, make_key
from tests.log.support import (
    BRIEF,
    commit,
    everywhere,
    once,
    one_and_three,
    outlast_the_duplicate_window,
    put,
    write,
)


@everywhere
async def test_the_first_publish_under_a_key_wins_whatever_a_repeat_contains(site, log):
    first = await log.publish("order.1.placed", b"first", expect=Guard("order.1.>", 0), key="k")
    await put(log, "order.1.paid")
    other = await site.log()
    for guard in (None, *(Guard("order.1.>", n) for n in (0, 1, 2, 9)), Guard("stock.7", 5)):
        assert await other.publish("order.1.placed", b"again", expect=guard, key="k") == first
    assert await site.payloads() == [b"first", b"order.1.paid"]


@everywhere
async def test_the_first_transaction_under_a_key_wins_whatever_a_repeat_contains(site, log):
    first = await commit(log, "order.1.a", "stock.7", guards=[Guard("order.1.>", 0)], key="k")
    assert not first.duplicate
    await put(log, "order.1.b")
    before = await site.stored()
    for subjects in (["order.1.a", "stock.7"], ["order.2.a"], []):
        for guards in ([], [Guard("order.1.>", 0)], [Guard.stream(99), Guard("stock.7", 1)]):
            repeat = await commit(log, *subjects, guards=guards, key="k")
            assert (repeat.position, repeat.duplicate) == (first.position, True)
            assert repeat.guard("order.1.>") == first.guard("order.1.>")
    assert await site.stored() == before


@everywhere
async def test_the_scope_of_a_key_is_the_subject_of_a_publish(site, log):
    await log.publish("order.1", b"a", expect=None, key="k")
    await log.publish("order.2", b"b", expect=None, key="k")
    assert not (await commit(log, "order.1", key="k", data=b"c")).duplicate
    assert await site.payloads() == [b"a", b"b", b"c"]


@everywhere
async def test_after_the_duplicate_window_guards_and_markers_still_know_a_key(site):
    log = await site.log(config=BRIEF)
    guard = Guard("order.1.>", 0)
    guarded = await log.publish("order.1.a", b"", expect=guard, key="k")
    unguarded = await log.publish("order.2.a", b"", expect=None, key="k")
    tx = await commit(log, "order.3.a", "order.3.b", key="k")
    await put(log, "order.1.b")
    await outlast_the_duplicate_window(site)

    assert await log.publish("order.1.a", b"", expect=guard, key="k") == guarded
    with pytest.raises(Conflict):
        await log.publish("order.1.a", b"", expect=guard, key="another")
    repeat = await commit(log, "order.4.a", key="k")
    assert (repeat.position, repeat.duplicate) == (tx.position, True)
    assert await log.publish("order.2.a", b"", expect=None, key="k") > unguarded


@everywhere
@pytest.mark.parametrize("size", [1, 3])
async def test_a_refusal_records_no_key(site, size):
    log = await site.log()
    await put(log, "order.1.earlier")
    with pytest.raises(Conflict):
        await write(log, size, Guard("order.1.>", 0), key="k")
    await site.update(max_msgs=1)
    with pytest.raises(Rejected):
        await write(log, size, Guard("order.1.>", 1), key="k")
    await site.update(max_msgs=-1)
    await write(log, size, Guard("order.1.>", 1), key="k")
    assert await site.payloads() == [b"order.1.earlier", *[b"mine"] * size]


async def test_a_transaction_with_no_messages_records_no_key(log):
    assert not (await commit(log, guards=[Guard("order.1", 0)], key="k")).duplicate
    assert not (await commit(log, "order.1", key="k")).duplicate


@everywhere
async def test_simultaneous_calls_under_one_key_store_one_write(site):
    logs = [await site.log(url) for url in site.urls] * 2
    for n in range(5):
        for guard in (None, Guard(f"order.{n}.>", 0)):
            subject = f"order.{n}.a" if guard else f"stock.{n}"
            results = await asyncio.gather(
                *(log.publish(subject, b"", expect=guard, key="k") for log in logs)
            )
            assert len(set(results)) == 1
        done = await asyncio.gather(
            *(commit(log, "stock.a", "stock.b", key=f"{n}") for log in logs)
        )
        assert len({tx.position for tx in done}) == 1
        assert sum(not tx.duplicate for tx in done) == 1
    assert len(await site.payloads()) == 20


@one_and_three
async def test_any_text_or_uuid_is_a_key_and_none_is_stored_as_it_is(site, log):
    uuid = uuid4()
    keys = ["a.b *", " a.b *", "Zoë\r\nX: y", "\ud800", "secret" * 20_000, "natsoc:0:0", uuid]
    first = [await log.publish("order.1", b"", expect=None, key=key) for key in keys]
    assert [await log.publish("order.1", b"", expect=None, key=key) for key in keys] == first
    assert await log.publish("order.1", b"", expect=None, key=str(uuid)) == first[-1]
    await commit(log, "order.2", key="secret")
    assert [position.sequence for position in first] == [1, 2, 3, 4, 5, 6, 7]
    assert "secret" not in repr(await site.stored())


@once
async def test_a_stream_with_no_duplicate_window_refuses_a_key_that_it_could_not_recognise(site):
    await site.create(sources=[{"name": "ELSEWHERE"}])
    with pytest.warns(UserWarning, match="duplicate_window"):
        log = await site.log()
    with pytest.raises(Unsupported, match="--dupe-window"):
        await log.publish("order.1", b"", expect=None, key="k")
    for _ in range(2):
        assert (
            await log.publish("order.1", b"", expect=Guard("order.1", 0), key="k")
        ).sequence == 1


@pytest.mark.parametrize(
    ("guards", "key", "scope", "is_needed"),
    [
        ({"order.1.>": 0}, None, "order.1.Paid", False),
        ({}, "k", ">", False),
        ({}, None, "order.1.Paid", True),
        ({"order.2.>": 0}, None, "order.1.Paid", True),
        ({"order.1.>": 0}, generated_key("0" * 24, "order.1.Paid"), "order.1.Paid", True),
    ],
    ids=["guarded", "with a marker", "unguarded", "guarded elsewhere", "with a generated key"],
)
async def test_a_message_id_is_left_out_only_if_a_guard_stops_a_second_copy(
    log, guards, key, scope, is_needed
):
    session = log._connected()
    commit = session.build([("order.1.Paid", b"", "")], guards, make_key(key, scope), scope, None)
    assert commit.needs_message_id == is_needed
    commit.drop_message_id()
    await session.submit(commit, session.deadline())
    (record,) = [record async for record in log.replay("order.1.Paid")]
    assert "Nats-Msg-Id" not in record.stored_headers and "Natsoc-Commit" in record.stored_headers
