"""Starting, stopping, cancelling and resetting."""

import asyncio

import anyio
import nats
import pytest
from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import Behind, InvalidInput, Log, Message, Unavailable
from natsoc.sql import SqlCheckpoint
from tests.projections.support import DURABLE, EVERY, SQL, Boom, Gate, Poison, answering, on
from tests.support import PATIENCE, api, cancel, eventually, in_state, until


@on(*EVERY)
async def test_a_task_group_starts_it_and_stop_lets_it_end(model):
    view = model.projection()
    async with anyio.create_task_group() as tasks:
        await tasks.start(view.run)
        assert (await view.status()).state == "working"
        await view.wait(await model.write(1), PATIENCE)
        await view.stop()
    await view.stop()
    assert (await view.status()).state == "stopped"


@on(*EVERY)
async def test_stop_finishes_the_commit_in_hand_and_starts_no_other(model):
    in_hand = await model.commit(1, 2)
    gate = Gate(1)
    await model.write(3)
    view = await model.running(gate)
    await gate.reached.wait()
    stopping = asyncio.create_task(view.stop())
    await view.status()
    assert not stopping.done()
    gate.open.set()
    await stopping
    assert await model.shown() == model.calls == [1, 2]
    assert (await view.status()).position == in_hand


@on("memory", "sqlite")
async def test_a_handler_can_stop_its_own_projection(model):
    async def stop_at_two(n, _):
        if n == 2:
            await view.stop()

    await model.write(1, 2, 3)
    view = model.projection(stop_at_two)
    await (await model.start(view))
    assert await model.shown() == [1, 2]


@on(*EVERY)
@pytest.mark.usefixtures("lasting_consumers")
@pytest.mark.parametrize("ending", ["stop", "cancel", "cancel scope", "cancel in handler"])
async def test_a_run_leaves_no_task_consumer_subscription_or_lease(model, nc, url, ending):
    async def consumers():
        return (await api(nc, f"STREAM.INFO.{model.log.stream}"))["state"]["consumer_count"]

    async def has_no_consumers():
        assert await consumers() == 0

    async with await nats.connect(url) as client, Log(model.log.stream).connect(client) as log:
        gate = Gate(2)
        view = model.projection(gate, log=log)
        with pytest.raises(Behind):  # Waiting keeps one subscription while the log is connected.
            await view.wait(await model.write(1), 0)
        assert await consumers() == 0
        await until(lambda: "natsoc watch" not in {t.get_name() for t in asyncio.all_tasks()})
        subscriptions = len(client._subs)
        before = asyncio.all_tasks()
        async with anyio.create_task_group() as tasks:
            run = await (tasks.start(view.run) if ending == "cancel scope" else model.start(view))
            await view.caught_up(PATIENCE)
            await until(consumers)
            if ending == "cancel in handler":
                await model.write(2)
                await gate.reached.wait()
            if ending == "stop":
                await view.stop()
            elif run:
                run.cancel()
                await asyncio.wait([run])
                assert run.cancelled()
            tasks.cancel_scope.cancel()
        assert len(client._subs) == subscriptions
        await eventually(has_no_consumers)
        await until(lambda: asyncio.all_tasks() <= before)
    assert not model.engine or model.engine.pool.checkedout() == 0
    assert await model.shown() == [1]
    assert (await (await model.running()).status()).state == "working"


@pytest.mark.parametrize("reaction", ["swallows it", "raises another error"])
async def test_cancellation_ends_the_run_whatever_the_handler_does_with_it(model, reaction):
    async def stubborn(n, db):
        try:
            await gate(n, db)
        except asyncio.CancelledError:
            if reaction != "swallows it":
                raise Boom from None

    gate = Gate(1)
    await model.write(1)
    run = await model.start(model.projection(stubborn))
    await gate.reached.wait()
    run.cancel()
    await asyncio.wait([run], timeout=PATIENCE)
    assert run.cancelled() and model.calls == [1]


async def test_one_object_runs_once_at_a_time(model):
    view = await model.running()
    with pytest.raises(InvalidInput, match="already running"):
        await view.run()
    await view.wait(await model.write(1), PATIENCE)


@on("memory", "kv", "sqlite")
async def test_a_run_ends_with_its_log_and_can_begin_again_with_the_next_connection(model, url):
    log = Log(model.log.stream)
    view = model.projection(log=log)
    with pytest.raises(Unavailable, match="not connected"):
        await view.run()
    async with log.connect(url):
        run = await model.start(model.projection(log=log, name="abandoned"))
    with pytest.raises(Unavailable):
        await run
    for n in (1, 2):
        async with log.connect(url):
            await model.start(view)
            await view.wait(await model.write(n), PATIENCE)
            await view.stop()
    assert await model.shown() == [1, 2]


