import asyncio
from functools import partial
from uuid import uuid4

import pytest

from natsoc import (
    Conflict,
    Guard,
    InvalidInput,
    KeyReused,
    OutcomeUnknown,
    Rejected,
    Unavailable,
    Unsupported,
)
from natsoc._format.keys import generated_key, make_key
from tests.log.support import (
    BRIEF,
    commit,
    everywhere,
    once,
    one_and_three,
    outlast_the_duplicate_window,
    put,
    read,
    write,
)
from tests.support import PATIENCE, eventually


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
    before = await site.payloads()
    for subjects in (["order.1.a", "stock.7"], ["order.2.a"], []):
        for guards in ([], [Guard("order.1.>", 0)], [Guard.stream(99), Guard("stock.7", 1)]):
            repeat = await commit(log, *subjects, guards=guards, key="k")
            assert (repeat.position, repeat.duplicate) == (first.position, True)
            assert repeat.guard("order.1.>") == first.guard("order.1.>")
    assert await site.payloads() == before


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
    assert await log.publish("order.2.a", b"", expect=None, key="k") == unguarded


GUARDS = (None, Guard("order.1.>", 0), Guard("stock.7", 0), Guard.stream(0), Guard("order.2", 9))


@one_and_three
@pytest.mark.parametrize("first_guard", GUARDS[:4], ids=str)
async def test_the_key_of_a_publish_is_kept_for_good_whatever_the_guards(site, first_guard):
    log = await site.log(config=BRIEF)
    first = await log.publish("order.1.a", b"first", expect=first_guard, key="k")
    await outlast_the_duplicate_window(site)
    for each in (log, await site.log()):
        for guard in (*GUARDS, await each.guard("order.1.>")):
            assert await each.publish("order.1.a", b"again", expect=guard, key="k") == first
    assert [record.data async for record in log.replay("order.>")] == [b"first"]


async def test_a_copy_keeps_the_key_of_a_publish(site, log):
    await log.publish("order.1.a", b"first", expect=None, key="k")
    records = await read(log.replay())
    await site.api(f"STREAM.DELETE.{site.stream}")
    copy = await site.log()
    end = await copy.ingest(records)
    assert await copy.publish("order.1.a", b"again", expect=None, key="k") == end
    assert await site.payloads() == [b"first"]


async def publish_without_a_marker(site):
    id = make_key("k", "order.1.a").id
    headers = {"Nats-Msg-Id": id, "Natsoc-Commit": f"{'0' * 24} 1 1", "Natsoc-Key": id}
    await site.nc.jetstream(timeout=PATIENCE).publish("order.1.a", b"first", headers=headers)


@one_and_three
async def test_a_key_that_an_earlier_release_published_without_a_marker_is_recognised(site, log):
    await publish_without_a_marker(site)
    for guard in (*GUARDS, Guard("order.1.>", 1)):
        assert (await log.publish("order.1.a", b"again", expect=guard, key="k")).sequence == 1
    assert [record.data async for record in log.replay("order.>")] == [b"first"]


@one_and_three
async def test_such_a_key_is_recognised_after_the_window_under_its_first_guard(site):
    # It is brief from the start: the server's timer can miss an update that shortens it.
    log = await site.log(config=BRIEF)
    await publish_without_a_marker(site)
    await outlast_the_duplicate_window(site)
    assert (await log.publish("order.1.a", b"again", expect=GUARDS[1], key="k")).sequence == 1
    assert [record.data async for record in log.replay("order.>")] == [b"first"]


@one_and_three
async def test_on_a_stream_without_markers_a_publish_still_takes_a_key(site):
    await site.create()
    log = await site.log()
    first = await log.publish("order.1.a", b"first", expect=None, key="k")
    assert await log.publish("order.1.a", b"again", expect=None, key="k") == first
    with pytest.raises(Conflict):
        await log.publish("order.1.a", b"", expect=Guard("order.1.>", 0), key="another")
    assert await site.count() == 1


@one_and_three
@pytest.mark.parametrize("size", [1, 3])
async def test_a_generated_key_is_kept_for_good_too_and_takes_no_marker(site, proxy, size):
    log = await site.log(config=BRIEF)
    await put(log, "order.1.placed")
    hasty = await site.hasty_log(proxy.url, timeout=1)
    proxy.stall(requests=False)
    with pytest.raises(OutcomeUnknown) as unknown:
        await write(hasty, size, None)
    proxy.resume()
    await site.holds(1 + size)
    await outlast_the_duplicate_window(site)
    for each in (hasty, log):
        for guard in (None, await log.guard("order.1.>")):
            repeat = partial(write, each, size, guard, key=unknown.value.key)
            assert (await eventually(repeat, Unavailable)).sequence == 1 + size
    subjects = [message.subject for message in await site.stored()]
    assert [each for each in subjects if each != "stock.clock"] == ["order.1.placed"] * (1 + size)


async def publish(log, **options):
    return await log.publish("order.1.a", b"", expect=Guard("order.1.>", 0), **options)


async def transact(log, messages=2, **options):
    async with log.transaction(**options) as tx:
        tx.expect(Guard("order.1.>", 0))
        for _ in range(messages):
            tx.publish("order.1.a", b"")
    return tx.position


@one_and_three
@pytest.mark.parametrize("call", [publish, transact])
async def test_a_key_with_another_fingerprint_is_refused(site, log, call):
    first = await call(log, key="k", fingerprint="one lamp")
    stored = await site.payloads()
    for each in (log, await site.log()):
        with pytest.raises(KeyReused, match="another fingerprint"):
            await call(each, key="k", fingerprint="two lamps")
        for fingerprint in ("one lamp", b"one lamp", None):
            assert await call(each, key="k", fingerprint=fingerprint) == first
    with pytest.raises(InvalidInput, match="needs key="):
        await call(log, fingerprint="one lamp")
    assert await site.payloads() == stored


async def test_a_transaction_with_no_messages_has_its_fingerprint_checked_too(log):
    await transact(log, key="k", fingerprint="one lamp")
    with pytest.raises(KeyReused):
        await transact(log, messages=0, key="k", fingerprint="no lamp")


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
    assert [position.sequence for position in first] == [
        2,
        4,
        6,
        8,
        10,
        12,
        14,
    ]  # after their markers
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
