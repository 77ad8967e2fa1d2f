"""Several aggregates at once. The numbers 100 to 199 are aggregate 1's, and so on."""

import asyncio
import json
import random

import pytest

from natsoc import Behind, HistoryLost
from natsoc._projections import definition
from tests.projections.support import Boom, Gate, Poison, answering, on
from tests.support import PATIENCE, api, cancel, in_state, soon, until

pytestmark = pytest.mark.natsoc(timeout=PATIENCE)

PARALLEL = on("memory", "kv")


def in_order(numbers):
    return sorted(numbers, key=lambda n: n // 100) == sorted(numbers)


async def stored(model, nc):
    bucket = await nc.jetstream().key_value(f"natsoc-checkpoints-{model.log.stream}")
    return json.loads((await bucket.get("view")).value)


async def until_finished(model, nc, sequence):
    async def check():
        return (await stored(model, nc)).get("ahead", {}).get("sequence") == sequence

    await until(check)


@PARALLEL
async def test_so_many_aggregates_run_at_once_and_each_in_order(model):
    in_hand = set()
    most = 0
    full = asyncio.Event()

    async def hook(n, _):
        nonlocal most
        assert n // 100 not in in_hand
        in_hand.add(n // 100)
        most = max(most, len(in_hand))
        if most == 4:
            full.set()
        await full.wait()
        for _ in range(random.randrange(20)):
            await asyncio.sleep(0)
        in_hand.remove(n // 100)

    numbers = [100 * id + n for id in range(10) for n in range(10)]
    await model.spread(*numbers)
    view = await model.running(hook, concurrency=4, on_error=answering("stop"))
    await view.caught_up(PATIENCE)
    assert most == 4 and in_order(model.calls) and sorted(model.calls) == numbers


@PARALLEL
@pytest.mark.parametrize("hook", [Gate, Poison])
async def test_a_slow_or_failing_aggregate_holds_up_the_checkpoint_and_nothing_else(model, hook):
    at = await model.spread(0, 100, 101, 200, 201, 300)
    hook = hook(100)
    view = await model.running(hook, concurrency=2)
    await until(lambda: {0, 100, 200, 201, 300} == set(model.calls))
    await view.wait(at[0], PATIENCE)
    later = await model.spread(400)
    await until(lambda: 400 in model.calls)
    with pytest.raises(Behind):
        await view.wait(at[300], 0)
    assert (await view.status()).position == at[0]

    hook.open.set() if isinstance(hook, Gate) else hook.at.clear()
    await view.wait(later[400], PATIENCE)
    assert in_order(await model.shown())
    assert sorted(await model.shown()) == [0, 100, 101, 200, 201, 300, 400]


@PARALLEL
async def test_failing_aggregates_take_no_slot_while_they_pause(model):
    await model.spread(100, 200, 300, 400)
    view = await model.running(Poison(100, 200, 300), concurrency=2)
    await until(lambda: 400 in model.calls)
    assert isinstance((await in_state(view, "failing")).error, Boom)


async def test_a_full_look_ahead_holds_up_the_others(model, monkeypatch):
    monkeypatch.setattr(definition, "LOOK_AHEAD", 5)
    await model.spread(100, 101, 102, 103, 200, 104, 300)
    poison = Poison(100)
    view = await model.running(poison, concurrency=2)
    await until(lambda: model.calls.count(100) >= 4)
    assert set(model.calls) == {100, 200}
    poison.at.clear()
    await view.caught_up(PATIENCE)


@on("kv")
@pytest.mark.parametrize("concurrency", [1, 8])
async def test_the_next_worker_does_only_what_was_left(model, concurrency):
    await model.spread(100, 200, 101, 201, 300)
    first = await model.running(Poison(100), concurrency=8)
    await until(lambda: {201, 300} <= set(model.calls))
    await first.stop()
    model.calls.clear()
    await model.spread(202)
    await (await model.running(concurrency=concurrency)).caught_up(PATIENCE)
    assert sorted(model.calls) == [100, 101, 202] and in_order(model.calls)


@on("kv")
async def test_stop_finishes_the_events_in_hand_and_a_handover_repeats_nothing(model):
    release = asyncio.Event()
    numbers = [100 * id + n for n in range(3) for id in range(8)]
    await model.spread(*numbers)
    first = await model.running(lambda *_: release.wait(), concurrency=4, lease=3600)
    await until(lambda: len(model.calls) == 4)
    stopping = asyncio.create_task(first.stop())
    await first.status()
    assert not stopping.done()
    release.set()
    await soon(stopping)
    assert await model.shown() == numbers[:4]
    await (await model.running(concurrency=4, lease=3600)).caught_up(PATIENCE)
    assert sorted(model.calls) == sorted(numbers)


@on("kv")
async def test_cancelling_repeats_only_the_events_in_hand(model):
    await model.spread(100, 200, 300)
    run = await model.start(model.projection(Gate(100), concurrency=2))
    await until(lambda: 300 in model.calls)
    await cancel(run)
    await (await model.running(concurrency=2)).caught_up(PATIENCE)
    assert sorted(model.calls) == [100, 100, 200, 300]


@on("kv")
async def test_handlers_do_not_wait_for_the_checkpoint_and_a_lost_ack_repeats_nothing(
    model, proxied
):
    numbers = [100 * id for id in range(30)]
    gate = Gate(0)
    await model.spread(*numbers)

    async def hook(n, db):
        await gate(0, db)

    async with proxied(timeout=2) as (proxy, log):
        view = await model.running(hook, log=log, concurrency=2)
        await until(lambda: len(model.calls) == 2)
        lost = proxy.drop_reply(b'{"stream":"KV_')
        gate.open.set()
        await lost
        await until(lambda: len(model.calls) == 30)
        await view.wait((await model.spread(1))[1], PATIENCE)
        assert sorted(model.calls) == sorted([1, *numbers])


@on("kv")
@pytest.mark.parametrize("fault", ["outage", "lost ack"])
async def test_after_a_fault_the_others_go_on_beside_a_slow_aggregate(
    model, proxied, caplog, fault
):
    await model.spread(100)
    async with proxied(timeout=1) as (proxy, log):
        gate = Gate(100)
        await model.running(gate, log=log, concurrency=2)
        await gate.reached.wait()
        if fault == "outage":
            proxy.stall()
            await until(lambda: "will try again" in caplog.text)
            proxy.resume()
        else:
            proxy.drop_reply(b'{"stream":"KV_')
            await model.spread(200)
            await until(lambda: "failed at sequence 2" in caplog.text)
        for n in (300, 400, 500):
            await model.spread(n)
            await until(lambda: n in model.calls)  # noqa: B023
        gate.open.set()
        await model.projection().caught_up(PATIENCE)
    assert len(model.calls) == len(set(model.calls))


@on("kv")
async def test_what_finishes_is_recorded_while_stop_waits_for_a_slower_event(model):
    quick = Gate(100)
    slow = Gate(200)
    at = await model.spread(100, 200)
    view = await model.running(lambda n, db: (quick if n == 100 else slow)(n, db), concurrency=2)
    await slow.reached.wait()
    stopping = asyncio.create_task(view.stop())
    await view.status()
    quick.open.set()
    await model.projection().wait(at[100], PATIENCE)
    slow.open.set()
    await soon(stopping)


@on("kv")
async def test_a_worker_that_cannot_renew_its_lease_starts_no_more_events(model, proxied):
    gate = Gate(100)
    asked = []
    await model.spread(100, 101)
    async with proxied(timeout=1) as (proxy, log):
        await model.running(
            gate, log=log, concurrency=2, lease=0.5, on_error=answering("skip", asked)
        )
        await gate.reached.wait()
        proxy.stall()
        await model.outlast(lease=0.5)
        gate.open.set()
        await until(lambda: asked)
        assert model.calls == [100]
        proxy.resume()
        await model.projection().caught_up(PATIENCE)
        assert model.calls == [100, 101]


@PARALLEL
async def test_stop_from_on_error_lets_the_others_finish_and_keeps_them(model):
    gate = Gate(200)
    asked = []

    async def hook(n, db):
        await gate(n, db)
        if n == 100:
            raise Boom

    await model.spread(200, 100, 201)
    view = model.projection(hook, concurrency=2, on_error=answering("stop", asked))
    run = await model.start(view)
    await until(lambda: asked)
    await view.status()
    gate.open.set()
    with pytest.raises(Boom):
        await soon(run)
    assert await model.shown() == [200] and (await view.status()).position.sequence == 1


@PARALLEL
async def test_reset_waits_for_the_events_in_hand_and_forgets_what_was_finished(model):
    await model.spread(100, 200)
    gate = Gate(100)
    view = await model.running(gate, concurrency=2)
    await until(lambda: 200 in model.calls)
    resetting = asyncio.create_task(view.reset())
    await view.status()
    assert not resetting.done()
    gate.open.set()
    await soon(resetting)
    await view.caught_up(PATIENCE)
    assert sorted(await model.shown()) == [100, 200] and len(model.calls) == 4


@PARALLEL
async def test_all_before_a_gap_is_finished_first(model, nc):
    at = await model.spread(100, 200, 300, 400)
    await api(nc, f"STREAM.MSG.DELETE.{model.log.stream}", {"seq": 3})
    gate = Gate(100)
    view = model.projection(gate, concurrency=4)
    run = await model.start(view)
    await until(lambda: 200 in model.calls)
    gate.open.set()
    with pytest.raises(HistoryLost):
        await soon(run)
    assert await model.shown() == [200, 100] and (await view.status()).position == at[200]


@on("kv")
async def test_other_events_in_the_place_of_finished_ones_are_a_loss(model, nc):
    """As after a restore from a backup that ends between the position and what was finished."""
    await model.spread(100, 200)
    view = await model.running(Poison(100), concurrency=2)
    await until_finished(model, nc, 2)
    await view.stop()
    document = await stored(model, nc)
    document["ahead"]["time"] -= 1
    bucket = await nc.jetstream().key_value(f"natsoc-checkpoints-{model.log.stream}")
    await bucket.put("view", json.dumps(document).encode())
    with pytest.raises(HistoryLost, match="restored"):
        await soon(await model.start(model.projection(concurrency=2)))


@pytest.mark.natsoc(replicas=3)
@on("kv")
async def test_changes_of_leader_lose_and_repeat_nothing(model, natsoc_cluster):
    view = await model.running(concurrency=8)
    written = []

    async def elect():
        for stream in (model.log.stream, f"KV_natsoc-checkpoints-{model.log.stream}"):
            await natsoc_cluster.step_down(stream)

    elections = asyncio.create_task(elect())
    while not elections.done() or len(written) < 20:
        written.append(len(written))
        position = await model.commit(written[-1])
        await asyncio.wait([elections], timeout=0.005)
    await elections
    await view.wait(position, PATIENCE)
    assert model.calls == written
