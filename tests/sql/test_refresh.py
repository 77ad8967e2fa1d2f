"""A `StateTable` follows its code, in place."""

import asyncio

import pytest
import sqlalchemy as sa

from natsoc import Behind, Repository
from natsoc._projections import refresh
from natsoc._projections.folding import Folding
from tests.projections.support import (
    SQL,
    Boom,
    answering,
    change_checkpoint,
    enforce_foreign_keys,
    execute,
    named,
    on,
    stored_checkpoint,
    until_parked,
)
from tests.sql.tables import Folders, Gone, Put, evolve
from tests.support import PATIENCE, in_state, soon, until

pytestmark = [pytest.mark.natsoc(timeout=PATIENCE), on(*SQL)]


def single(events, _):
    return None if isinstance(events[-1], Gone) else {"size": events[-1].size}


def double(events, _):
    return {"size": 0 if isinstance(events[-1], Gone) else 2 * events[-1].size}


@pytest.fixture
async def folders(model):
    folders = await Folders(model).create(sa.UniqueConstraint("size"))
    await folders.write(("a", Put(size=1)), ("b", Put(size=2)), ("c", Put(size=3)), ("d", Gone()))
    await folders.catch_up(row=single)
    return folders


@pytest.fixture
def held(monkeypatch):
    """A refresh takes one aggregate at a time, and waits once it has computed `b`."""

    async def as_of(folding, ends):
        values = await original(folding, ends)
        if [value.id for value in values] == ["b"]:
            reached.set()
            await released.wait()
        return values

    original = Folding.as_of
    reached = asyncio.Event()
    released = asyncio.Event()
    monkeypatch.setattr(refresh, "_AT_ONCE", 1)
    monkeypatch.setattr(Folding, "as_of", as_of)
    return reached, released


async def test_rows_follow_a_new_row_also_where_they_clash_with_old_ones(folders, monkeypatch):
    monkeypatch.setattr(refresh, "_AT_ONCE", 1)
    asked = []
    await folders.catch_up(row=double, on_error=answering("skip", asked))
    assert await folders.rows("size") == {"a": 2, "b": 4, "c": 6, "d": 0} and asked == []
    await folders.catch_up(row=single)
    assert await folders.rows("size") == {"a": 1, "b": 2, "c": 3}


async def test_rows_follow_a_new_evolve(folders):
    def larger(events, event):
        return evolve(events, Put(size=event.size + 10) if isinstance(event, Put) else event)

    folders.repository = Repository(folders.store, initial=list, evolve=larger)
    await folders.catch_up(row=single)
    assert await folders.rows("size") == {"a": 11, "b": 12, "c": 13}


async def test_the_same_code_refreshes_nothing_until_its_revision_is_raised(folders, model):
    await execute(model.engine, f"UPDATE {named(model, 'folders')} SET size = 9 WHERE id = 'a'")
    await folders.catch_up(row=single)
    assert (await folders.rows("size"))["a"] == 9
    await folders.catch_up(row=single, revision=2, digest=False)
    await folders.catch_up(row=double, revision=2, digest=False)
    assert await folders.rows("size") == {"a": 1, "b": 2, "c": 3}


def negative(events, _):
    return None if isinstance(events[-1], Gone) else {"size": -events[-1].size}


async def test_new_events_and_waits_go_on_meanwhile_and_are_not_undone(folders, held):
    reached, released = held
    view = await folders.running(row=negative)
    await soon(reached.wait())
    await view.wait(await folders.write(("b", Put(size=20)), ("e", Put(size=5))), PATIENCE)
    assert await folders.rows("size") == {"a": -1, "b": -20, "c": 3, "e": -5}
    for asker in (view, folders.view(row=negative)):
        with pytest.raises(Behind, match="yet to refresh"):
            await asker.caught_up(0)
    released.set()
    await view.caught_up(PATIENCE)
    assert await folders.rows("size") == {"a": -1, "b": -20, "c": -3, "e": -5}


