"""Which events reach the handler, and in what form."""

import asyncio
import time
import tracemalloc

import pytest

from natsoc import Event, EventStore, Guard, Message, Projection, Repository, atomically
from tests.projections.support import DURABLE, EVERY, Counted, Gate, on
from tests.support import PATIENCE, until


class Noted(Event):
    text: str


def collecting(stores, seen):
    async def handle(event, target):
        seen.append((event, target))

    return Projection("view", stores, handle)


@on(*EVERY)
async def test_history_and_then_new_events_arrive_once_and_in_order(model):
    await model.write(1, 2)
    await model.commit(3, 4)
    view = await model.running()
    await view.caught_up(PATIENCE)
    assert await model.shown() == [1, 2, 3, 4]
    await model.write(5)
    await view.wait(await model.commit(6, 7), PATIENCE)
    assert await model.shown() == model.calls == [1, 2, 3, 4, 5, 6, 7]


async def test_the_handler_gets_the_recorded_events_of_all_its_stores_in_stream_order(model):
    notes = EventStore(model.log, "other", Noted)
    seen = []
    await model.write(1)
    noted = await notes.append("a.b@c", [Noted(text="x")], expect=0, metadata={"by": "me"})
    await model.write(2)
    view = collecting([notes, model.store], seen)
    await model.start(view)
    await view.caught_up(PATIENCE)
    assert [(e.store, e.aggregate_id, e.version, e.data, target) for e, target in seen] == [
        ("test", "a", 1, Counted(n=1), None),
        ("other", "a.b@c", 1, Noted(text="x"), None),
        ("test", "a", 2, Counted(n=2), None),
    ]
    assert (seen[1][0].position, seen[1][0].metadata) == (noted.position, {"by": "me"})


async def test_a_foreign_event_has_no_version_and_an_ignored_name_is_passed_over(model, nc):
    notes = EventStore(model.log, "other", Noted, ignore=["Retired"])
    seen = []
    await nc.request("other.1.Retired", b"not json", timeout=PATIENCE)
    await nc.request("other.1.Noted", b'{"text": "from Go"}', timeout=PATIENCE)
    view = collecting([notes], seen)
    await model.start(view)
    await view.caught_up(PATIENCE)
    assert [(e.data.text, e.version) for e, _ in seen] == [("from Go", None)]


@on(*EVERY)
async def test_markers_and_the_messages_of_others_move_the_checkpoint_unseen(model):
    view = await model.running()
    async with model.log.transaction(key="k") as tx:
        for id in "xyz":
            tx.expect(Guard(f"test.{id}.>", 0))
        tx.publish("test.b.Counted", b'{"n": 1}')
    last = await model.log.publish("other.raw", b"\xff", expect=None)
    await view.wait(last, PATIENCE)
    assert tx.position.sequence > 1 and model.calls == [1]
    assert (await view.status()).position == last


@on(*DURABLE)
async def test_a_durable_projection_goes_on_where_it_stopped(model):
    first = await model.running()
    await first.wait(await model.write(1, 2), PATIENCE)
    await first.stop()
    position = await model.write(3)
    await (await model.running()).wait(position, PATIENCE)
    assert model.calls == [1, 2, 3]


async def test_a_projection_in_memory_is_cleared_and_rebuilt_at_each_run(model):
    view = await model.running()
    position = await model.write(1, 2)
    await view.wait(position, PATIENCE)
    await view.stop()
    await model.start(view)
    await view.wait(position, PATIENCE)
    assert model.calls == [1, 2, 1, 2] and await model.shown() == [1, 2]


@on(*DURABLE)
async def test_a_new_name_starts_afresh_beside_the_old(model):
    position = await model.write(1)
    await (await model.running(name="blue")).wait(position, PATIENCE)
    await (await model.running(name="grün")).wait(position, PATIENCE)
    assert model.calls == [1, 1]


@on(*EVERY)
async def test_start_now_leaves_out_what_came_before_the_run(model):
    old = await model.write(1)
    view = await model.running(start="now")
    await view.wait(old, PATIENCE)
    await view.wait(await model.write(2), PATIENCE)
    assert model.calls == [2]


@on(*EVERY)
async def test_start_at_a_position_begins_after_it(model):
    start = await model.write(1, 2)
    await model.write(3)
    await (await model.running(start=start)).caught_up(PATIENCE)
    assert model.calls == [3]


