import asyncio
import random

import pytest

from natsoc import Conflict, Guard, InvalidInput, Rejected, Unsupported
from natsoc._format.headers import from_lines
from natsoc._wire.acks import guard_lines
from tests.log.support import (
    ACK,
    commit,
    everywhere,
    on,
    once,
    one_and_three,
    put,
    read,
    sequences,
    take,
    writes,
)
from tests.support import eventually, soon


@everywhere
async def test_four_aggregates_are_stored_together_or_not_at_all(site, log):
    subjects = [f"order.{n}.changed" for n in (11, 22, 33, 44)]
    filters = [f"order.{n}.>" for n in (11, 22, 33, 44)]
    tx = await commit(log, *subjects, guards=[Guard(f, 0) for f in filters], data=b"x" * 400)
    assert (tx.position.sequence, tx.duplicate) == (4, False)
    current = [tx.guard(filter) for filter in filters]
    assert current == [Guard(filter, n) for n, filter in enumerate(filters, 1)]
    for n, filter in enumerate(filters):
        guards = [Guard(filter, 0) if guard.filter == filter else guard for guard in current]
        with pytest.raises(Conflict) as caught:
            await commit(log, *subjects, guards=guards, data=b"y" * 400)
        error = caught.value
        assert (error.filter, error.expected, error.actual) == (filter, 0, n + 1)
        assert filter in str(error)
    assert [(m.subject, m.data) for m in await site.stored()] == [(s, b"x" * 400) for s in subjects]


@one_and_three
async def test_a_thousand_messages_are_one_commit(site, log):
    subjects = [f"order.{n}" for n in range(1000)]
    assert (await commit(log, *subjects)).position.sequence == 1000
    assert [record.subject for record in await read(log.replay())] == subjects


@once
@pytest.mark.parametrize(("size", "key"), [(1001, None), (1000, "takes a marker")])
async def test_more_than_a_thousand_are_refused_and_never_split(proxy, far, size, key):
    with proxy.record() as seen:
        with pytest.raises(InvalidInput, match="1,001.*1,000"):
            await commit(far, *["order.1"] * size, key=key)
        assert (await far.head()).sequence == 0
    assert writes(seen) == []


@one_and_three
async def test_two_hundred_transactions_at_once_are_each_stored_contiguously(site):
    logs = [await site.log(url) for url in site.urls]
    done = await asyncio.gather(
        *(
            commit(
                logs[n % 3], *[f"order.{n}.{k}" for k in "abc"], guards=[Guard(f"order.{n}.>", 0)]
            )
            for n in range(200)
        )
    )
    subjects = [record.subject for record in await read(logs[0].replay())]
    assert len(subjects) == 600
    for n, tx in enumerate(done):
        end = tx.position.sequence
        assert subjects[end - 3 : end] == [f"order.{n}.{k}" for k in "abc"]
        assert tx.guard(f"order.{n}.a") == Guard(f"order.{n}.a", end - 2)


async def test_a_transaction_sends_nothing_until_its_block_ends_and_then_all_at_once(proxy, far):
    with proxy.record() as seen:
        async with far.transaction() as tx:
            tx.expect(await far.guard("order.1.>"))
            tx.publish("order.1.placed", b"")
            tx.publish("stock.7.reserved", b"")
            await far.head()
            assert writes(seen) == []
            seen.clear()
            proxy.stall(requests=False)
            proxy.wait_for_request("stock.7.reserved").add_done_callback(lambda _: proxy.resume())
    assert seen == ["order.1.placed", "stock.7.reserved"]


@once
async def test_an_error_in_the_block_stores_nothing_and_comes_out_as_it_is(site, log):
    with pytest.raises(ZeroDivisionError):
        async with log.transaction() as tx:
            tx.publish("order.1.placed", b"")
            raise ZeroDivisionError
    with pytest.raises(InvalidInput, match="not committed"):
        _ = tx.position
    assert (await put(log, "order.2"))[0].sequence == 1