@pytest.mark.parametrize("successor", [negative, single])
async def test_the_last_version_to_work_finishes_the_job(folders, model, held, successor):
    async def has_stored_its_progress():
        return (await stored_checkpoint(view)).stale_from == "b"

    reached, released = held
    view = await folders.running(row=negative)
    await soon(reached.wait())
    await until(has_stored_its_progress)
    await soon(view.stop())
    await execute(model.engine, f"UPDATE {named(model, 'folders')} SET size = 9 WHERE id = 'a'")
    released.set()
    await folders.catch_up(row=successor)
    resumed = {"a": 9, "b": -2, "c": -3}
    begun_again = {"a": 1, "b": 2, "c": 3}
    assert await folders.rows("size") == (resumed if successor is negative else begun_again)


async def test_caught_up_waits_for_the_takeover_from_a_killed_worker_with_other_code(folders):
    await change_checkpoint(folders.view(), owner="killed")
    await folders.catch_up(row=negative, lease=0.5)
    assert await folders.rows("size") == {"a": -1, "b": -2, "c": -3}


BROKEN = set()


def failing(events, event):
    if event.aggregate_id in BROKEN or event.data == Put(size=7):
        raise Boom
    return negative(events, event)


@pytest.mark.parametrize("answer", ["retry", "skip", "park"])
async def test_an_aggregate_that_fails_holds_up_no_other(folders, quick_retries, answer):
    BROKEN.add("a")
    options = {"park_after": 1} if answer == "park" else {"on_error": answering(answer)}
    view = await folders.running(row=failing, **options)
    if answer == "retry":
        assert isinstance((await in_state(view, "failing")).error, Boom)
    elif answer == "park":
        await until_parked(view, {"a": 1})
    else:
        await view.caught_up(PATIENCE)
    assert await folders.rows("size") == {"a": 1, "b": -2, "c": -3}
    BROKEN.clear()
    await view.caught_up(PATIENCE)
    assert (await folders.rows("size"))["a"] == (1 if answer == "skip" else -1)
    await in_state(view, "working")


async def test_a_refresh_stops_short_of_parked_events(folders, no_retries):
    async def is_refreshed():
        return await folders.rows("size") == {"a": -1, "b": -2, "c": -3}

    await folders.write(("a", Put(size=7)))
    await until_parked(await folders.running(row=failing, park_after=1), {"a": 1})
    await until(is_refreshed)


async def test_a_deletion_waits_until_other_rows_have_moved_away(model, monkeypatch):
    def without_a(events, event):
        moved = events[-1].parent if events[-1].parent != "a" else None
        return None if event.aggregate_id == "a" else {"parent": moved}

    monkeypatch.setattr(refresh, "_AT_ONCE", 1)
    await enforce_foreign_keys(model)
    tree = Folders(model)
    await tree.create(tree.refers_to_itself())
    await tree.write(("a", Put()), ("z", Put(parent="a")), ("b", Put(parent="z")))
    await tree.catch_up()
    await tree.catch_up(row=without_a)
    assert await tree.rows("parent") == {"z": None, "b": "z"}


async def test_a_deferred_constraint_fails_only_the_aggregate_that_breaks_it(model, monkeypatch):
    def chained(_, event):
        return {"parent": {"a": "c", "b": "missing", "c": None}[event.aggregate_id], "size": 1}

    monkeypatch.setattr(refresh, "_AT_ONCE", 2)
    await enforce_foreign_keys(model)
    tree = Folders(model)
    constraint = tree.refers_to_itself()
    constraint.deferrable = True
    constraint.initially = "DEFERRED"
    await tree.create(constraint)
    await tree.write(("a", Put()), ("b", Put()), ("c", Gone()))
    await tree.catch_up()
    asked = []
    await tree.catch_up(row=chained, on_error=answering("skip", asked))
    assert await tree.rows("size") == {"a": 1, "b": 0, "c": 1}
    assert [record.subject for _, record, _ in asked] == ["other.b.Put"]


async def test_an_aggregate_that_is_parked_already_does_not_keep_a_refresh_failing(
    folders, no_retries
):
    async def is_over():
        return (await stored_checkpoint(view)).stale_from is None

    await folders.write(("e", Put(size=7)))
    await folders.catch_up(row=single)
    await folders.write(("e", Put(size=7)))
    view = await folders.running(row=failing, park_after=1)
    await until_parked(view, {"e": 1})
    await until(is_over)
