import asyncio

import pytest

from natsoc import Conflict, Guard, Position
from tests.log.support import commit, everywhere, on, once, put, read, write


@everywhere
async def test_a_guard_names_a_sequence_and_not_a_count(site, log):
    await put(log, "order.a", "order.b", "order.a")
    with pytest.raises(Conflict) as caught:
        await log.publish("order.a", b"", expect=Guard("order.a", 2))
    error = caught.value
    assert (error.filter, error.expected, error.actual) == ("order.a", 2, 3)
    assert error.aggregate_id is None
    assert "order.a" in str(error)
    assert await site.count() == 3
    assert (await log.publish("order.a", b"", expect=Guard("order.a", 3))).sequence == 4


@everywhere
async def test_a_wildcard_guard_covers_its_own_subjects_and_no_others(site, log):
    await log.publish("order.1.placed", b"", expect=Guard("order.1.>", 0))
    with pytest.raises(Conflict):
        await log.publish("order.1.paid", b"", expect=Guard("order.1.>", 0))
    await log.publish("order.10.placed", b"", expect=Guard("order.10.>", 0))
    assert [m.subject for m in await site.stored()] == ["order.1.placed", "order.10.placed"]


@everywhere
async def test_every_kind_of_guard_holds_at_its_sequence_and_at_no_other(site, log):
    await put(log, "order.1.placed", "order.2.placed", "stock.7", "order.1.paid")
    for size in (1, 2):
        for filter in (">", "order.1.placed", "order.1.>", "order.*.paid", "stock.7", "stock.8"):
            before = await site.stored()
            guard = await log.guard(filter)
            for wrong in {0, max(0, guard.sequence - 1), guard.sequence + 1} - {guard.sequence}:
                with pytest.raises(Conflict) as caught:
                    await write(log, size, Guard(filter, wrong))
                error = caught.value
                assert (error.filter, error.expected) == (filter, wrong)
                assert error.actual == guard.sequence
            assert (await write(log, size, guard)).sequence == len(before) + size


@everywhere
async def test_the_whole_stream_guard_sees_a_write_to_any_subject(log):
    assert Guard.stream(0) == Guard(">", 0) == await log.guard(">")
    await log.publish("stock.7", b"", expect=Guard.stream(0))
    with pytest.raises(Conflict):
        await log.publish("order.1", b"", expect=Guard.stream(0))
    await log.publish("order.1", b"", expect=Guard.stream(1))


@everywhere
async def test_the_whole_stream_guard_outlives_the_newest_message(site, log):
    await put(log, "order.1", "order.2")
    await site.erase(2)
    assert (await log.head()).sequence == 2
    replay = log.replay()
    assert len(await read(replay)) == 1
    assert replay.guard == await log.guard(">") == Guard.stream(2)
    with pytest.raises(Conflict):
        await log.publish("order.3", b"", expect=Guard.stream(0))
    await site.api(f"STREAM.PURGE.{site.stream}")
    assert (await log.publish("order.3", b"", expect=await log.guard(">"))).sequence == 3


@on("hook", "three")
@pytest.mark.parametrize(("size", "rounds"), [(1, 100), (3, 15)])
async def test_of_three_connections_that_race_one_guard_exactly_one_wins(site, size, rounds):
    logs = [await site.log(url) for url in site.urls]
    guard, winners = Guard("order.1.>", 0), []
    for _ in range(rounds):
        results = await asyncio.gather(
            *(write(log, size, guard, data=b"%d" % n) for n, log in enumerate(logs)),
            return_exceptions=True,
        )
        assert sorted(type(r).__name__ for r in results) == ["Conflict", "Conflict", "Position"]
        (winner,) = [n for n, result in enumerate(results) if isinstance(result, Position)]
        winners += [b"%d" % winner] * size
        guard = Guard("order.1.>", results[winner].sequence)
    assert await site.payloads() == winners


@on("three")
async def test_writers_that_share_a_guard_which_none_moves_all_succeed(site):
    """The server tells most of them that another write is in flight, which is no conflict."""
    logs = [await site.log(url) for url in site.urls]
    (open_for_business,) = await put(logs[0], "stock.open")
    guard = Guard("stock.>", open_for_business.sequence)
    await asyncio.gather(
        *(logs[n % 3].publish(f"order.{n}", b"", expect=guard) for n in range(15)),
        *(commit(logs[n % 3], f"order.{n}.a", f"order.{n}.b", guards=[guard]) for n in range(15)),
    )
    assert await site.count() == 46


@everywhere
async def test_where_compares_the_headers_of_the_newest_match(log):
    for version in ("9", "10"):
        await log.publish("order.1.changed", b"", expect=None, headers={"Version": version})
    await log.publish("order.2.changed", b"", expect=None, headers={"Version": "11"})
    guard = await log.guard("order.1.>", where={"Version": "10"})
    assert guard == Guard("order.1.>", 2)
    for where in ({"Version": "9"}, {"Version": "1"}, {"Version": "10", "Other": "x"}):
        with pytest.raises(Conflict) as caught:
            await log.guard("order.1.>", where=where)
        assert (caught.value.filter, caught.value.actual) == ("order.1.>", 2)
    await log.publish("order.1.changed", b"", expect=guard, headers={"Version": "11"})
    with pytest.raises(Conflict, match="'10'.*'11'"):
        await log.guard("order.1.>", where={"Version": "10"})


async def test_where_conflicts_if_nothing_matches(log):
    assert await log.guard("order.1.>") == Guard("order.1.>", 0)
    with pytest.raises(Conflict, match="no message"):
        await log.guard("order.1.>", where={"Version": "0"})


@everywhere
async def test_a_header_that_quotes_a_guard_does_not_disable_it(site, log):
    await put(log, "order.1.placed")
    headers = {
        "X-Nats-Expected-Last-Subject-Sequence": "1",
        "Note": "Nats-Expected-Last-Subject-Sequence-Subject: order.2.>",
        "Echo": "Nats-Batch-Id: 1 Nats-Msg-Id: 1 Nats-Stream: X Nats-Sequence: 9",
    }
    with pytest.raises(Conflict):
        await log.publish("order.1.paid", b"", expect=Guard("order.1.>", 0), headers=headers)
    await log.publish("order.1.paid", b"", expect=Guard("order.1.>", 1), headers=headers)
    await put(log, "order.1.shipped")
    assert [record.headers for record in await read(log.replay())] == [{}, headers, {}]


@once
async def test_expect_cannot_be_left_out(log):
    with pytest.raises(TypeError, match="expect"):
        await log.publish("order.1", b"")


def test_a_guard_is_a_value():
    guard = Guard("order.1.>", 3)
    assert {guard, Guard("order.1.>", 3), Guard("order.1.>", 4)} == {guard, Guard("order.1.>", 4)}
    with pytest.raises(AttributeError):
        guard.sequence = 4