@once
async def test_a_transaction_keeps_what_it_was_given_at_the_time(log):
    data, headers = bytearray(b"first"), {"Try": "1"}
    async with log.transaction() as tx:
        tx.publish("order.1", data, headers=headers)
        data[:], headers["Try"] = b"later", "2"
        tx.publish("order.1", memoryview(data), headers=headers)
    assert headers == {"Try": "2"}
    records = await read(log.replay())
    assert [(r.data, r.headers) for r in records] == [
        (b"first", {"Try": "1"}),
        (b"later", {"Try": "2"}),
    ]


@everywhere
async def test_no_reader_sees_a_transaction_before_its_commit(site, log, proxy, far):
    lost = proxy.drop_request("Nats-Batch-Commit")
    lost.add_done_callback(lambda _: proxy.stall())
    writing = asyncio.create_task(commit(far, "order.1.a", "order.1.b", "order.1.c"))
    await soon(lost)
    async with log.follow() as feed:
        await put(log, "stock.meanwhile")
        assert [r.subject for r in await read(log.replay())] == ["stock.meanwhile"]
        proxy.cut()
        proxy.resume()
        assert (await writing).position.sequence == 4
        subjects = [record.subject for record in await take(feed, 4)]
    assert subjects == ["stock.meanwhile", "order.1.a", "order.1.b", "order.1.c"]


@everywhere
async def test_a_transaction_with_no_messages_checks_its_guards_by_reading(site, log):
    await put(log, "order.1.placed")
    guards = [Guard("order.1.>", 1), Guard("stock.7", 0), Guard.stream(1)]
    tx = await commit(log, guards=guards)
    assert (tx.position, tx.duplicate, tx.guard("stock.7")) == (None, False, guards[1])
    with pytest.raises(Conflict) as caught:
        await commit(log, guards=[Guard("stock.7", 0), Guard("order.1.>", 0)])
    assert (caught.value.filter, caught.value.actual) == ("order.1.>", 1)
    assert (await commit(log)).position is None
    assert await site.count() == 1


@everywhere
async def test_surplus_guards_ride_on_markers_that_no_reader_sees(site, log):
    guards = [Guard(f"stock.{n}", 0) for n in range(4)]
    async with log.follow() as feed:
        tx = await commit(log, "order.1.placed", guards=guards)
        assert [record.position for record in await take(feed, 1)] == [tx.position]
    *markers, message = await site.stored()
    assert [m.subject.split(".")[:2] for m in markers] == [["_natsoc", site.stream]] * 3
    assert message.sequence == tx.position.sequence == (await log.head()).sequence
    assert await sequences(log.replay()) == await sequences(log.replay(limit=1)) == [4]
    assert await sequences(log.replay("_natsoc.>")) == []
    await put(log, "stock.0")
    with pytest.raises(Conflict, match="stock.0"):
        await commit(log, "order.2.placed", guards=guards)
    assert await site.count() == 5


@one_and_three
async def test_any_mix_of_guards_and_subjects_commits_just_if_every_guard_holds(site, log):
    subjects = ["order.1.a", "order.1.b", "order.2.a", "stock.7"]
    filters = [*subjects, ">", "order.>", "order.1.>", "order.*.a", "*.7", "stock.8"]
    dice, head = random.Random(1), 0
    for n in range(15):
        written = dice.choices(subjects, k=dice.randint(1, 4))
        guards = [await log.guard(f) for f in dice.sample(filters, dice.randint(1, 7))]
        key = dice.choice([None, f"key {n}"])
        spoilt = dice.randrange(len(guards))
        wrong = Guard(guards[spoilt].filter, abs(guards[spoilt].sequence - 1))
        with pytest.raises(Conflict) as caught:
            await commit(
                log, *written, guards=[*guards[:spoilt], wrong, *guards[spoilt + 1 :]], key=key
            )
        assert caught.value.filter == wrong.filter
        tx = await commit(log, *written, guards=guards, key=key)
        assert [record.subject for record in await read(log.replay(after=head))] == written
        for guard in guards:
            assert tx.guard(guard.filter) == await log.guard(guard.filter)
        head = tx.position


