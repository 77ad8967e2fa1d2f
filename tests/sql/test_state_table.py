"""A row for each aggregate."""

from dataclasses import dataclass, field
from uuid import UUID, uuid4

import pytest
import sqlalchemy as sa

from natsoc import ANY, EventStore, InvalidInput, KvCheckpoint, Repository
from natsoc._projections import folding
from natsoc._sql import state_table
from natsoc.sql import StateTable
from tests.projections.support import SQL, Boom, Counted, on
from tests.support import PATIENCE, in_state, until

pytestmark = pytest.mark.natsoc(timeout=PATIENCE)


@dataclass
class Tally:
    numbers: list[int] = field(default_factory=list)


def columns(state, event):
    return None if state.numbers[-1] < 0 else {"total": sum(state.numbers), "last": event.data.n}


class Tallies:
    def __init__(self, model):
        self.model = model
        self.folded = 0
        self.repository = Repository(model.store, initial=Tally, evolve=self.evolve)

    def evolve(self, state, event):
        self.folded += 1
        state.numbers.append(event.n)
        return state

    async def create(self, key=sa.Text):
        self.table = sa.Table(
            f"tallies_{uuid4().hex}",
            sa.MetaData(schema=self.model.schema),
            sa.Column("id", key, primary_key=True),
            sa.Column("total", sa.Integer),
            sa.Column("last", sa.Integer),
            sa.Column("note", sa.Text, server_default="none"),
        )
        async with self.model.engine.begin() as db:
            await db.run_sync(self.table.create)
        return self

    async def running(self, row=columns):
        checkpoint = self.model.checkpoint(3600)
        view = StateTable("view", self.repository, self.table, row, checkpoint=checkpoint)
        await self.model.start(view)
        return view

    async def add(self, id, *numbers):
        return (
            await self.model.store.append(id, [Counted(n=n) for n in numbers], expect=ANY)
        ).position

    async def rows(self, column="total"):
        async with self.model.engine.connect() as db:
            return dict((await db.execute(sa.select(self.table.c.id, self.table.c[column]))).all())


@pytest.fixture
async def tallies(model):
    return await Tallies(model).create()


@on(*SQL)
async def test_rows_are_made_changed_removed_and_rebuilt(tallies):
    await tallies.add("a", 1, 2)
    await tallies.add("it's; --", 5)
    await tallies.add("c", 7)
    view = await tallies.running()
    await view.caught_up(PATIENCE)
    assert await tallies.rows() == {"a": 3, "it's; --": 5, "c": 7}
    await tallies.add("a", 4)
    await view.wait(await tallies.add("c", -1), PATIENCE)
    assert await tallies.rows("last") == {"a": 4, "it's; --": 5}
    async with tallies.model.engine.begin() as db:
        await db.execute(tallies.table.insert(), {"id": "stray"})
    await view.reset()
    await view.caught_up(PATIENCE)
    assert await tallies.rows() == {"a": 7, "it's; --": 5}


@on(*SQL)
async def test_a_history_under_an_unescaped_id_gives_no_row_from_a_part_of_it(tallies):
    def add(n):
        return tallies.model.log.publish("test.Zoë.Counted", b'{"n": %d}' % n, expect=None)

    view = await tallies.running()
    await view.wait(await add(1), PATIENCE)
    await view.stop()
    await add(2)
    status = await in_state(await tallies.running(), "failing")
    assert "escape those ids" in str(status.error) and await tallies.rows() == {"Zoë": 1}


@on(*SQL)
async def test_a_column_that_row_leaves_out_gets_its_default(tallies):
    view = await tallies.running(lambda _, event: {"note": "one"} if event.data.n == 1 else {})
    await view.wait(await tallies.add("a", 1), PATIENCE)
    await view.wait(await tallies.add("b", 1), PATIENCE)
    await view.wait(await tallies.add("a", 2), PATIENCE)
    assert await tallies.rows("note") == {"a": "none", "b": "one"}


@on(*SQL)
@pytest.mark.parametrize("versioned", [True, False])
async def test_a_row_is_never_ahead_of_the_checkpoint(tallies, versioned):
    """Each worker has to load the history, and a failure rolls back what was folded."""

    async def add(n):
        if versioned:
            return await tallies.add("a", n)
        return await tallies.model.log.publish("test.a.Counted", b'{"n": %d}' % n, expect=None)

    def refusing(state, event):
        if 8 in state.numbers and failing:
            raise Boom
        return columns(state, event)

    failing = True
    first = await tallies.running()
    await first.wait(await add(1), PATIENCE)
    await first.stop()
    positions = [await add(n) for n in (2, 4, 8, 16)]
    await tallies.repository.load("a")
    view = await tallies.running(refusing)
    assert (await in_state(view, "failing")).position == positions[1]
    assert await tallies.rows() == {"a": 7}
    failing = False
    await view.caught_up(PATIENCE)
    assert await tallies.rows() == {"a": 31}


