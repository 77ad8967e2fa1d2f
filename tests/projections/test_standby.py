"""Several processes on one durable projection."""

import asyncio
import itertools
import json
import logging
import sys
from pathlib import Path

import pytest

from natsoc._projections.sink import KvStore
from tests.projections.support import DURABLE, SQL, Gate, on
from tests.support import PATIENCE, cancel, in_state, until


@on(*DURABLE)
async def test_of_several_that_start_together_one_works_and_all_can_wait(model):
    views = await asyncio.gather(*(model.running() for _ in range(4)))
    position = await model.write(1, 2)
    for view in views:
        await view.wait(position, PATIENCE)
    states = sorted([(await view.status()).state for view in views])
    assert states == ["standby", "standby", "standby", "working"] and model.calls == [1, 2]


@on(*DURABLE)
async def test_stop_hands_over_without_waiting_for_the_lease(model):
    first = await model.running(lease=3600)
    second = await model.running(lease=3600)
    await first.wait(await model.write(1), PATIENCE)
    await first.stop()
    await first.wait(await model.write(2), PATIENCE)
    assert (await second.status()).state == "working" and model.calls == [1, 2]


@on("kv", "sqlite")
async def test_stopping_a_standby_leaves_the_worker_alone(model):
    worker = await model.running()
    standby = await model.running()
    await standby.stop()
    assert (await (await model.running()).status()).state == "standby"
    assert (await worker.status()).state == "working"


@on(*DURABLE)
async def test_a_worker_keeps_the_lease_through_a_slow_event(model):
    async def slow(*_):
        await model.outlast(lease=1)

    worker = await model.running(slow, lease=1)
    standby = await model.running(lease=1)
    await worker.wait(await model.write(1), PATIENCE)
    assert model.calls == [1]
    assert [(await view.status()).state for view in (worker, standby)] == ["working", "standby"]


@on(*DURABLE)
async def test_a_standby_takes_over_from_a_killed_process(model, url, caplog):
    arguments = {
        "url": url,
        "stream": model.log.stream,
        "kind": model.kind,
        "database": model.engine and model.engine.url.render_as_string(hide_password=False),
        "schema": model.schema,
        "hang_at": 3,
    }
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tests.projections.worker", json.dumps(arguments)),
        cwd=Path(__file__).parents[2],
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        standby = model.projection(lease=0.5)
        before = await model.write(1, 2)
        await standby.wait(before, PATIENCE * 2)
        last = await model.write(3, 4)
        assert [await process.stdout.readline() for _ in range(3)] == [b"1\n", b"2\n", b"3\n"]
    finally:
        process.kill()
        later, _ = await process.communicate()
    assert later == b"" and (await standby.status()).position == before

    await model.start(standby)
    await standby.wait(last, PATIENCE)
    assert model.calls == [3, 4]
    assert not model.engine or await model.shown() == [1, 2, 3, 4]
    assert [r.levelno for r in caplog.records if "view takes over" in r.getMessage()] == [
        logging.WARNING
    ]


@on(*SQL)
async def test_a_deposed_worker_reaches_no_handler(model, caplog):
    """The first renews so seldom that the second takes it for dead, and it does not notice."""
    deposed = []

    async def note(n, _):
        deposed.append(n)

    first = await model.running(note, lease=3600)
    await first.wait(await model.write(1), PATIENCE)
    second = await model.running(lease=0.2)
    await in_state(second, "working")
    assert (await first.status()).state == "working"
    await second.wait(await model.write(2, 3), PATIENCE)
    await in_state(first, "standby")
    assert deposed == [1] and await model.shown() == [1, 2, 3]
    assert "view was taken over or reset" in caplog.text


@on("kv")
async def test_a_deposed_worker_may_finish_its_commit_but_cannot_move_the_checkpoint(model):
    gate = Gate(1)
    last = await model.write(1, 2, 3)
    first = await model.running(gate, lease=3600)
    await gate.reached.wait()
    second = await model.running(lease=0.2)
    await second.wait(last, PATIENCE)
    gate.open.set()
    await in_state(first, "standby")
    assert await model.shown() == [1, 2, 3, 1] and (await first.status()).position == last


@on("kv", "sqlite")
async def test_a_worker_cut_off_from_nats_gives_way_and_later_stands_by(model, proxied):
    async with proxied(timeout=1) as (proxy, log):
        first = await model.running(log=log, lease=2)
        await first.wait(await model.write(1), PATIENCE)
        second = await model.running(lease=2)
        proxy.stall()
        await second.wait(await model.write(2), 15)
        proxy.resume()
        await in_state(first, "standby")
        await first.wait(await model.write(3), PATIENCE)
        assert await model.shown() == [1, 2, 3]


@on(*SQL)
async def test_rivals_that_keep_deposing_each_other_apply_every_event_once(model):
    views = [await model.running(lease=0.005 * n) for n in (1, 2, 40)]
    for n in range(0, 60, 3):
        last = await model.commit(n, n + 1, n + 2)
    await views[0].wait(last, PATIENCE)
    assert await model.shown() == list(range(60))


@pytest.mark.natsoc(replicas=3)
@on("memory", "kv", "sqlite")
async def test_changes_of_leader_lose_and_reorder_nothing(model, natsoc_cluster):
    view = await model.running()
    written = []
    streams = [model.log.stream]
    if model.kind == "kv":
        streams.append(f"KV_natsoc-checkpoints-{model.log.stream}")

    async def elect():
        for stream in streams:
            await natsoc_cluster.step_down(stream)

    elections = asyncio.create_task(elect())
    while not elections.done() or len(written) < 20:
        written += [len(written), len(written) + 1]
        position = await model.commit(*written[-2:])
        await asyncio.wait([elections], timeout=0.005)
    await elections
    await view.wait(position, PATIENCE)
    shown = await model.shown()
    assert (list(dict.fromkeys(shown)) if model.kind == "kv" else shown) == written
    await in_state(view, "working")


@on("kv")
@pytest.mark.parametrize("passed", [0, 1], ids=["taking the lease", "storing progress"])
async def test_a_cancelled_run_gives_up_the_lease_although_its_last_write_lands_late(
    model, monkeypatch, passed
):
    """The server answers reads beside its queue of writes, so a read can overtake a write."""
    swap = KvStore.swap
    load = KvStore.load
    writes = itertools.count()
    late = []

    async def slow_swap(*write):
        if next(writes) == passed:
            late.append(write)
            await asyncio.Event().wait()
        return await swap(*write)

    async def overtaking_load(store):
        stored = await load(store)
        if late:
            await swap(*late.pop())
        return stored

    position = await model.write(1)
    with monkeypatch.context() as patch:
        patch.setattr(KvStore, "swap", slow_swap)
        run = asyncio.create_task(model.projection(lease=3600).run())
        await until(lambda: late)
        patch.setattr(KvStore, "load", overtaking_load)
        await cancel(run)
    assert not late
    await (await model.running(lease=3600)).wait(position, PATIENCE)