@one_and_three
async def test_two_transactions_that_each_read_what_the_other_writes_never_both_commit(site):
    first, second = await site.log(site.urls[0]), await site.log(site.urls[1])
    for n in range(10):
        guards = [Guard(f"order.{n}.>", 0), Guard(f"stock.{n}.>", 0)]
        results = await asyncio.gather(
            commit(first, f"order.{n}.a", guards=guards),
            commit(second, f"stock.{n}.a", guards=guards),
            return_exceptions=True,
        )
        assert sorted(type(result).__name__ for result in results) == ["Conflict", "Transaction"]


async def commit_among_rivals(site, proxy, far, subjects, guards, subject, stale):
    """The ended commit, and how many writes with the guard `stale` were stored while it ran."""
    headers, stored = from_lines(guard_lines(stale.filter, stale.sequence, "")), 0
    sent = proxy.wait_for_request("Nats-Batch-Commit")
    ours = asyncio.create_task(commit(far, *subjects, guards=guards))
    await soon(sent)
    while not ours.done():
        asks = [site.nc.request(subject, b"", 30, headers=headers) for _ in range(16)]
        stored += sum(b"error" not in ack.data for ack in await asyncio.gather(*asks))
    return ours, stored


@on("three")
@pytest.mark.parametrize("more", [[], ["stock.1", "stock.2"], ["order.*.{n}"]], ids=str)
async def test_no_rival_slips_in_while_a_cluster_applies_a_transaction(site, proxy, far, more):
    """The leader stores a batch message by message, and checks rivals' guards meanwhile."""
    for n in range(20):
        guards = [Guard(filter.format(n=n), 0) for filter in ["order.{n}.>", *more]]
        subjects, rival = [*["stock.0"] * 300, f"order.{n}.{n}"], f"order.{n}.rival"
        ours, stored = await commit_among_rivals(
            site, proxy, far, subjects, guards, rival, guards[0]
        )
        assert (stored, type(ours.exception())) in [(0, type(None)), (1, Conflict)]


@on("three")
async def test_a_guard_from_the_middle_of_a_commit_never_holds(site, proxy, far):
    """A feed can show a commit's first message while the leader is still storing the others."""
    for n in range(20):
        first, guard = (await far.head()).sequence + 1, Guard(f"order.{n}.>", 0)
        subjects = [f"order.{n}.a", *["stock.0"] * 300, f"order.{n}.b"]
        rival, stale = f"order.{n}.rival", Guard(guard.filter, first)
        ours, stored = await commit_among_rivals(site, proxy, far, subjects, [guard], rival, stale)
        assert stored == 0
        await ours


@on("three")
@pytest.mark.parametrize("lose_ack", [False, True])
async def test_on_a_cluster_a_second_wildcard_guard_of_one_message_follows_it(
    site, proxy, far, lose_ack
):
    guards = [Guard("order.1.>", 0), Guard("order.*.paid", 0), Guard.stream(0)]
    lost = proxy.drop_reply(ACK, count=1, cut=True) if lose_ack else None
    tx = await commit(far, "order.1.paid", guards=guards, key="k")
    stored = [message.subject.split(".")[-1] for message in await site.stored()]
    assert stored[0] == stored[3] == "guard" and stored[2] == "paid" and len(stored) == 4
    assert (tx.position.sequence, tx.duplicate) == (3, False) and (not lost or lost.done())
    assert await sequences(far.replay()) == [3]
    for guard in guards:
        assert tx.guard(guard.filter) == await far.guard(guard.filter)
    again = await commit(far, "order.1.paid", guards=guards, key="k")
    assert (again.position, again.duplicate) == (tx.position, True)
    await site.log()  # The stream does not end in a torn commit.


