"""A `StateTable` keeps no erased value, even where the table refuses its replacement."""

# ruff: noqa: F811

from contextlib import asynccontextmanager

import pytest
import sqlalchemy as sa

from natsoc import ANY, Repository
from natsoc._projections import refresh
from natsoc._sql import state_table
from natsoc.sql import SqlCheckpoint, StateTable
from tests.privacy.support import errors_in, evolve, placed
from tests.projections.conftest import database, quick_retries  # noqa: F401
from tests.projections.support import SQL, answering, on
from tests.support import PATIENCE, in_state, running, until

pytestmark = on(*SQL)


@asynccontextmanager
async def table_of(shop, database, column, value=lambda state: state[0], **options):
    engine, schema = database
    key = sa.Column("id", sa.Text, primary_key=True)
    table = sa.Table("people", sa.MetaData(schema=schema), key, column)
    async with engine.begin() as db:
        await db.run_sync(table.create)

    async def rows(wait=True):
        if wait:
            await view.caught_up(PATIENCE)
        async with engine.connect() as db:
            return dict((await db.execute(table.select())).all())

    def row(state, _):
        return {"email": value(state)}

    checkpoint = SqlCheckpoint(engine, schema=schema)
    view = StateTable("people", shop.customers, table, row, checkpoint=checkpoint, **options)
    async with running(view):
        yield view, rows
        await view.stop()


async def test_a_second_replacement_in_a_unique_column_drops_its_row(shop, other, database, caplog):
    for id in ("c7", "c8", "c9"):
        await shop.register(id, f"{id}@example.com")
    async with table_of(other, database, sa.Column("email", sa.Text, unique=True)) as (view, rows):
        assert len(await rows()) == 3
        await shop.keyring.erase("c7")
        assert (await rows())["c7"] == "" and not errors_in(caplog)
        await shop.keyring.erase("c8")
        await shop.register("new", "new@example.com")
        expected = {"c7": "", "c9": "c9@example.com", "new": "new@example.com"}
        assert await rows() == expected
        (error,) = errors_in(caplog)
        assert "table people has no row for customer 'c8'" in error and "@" not in error
        await view.reset()
        assert sorted((await rows()).values()) == sorted(expected.values())


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (lambda: sa.Column("email", sa.Text, nullable=False), lambda state: state[0] or None),
        (lambda: sa.Column("email", sa.Text, sa.CheckConstraint("email <> ''")), lambda s: s[0]),
        (lambda: sa.Column("email", sa.Boolean), lambda state: state[0] and True),
        (
            lambda: sa.Column("email", sa.String(5), sa.CheckConstraint("length(email) < 6")),
            lambda state: state[0] or "a former customer",
        ),
    ],
    ids=["not null", "check", "type", "length"],
)
async def test_a_replacement_that_a_column_refuses_drops_its_row(shop, database, column, value):
    for id in ("c7", "c9"):
        await shop.register(id, "mail")
    async with table_of(shop, database, column(), value) as (_, rows):
        assert set(await rows()) == {"c7", "c9"}
        await shop.keyring.erase("c9")
        assert set(await rows()) == {"c7"}


async def test_a_conflict_with_no_erasure_drops_nothing_and_commits_no_part_of_its_batch(
    shop, database, quick_retries
):
    for id in ("c7", "c9"):
        await shop.register(id, "same")
    async with table_of(shop, database, sa.Column("email", sa.Text, unique=True)) as (view, rows):
        assert "IntegrityError" in str((await in_state(view, "failing")).error)
        stored = await rows(wait=False)
        assert "c9" not in stored and (not stored or (await view.status()).position.sequence == 1)


async def test_a_value_from_before_its_field_was_marked_leaves_the_table(shop, database, site):
    await site.foreign("customer.c9.Registered", {"email": "clear"})
    async with table_of(shop, database, sa.Column("email", sa.Text)) as (view, rows):
        assert await rows() == {"c9": "clear"}
        await shop.keyring.erase("c9")
        assert await rows() == {"c9": ""}
        await view.reset()
        assert await rows() == {"c9": ""}


async def test_erasures_cost_a_rebuild_no_further_folds_and_a_live_table_one_history(
    shop, other, database, monkeypatch
):
    def counting(values, event):
        folds.append(event)
        return evolve(values, event)

    monkeypatch.setattr(state_table, "_BATCH", 5)
    for n in range(6):
        await shop.orders.store.append("o1", [placed(f"c{n}", f"street {n}")] * 4, expect=ANY)
        if n:
            await shop.keyring.erase(f"c{n}")
    folds = []
    other.customers = Repository(other.orders.store, initial=tuple, evolve=counting)
    column = sa.Column("email", sa.Text)
    async with table_of(other, database, column, lambda values: values[0]) as (_, rows):
        assert await rows() == {"o1": "street 0"} and len(folds) == 29
        await shop.keyring.erase("c0")
        assert await rows() == {"o1": None} and len(folds) == 29 + 30


@pytest.mark.parametrize("option", ["on_error", "park_after"])
async def test_an_erasure_that_row_fails_on_takes_the_row_away(shop, database, option, caplog):
    async def is_gone():
        return await rows(wait=False) == {}

    await shop.register("c7", "ann@example.com")
    options = {"on_error": answering("skip")} if option == "on_error" else {"park_after": 1}
    column = sa.Column("email", sa.Text)
    async with table_of(shop, database, column, lambda s: s[0].split("@")[1], **options) as (
        _,
        rows,
    ):
        assert await rows() == {"c7": "example.com"}
        await shop.keyring.erase("c7")
        await until(is_gone)
    assert "Erased event is skipped or parked" in caplog.text


async def test_a_clash_that_passes_in_a_refresh_drops_no_row(shop, database, monkeypatch):
    def view(revision):
        def row(_, event):
            return {"rank": int(event.aggregate_id[1]) + revision}

        checkpoint = SqlCheckpoint(engine, schema=schema)
        return StateTable("ranks", shop.customers, table, row, checkpoint=checkpoint)

    engine, schema = database
    columns = [
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("rank", sa.Integer, unique=True),
    ]
    table = sa.Table("ranks", sa.MetaData(schema=schema), *columns)
    async with engine.begin() as db:
        await db.run_sync(table.create)
    monkeypatch.setattr(refresh, "_AT_ONCE", 1)
    for id in ("c1", "c2"):
        await shop.register(id, "mail")
    await shop.keyring.erase("c1")
    for revision in (0, 1):
        ranks = view(revision)
        async with running(ranks):
            await ranks.caught_up(PATIENCE)
            await ranks.stop()
    async with engine.connect() as db:
        assert dict((await db.execute(table.select())).all()) == {"c1": 2, "c2": 3}
