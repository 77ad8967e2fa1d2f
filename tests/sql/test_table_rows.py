"""A `StateTable`'s rows are what they would be event by event, whatever its constraints and key."""

import random
from datetime import UTC, datetime
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa

from natsoc import DecodeError, InvalidInput, Unavailable
from natsoc._projections import folding
from natsoc._sql import state_table
from tests.projections.support import (
    SQL,
    Boom,
    answering,
    enforce_foreign_keys,
    execute,
    named,
    on,
    until_parked,
)
from tests.sql.tables import Folders, Gone, Put, row
from tests.support import PATIENCE, api, in_state, until

pytestmark = [pytest.mark.natsoc(timeout=PATIENCE), on(*SQL)]


@pytest.fixture
async def folders(model):
    await enforce_foreign_keys(model)
    return Folders(model)


async def apply_by_hand(db, table, id, event):
    if isinstance(event, Gone):
        await db.execute(table.delete().where(table.c.id == id))
    elif not (
        await db.execute(table.update().where(table.c.id == id), event.model_dump())
    ).rowcount:
        await db.execute(table.insert(), {"id": id, **event.model_dump()})


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.long
async def test_a_generated_history_gives_the_table_that_is_filled_event_by_event(
    folders, monkeypatch, seed
):
    """An event that the table refuses is skipped, by both."""

    def constraints(name):
        choose = random.Random(seed)
        on_delete = choose.choice(["CASCADE", "CASCADE", "SET NULL", "RESTRICT"])
        possible = [
            sa.UniqueConstraint("name"),
            sa.CheckConstraint("size < 9"),
            folders.refers_to_itself(on_delete, name),
        ]
        return [each for bit, each in enumerate(possible) if seed >> bit & 1]

    def change():
        name = draw.choice([None, *"pqrstu"])
        parent = draw.choice([None, None, *"abcde"])
        event = Put(name=name, parent=parent, size=draw.randrange(10))
        return draw.choice("abcde"), Gone() if draw.random() < 0.2 else event

    async def is_accepted(changes):
        try:
            async with engine.begin() as db:
                for id, event in changes:
                    await apply_by_hand(db, by_hand, id, event)
        except sa.exc.IntegrityError:
            return False
        return True

    draw = random.Random(seed)
    engine = folders.model.engine
    by_hand = (await folders.create(*constraints("by_hand"), name="by_hand")).table
    await folders.create(*constraints("folders"))
    monkeypatch.setattr(state_table, "_BATCH", draw.choice([4, 7, 1000]))
    monkeypatch.setattr(folding, "RECENT", draw.choice([2, 1000]))
    folders.repository._states.cache_size = 0
    for _ in range(3):
        for _ in range(draw.randrange(5, 30)):
            changes = [change() for _ in range(draw.choice([1, 1, 1, 2, 4]))]
            changes = in_stored_order(changes)
            if await is_accepted(changes) or len(changes) == 1:
                await folders.commit(*changes)
        await folders.catch_up(on_error=answering("skip"))
        async with engine.connect() as db:
            expected, found = [
                set((await db.execute(table.select())).all()) for table in (by_hand, folders.table)
            ]
        assert found == expected


def in_stored_order(changes):
    """A unit stores its events aggregate by aggregate."""
    ids = [id for id, _ in changes]
    return sorted(changes, key=lambda change: ids.index(change[0]))


async def test_a_folder_that_is_moved_before_its_parent_goes_keeps_its_files(folders):
    await folders.create(folders.refers_to_itself())
    await folders.write(("old", Put()), ("new", Put()), ("folder", Put(parent="old")))
    await folders.write(("file", Put(parent="folder")))
    await folders.catch_up()
    await folders.write(("folder", Put(parent="new")), ("old", Gone()))
    await folders.write(("folder", Put(parent="new", size=1)))
    await folders.catch_up()
    assert await folders.rows("parent") == {"new": None, "folder": "new", "file": "folder"}


@pytest.mark.parametrize(
    ("changes", "names"),
    [
        ([("y", Put(name="x")), ("x", Put(name="z"))], {"x": "z", "y": "x"}),
        ([("y", Put(name="x")), ("x", Gone())], {"y": "x"}),
        ([("y", Put(name="x")), ("x", Put(name="y"))], {"x": "y", "y": "x"}),
        ([("y", Put(name="x")), ("y", Put(name="z"))], {"x": "x", "y": "z"}),
    ],
    ids=["taken before it is freed", "freed by a deletion", "swapped", "taken for a moment"],
)
async def test_a_unique_value_can_change_hands_in_one_commit(folders, changes, names):
    await folders.create(sa.UniqueConstraint("name"))
    await folders.write(("x", Put(name="x")), ("y", Put(name="y")))
    await folders.commit(*changes)
    await folders.write(("later", Gone()))
    await folders.catch_up()
    assert await folders.rows() == names


