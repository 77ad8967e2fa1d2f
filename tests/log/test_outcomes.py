"""A write returns its position, or stored nothing, or says that it does not know."""

import asyncio

import anyio
import pytest

from natsoc import Conflict, Guard, OutcomeUnknown, Rejected, Unavailable
from natsoc._format.keys import make_key
from tests.log.support import (
    ACK,
    BRIEF,
    commit,
    everywhere,
    on,
    once,
    one_and_three,
    outlast_the_duplicate_window,
    put,
    read,
    write,
    writes,
)
from tests.support import cancel, eventually, soon, until

NEW = Guard("order.1.>", 0)
sizes = pytest.mark.parametrize("size", [1, 3], ids=["single", "batch"])


async def know_to_be_new(log, key=None):
    """A write under `NEW` and `key` is then sent at once, with no read before it."""
    await eventually(lambda: commit(log, guards=[NEW], key=key), Unavailable)
    if key:  # The key of a publish has a marker of its own.
        marker = log._connected().stream.marker(f"key.{make_key(key, 'order.1.placed').id}")
        await eventually(lambda: log.guard(marker), Unavailable)


async def lose_ack(proxy, writing):
    """Start a write, lose its acknowledgement, and keep its client away until `proxy.resume()`."""
    lost = proxy.drop_reply(ACK)
    task = asyncio.create_task(writing)
    await soon(lost)
    proxy.refuse()
    return task


@everywhere
@pytest.mark.parametrize("lose", ["drop_reply", "drop_request"])
async def test_a_write_whose_link_drops_is_stored_once(site, proxy, far, lose):
    total = 0
    for size in (1, 3):
        for filter in (None, "order.1.>", "order.1.placed", ">", "stock.unwritten"):
            for key in (None, f"{size} {filter}") if filter in (None, "order.1.>") else [None]:
                guard = filter and await far.guard(filter)
                text = ACK if lose == "drop_reply" else "Nats-Msg-Id"
                lost = getattr(proxy, lose)(text, cut=True)
                position = await write(far, size, guard, key=key)
                assert lost.done()
                assert position == await far.head()
                total += size
                assert len(await read(far.replay())) == total


@one_and_three
async def test_an_ack_lost_on_a_live_link_is_settled(site, proxy, far):
    lost = proxy.drop_reply(ACK, count=3)
    single, _, batch = await asyncio.gather(
        far.publish("order.1.a", b"1", expect=NEW),
        far.publish("order.2.a", b"2", expect=None),
        commit(far, "order.3.a", "order.3.b", data=b"3", key="k"),
    )
    assert lost.done()
    assert not batch.duplicate, "its own earlier attempt is not an earlier call"
    stored = {m.subject: m.sequence for m in await site.stored()}
    assert (single.sequence, batch.position.sequence) == (stored["order.1.a"], stored["order.3.b"])
    assert sorted(await site.payloads()) == [b"1", b"2", b"3", b"3"]


@one_and_three
@pytest.mark.parametrize("part", ["first", "middle"])
async def test_a_batch_that_loses_a_message_is_sent_again_whole(site, proxy, far, part):
    subjects = ["order.first", "order.middle", "order.last"]
    lost = proxy.drop_request(f"order.{part}")
    assert (await commit(far, *subjects)).position.sequence == 3
    assert lost.done()
    assert [m.subject for m in await site.stored()] == subjects


@one_and_three
@sizes
@pytest.mark.parametrize("guard", [None, NEW], ids=["unguarded", "guarded"])
async def test_a_stalled_write_is_unknown_and_its_key_finishes_it(site, log, proxy, size, guard):
    hasty = await site.hasty_log(proxy.url, timeout=0.3)
    await know_to_be_new(hasty)
    proxy.stall()
    with pytest.raises(OutcomeUnknown, match="key=error.key") as caught:
        await write(hasty, size, guard)
    proxy.resume()
    for _ in range(2):
        assert (await write(log, size, guard, key=caught.value.key)).sequence == size
    await site.holds(size)
    assert [m.data for m in await site.stored()] == [b"mine"] * size, "one copy, and no marker"


