"""One projection fills a table, and none empties another's."""

import asyncio

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import Behind, InvalidInput, Log, running
from natsoc.sql import SqlCheckpoint
from tests.projections.support import (
    SQL,
    change_checkpoint,
    enforce_foreign_keys,
    execute,
    named,
    on,
)
from tests.sql.tables import Folders, Put
from tests.support import PATIENCE, api, soon

pytestmark = [pytest.mark.natsoc(timeout=PATIENCE), on(*SQL)]


@pytest.fixture
async def folders(model):
    await enforce_foreign_keys(model)
    folders = await Folders(model).create()
    await folders.write(("a", Put(name="first")))
    return folders


@pytest.fixture
async def of_another_log(folders, model, nc, url):
    name = f"{model.log.stream}_2"
    async with Log(name, subjects=["second.>"], timeout=PATIENCE).connect(url) as log:
        other = Folders(model, log, layout="second.{id}.{type}")
        other.table = folders.table
        yield other
        await model.close()
    await api(nc, f"STREAM.DELETE.{name}")


@pytest.mark.parametrize("checkpoints", ["natsoc_checkpoints", "other_checkpoints"])
async def test_a_table_that_another_log_fills_is_refused(
    folders, of_another_log, model, checkpoints
):
    await folders.catch_up()
    checkpoint = SqlCheckpoint(model.engine, schema=model.schema, table=checkpoints)
    second = of_another_log.view("second", checkpoint=checkpoint)
    with pytest.raises(InvalidInput, match="filled by projection view of another log"):
        async with running(second):
            pytest.fail("it was entered")
    with pytest.raises(InvalidInput, match="of another log"):
        await second.reset()
    await (await folders.running()).wait(await folders.write(("b", Put(name="later"))), PATIENCE)
    assert await folders.rows() == {"a": "first", "b": "later"}


async def test_a_table_is_the_same_one_when_it_is_named_without_its_schema(
    folders, of_another_log, model
):
    """On PostgreSQL it is then found on the search path, though not first."""
    await folders.catch_up()
    path = {"server_settings": {"search_path": f"public,{model.schema}"}} if model.schema else {}
    engine = create_async_engine(model.engine.url, connect_args=path)
    of_another_log.table = folders.table.to_metadata(sa.MetaData(), schema=None)
    second = of_another_log.view("second", checkpoint=SqlCheckpoint(engine, schema=model.schema))
    try:
        with pytest.raises(InvalidInput, match="filled by projection view of another log"):
            await second.reset()
    finally:
        await engine.dispose()
    assert await folders.rows() == {"a": "first"}


async def test_of_two_logs_that_start_at_once_one_gets_the_table(folders, of_another_log, model):
    views = [folders.view(), of_another_log.view("second")]
    runs = await asyncio.gather(*map(model.start, views))
    assert [type(run.exception()) for run in runs if run.done()] == [InvalidInput]


@pytest.mark.parametrize("was_killed", [False, True])
async def test_a_renamed_one_takes_over_and_the_old_name_is_then_refused(folders, was_killed):
    old = await folders.catch_up()
    if was_killed:
        await change_checkpoint(old, owner="killed")
    last = await folders.write(("b", Put(name="later")))
    await folders.catch_up(name="renamed", lease=0.3)
    assert await folders.rows() == {"a": "first", "b": "later"}
    with pytest.raises(InvalidInput, match="renamed has taken table folders over"):
        await soon(old.run())
    with pytest.raises(Behind, match="taken table folders over"):
        await folders.view().wait(last, 0)

    await old.reset()
    await folders.catch_up()
    assert await folders.rows() == {"a": "first", "b": "later"}
    with pytest.raises(InvalidInput, match="view has taken"):
        await soon(folders.view("renamed").run())


async def test_one_with_a_live_lease_is_not_displaced(folders):
    first = await folders.running()
    second = folders.view("second")
    await first.caught_up(PATIENCE)
    for call in (second.run, second.reset):
        with pytest.raises(InvalidInput, match="being filled by projection view"):
            await soon(call())
    await first.wait(await folders.write(("b", Put(name="later"))), PATIENCE)
    assert await folders.rows() == {"a": "first", "b": "later"}


async def test_a_name_that_is_pointed_at_a_new_table_fills_it(folders):
    await folders.catch_up()
    await folders.create(name="newer")
    await folders.catch_up()
    assert await folders.rows() == {"a": "first"}


@pytest.mark.parametrize("action", ["CASCADE", "SET NULL"])
async def test_a_reset_that_would_cascade_to_another_table_is_refused(folders, model, action):
    files = named(model, "files")
    refers = f"REFERENCES {named(model, 'folders')} (id) ON DELETE {action}"
    await execute(model.engine, f"CREATE TABLE {files} (folder TEXT {refers})")
    view = await folders.catch_up()
    await execute(model.engine, f"INSERT INTO {files} VALUES ('a')")
    with pytest.raises(InvalidInput, match="would cascade to files"):
        await view.reset()
    async with model.engine.connect() as db:
        assert list(await db.scalars(sa.text(f"SELECT folder FROM {files}"))) == ["a"]
    assert await folders.rows() == {"a": "first"} and (await view.status()).lag == 0

    await execute(model.engine, f"DELETE FROM {files}")
    await view.reset()
    assert await folders.rows() == {}


async def test_a_rename_that_cannot_empty_the_table_leaves_it_to_the_old_name(folders, model):
    files = named(model, "files")
    refers = f"REFERENCES {named(model, 'folders')} (id) ON DELETE CASCADE"
    await folders.catch_up()
    await execute(model.engine, f"CREATE TABLE {files} (folder TEXT {refers})")
    await execute(model.engine, f"INSERT INTO {files} VALUES ('a')")
    with pytest.raises(InvalidInput, match="would cascade"):
        await soon(folders.view("renamed").run())
    await folders.write(("b", Put(name="later")))
    await folders.catch_up()
    assert await folders.rows() == {"a": "first", "b": "later"}