async def test_a_swap_never_deletes_a_row_that_others_refer_to(folders):
    await folders.create(sa.UniqueConstraint("name"), folders.refers_to_itself())
    await folders.write(("x", Put(name="x")), ("y", Put(name="y")), ("file", Put(parent="x")))
    await folders.commit(("y", Put(name="x")), ("x", Put(name="y")))
    status = await in_state(await folders.running(), "failing")
    assert isinstance(status.error, sa.exc.IntegrityError)
    assert await folders.rows() == {"x": "x", "y": "y", "file": None}


async def test_a_state_that_is_changed_in_place_does_not_change_a_row_that_waits(folders):
    def listing(sizes, event):
        if event.data.size == 3:
            raise Boom
        return {"sizes": sizes}

    folders.repository._states.fold.evolve = lambda sizes, put: sizes.append(put.size) or sizes
    await folders.create(columns=[sa.Column("sizes", sa.JSON)])
    await folders.commit(*[("a", Put(size=size)) for size in (1, 2, 3)])
    await folders.catch_up(row=listing, on_error=answering("skip"))
    assert await folders.rows("sizes") == {"a": [1, 2]}


class Lower(sa.TypeDecorator):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value.lower()


async def blind_to_case(model):
    if model.kind == "sqlite":
        return sa.Text(collation="NOCASE")
    async with model.engine.begin() as db:  # Like citext, which needs an extension.
        options = "provider = icu, locale = 'und-u-ks-level2', deterministic = false"
        await db.exec_driver_sql(f"CREATE COLLATION {model.schema}.blind ({options})")

    class Blind(sa.types.UserDefinedType):
        cache_ok = True

        def get_col_spec(self):
            return f"TEXT COLLATE {model.schema}.blind"

    return Blind()


@pytest.mark.parametrize("key", ["collation", "decorator", "uuid"])
@pytest.mark.parametrize("in_one_batch", [True, False])
async def test_two_ids_never_share_a_row(folders, key, in_one_batch, no_retries):
    id = str(UUID(int=0xABC))
    first = id
    second = id.upper()
    kinds = {"collation": await blind_to_case(folders.model), "decorator": Lower}
    await folders.create(key=kinds.get(key, sa.Uuid(as_uuid=False)))
    await folders.write((first, Put(name="first")))
    if not in_one_batch:
        await folders.catch_up()
    await folders.write((second, Gone()), (second, Put(name="second")))
    view = await folders.running(park_after=1)
    await until_parked(view, {second: 1})
    assert repr(second) in (await view.parked())[0].error
    assert await folders.rows() == {first: "first"}


MISFITS = [
    (sa.Integer, "smoke-test", 7),
    (sa.Integer, "007", 7),
    (sa.BigInteger, str(2**63), 7),
    (sa.Uuid, "smoke-test", UUID(int=7)),
]


@pytest.mark.parametrize(("key", "misfit", "sound"), MISFITS)
async def test_an_id_that_does_not_fit_needs_no_row_or_can_be_skipped(folders, key, misfit, sound):
    await folders.create(key=key)
    await folders.write((sound, Put(name="sound")), (misfit, Gone()))
    await folders.catch_up()
    asked = []
    await folders.write((misfit, Put()), (sound, Put(name="still")))
    await folders.catch_up(on_error=answering("skip", asked))
    assert [isinstance(error, InvalidInput) for error, *_ in asked] == [True]
    assert await folders.rows() == {sound: "still"}


@pytest.mark.parametrize(("key", "misfit"), [(sa.Text, "a\0b"), (sa.Integer, 2**40)])
async def test_an_id_that_only_the_database_refuses_holds_up_nothing(folders, key, misfit):
    await folders.create(key=key)
    await folders.write((1, Put()), (2, Put()), (misfit, Gone()), (2, Gone()))
    await folders.catch_up()
    assert [str(id) for id in await folders.rows()] == ["1"]
    await folders.write((misfit, Put()), (misfit, Gone()), (1, Gone()))
    await folders.catch_up(on_error=answering("skip"))
    assert await folders.rows() == {}


class Number(sa.TypeDecorator):
    impl = sa.Integer
    cache_ok = True


class Prefixed(sa.TypeDecorator):
    impl = sa.Integer
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return int(value.removeprefix("no-"))

    def process_result_value(self, value, dialect):
        return f"no-{value}"


@pytest.mark.parametrize(("key", "ids"), [(Number, [7, 8]), (Prefixed, ["no-7", "no-8"])])
async def test_a_decorator_over_an_integer_is_a_key(folders, key, ids):
    await folders.create(key=key)
    await folders.write((ids[0], Put(name="stays")), (ids[1], Put()))
    await folders.catch_up()
    await folders.write((ids[1], Gone()))
    await folders.catch_up()
    assert await folders.rows() == {ids[0]: "stays"}


