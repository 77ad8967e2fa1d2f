"""A handler of many events at a time."""

import pytest

from natsoc import DecodeError
from tests.projections.support import EVERY, SQL, Boom, Gate, Poison, answering, on, until_parked
from tests.support import PATIENCE, in_state, until

pytestmark = pytest.mark.natsoc(timeout=PATIENCE)


@on(*EVERY)
async def test_a_backlog_comes_in_full_batches_and_a_new_event_waits_for_no_other(model):
    await model.spread(*range(25))
    view = await model.running(batch_size=10)
    await view.caught_up(PATIENCE)
    await view.wait(await model.write(25), PATIENCE)
    assert list(map(len, model.batches)) == [10, 10, 5, 1]
    assert await model.shown() == list(range(26))


@on(*EVERY)
async def test_a_commit_is_split_only_if_it_is_too_large_and_is_passed_as_a_whole(model):
    await model.commit(1, 2)
    before = await model.commit(3, 4)
    last = await model.commit(5, 6, 7, 8)
    gate = Gate(8)
    view = await model.running(gate, batch_size=3)
    await gate.reached.wait()
    assert (await view.status()).position <= before
    gate.open.set()
    await view.wait(last, PATIENCE)
    assert model.batches == [[1, 2], [3, 4], [5, 6, 7], [8]]


@on(*EVERY)
async def test_a_failing_batch_is_halved_down_to_its_event(model):
    at = await model.spread(*range(64))
    poison = Poison(41)
    asked = []
    view = await model.running(poison, batch_size=64, on_error=answering("retry", asked))
    assert (await in_state(view, "failing")).position == at[40]
    await until(lambda: len(asked) >= 2)
    assert [(type(e), r.position, n) for e, r, n in asked[:2]] == [
        (Boom, at[41], n) for n in (1, 2)
    ]
    assert await model.shown() == list(range(41)) and model.batches.index([41]) <= 12
    poison.at.clear()
    await view.caught_up(PATIENCE)
    assert await model.shown() == list(range(64))


@on(*EVERY)
@pytest.mark.parametrize("in_one_commit", [False, True])
async def test_skip_leaves_out_only_the_events_that_fail(model, in_one_commit):
    await (model.commit if in_one_commit else model.spread)(*range(30))
    view = await model.running(Poison(0, 13, 14, 29), batch_size=8, on_error=answering("skip"))
    await view.caught_up(PATIENCE)
    assert await model.shown() == [n for n in range(30) if n not in (0, 13, 14, 29)]


@on("kv", *SQL)
async def test_an_unreadable_event_is_blamed_at_once(model):
    await model.write(1, 2)
    await model.log.publish("test.b.Counted", b"{", expect=None)
    last = await model.write(3)
    asked = []
    view = await model.running(batch_size=10, on_error=answering("skip", asked))
    await view.wait(last, PATIENCE)
    ((error, record, _),) = asked
    assert isinstance(error, DecodeError) and record.sequence == 3
    assert model.batches == [[1, 2], [3]]


@on(*EVERY)
async def test_only_the_failing_aggregate_of_a_batch_is_parked(model, quick_retries):
    await model.spread(100, 200, 101, 201, 102, 202)
    poison = Poison(101)
    view = await model.running(poison, batch_size=10, park_after=2)
    await until_parked(view, {"1": 2})
    await until(lambda: any(202 in batch and 101 not in batch for batch in model.batches))
    poison.at.clear()
    await view.caught_up(PATIENCE)
    assert await model.shown() == [100, 200, 201, 202, 101, 102]