@on(*EVERY)
async def test_reset_clears_and_rebuilds(model):
    view = await model.running()
    await view.wait(await model.write(1, 2), PATIENCE)
    await view.reset()
    await view.wait(await model.write(3), PATIENCE)
    assert model.calls == [1, 2, 1, 2, 3] and await model.shown() == [1, 2, 3]


@on(*EVERY)
async def test_reset_goes_back_to_start(model):
    view = await model.running(start="now")
    await view.wait(await model.write(1), PATIENCE)
    await view.reset()
    await view.wait(await model.write(2), PATIENCE)
    assert model.calls == [1, 2] and await model.shown() == [2]


@on(*EVERY)
async def test_reset_waits_for_the_commit_in_hand(model):
    gate = Gate(1)
    last = await model.commit(1, 2)
    view = await model.running(gate)
    await gate.reached.wait()
    resetting = asyncio.create_task(view.reset())
    await view.status()
    gate.open.set()
    await resetting
    await view.wait(last, PATIENCE)
    assert model.calls == [1, 2, 1, 2] and await model.shown() == [1, 2]


@on(*EVERY)
async def test_a_stopped_or_new_projection_can_be_reset(model):
    view = model.projection()
    position = await model.write(1)
    await view.reset()
    await model.start(view)
    await view.wait(position, PATIENCE)
    await view.stop()
    await view.reset()
    assert await model.shown() == [] and (await view.status()).position.sequence == 0
    with pytest.raises(Behind):
        await view.wait(position, 0)


@on(*DURABLE)
async def test_a_reset_from_another_process_makes_the_worker_rebuild(model):
    position = await model.write(1, 2)
    await (await model.running(lease=0.5)).wait(position, PATIENCE)
    other = model.projection(lease=PATIENCE)
    await other.reset()
    await other.wait(position, PATIENCE)
    assert await model.shown() == [1, 2] and model.calls == [1, 2, 1, 2]


@on("kv")
async def test_a_reset_gets_through_while_another_process_is_catching_up(model, proxied):
    for _ in range(3):
        await model.log.ingest(Message("test.b.Counted", b'{"n": 1}') for _ in range(1000))
    async with proxied() as (proxy, log):
        other = model.projection(log=log)
        await model.running()
        await until(lambda: model.calls)
        with proxy.record() as asked:
            await other.reset()
        assert sum(subject.startswith("$KV.") for subject in asked) <= 2


@on("memory", "kv")
async def test_a_clear_that_failed_is_run_again_before_the_rebuild(model):
    failures = []

    async def clear(db):
        if failures:
            raise failures.pop()
        await model.clear(db)

    position = await model.write(1)
    view = await model.running(clear=clear)
    await view.wait(position, PATIENCE)
    failures += [Boom(), Boom()]
    with pytest.raises(Boom):
        await view.reset()
    await view.wait(position, 10)
    assert await model.shown() == [1] and model.calls == [1, 1] and not failures


@on("kv")
async def test_nobody_rebuilds_under_a_clear_that_outlasts_the_lease(model):
    async def slow_clear(db):
        await model.outlast(lease=1)
        await model.clear(db)

    position = await model.write(1)
    await (await model.running(lease=1)).wait(position, PATIENCE)
    other = model.projection(lease=1, clear=slow_clear)
    await other.reset()
    await other.wait(position, PATIENCE)
    assert await model.shown() == [1]


@on("kv", "sqlite")
async def test_a_durable_projection_cannot_be_reset_without_clear(model):
    view = await model.running(clear=None)
    position = await model.write(1)
    await view.wait(position, PATIENCE)
    with pytest.raises(InvalidInput, match="clear="):
        await view.reset()
    assert (await view.status()).position == position


async def test_a_handler_cannot_reset_its_own_projection(model):
    async def reset(*_):
        await view.reset()

    view = await model.running(reset)
    await model.write(1)
    assert isinstance((await in_state(view, "failing")).error, InvalidInput)


async def test_reset_ends_a_failure(model):
    poison = Poison(1)
    view = await model.running(poison, start="now")
    await model.write(1)
    await in_state(view, "failing")
    await view.reset()
    await view.wait(await model.write(2), PATIENCE)
    assert await model.shown() == [2] and (await view.status()).error is None