@one_and_three
@sizes
async def test_the_key_of_an_unknown_write_that_never_arrived_stores_it(site, log, proxy, size):
    hasty = await site.hasty_log(proxy.url, timeout=0.2)
    await know_to_be_new(hasty, key="mine")
    proxy.stall()
    with pytest.raises(OutcomeUnknown) as caught:
        await write(hasty, size, NEW, key="mine")
    assert caught.value.key == "mine"
    proxy.refuse()
    await write(log, size, NEW, key="mine")
    assert await site.payloads() == [b"mine"] * size


@everywhere
@sizes
@pytest.mark.parametrize("filter", ["order.1.>", "stock.7"], ids=["covering", "only read"])
async def test_a_write_never_takes_its_own_attempt_for_a_conflict(
    site, log, proxy, far, size, filter
):
    writing = await lose_ack(proxy, write(far, size, Guard(filter, 0)))
    await put(log, "order.1.paid", "stock.7")
    proxy.resume()
    assert (await writing).sequence == size
    assert await site.count() == size + 2


@everywhere
@sizes
async def test_an_unanswered_write_conflicts_once_another_has_moved_its_guard(
    site, log, proxy, far, size
):
    lost = proxy.drop_request("Nats-Msg-Id")
    writing = asyncio.create_task(write(far, size, NEW))
    await soon(lost)
    proxy.refuse()
    await log.publish("order.1.placed", b"mine", expect=NEW)
    proxy.resume()
    with pytest.raises(Conflict):
        await writing
    assert await site.count() == 1


@once
async def test_an_unanswered_write_whose_guard_may_yet_come_true_stays_unknown(site, log, proxy):
    hasty = await site.hasty_log(proxy.url)
    proxy.drop_request("order.1.placed")
    with pytest.raises(OutcomeUnknown):
        await write(hasty, 1, Guard("order.1.>", 5))


@once
async def test_a_refusal_after_an_unanswered_attempt_is_not_definite(site, proxy):
    await put(await site.log(config={"max_msgs": 1}), "stock.7")
    hasty = await site.hasty_log(proxy.url)
    proxy.drop_request("order.1.placed")
    with pytest.raises(OutcomeUnknown):
        await write(hasty, 1, None)


@one_and_three
@sizes
async def test_past_the_duplicate_window_an_unguarded_write_is_read_back_and_not_resent(
    site, proxy, size
):
    far = await site.log(proxy.url, config=BRIEF)
    writing = await lose_ack(proxy, write(far, size, None))
    await outlast_the_duplicate_window(site)
    with proxy.record() as seen:
        proxy.resume()
        assert (await writing).sequence == size
    assert writes(seen) == []


@once
async def test_past_the_duplicate_window_a_write_that_is_not_found_stays_unknown(site, proxy):
    await site.log(config=BRIEF)
    hasty = await site.hasty_log(proxy.url, timeout=0.6)
    proxy.drop_request("order.1.placed")
    with proxy.record() as seen, pytest.raises(OutcomeUnknown):
        await write(hasty, 1, None)
    assert writes(seen) == ["order.1.placed"]


@sizes
async def test_a_write_that_timed_out_while_disconnected_is_never_sent(site, log, proxy, size):
    nc = await site.client(proxy.url)
    hasty, patient = await site.hasty_log(nc, timeout=0.2), await site.log(nc)
    proxy.refuse()
    await until(lambda: not nc.is_connected)
    with pytest.raises(Unavailable, match="not connected"):
        await write(hasty, size, NEW)
    proxy.resume()
    assert (await put(patient, "stock.later"))[0].sequence == 1


@sizes
async def test_a_write_cancelled_while_disconnected_is_never_sent(site, proxy, size):
    nc = await site.client(proxy.url)
    log = await site.log(nc)
    proxy.refuse()
    await until(lambda: not nc.is_connected)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(write(log, size, NEW), 0.05)
    later = asyncio.create_task(put(log, "stock.later"))
    proxy.resume()
    await later
    assert await site.payloads() == [b"stock.later"]


@once
@sizes
async def test_a_write_in_a_cancelled_scope_is_never_sent(site, log, size):
    with anyio.CancelScope() as scope:
        scope.cancel()
        await write(log, size, NEW)
    assert scope.cancelled_caught

    async def cancelled_already():
        asyncio.current_task().cancel()
        await write(log, size, NEW)

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(cancelled_already())
    await commit(log, "stock.a", "stock.b")
    assert await site.count() == 2


