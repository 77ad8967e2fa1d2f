"""What a deployment changes under a checkpoint: its table, its schema and its stream."""

import asyncio
import os

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import InvalidInput, Log, Projection, Unsupported, running
from natsoc.sql import SqlCheckpoint
from tests.projections.support import (
    DURABLE,
    SQL,
    Boom,
    Gate,
    Poison,
    execute,
    named,
    numbers_table,
    on,
    until_parked,
)
from tests.support import PATIENCE, api, cancel, soon

pytestmark = pytest.mark.natsoc(timeout=PATIENCE)


def checkpoints(model):
    return named(model, "natsoc_checkpoints")


async def drop_checkpoints(model, nc):
    if model.engine:
        await execute(model.engine, f"DROP TABLE {checkpoints(model)}")
    else:
        await api(nc, f"STREAM.DELETE.KV_natsoc-checkpoints-{model.log.stream}")


async def column_names(model):
    def names(connection):
        found = sa.inspect(connection).get_columns("natsoc_checkpoints", model.schema)
        return [column["name"] for column in found]

    async with model.engine.connect() as db:
        return await db.run_sync(names)


@on(*DURABLE)
@pytest.mark.parametrize("while_running", [False, True])
async def test_a_model_that_has_lost_its_checkpoint_is_cleared_first(model, nc, while_running):
    view = await model.running()
    await view.wait(await model.write(1, 2), PATIENCE)
    if not while_running:
        await view.stop()
    await drop_checkpoints(model, nc)
    if not while_running:
        view = await model.running()
    await view.wait(await model.write(3), PATIENCE)
    assert await model.shown() == [1, 2, 3]


@on("kv")
async def test_progress_under_a_deleted_checkpoint_is_not_handed_over_with_the_new_one(model, nc):
    async def clear(db):
        if model.calls:
            clearing.set()
            await asyncio.Event().wait()

    clearing = asyncio.Event()
    view = model.projection(concurrency=4, clear=clear, lease=1)
    run = await model.start(view)
    await view.wait(await model.write(1, 2), PATIENCE)
    await (await nc.jetstream().key_value(f"natsoc-checkpoints-{model.log.stream}")).delete("view")
    await soon(clearing.wait())
    await cancel(run)
    await (await model.running()).caught_up(PATIENCE)
    assert await model.shown() == [1, 2]


@on("kv", "sqlite")
async def test_a_model_that_could_not_be_built_again_is_not_cleared(model, nc):
    view = await model.running(start="now")
    await view.wait(await model.write(1), PATIENCE)
    await view.stop()
    await drop_checkpoints(model, nc)
    await (await model.running(start="now")).wait(await model.write(2), PATIENCE)
    assert await model.shown() == [1, 2]


@on("kv", "sqlite")
async def test_a_projection_does_not_start_until_its_first_clear_has_succeeded(model, caplog):
    calls = []

    async def clear(db):
        calls.append(len(model.calls))
        if len(calls) <= 5:
            raise Boom

    position = await model.write(1)
    await (await model.running(clear=clear)).wait(position, PATIENCE)
    assert calls == [0] * 6 and "a model that does not exist yet" in caplog.text


@on("sqlite")
async def test_a_checkpoint_that_was_stored_as_new_is_cleared_first(model):
    view = await model.running()
    await view.wait(await model.write(1), PATIENCE)
    await view.stop()
    await execute(model.engine, f"UPDATE {checkpoints(model)} SET state = 'new'")
    await (await model.running()).wait(await model.write(2), PATIENCE)
    assert await model.shown() == [2]


@on(*SQL)
async def test_metadata_gets_the_table_as_natsoc_would_create_it(model):
    metadata = sa.MetaData(schema="elsewhere")
    checkpoint, _ = (
        SqlCheckpoint(model.engine, schema=model.schema, metadata=metadata) for _ in range(2)
    )
    await (await model.running(checkpoint=checkpoint)).wait(await model.write(1), PATIENCE)
    assert metadata.tables[checkpoints(model)].c.keys() == await column_names(model)

    async with model.engine.begin() as db:
        await db.run_sync(metadata.create_all)
    assert (await model.projection().status()).position.sequence == 1
    with pytest.raises(InvalidInput, match="metadata"):
        SqlCheckpoint(model.engine, metadata={})


