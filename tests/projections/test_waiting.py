"""`wait`, `caught_up` and `status`."""

import asyncio

import pytest

from natsoc import Behind, Log, Position, Unavailable
from tests.projections.support import DURABLE, EVERY, Boom, Gate, Poison, on
from tests.support import PATIENCE, in_state


@on(*EVERY)
async def test_wait_returns_only_once_the_model_shows_the_write(model):
    gate = Gate(1)
    view = await model.running(gate)
    position = await model.write(1)
    waiting = asyncio.create_task(view.wait(position, PATIENCE))
    await gate.reached.wait()
    with pytest.raises(Behind, match="view is at sequence 0 and has not reached 1") as behind:
        await view.wait(position, 0.05)
    assert behind.value.retry_after > 0 and behind.value.__cause__ is None and not waiting.done()
    gate.open.set()
    await waiting
    assert await model.shown() == [1]


@on(*EVERY)
async def test_wait_returns_for_a_message_that_the_projection_does_not_receive(model):
    view = await model.running()
    await view.wait(await model.log.publish("other.raw", b"", expect=None), PATIENCE)
    assert model.calls == []


async def test_wait_for_no_position_returns_at_once_even_when_not_connected(model):
    view = model.projection(log=Log("UNCONNECTED"))
    await view.wait(None)
    with pytest.raises(Unavailable, match="not connected"):
        await view.wait(await model.write(1))


@on(*EVERY)
async def test_an_empty_log_is_caught_up_with(model):
    view = await model.running()
    await view.caught_up(PATIENCE)
    status = await view.status()
    assert (status.state, status.position, status.lag) == ("working", status.head, 0)


@on(*EVERY)
async def test_behind_has_the_handlers_failure_as_its_cause(model):
    position = await model.write(1)
    view = await model.running(Poison(1))
    await in_state(view, "failing")
    with pytest.raises(Behind) as behind:
        await view.wait(position, 0.01)
    assert isinstance(behind.value.__cause__, Boom)


@on(*EVERY)
async def test_wait_may_begin_before_the_first_run(model):
    view = model.projection()
    position = await model.write(1)
    with pytest.raises(Behind):
        await view.wait(position, 0.01)
    status = await view.status()
    assert (status.state, status.position, status.lag, status.error) == ("stopped", None, 1, None)
    waiting = asyncio.create_task(view.wait(position, PATIENCE))
    await asyncio.sleep(0)
    await model.start(view)
    await waiting


@on(*DURABLE)
async def test_wait_works_in_a_process_that_only_reads_the_model(model, proxied):
    await model.running()
    async with proxied() as (_, log):
        reader = model.projection(log=log)
        for n in range(1, 6):
            await reader.wait(await model.write(n), PATIENCE)
            assert (await model.shown())[-1] == n
        assert (await reader.status()).state == "stopped"


@on(*DURABLE)
async def test_a_timeout_of_zero_looks_at_the_checkpoint_once(model):
    view = await model.running()
    reached = await model.write(1)
    await view.wait(reached, PATIENCE)
    await view.stop()
    reader = model.projection()
    await reader.wait(reached, 0)
    with pytest.raises(Behind, match="at sequence 1"):
        await reader.wait(await model.write(2), 0)


@on("kv", "sqlite")
async def test_a_reader_returns_though_the_hint_is_lost(model, proxied):
    gate = Gate(1)
    await model.running(gate)
    async with proxied() as (proxy, log):
        reader = model.projection(log=log)
        position = await model.write(1)
        with pytest.raises(Behind):
            await reader.wait(position, 0)
        await log.head()  # The subscription to hints has now reached the server.
        lost = proxy.drop_reply(b"_natsoc-live.", count=1)
        waiting = asyncio.create_task(reader.wait(position, PATIENCE))
        await asyncio.sleep(0)
        with pytest.raises(Behind):  # So the first read for `waiting` is over, and was too early.
            await reader.wait(position, 0)
        gate.open.set()
        await asyncio.gather(waiting, asyncio.wait_for(lost, PATIENCE))