async def test_stop_also_ends_a_run_whose_task_was_only_just_created(model):
    view = model.projection()
    run = asyncio.create_task(view.run())
    await view.stop()
    await asyncio.wait_for(run, 5)


async def test_a_task_that_a_handler_awaits_counts_as_that_handler(model):
    async def from_other_tasks(*_):
        outcomes.extend(await asyncio.gather(view.reset(), view.stop(), return_exceptions=True))

    outcomes = []
    await model.write(1, 2)
    view = model.projection(from_other_tasks)
    await asyncio.wait_for(await model.start(view), 5)
    assert [type(outcome) for outcome in outcomes] == [InvalidInput, type(None)]
    assert await model.shown() == [1]


@on(*SQL)
async def test_a_standby_ends_when_its_log_is_closed(model, url):
    await model.running()
    async with Log(model.log.stream).connect(url) as log:
        standby = model.projection(log=log)
        run = await model.start(standby)
        assert (await standby.status()).state == "standby"
    with pytest.raises(Unavailable, match="closed"):
        await asyncio.wait_for(run, PATIENCE)


@on(*EVERY)
@pytest.mark.parametrize("answer", ["retry", "skip"])
async def test_a_handler_that_fails_as_its_log_closes_ends_the_run_and_loses_nothing(
    model, url, answer
):
    gate = Gate(1)
    asked = []
    position = await model.write(1)

    async def use_the_log(n, db):
        await gate(n, db)
        await log.head()

    async with Log(model.log.stream).connect(url) as log:
        view = model.projection(use_the_log, log=log, on_error=answering(answer, asked), lease=1)
        run = await model.start(view)
        await gate.reached.wait()
    gate.open.set()
    with pytest.raises(Unavailable, match="closed"):
        await asyncio.wait_for(run, PATIENCE)
    await (await model.running(lease=1)).wait(position, PATIENCE)
    assert (await model.shown(), asked) == ([1], [])


@on(*EVERY)
async def test_a_clear_that_is_not_async_is_refused_and_not_retried(model):
    view = model.projection(clear=lambda _: None)
    with pytest.raises(InvalidInput, match="clear must be an async function"):
        await view.reset()
    with pytest.raises(InvalidInput, match="clear must be an async function"):
        await asyncio.wait_for(view.run(), PATIENCE)


async def test_a_reset_that_cannot_reach_its_database_is_unavailable(model, tmp_path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/missing/model.db")
    with pytest.raises(Unavailable, match="reset it again"):
        await model.projection(checkpoint=SqlCheckpoint(engine)).reset()
    await engine.dispose()


@on(*DURABLE)
async def test_a_task_that_the_handler_started_can_stop_a_run_that_now_stands_by(model):
    go = asyncio.Event()
    tasks = []

    async def stop_later():
        await go.wait()
        await view.stop()

    async def spawn(*_):
        tasks.append(asyncio.create_task(stop_later()))

    view = model.projection(spawn)
    rival = model.projection()
    run = await model.start(view)
    await view.wait(await model.write(1), PATIENCE)
    await rival.reset()
    await model.start(rival)
    await model.write(2)
    await in_state(view, "standby")
    go.set()
    await asyncio.wait_for(asyncio.gather(run, *tasks), PATIENCE)
    assert (await rival.status()).state == "working"


@on("kv")
async def test_waiting_for_a_slow_reset_does_not_use_up_the_time_to_start(model, proxied):
    clearing = Gate(None)
    async with proxied(timeout=1) as (_, log):
        view = model.projection(log=log, clear=lambda db: clearing(None, db))
        resetting = asyncio.create_task(view.reset())
        await clearing.reached.wait()
        starting = asyncio.create_task(model.start(view))
        with pytest.raises(Behind):  # after a whole timeout
            position = await model.write(1)
            await view.wait(position, 1.1)
        clearing.open.set()
        await resetting
        assert not (await starting).done()
        await view.wait(position, PATIENCE)


async def test_a_run_that_was_cancelled_twice_does_not_stop_the_next_as_it_ends(model):
    handling = Gate(1)
    unwinding = Gate(1)

    async def slow_to_unwind(n, db):
        try:
            await handling(n, db)
        finally:
            await unwinding(n, db)

    view = model.projection(slow_to_unwind)
    first = await model.start(view)
    position = await model.write(1)
    await handling.reached.wait()
    first.cancel()
    await unwinding.reached.wait()
    await cancel(first)
    starting = asyncio.create_task(model.start(view))
    await in_state(view, "standby")
    handling.open.set()
    unwinding.open.set()
    second = await starting
    await view.wait(position, PATIENCE)
    assert not second.done()