async def test_a_time_with_a_zone_keeps_its_instant(folders):
    nine = datetime(2030, 7, 1, 9, tzinfo=ZoneInfo("Europe/Oslo"))
    await folders.create(columns=[sa.Column("at", sa.DateTime(timezone=True))])
    await folders.write(("a", Put()))
    await folders.catch_up(row=lambda *_: {"at": nine})
    stored = (await folders.rows("at"))["a"]
    assert stored.replace(tzinfo=stored.tzinfo or UTC) == nine


@pytest.mark.parametrize("versioned", [True, False])
@pytest.mark.parametrize("by", ["on_error", "an operator"])
async def test_an_event_that_is_left_out_still_counts_in_later_rows(
    folders, nc, no_retries, versioned, by
):
    def counting(events, event):
        if event.data.size == 2:
            raise Boom
        return {"size": len(events)}

    async def add(size):
        if versioned:
            return await folders.write(("a", Put(size=size)))
        return await folders.model.log.publish("other.a.Put", b'{"size": %d}' % size, expect=None)

    await folders.create()
    options = {"on_error": answering("skip")} if by == "on_error" else {"park_after": 1}
    view = await folders.running(row=counting, **options)
    await view.wait(await add(1), PATIENCE)
    failing = await add(2)
    await until(lambda: is_through(view))
    if by == "an operator":
        behind = await add(3)
        await until_parked(view, {"a": 2})
        await view.skip(behind)
        await view.skip(failing)
    else:
        await add(3)
    await view.wait(await add(4), PATIENCE)
    assert await folders.rows("size") == {"a": 4}


async def test_an_unreadable_event_is_parked_and_leaves_the_row_before_it(folders, no_retries):
    await folders.create()
    await folders.write(("a", Put(name="before")))
    bad = await folders.model.log.publish("other.a.Put", b"not JSON", expect=None)
    await folders.write(("b", Put(name="other")))
    view = await folders.running(park_after=1)
    await until_parked(view, {"a": 1})
    (parked,) = await view.parked()
    assert parked.position == bad and parked.error.startswith(DecodeError.__name__)


async def test_allow_gaps_passes_a_purged_aggregate_but_never_folds_part_of_a_history(
    folders, nc, no_retries
):
    await folders.create()
    await folders.write(("purged", Put()), ("torn", Put(name="1")), ("torn", Put(name="2")))
    await folders.write(("torn", Put(name="3")), ("whole", Put(name="whole")))
    for sequence in (1, 3):
        await api(nc, f"STREAM.MSG.DELETE.{folders.model.log.stream}", {"seq": sequence})
    view = await folders.running(row=row, allow_gaps=True, park_after=1)
    await until_parked(view, {"torn": 1})
    await until(lambda: is_through(view))
    assert await folders.rows() == {"torn": "1", "whole": "whole"}


async def is_through(view):
    return not (await view.status()).lag


async def refuse_size_seven(folders):
    """With an error that is no constraint's."""
    model = folders.model
    table = named(model, "folders")
    if model.kind == "sqlite":
        return await execute(
            model.engine,
            f"CREATE TRIGGER seven BEFORE INSERT ON {table} WHEN NEW.size = 7 "
            "BEGIN SELECT json('not JSON'); END",
        )
    await execute(
        model.engine,
        f"CREATE FUNCTION {table}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE ''; END $$",
        f"CREATE TRIGGER seven BEFORE INSERT ON {table} FOR EACH ROW WHEN (NEW.size = 7) "
        f"EXECUTE FUNCTION {table}()",
    )


async def test_any_error_of_the_database_is_blamed_on_its_own_event(folders):
    await folders.create()
    await refuse_size_seven(folders)
    await folders.write(*[(id, Put(size=id)) for id in range(10)])
    await folders.catch_up(on_error=answering("skip"))
    assert sorted((await folders.rows("size")).values()) == [0, 1, 2, 3, 4, 5, 6, 8, 9]


class Marked(sa.TypeDecorator):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return f"folder-{value}"


@pytest.mark.parametrize("key", [sa.CHAR(8), Marked], ids=["padded", "changed for good"])
async def test_a_key_that_reads_back_otherwise_works_while_it_tells_ids_apart(folders, key):
    await folders.create(key=key)
    await folders.write(("a", Put(name="stays")), ("b", Put()))
    await folders.catch_up()
    await folders.write(("b", Gone()))
    await folders.catch_up()
    assert list((await folders.rows()).values()) == ["stays"]


async def test_an_outage_while_a_history_is_read_skips_no_event(folders, monkeypatch):
    async def flaky(*arguments):
        if len(asked) < 2:
            raise Unavailable("no answer")
        return await open_history(*arguments)

    await folders.create()
    await folders.write(("a", Put(name="first")))
    await folders.catch_up()
    await folders.write(("a", Put(name="second")))
    asked = []
    open_history = folding.open_history
    monkeypatch.setattr(folding, "open_history", flaky)
    await folders.catch_up(on_error=answering("skip", asked))
    assert await folders.rows() == {"a": "second"}