async def test_a_stream_with_no_subject_for_markers_names_the_cure_only_when_it_matters(site):
    await site.create()
    log = await site.log()
    two = [Guard("order.1.>", 0), Guard("stock.7", 0)]
    cure = rf"nats stream edit {site.stream} .*order\.>,stock\.>,_natsoc\.{site.stream}\.>"
    with pytest.raises(Unsupported, match=cure):
        await commit(log, "order.1.a", guards=two)
    with pytest.raises(Unsupported, match=cure):
        await commit(log, "order.1.a", "order.1.b", key="k")
    assert (await commit(log, "order.1.a", "order.1.b", guards=two)).position.sequence == 2


@everywhere
async def test_every_message_carries_its_commit_its_index_and_the_count(site, log):
    await put(log, "order.1")
    await commit(log, "order.2", "order.3", "order.4")
    stamps = [m.headers["Natsoc-Commit"].split() for m in await site.stored()]
    assert [stamp[1:] for stamp in stamps] == [["1", "1"], ["1", "3"], ["2", "3"], ["3", "3"]]
    assert stamps[0][0] != stamps[1][0] == stamps[2][0] == stamps[3][0]


@everywhere
async def test_a_full_stream_refuses_a_whole_transaction_and_keeps_its_history(site):
    log = await site.log(config={"max_msgs": 3})
    await put(log, "order.1", "order.2")
    with pytest.raises(Rejected, match="maximum messages") as caught:
        await commit(log, "order.3", "order.4")
    assert caught.value.code == 10077
    await put(log, "order.3")
    with pytest.raises(Rejected, match="maximum messages"):
        await put(log, "order.4")
    assert await site.payloads() == [b"order.1", b"order.2", b"order.3"]


@one_and_three
async def test_atomic_publish_turned_off_after_connecting_stores_no_part(site, log):
    await site.update(allow_atomic=False)
    with pytest.raises(Rejected, match="atomic") as caught:
        await commit(log, "order.1", "order.2")
    assert caught.value.code == 10174
    assert await site.count() == 0


@one_and_three
async def test_a_transaction_waits_for_room_among_the_open_batches(site, log, proxy, far):
    async def stage(n, sequence):
        headers = {"Nats-Batch-Id": f"open{n}", "Nats-Batch-Sequence": sequence}
        await site.nc.request("stock.staged", b"", 10, headers=headers)

    for n in range(50):
        await stage(n, "1")
    with proxy.record() as seen:
        writing = asyncio.create_task(commit(far, "order.1.a", "order.1.b"))

        async def has_tried_again():
            assert seen.count("order.1.b") > 1

        await eventually(has_tried_again)
    for n in range(50):
        await stage(n, "0")
    assert (await writing).position.sequence == 2


@once
async def test_a_transaction_larger_than_the_clients_buffer_is_stored(log):
    tx = await commit(log, *[f"order.{n}" for n in range(8)], data=b"x" * 900_000)
    assert tx.position.sequence == 8
    assert [len(record.data) async for record in log.replay()] == [900_000] * 8


@once
async def test_a_transaction_used_out_of_turn_says_so(site, log):
    tx = log.transaction()
    with pytest.raises(InvalidInput, match="inside"):
        tx.publish("order.1", b"")
    async with tx:
        tx.publish("order.1", b"")
        tx.expect(Guard("order.1", 0))
        tx.expect(Guard("order.1", 0))
        with pytest.raises(InvalidInput, match="cannot both hold"):
            tx.expect(Guard("order.1", 1))
        for early in (lambda: tx.position, lambda: tx.duplicate, lambda: tx.guard("order.1")):
            with pytest.raises(InvalidInput, match="not committed"):
                early()
    for late in (lambda: tx.publish("order.2", b""), lambda: tx.expect(Guard("order.2", 0))):
        with pytest.raises(InvalidInput, match="inside"):
            late()
    with pytest.raises(InvalidInput, match="once"):
        await tx.__aenter__()
    with pytest.raises(InvalidInput, match="neither wrote nor guarded"):
        tx.guard("stock.>")
    assert await site.count() == 1