@once
async def test_a_scope_catches_its_cancellation_when_only_some_guards_are_confirmed(proxy, far):
    async def cancel_after_a_later_call():
        await soon(lost)
        await far.guard("stock.2.>")
        scope.cancel()

    lost, scope = proxy.drop_request(f'"{NEW.filter}"'), anyio.CancelScope()
    canceller = asyncio.create_task(cancel_after_a_later_call())
    with scope:
        await commit(far, "order.1.a", "stock.1.a", guards=[NEW, Guard("stock.1.>", 0)])
    await canceller
    assert scope.cancelled_caught


@one_and_three
async def test_a_write_cancelled_at_any_step_is_stored_whole_or_not_at_all(site, log):
    for steps in range(12):
        task = asyncio.create_task(commit(log, *[f"order.{steps}"] * 3))
        for _ in range(steps):
            await asyncio.sleep(0)
        if not task.done():
            await cancel(task)
        await commit(log, "stock.a", "stock.b")
    subjects = [record.subject async for record in log.replay("order.>")]
    assert subjects == [subject for subject in subjects[::3] for _ in range(3)]
    assert "order.0" not in subjects and "order.11" in subjects


@once
async def test_cancellation_propagates_while_the_socket_is_full(site, proxy, far):
    proxy.stall()
    started = proxy.wait_for_request("order.big")
    writing = asyncio.create_task(commit(far, *["order.big"] * 40, data=b"x" * 1_000_000))
    await soon(started)
    await cancel(writing)
    proxy.resume()
    assert (await put(far, "stock.later"))[0].sequence == 1


@sizes
async def test_leaving_the_connection_makes_a_write_in_flight_unknown(site, proxy, size):
    async with site.new_log().connect(await site.client(proxy.url)) as log:
        lost = proxy.drop_reply(ACK)
        writing = asyncio.create_task(write(log, size, NEW))
        await soon(lost)
    with pytest.raises(OutcomeUnknown, match="closed") as caught:
        await soon(writing)
    assert (await write(await site.log(), size, NEW, key=caught.value.key)).sequence == size


async def test_the_answer_of_another_subscriber_is_not_taken_for_an_ack(site, log):
    async def answer(message):
        for text in (b"", b"ok", b"[]", b'{"stream":"OTHER","seq":99}', b'{"error":{"code":400}}'):
            if message.reply:
                await site.nc.publish(message.reply, text)

    await site.nc.subscribe("order.>", cb=answer)
    await site.nc.request("order.0", b"", 10)
    await site.holds(1)
    for n in range(1, 11):
        assert (await commit(log, "order.a", "order.b")).position.sequence == 2 * n + 1


@one_and_three
async def test_calls_on_a_stream_that_was_deleted_name_it(site, log):
    hasty = await site.hasty_log()
    await site.api(f"STREAM.DELETE.{site.stream}")
    with pytest.raises((Unavailable, OutcomeUnknown), match=site.stream):
        await put(hasty, "order.1")
    with pytest.raises((Rejected, Unavailable), match=site.stream):
        await anext(hasty.replay())


@on("three")
async def test_writes_across_leader_changes_are_each_stored_once(site, log):
    stopping = False

    async def keep_writing(n):
        guard, count = Guard(f"order.{n}.>", 0), 0
        while not stopping and count < 2000:
            guards = [guard] if n % 2 else []
            tx = await commit(log, *[f"order.{n}.{count}"] * (1 + n // 2), guards=guards)
            guard, count = tx.guard(guard.filter), count + 1
            await asyncio.sleep(0.002)
        return [f"order.{n}.{k}" for k in range(count) for _ in range(1 + n // 2)]

    writers = [asyncio.create_task(keep_writing(n)) for n in range(4)]
    for _ in range(2):
        await site.cluster.step_down(site.stream)
    stopping = True
    for n, written in enumerate(await asyncio.gather(*writers)):
        assert [record.subject async for record in log.replay(f"order.{n}.>")] == written


@once
@sizes
async def test_an_ack_lost_in_a_crash_is_settled_after_the_restart(site, size):
    site = await site.elsewhere()
    proxy = await site.proxy()
    writing = await lose_ack(proxy, write(await site.log(proxy.url), size, None))
    await site.server.kill()
    await site.server.restart()
    proxy.resume()
    assert (await writing).sequence == size
    assert await site.count() == size