@on(*DURABLE)
async def test_start_counts_only_while_there_is_no_checkpoint(model):
    await model.write(1)
    await (await model.running(start="now")).stop()
    await model.write(2)
    await (await model.running(start="now")).caught_up(PATIENCE)
    assert model.calls == [2]


@on("memory", "kv")
async def test_the_checkpoint_never_rests_inside_a_commit(model):
    before = await model.write(1)
    gate = Gate(3)
    view = await model.running(gate)
    await view.wait(before, PATIENCE)
    after = await model.commit(2, 3)
    await gate.reached.wait()
    assert (await view.status()).position == before
    gate.open.set()
    await view.wait(after, PATIENCE)


@on("kv")
async def test_a_key_value_checkpoint_moves_after_each_commit(model):
    second = await model.write(1, 2)
    await model.write(3)
    gate = Gate(3)
    view = await model.running(gate)
    await gate.reached.wait()
    assert (await view.status()).position == second


async def test_a_live_event_is_pushed_and_not_polled_for(model, proxied, nc):
    async with proxied() as (proxy, log):
        pulling = proxy.wait_for_request(b"CONSUMER.MSG.NEXT")
        view = await model.running(log=log)
        await pulling
        with proxy.record() as asked:
            for n in range(20):
                await view.wait(await model.write(n), PATIENCE)
        # A pull that ends empty, on a slow machine, is followed by a few reads.
        assert len(asked) < 20 and model.calls == list(range(20))


async def test_the_last_event_is_handled_though_its_push_is_lost(model, proxied):
    async with proxied(timeout=2) as (proxy, log):
        pulling = proxy.wait_for_request(b"CONSUMER.MSG.NEXT")
        view = await model.running(log=log)
        await pulling
        lost = proxy.drop_reply(b'{"n":7}')
        await view.wait(await model.write(7), PATIENCE)
        assert lost.done() and model.calls == [7]


async def test_nothing_is_missed_or_repeated_when_the_connection_is_cut(model, proxied):
    async with proxied(timeout=2) as (proxy, log):
        view = await model.running(log=log)
        await view.wait(await model.write(1), PATIENCE)
        proxy.cut()
        await view.wait(await model.commit(2, 3), PATIENCE)
        assert model.calls == [1, 2, 3]


@pytest.mark.parametrize("live", [False, True], ids=["behind", "live"])
async def test_memory_stays_bounded_while_the_handler_is_slow(model, nc, live):
    count = 500
    gate = Gate(1)
    data = b'{"n": 1, "padding": "%s"}' % (b"x" * 50_000)

    async def flood():
        await model.log.ingest(Message("test.b.Counted", data) for _ in range(count))

    async def dawdle(n, db):
        if len(model.calls) % 50 == 0:
            await model.log.head()  # All that was asked for before this has now arrived.
            peaks.append(tracemalloc.get_traced_memory()[0])
        await gate(n, db)

    peaks = []
    if not live:
        await flood()
    tracemalloc.start()
    try:
        view = await model.running(dawdle)
        if live:
            await view.wait(await model.write(0), PATIENCE)
            await flood()
        gate.open.set()
        await view.caught_up(PATIENCE)
    finally:
        tracemalloc.stop()
    assert len(peaks) == 10 and max(peaks) < count * len(data) / 4


async def test_a_handler_that_never_yields_lets_other_tasks_run(model):
    async def compute(n, _):
        time.sleep(0.002)

    await model.log.ingest(Message("test.b.Counted", b'{"n": 1}') for _ in range(200))
    model_run = asyncio.create_task(model.running(compute))
    await until(lambda: model.calls)
    assert len(model.calls) < 200
    await model_run


async def test_process_managers_with_their_names_in_their_keys_each_store_their_commands(model):
    totals = Repository(
        EventStore(model.log, "other", Counted), initial=int, evolve=lambda n, event: n + event.n
    )

    def manager(name):
        async def handle(event, _):
            async def work(unit):
                await unit.execute(totals, name, lambda _: [event.data])

            await atomically(model.log, work, key=f"{name}:{event.event_id}")

        return Projection(name, [model.store], handle)

    position = await model.write(5)
    for name in ("billing", "shipping", "billing"):  # In memory, each run repeats every event.
        view = manager(name)
        await model.start(view)
        await view.wait(position, PATIENCE)
    assert [(await totals.load(name)).state for name in ("billing", "shipping")] == [5, 5]
