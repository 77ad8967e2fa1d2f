"""Whose a checkpoint is, and stores that a deployment adds or drops."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from natsoc import ANY, Behind, EventStore, InvalidInput, Projection
from natsoc._format.checkpoints import Ahead, Place
from natsoc._projections.stores import Leg
from tests.projections.support import (
    DURABLE,
    Boom,
    Counted,
    Gate,
    Poison,
    change_checkpoint,
    on,
    on_three,
)
from tests.support import PATIENCE, in_state, soon, until

pytestmark = pytest.mark.natsoc(timeout=PATIENCE)


@pytest.fixture
def natsoc_subjects():
    return ["test.>", "other.>", "third.>"]


class Stores:
    """`a`, `b` and `c`, whose events go into the model's list of numbers."""

    def __init__(self, model):
        self.model = model
        self.by_letter = {"a": model.store}
        self.by_letter["b"] = EventStore(model.log, "other", Counted)
        self.by_letter["c"] = EventStore(model.log, "third", Counted)

    async def write(self, **numbers):
        for letter, n in numbers.items():
            appended = await self.by_letter[letter].append(n, [Counted(n=n)], expect=ANY)
        return appended.position

    def projection(self, letters, hook=None, **options):
        handle = self.model.projection(hook)._handle
        stores = [self.by_letter[letter] for letter in letters]
        options = {"checkpoint": self.model.checkpoint(3600), "clear": self.model.clear, **options}
        return Projection("view", stores, handle, **options)

    async def catch_up(self, letters, **options):
        view = self.projection(letters, **options)
        await self.model.start(view)
        await view.caught_up(PATIENCE)
        await view.stop()


@pytest.fixture
def stores(model):
    return Stores(model)


@on(*DURABLE, on_three("kv"))
async def test_the_events_of_added_stores_are_handled_first_and_in_order(model, stores):
    await stores.write(a=1, b=2, c=3)
    await stores.write(b=4, a=5, c=6)
    await stores.catch_up("a")
    await stores.write(a=7, b=8)
    await stores.catch_up("abc")
    assert await model.shown() == [1, 5, 2, 3, 4, 6, 7, 8]


@on(*DURABLE)
async def test_two_versions_that_take_turns_repeat_nothing_and_miss_nothing(model, stores):
    for n, letters in enumerate(["a", "ab", "a", "ab", "b", "bc", "abc"]):
        await stores.write(a=10 * n, b=10 * n + 1, c=10 * n + 2)
        await stores.catch_up(letters)
    assert sorted(await model.shown()) == [10 * n + k for n in range(7) for k in range(3)]


@on("kv", "sqlite")
async def test_a_wait_does_not_return_before_an_added_store_has_caught_up(model, stores):
    first = await stores.write(a=1)
    last = await stores.write(b=2, a=3)
    old = stores.projection("a")
    await model.start(old)
    await old.wait(last, PATIENCE)
    gate = Gate(2)
    new = stores.projection("ab", gate)
    await model.start(new)
    for has_taken_over in (False, True):
        await new.wait(first, PATIENCE)
        with pytest.raises(Behind, match="store other was added"):
            await new.wait(last, 0)
        assert (await new.status()).position == last
        if not has_taken_over:
            await old.stop()
            await soon(gate.reached.wait())
    gate.open.set()
    await new.wait(last, PATIENCE)
    assert await model.shown() == [1, 3, 2]


@on("kv", "sqlite")
async def test_catching_up_goes_on_where_another_worker_stopped(model, stores):
    for n in range(1, 5):
        await stores.write(b=n)
    await stores.write(a=5)
    await stores.catch_up("a")
    view = stores.projection("ab", Poison(3))
    await model.start(view)
    await in_state(view, "failing")
    await view.stop()
    await stores.catch_up("a")
    await stores.catch_up("ab")
    assert await model.shown() == [5, 1, 2, 3, 4]


@on("kv")
async def test_a_store_is_added_behind_events_that_were_finished_ahead(model, stores):
    await stores.write(a=1, b=2)
    await stores.write(a=3, b=4)
    view = stores.projection("a", Poison(1), concurrency=4)
    await model.start(view)
    await until(lambda: model._numbers == [3])
    await view.stop()
    await stores.catch_up("ab", concurrency=4)
    assert sorted(await model.shown()) == [1, 2, 3, 4]


