"""`SqlCheckpoint` on drivers that commit each statement by themselves."""

import asyncio
import sys

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import InvalidInput, Projection
from tests.projections.support import SQL, Boom, Gate, answering, on
from tests.support import PATIENCE


def listening(engine, name, listener):
    sa.event.listen(engine.sync_engine, name, listener)
    return engine


def set_autocommit(connection, *_):
    if hasattr(type(connection), "autocommit"):
        connection.autocommit = True
    else:
        connection.isolation_level = None


def by_argument(url):
    return create_async_engine(url, isolation_level="AUTOCOMMIT")


def by_option(url):
    return create_async_engine(url).execution_options(isolation_level="AUTOCOMMIT")


def by_driver(url):
    return listening(create_async_engine(url), "connect", set_autocommit)


def by_listener(url):
    def set_level(db):
        db.execution_options(isolation_level="AUTOCOMMIT")

    return listening(create_async_engine(url), "engine_connect", set_level)


def without_a_pool(url):
    return listening(create_async_engine(url, poolclass=sa.NullPool), "connect", set_autocommit)


def sqlite_level(url):
    return create_async_engine(url, connect_args={"isolation_level": None})


def sqlite_attribute(url):
    return create_async_engine(url, connect_args={"autocommit": True})


def sqlite_recipe(url):
    return listening(sqlite_level(url), "begin", lambda db: db.exec_driver_sql("BEGIN"))


ANYWHERE = [by_argument, by_option, by_driver, by_listener, without_a_pool]
SQLITE = [sqlite_level, sqlite_recipe, *[sqlite_attribute] * (sys.version_info >= (3, 12))]
WAYS = [*((kind, way) for kind in SQL for way in ANYWHERE), *(("sqlite", way) for way in SQLITE)]


@pytest.fixture
def way():
    return by_driver


@pytest.fixture
async def database(database, way):
    plain, schema = database
    engine = way(plain.url)
    yield engine, schema
    await engine.dispose()


def failing_once(model, at):
    async def hook(n, _):
        if n == at and model.calls.count(at) == 1:
            raise Boom

    return hook


def replace_connections(engine):
    """Each at its next use. `dispose` would leave one that is in use now open for ever."""

    def refuse_old(connection, record, _):
        if "new" not in record.info:
            raise sa.exc.DisconnectionError

    listening(engine, "connect", lambda _, record: record.info.update(new=True))
    listening(engine, "checkout", refuse_old)


async def checkpoint_names(model):
    table = sa.table("natsoc_checkpoints", sa.column("name"), schema=model.schema)
    async with model.engine.connect() as db:
        return list(await db.scalars(table.select()))


@pytest.mark.parametrize(("kind", "way"), WAYS)
async def test_each_event_takes_effect_once_after_a_failure(model):
    last = await model.commit(1, 2, 3, 4, 5)
    view = await model.running(failing_once(model, 4))
    await view.wait(last, PATIENCE)
    await view.stop()
    assert await model.shown() == [1, 2, 3, 4, 5] and model.calls.count(1) == 2
    assert await checkpoint_names(model) == ["view"]


@on(*SQL)
async def test_a_cancelled_run_leaves_nothing_and_the_pool_stays_in_autocommit(model):
    gate = Gate(2)
    await model.commit(1, 2)
    await model.running(gate)
    await gate.reached.wait()
    assert await model.shown() == []
    await model.close()
    for _ in range(model.engine.pool.size()):
        async with model.engine.connect() as db:
            await db.execute(model.table.insert(), {"n": 0})
    await model.engine.dispose()
    assert await model.shown() == [0] * model.engine.pool.size()


@on(*SQL)
async def test_a_failed_reset_changes_nothing(model):
    async def clear_and_fail(db):
        await model.clear(db)
        if model.calls:
            raise Boom

    view = await model.running(clear=clear_and_fail)
    await view.wait(await model.write(1), PATIENCE)
    with pytest.raises(Boom):
        await view.reset()
    assert await model.shown() == [1]


@on(*SQL)
@pytest.mark.parametrize("ending", ["commit", "rollback"])
async def test_a_handler_that_ends_the_transaction_leaves_nothing(model, ending):
    async def handle(event, db):
        await db.execute(model.table.insert(), {"n": event.data.n})
        await getattr(db, ending)()

    await model.commit(1)
    options = {"checkpoint": model.checkpoint(PATIENCE), "on_error": answering("stop")}
    run = await model.start(Projection("view", [model.store], handle, **options))
    with pytest.raises((InvalidInput, sa.exc.InvalidRequestError)):
        await asyncio.wait_for(run, PATIENCE)
    assert await model.shown() == []


@on(*SQL)
@pytest.mark.parametrize("way", [create_async_engine])
@pytest.mark.parametrize("change", ["connect", "checkout"], ids=["new", "pooled"])
async def test_a_connection_that_turns_to_autocommit_later_is_noticed(model, change):
    view = await model.running(failing_once(model, 3))
    await view.wait(await model.write(1), PATIENCE)
    listening(model.engine, change, set_autocommit)
    if change == "connect":
        replace_connections(model.engine)
    await view.wait(await model.commit(2, 3), PATIENCE)
    assert await model.shown() == [1, 2, 3]


@on(*SQL)
@pytest.mark.parametrize("way", [create_async_engine])
async def test_a_connection_is_tried_once_and_not_for_each_batch(model):
    trials = []

    def note(db, cursor, statement, parameters, *_):
        if statement.startswith("INSERT") and "trial." in str(parameters):
            trials.append(db.connection.dbapi_connection)

    listening(model.engine, "before_cursor_execute", note)
    view = await model.running()
    for n in range(10):
        await view.wait(await model.write(n), PATIENCE)
    assert 0 < len(trials) == len(set(trials)) < 10


@on("sqlite")
async def test_a_connection_that_cannot_roll_back_is_refused_before_any_event(model):
    listening(model.engine, "after_cursor_execute", lambda db, *_: db.connection.commit())
    await model.write(1)
    with pytest.raises(InvalidInput, match=r"rollback does not undo.*without autocommit"):
        await model.projection().run()
    assert model.calls == [] and await checkpoint_names(model) == []