@on("kv")
async def test_a_hint_wakes_a_reader_between_its_polls(model, proxied, monkeypatch):
    monkeypatch.setattr("natsoc._projections.waiting._POLL_SECONDS", 3600)
    await model.running()
    async with proxied() as (_, log):
        reader = model.projection(log=log)
        for n in range(5):
            await reader.wait(await model.write(n), PATIENCE)


@on("sqlite")
async def test_a_hint_is_no_proof(model, nc):
    """It may come from a projection of the same name on another database."""
    position = await model.write(1)
    reader = model.projection()
    waiting = asyncio.create_task(reader.wait(position, 0.3))
    while not waiting.done():
        await nc.publish(f"_natsoc-live.{model.log.stream}.moved.view", str(position).encode())
        await asyncio.wait([waiting], timeout=0.02)
    assert isinstance(waiting.exception(), Behind)


@on("kv")
async def test_many_waiters_share_the_reads_of_the_checkpoint(model, proxied):
    position = await model.write(1)
    await (await model.running()).wait(position, PATIENCE)
    async with proxied() as (proxy, log):
        reader = model.projection(log=log)
        with proxy.record() as asked:
            await asyncio.gather(*(reader.wait(position, PATIENCE) for _ in range(500)))
        assert 0 < len(asked) < 10


@on("kv")
async def test_a_silent_checkpoint_store_costs_no_more_than_the_timeout(model, proxied):
    position = await model.write(1)
    async with proxied(timeout=3600) as (proxy, log):
        proxy.stall()
        with pytest.raises(Behind):
            await asyncio.wait_for(model.projection(log=log).wait(position, 0.05), PATIENCE)


@on("kv")
async def test_a_waiter_is_not_answered_by_a_read_from_before_a_reset(model, proxied, nc):
    view = await model.running()
    position = await model.write(1)
    await view.wait(position, PATIENCE)
    await view.stop()
    async with proxied() as (proxy, log):
        reader = model.projection(log=log)
        await reader.wait(position, PATIENCE)
        proxy.stall(requests=False)
        replies = await nc.subscribe("_INBOX.>")
        await nc.flush()
        earlier = asyncio.create_task(reader.wait(position, PATIENCE))
        while b"$KV." not in (await replies.next_msg(PATIENCE)).data:
            pass  # until the server has answered that read, and the proxy holds the answer
        await view.reset()
        later = asyncio.create_task(reader.wait(position, 0.3))
        await asyncio.sleep(0)
        proxy.resume()
        with pytest.raises(Behind):
            await later
        earlier.cancel()
        await asyncio.wait([earlier])


@on("memory", "kv")
async def test_cancelling_one_waiter_leaves_the_others(model):
    view = await model.running()
    stream, _, incarnation = str(await model.log.head()).split("-")
    next_position = Position.parse(f"{stream}-{1:016x}-{incarnation}")
    cancelled, kept = (asyncio.create_task(view.wait(next_position, PATIENCE)) for _ in range(2))
    await asyncio.sleep(0)
    cancelled.cancel()
    await model.write(1)
    await kept
    assert cancelled.cancelled()


async def test_caught_up_outlasts_the_logs_timeout_only_while_there_is_progress(model, proxied):
    async def slow(n, _):
        await (asyncio.sleep(0.05) if n else asyncio.Event().wait())

    async with proxied(timeout=1) as (_, log):
        await model.write(*range(1, 26))
        view = await model.running(slow, log=log)
        await view.caught_up()
        assert len(await model.shown()) == 25
        await model.write(0)
        with pytest.raises(Behind):
            await view.caught_up()


@on("kv")
async def test_status_has_one_timeout_for_the_head_and_the_checkpoint(model, proxied):
    """Each lost request costs a quarter of the timeout, so a call cannot outlast four of them."""
    await (await model.running()).wait(await model.write(1), PATIENCE)
    async with proxied(timeout=3) as (proxy, log):
        proxy.drop_request('"last_by_subj":">"', count=3)
        proxy.drop_request("$KV.")
        with pytest.raises(Unavailable):
            await model.projection(log=log).status()
