"""`natsoc.running`."""

import asyncio

import anyio
import pytest
from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import HistoryLost, InvalidInput, Log, Projection, Unavailable, running
from natsoc._projections import running as module
from natsoc.sql import SqlCheckpoint
from tests.projections.support import DURABLE, EVERY, Boom, Gate, Poison, answering, on, on_three
from tests.support import PATIENCE, api, cancel, in_state, soon, until

pytestmark = pytest.mark.natsoc(timeout=PATIENCE)


async def ignore(*_):
    pass


async def states(*views):
    return [(await view.status()).state for view in views]


@on(*DURABLE)
async def test_it_is_entered_once_each_works_or_stands_by_and_its_end_hands_over(model):
    other = await model.running(name="theirs")
    own = model.projection()
    standby = model.projection(name="theirs")
    async with running(own, standby) as workers:
        assert await states(own, standby, other) == ["working", "standby", "working"]
        await own.wait(await model.write(1), PATIENCE)
        successor = await model.running()
    assert await states(own, standby) == ["stopped", "stopped"] and not workers.failed
    await in_state(successor, "working")


async def test_one_that_ends_takes_neither_the_others_nor_the_block_down(model, caplog):
    failing = model.projection(Poison(1), name="failing", on_error=answering("stop"))
    sound = model.projection()
    async with running(failing, sound) as workers:
        await model.write(1)
        with pytest.raises(Boom):
            await soon(workers.wait())
        await sound.wait(await model.write(2), PATIENCE)
        assert {view.name: type(error) for view, error in workers.failed.items()} == {
            "failing": Boom
        }
    assert "projection failing has ended: Boom" in caplog.text


@on(*EVERY, on_three("kv"))
async def test_a_lost_one_stays_until_it_is_reset_and_then_runs_again(model, nc):
    view = model.projection(start="now", **{"clear": None} if model.kind == "memory" else {})
    tolerant = Projection("tolerant", [model.store], ignore, allow_gaps=True)
    async with running(view):
        await view.wait(await model.write(1), PATIENCE)
    await model.write(2, 3)
    await api(nc, f"STREAM.MSG.DELETE.{model.log.stream}", {"seq": 2})
    async with running(view, tolerant) as workers:
        assert isinstance((await in_state(view, "lost")).error, HistoryLost)
        assert list(workers.failed) == [view]
        await tolerant.wait(await model.write(4), PATIENCE)
        await (view if model.kind == "memory" else model.projection(start="now")).reset()
        await view.wait(await model.write(5), PATIENCE)
        assert model.calls == [1, 5] and not workers.failed
        assert (await view.status()).error is None


@on("kv", "sqlite")
async def test_a_checkpoint_of_an_earlier_stream_is_lost_as_it_starts(
    model, nc, url, natsoc_subjects
):
    view = model.projection()
    async with running(view):
        await view.wait(await model.write(1), PATIENCE)
    await api(nc, f"STREAM.DELETE.{model.log.stream}")
    async with Log(model.log.stream, subjects=natsoc_subjects).connect(url) as log:
        position = await log.publish("test.a.Counted", b'{"n": 2}', expect=None)
        view = model.projection(log=log)
        async with running(view) as workers:
            assert isinstance(workers.failed[view], HistoryLost)
            await view.reset()
            await view.wait(position, PATIENCE)
            assert await model.shown() == [2] and not workers.failed


@on("sqlite")
async def test_a_failure_to_start_stops_the_rest_and_is_raised(model, proxied, tmp_path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/missing/model.db")
    async with proxied(timeout=1) as (_, log):
        sound = model.projection()
        with pytest.raises(Unavailable, match="cannot reach its checkpoint"):
            async with running(sound, model.projection(log=log, checkpoint=SqlCheckpoint(engine))):
                pytest.fail("it was entered")
    await engine.dispose()
    assert await states(sound, await model.running()) == ["stopped", "working"]


@on(*DURABLE)
async def test_two_with_one_checkpoint_are_refused_before_either_has_an_event(model):
    await model.write(1)
    view = model.projection()
    for twin in (view, model.projection()):
        with pytest.raises(InvalidInput, match="two projections named view"):
            async with running(view, twin):
                pytest.fail("it was entered")
    assert model.calls == [] and (await view.status()).position is None


async def test_what_cannot_be_run_is_refused(model):
    cases = [
        ([model.projection()], InvalidInput, r"running\(\*projections\)"),
        (await model.running(), InvalidInput, "already running"),
        (model.projection(log=Log("OTHER")), Unavailable, "not connected"),
    ]
    for given, error, words in cases:
        with pytest.raises(error, match=words):
            async with running(given):
                pytest.fail("it was entered")


async def test_with_nothing_to_run_or_all_stopped_wait_returns(model):
    async with running() as workers:
        await soon(workers.wait())
    view = model.projection()
    async with running(view) as workers:
        await view.stop()
        await soon(workers.wait())
    assert not workers.failed


@on("kv")
@pytest.mark.parametrize("ending", ["error", "cancel", "cancel scope"])
async def test_however_the_block_ends_the_event_in_hand_is_finished(model, ending):
    async def serve():
        with scope:
            async with running(view):
                await gate.reached.wait()
                entered.set()
                if ending == "error":
                    raise Boom
                await asyncio.Event().wait()

    gate = Gate(1)
    entered = asyncio.Event()
    scope = anyio.CancelScope()
    view = model.projection(gate)
    position = await model.write(1)
    serving = asyncio.create_task(serve())
    await soon(entered.wait())
    {"error": lambda: None, "cancel": serving.cancel, "cancel scope": scope.cancel}[ending]()
    await until(lambda: view._runner.health.is_stopping)
    gate.open.set()
    (outcome,) = await soon(asyncio.gather(serving, return_exceptions=True))
    expected = {"error": Boom, "cancel": asyncio.CancelledError, "cancel scope": type(None)}
    assert type(outcome) is expected[ending]
    assert (await view.status()).position == position and await model.shown() == [1]


@on("kv", "sqlite")
async def test_a_handler_that_hangs_is_cancelled_and_its_event_is_not_lost(model, monkeypatch):
    monkeypatch.setattr(module, "GRACE_SECONDS", 0.05)
    gate = Gate(1)
    position = await model.write(1)
    async with asyncio.timeout(PATIENCE), running(model.projection(gate)):
        await gate.reached.wait()
    await (await model.running()).wait(position, PATIENCE)
    assert await model.shown() == [1]


async def test_a_handler_that_ignores_cancellation_cannot_hold_the_block(
    model, monkeypatch, caplog
):
    async def stubborn(n, db):
        try:
            await gate(n, db)
        finally:
            await gate.open.wait()

    monkeypatch.setattr(module, "GRACE_SECONDS", 0.05)
    monkeypatch.setattr(module, "CANCEL_SECONDS", 0.05)
    gate = Gate(1)
    view = model.projection(stubborn)
    await model.write(1)
    async with asyncio.timeout(PATIENCE), running(view):
        await gate.reached.wait()
    assert "projection view is left running" in caplog.text
    gate.open.set()
    await in_state(view, "stopped")


@on("kv")
async def test_a_start_that_is_cancelled_leaves_nothing_running(model, proxied):
    async def serve():
        async with running(sound, stalled):
            pytest.fail("it was entered")

    async with proxied() as (proxy, log):
        sound = model.projection()
        stalled = model.projection(name="stalled", log=log)
        proxy.stall()
        serving = asyncio.create_task(serve())
        await in_state(sound, "working")
        await cancel(serving)
        proxy.resume()
        assert await states(sound, stalled) == ["stopped", "stopped"]