async def write_two_days_ago(nc, n):
    time = (datetime.now(UTC) - timedelta(days=2)).isoformat().replace("+00:00", "Z")
    await nc.request("other.1.Counted", b'{"n": %d}' % n, PATIENCE, headers={"Natsoc-Time": time})


@on(*DURABLE)
async def test_a_store_with_old_events_is_refused_until_a_reset(model, stores, nc):
    await write_two_days_ago(nc, 1)
    last = await stores.write(a=2)
    old = stores.projection("a")
    await model.start(old)
    await old.wait(last, PATIENCE)
    new = stores.projection("ab")
    for _ in ("as a standby", "when the lease is free"):
        with pytest.raises(InvalidInput, match='store other.*over a day old.*reset.*start="now"'):
            await soon(new.run())
        with pytest.raises(Behind):
            await new.wait(last, 0)
        await old.stop()
    await new.reset()
    await stores.catch_up("ab")
    assert await model.shown() == [1, 2]


@on("kv", "sqlite")
async def test_start_now_waives_old_events_and_moves_no_checkpoint(model, stores, nc):
    await write_two_days_ago(nc, 1)
    await stores.write(a=2)
    await stores.catch_up("a")
    await stores.write(a=3, b=4)
    await stores.catch_up("ab", start="now")
    await stores.catch_up("ab")
    assert await model.shown() == [2, 3, 4]


@on("kv")
async def test_an_added_store_begins_where_the_projection_did(model, stores):
    await stores.write(b=1)
    await stores.catch_up("a", start="now")
    await stores.write(b=2, a=3)
    await stores.catch_up("a", start="now")
    await stores.catch_up("ab", start="now")
    assert await model.shown() == [3, 2]


@on("kv", "sqlite")
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"began": None}, "an earlier natsoc"),
        ({"began": None, "stores": ("test", "other"), "late_stores": ("other",)}, "later ones"),
    ],
)
async def test_what_an_earlier_release_may_have_handled_is_not_handled_again(
    model, stores, changes, words
):
    await stores.write(b=1, a=2)
    await stores.catch_up("a")
    await change_checkpoint(stores.projection("a"), **changes)
    with pytest.raises(InvalidInput, match=words):
        await soon(stores.projection("ab").run())
    assert await model.shown() == [2]


@on(*DURABLE)
@pytest.mark.parametrize("is_running", [True, False])
async def test_a_namesake_on_other_stores_takes_no_lease_and_satisfies_no_wait(
    model, stores, is_running
):
    last = await stores.write(b=1, a=2)
    view = stores.projection("a")
    await model.start(view)
    await view.wait(last, PATIENCE)
    if not is_running:
        await view.stop()
    with pytest.raises(InvalidInput, match="view belongs to store test.*another name"):
        await soon(stores.projection("b").run())
    with pytest.raises(Behind, match="belongs to store test"):
        await stores.projection("b").wait(last, 0)
    await view.wait(last, 0)
    assert await model.shown() == [2]


@on("sqlite")
async def test_a_commit_of_two_added_stores_shows_whole(model, stores):
    async def fail_once(n, _):
        if n == 3:
            seen.append(await model.shown())
            if len(seen) == 1:
                raise Boom

    seen = []
    await stores.write(b=1)
    async with model.log.transaction() as tx:
        tx.publish("other.1.Counted", b'{"n": 2}')
        tx.publish("third.1.Counted", b'{"n": 3}')
    await stores.catch_up("a")
    await asyncio.wait_for(stores.catch_up("abc", hook=fail_once), PATIENCE)
    assert seen == [[1], [1]] and await model.shown() == [1, 2, 3]


@given(st.integers(0, 20), st.sampled_from([None, Ahead(30, 0, (25,))]))
def test_a_leg_moves_only_its_own_stores_and_ends_at_its_goal(position, ahead):
    dropped = Place("dropped", 3)
    goal = Place("moving", 10)
    leg = Leg({"moving": None}, None, 10, (dropped, goal))
    moved = goal if position >= 10 else Place("moving", position, ahead)
    assert leg.behind(position, ahead) == (dropped, moved)