@pytest.fixture
async def tenants(model, tmp_path):
    """Two engines on one pool, each of which puts tables with no schema into its own."""
    schemas = [f"tenant_{os.urandom(4).hex()}" for _ in range(2)]
    engine = model.engine
    if model.kind == "sqlite":
        await engine.dispose()

        @sa.event.listens_for(engine.sync_engine, "connect")
        def attach(connection, _):
            for schema in schemas:
                connection.cursor().execute(f"ATTACH '{tmp_path}/{schema}.db' AS {schema}")
    else:
        await execute(engine, *(f"CREATE SCHEMA {schema}" for schema in schemas))
    yield {s: engine.execution_options(schema_translate_map={None: s}) for s in schemas}
    await model.close()
    if model.kind == "postgres":
        await execute(engine, *(f"DROP SCHEMA {schema} CASCADE" for schema in schemas))


@on(*SQL)
async def test_each_schema_of_a_translate_map_has_its_own_checkpoint(model, tenants):
    table = numbers_table(None)
    last = await model.write(1, 2)

    async def handle(event, db):
        await db.execute(table.insert(), {"n": event.data.n})

    for schema, engine in tenants.items():
        async with engine.begin() as db:
            await db.run_sync(table.create)
        for park_after in (None, 1):
            checkpoint = SqlCheckpoint(engine)
            view = Projection(
                "view", [model.store], handle, checkpoint=checkpoint, park_after=park_after
            )
            await model.start(view)
            await view.wait(last, PATIENCE)
            await view.stop()
            await execute(engine, f"ALTER TABLE {schema}.natsoc_checkpoints DROP COLUMN details")
        async with engine.connect() as db:
            assert list(await db.scalars(sa.select(table.c.n))) == [1, 2]


async def without_details(model):
    """Leave a checkpoint at sequence 1, in a table as the first release created it."""
    view = await model.running()
    await view.wait(await model.write(1), PATIENCE)
    await view.stop()
    await execute(model.engine, f"ALTER TABLE {checkpoints(model)} DROP COLUMN details")


@on(*SQL)
async def test_a_table_that_lacks_details_gets_that_column_and_keeps_its_checkpoints(
    model, no_retries
):
    await without_details(model)
    views = [model.projection() for _ in range(4)]
    statuses = await asyncio.gather(*(view.status() for view in views))
    assert [status.position.sequence for status in statuses] == [1] * 4
    assert "details" in await column_names(model)
    await model.write(2, 3)
    await model.running(Poison(3), park_after=1)
    await until_parked(views[0], {"a": 1})
    assert await model.shown() == [1, 2]


@on("sqlite")
async def test_a_reader_that_cannot_write_to_the_database_is_told_what_to_add(model):
    await without_details(model)
    path = model.engine.url.database
    engine = create_async_engine(f"sqlite+aiosqlite:///file:{path}?mode=ro&uri=true")
    try:
        with pytest.raises(Unsupported, match="run: ALTER"):
            await model.projection(checkpoint=SqlCheckpoint(engine)).status()
    finally:
        await engine.dispose()