@on("sqlite")
async def test_what_another_worker_did_meanwhile_is_not_missed(tallies):
    first = await tallies.running()
    await first.wait(await tallies.add("a", 1), PATIENCE)
    await first.stop()
    second = await tallies.running()
    await second.wait(await tallies.add("a", 2), PATIENCE)
    await second.stop()
    await tallies.model.start(first)
    await first.wait(await tallies.add("a", 4), PATIENCE)
    assert await tallies.rows() == {"a": 7}


@on("sqlite")
async def test_each_event_is_folded_once_and_a_long_history_outlasts_many_short_ones(
    tallies, monkeypatch
):
    monkeypatch.setattr(folding, "RECENT", 4)
    monkeypatch.setattr(state_table, "_BATCH", 5)
    tallies.repository = Repository(
        tallies.model.store, initial=Tally, evolve=tallies.evolve, cache=0
    )
    for round in range(3):
        await tallies.add("long", *[1] * 200)
        for id in range(10):
            await tallies.add(f"{round}-{id}", 1)
    view = await tallies.running()
    await view.caught_up(PATIENCE)
    assert tallies.folded == 630
    await view.wait(await tallies.add("0-0", 5), PATIENCE)
    assert tallies.folded == 632, "a short history was not kept, and is read again"
    rows = await tallies.rows()
    assert (rows["long"], rows["0-0"], len(rows)) == (600, 6, 31)


@on("sqlite")
async def test_a_long_history_is_loaded_in_parts_and_ignored_events_are_passed_over(
    model, monkeypatch
):
    monkeypatch.setattr(folding, "_PART", 3)
    model.store = EventStore(model.log, "other", Counted, ignore=["Old"])
    tallies = await Tallies(model).create()
    await tallies.add("a", *range(10))
    await model.log.publish("other.a.Old", b"", expect=None)
    first = await tallies.running()
    await first.caught_up(PATIENCE)
    await first.stop()
    await (await tallies.running()).wait(await tallies.add("a", 100), PATIENCE)
    assert await tallies.rows() == {"a": 145}


@on(*SQL)
@pytest.mark.parametrize(("key", "id"), [(sa.BigInteger, 42), (sa.Uuid, UUID(int=7))])
async def test_the_key_may_be_a_number_or_a_uuid(model, key, id):
    tallies = await Tallies(model).create(key)
    view = await tallies.running()
    await view.wait(await tallies.add(id, 3), PATIENCE)
    await tallies.add("042", 1)
    await in_state(view, "failing")
    assert await tallies.rows() == {id: 3}


@on("sqlite")
@pytest.mark.parametrize(("result", "words"), [({"totl": 1}, "totl"), (7, "a mapping or None")])
async def test_a_wrong_result_of_row_is_a_failure_that_says_so(tallies, result, words):
    await tallies.add("a", 1)
    view = await tallies.running(lambda *_: result)

    async def error():
        return (await view.status()).error

    assert words in str(await until(error)) and await tallies.rows() == {}


@on("sqlite")
async def test_what_cannot_work_is_refused_when_it_is_made(tallies):
    async def later(state, event):
        pass

    def keyed(*names):
        keys = (sa.Column(name, sa.Text, primary_key=True) for name in names)
        return sa.Table("t", sa.MetaData(), sa.Column("n", sa.Integer), *keys)

    good = {"repository": tallies.repository, "table": tallies.table, "row": columns}
    for wrong, words in [
        ({"repository": tallies.model.store}, "needs a Repository"),
        ({"table": "tallies"}, "SQLAlchemy Table"),
        ({"table": keyed()}, "one column"),
        ({"table": keyed("a", "b")}, "one column"),
        ({"row": lambda state: {}}, r"\(state, event\)"),
        ({"row": later}, "not be async"),
        ({"checkpoint": KvCheckpoint()}, "SqlCheckpoint"),
    ]:
        with pytest.raises(InvalidInput, match=words):
            StateTable("view", **good | {"checkpoint": tallies.model.checkpoint(5)} | wrong)