if "postgres" in SQL:

    @on("postgres")
    async def test_a_role_that_may_only_use_the_table_is_told_what_to_add(model):
        await without_details(model)
        role = model.schema
        await execute(
            model.engine,
            f"CREATE ROLE {role} LOGIN",
            f"GRANT USAGE ON SCHEMA {role} TO {role}",
            f"GRANT ALL ON ALL TABLES IN SCHEMA {role} TO {role}",
            f"GRANT ALL ON ALL SEQUENCES IN SCHEMA {role} TO {role}",
        )
        engine = create_async_engine(model.engine.url.set(username=role))
        checkpoint = SqlCheckpoint(engine, schema=model.schema)
        try:
            view = model.projection(checkpoint=checkpoint)
            with pytest.raises(Unsupported, match="run: ALTER") as refusal:
                await soon(view.run())
            await execute(model.engine, str(refusal.value).partition("run: ")[2])
            await model.running(checkpoint=checkpoint)
            await view.wait(await model.write(2), PATIENCE)
        finally:
            await model.close()
            await engine.dispose()
            await execute(model.engine, f"DROP OWNED BY {role}", f"DROP ROLE {role}")


@on(*SQL)
@pytest.mark.parametrize("lost", ["table", "row"])
async def test_a_model_with_no_clear_is_not_built_again_on_top_of_itself(model, lost):
    view = await model.running(clear=None)
    position = await model.write(1, 2)
    await view.wait(position, PATIENCE)
    await view.stop()
    verb = "DROP TABLE" if lost == "table" else "DELETE FROM"
    await execute(model.engine, f"{verb} {checkpoints(model)}")
    await (await model.running(name="another", start="now")).stop()
    with pytest.raises(InvalidInput, match="would get every event again") as refusal:
        await soon(model.projection(clear=None).run())
    assert await model.shown() == [1, 2]

    cure = str(refusal.value).partition("run: ")[2]
    await execute(model.engine, f"DELETE FROM {named(model, 'numbers')}", cure)
    await (await model.running(clear=None)).wait(position, PATIENCE)
    assert await model.shown() == [1, 2]


@on("sqlite")
async def test_each_new_database_builds_under_one_name_and_alembic_leaves_the_witness(
    model, tmp_path
):
    async def ignore(*_):
        pass

    def autogenerate(db):
        changes = compare_metadata(MigrationContext.configure(db), sa.MetaData())
        return [(change, table.name) for change, table in changes]

    position = await model.write(1)
    for name in "ab":
        engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/{name}.db")
        view = Projection("view", [model.store], ignore, checkpoint=SqlCheckpoint(engine))
        async with running(view):
            await view.wait(position, PATIENCE)
        async with engine.connect() as db:
            assert await db.run_sync(autogenerate) == [("remove_table", "natsoc_checkpoints")]
        await engine.dispose()


@on(*SQL)
async def test_with_metadata_dropping_all_tables_is_a_fresh_start(model):
    metadata = model.table.metadata
    position = await model.write(1)
    for _ in range(2):
        checkpoint = SqlCheckpoint(model.engine, schema=model.schema, metadata=metadata)
        view = model.projection(checkpoint=checkpoint, clear=None)
        async with running(view):
            await view.wait(position, PATIENCE)
        assert await model.shown() == [1]
        async with model.engine.begin() as db:
            await db.run_sync(metadata.drop_all)
            await db.run_sync(metadata.create_all)


@pytest.mark.parametrize("concurrency", [1, 4])
async def test_in_memory_a_second_run_goes_on_and_one_on_a_new_stream_starts_afresh(
    model, nc, url, natsoc_subjects, concurrency
):
    gate = Gate(3)
    log = Log(model.log.stream, subjects=natsoc_subjects, timeout=PATIENCE)
    view = model.projection(gate, log=log, clear=None, concurrency=concurrency)
    await model.write(1)
    last = await model.commit(2, 3, 4)
    async with log.connect(url):
        run = await model.start(view)
        await soon(gate.reached.wait())
        await cancel(run)
    gate.open.set()
    async with log.connect(url), running(view):
        await view.wait(last, PATIENCE)
    assert await model.shown() == [1, 2, 3, 4]

    await api(nc, f"STREAM.DELETE.{log.stream}")
    async with log.connect(url), running(view):
        await view.wait(await log.publish("test.a.Counted", b'{"n": 5}', expect=None), PATIENCE)
    assert await model.shown() == [1, 2, 3, 4, 5]
