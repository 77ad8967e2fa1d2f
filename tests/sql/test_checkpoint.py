"""The contract of `SqlCheckpoint`. The other files' tests also run on each database."""

import asyncio
import os
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from natsoc import Behind, InvalidInput, Log, Message, Projection, Unavailable, Unsupported
from natsoc.sql import SqlCheckpoint
from tests.projections.support import (
    POSTGRES_URL,
    SQL,
    Boom,
    Gate,
    Poison,
    answering,
    enforce_foreign_keys,
    execute,
    named,
    on,
)
from tests.support import PATIENCE, in_state, until


def test_postgresql_is_part_of_this_run():
    if POSTGRES_URL:
        assert sa.make_url(POSTGRES_URL).get_backend_name() == "postgresql"
    elif os.environ.get("NATSOC_REQUIRE_POSTGRES"):
        pytest.fail("NATSOC_REQUIRE_POSTGRES is set, but NATSOC_POSTGRES_URL is not")
    else:
        pytest.skip("PostgreSQL was left out; set NATSOC_POSTGRES_URL=postgresql+asyncpg://...")


@on(*SQL)
async def test_a_transaction_and_its_checkpoint_show_together_or_not_at_all(model):
    gate = Gate(3)
    view = await model.running(gate)
    before = await model.write(1)
    await view.wait(before, PATIENCE)
    after = await model.commit(2, 3)
    await gate.reached.wait()
    assert await model.shown() == [1] and (await view.status()).position == before
    gate.open.set()
    await view.wait(after, PATIENCE)
    assert await model.shown() == [1, 2, 3]


@on(*SQL)
async def test_a_transaction_longer_than_a_page_shows_whole(model):
    data = b'{"n": %d, "padding": "' + b"x" * 50_000 + b'"}'
    gate = Gate(29)
    async with model.log.transaction() as tx:
        for n in range(30):
            tx.publish("test.b.Counted", data % n)
    view = await model.running(gate)
    await gate.reached.wait()
    assert await model.shown() == []
    gate.open.set()
    await view.wait(tx.position, PATIENCE)
    assert await model.shown() == list(range(30))


@on(*SQL)
async def test_a_failure_undoes_its_whole_transaction_and_no_earlier_one(model):
    await model.commit(1, 2)
    last = await model.commit(3, 4)
    poison = Poison(4)
    view = await model.running(poison)
    await in_state(view, "failing")
    assert await model.shown() == [1, 2]
    poison.at.clear()
    await view.wait(last, PATIENCE)
    assert await model.shown() == [1, 2, 3, 4]


@on(*SQL)
async def test_a_skipped_event_leaves_none_of_its_effects(model):
    async def half_done(n, db):
        if n == 2:
            await db.execute(model.table.insert(), {"n": -2})
            await db.exec_driver_sql("SELECT nonsense")

    last = await model.commit(1, 2, 3)
    await (await model.running(half_done, on_error=answering("skip"))).wait(last, PATIENCE)
    assert await model.shown() == [1, 3]


@on(*SQL)
async def test_a_backlog_is_handled_in_batches(model):
    transactions = set()

    async def note(_, db):
        transactions.add(db.sync_connection.get_transaction())

    for n in range(100):
        last = await model.log.publish("test.b.Counted", b'{"n": %d}' % n, expect=None)
    await (await model.running(note)).wait(last, PATIENCE)
    assert await model.shown() == list(range(100)) and len(transactions) < 30


@on(*SQL)
@pytest.mark.parametrize("ending", ["commit", "rollback", "ROLLBACK"])
async def test_a_handler_that_ends_the_transaction_fails_and_leaves_nothing(model, ending):
    async def handle(event, db):
        await db.execute(model.table.insert(), {"n": event.data.n})
        if event.data.n == 2:
            await (db.exec_driver_sql(ending) if ending.isupper() else getattr(db, ending)())

    await model.commit(1, 2)
    view = Projection(
        "view",
        [model.store],
        handle,
        checkpoint=model.checkpoint(PATIENCE),
        on_error=answering("stop"),
    )
    with pytest.raises((InvalidInput, sa.exc.InvalidRequestError)):
        await asyncio.wait_for(await model.start(view), 10)
    assert await model.shown() == [] and (await view.status()).position.sequence == 0


@on(*SQL)
async def test_a_handler_may_use_savepoints_and_an_orm_session(model):
    async def work(n, db):
        with pytest.raises(Boom):
            async with db.begin_nested():
                await db.execute(model.table.insert(), {"n": 0})
                raise Boom
        async with AsyncSession(db) as session, session.begin():
            await session.execute(model.table.insert(), {"n": -n})
        await gate(n, db)

    gate = Gate(2)
    last = await model.commit(1, 2)
    view = await model.running(work)
    await gate.reached.wait()
    assert await model.shown() == []
    gate.open.set()
    await view.wait(last, PATIENCE)
    assert await model.shown() == [-1, 1, -2, 2]


@on(*SQL)
async def test_a_failure_at_commit_is_traced_to_its_transaction_in_few_rounds(model):
    await enforce_foreign_keys(model)
    await execute(
        model.engine,
        f"CREATE TABLE {named(model, 'child')} (parent INTEGER REFERENCES "
        f"{named(model, 'numbers')} (id) DEFERRABLE INITIALLY DEFERRED)",
    )

    async def orphan(n, db):
        if n == 50:
            await db.exec_driver_sql(f"INSERT INTO {named(model, 'child')} VALUES (-1)")

    last = await model.write(*range(60))
    asked = []
    await (await model.running(orphan, on_error=answering("skip", asked))).wait(last, PATIENCE)
    assert await model.shown() == [n for n in range(60) if n != 50]
    ((error, record, _),) = asked
    assert isinstance(error, sa.exc.IntegrityError) and record.data == b'{"n":50}'
    assert len(model.calls) < 500


@on(*SQL)
async def test_a_commit_whose_answer_is_lost_is_not_applied_again(model, monkeypatch):
    dialect = model.engine.dialect
    lost = []
    commit = dialect.do_commit

    def commit_then_fail(connection):
        commit(connection)
        if model.calls and not lost:
            lost.append(True)
            raise ConnectionResetError

    monkeypatch.setattr(dialect, "do_commit", commit_then_fail)
    await model.write(1, 2)
    view = await model.running()
    await until(lambda: lost)
    await view.wait(await model.write(3), PATIENCE)
    assert await model.shown() == model.calls == [1, 2, 3]


@on(*SQL)
async def test_a_connection_lost_in_a_transaction_costs_only_a_retry(model):
    async def lose_it_once(n, db):
        if model.calls == [1, 2]:
            if model.kind == "postgres":
                await db.exec_driver_sql("SELECT pg_terminate_backend(pg_backend_pid())")
            await db.invalidate()

    last = await model.commit(1, 2, 3)
    await (await model.running(lose_it_once)).wait(last, PATIENCE)
    assert await model.shown() == [1, 2, 3] and model.calls == [1, 2, 1, 2, 3]


@on(*SQL)
async def test_reset_clears_in_the_checkpoints_transaction(model):
    async def clear_and_fail(db):
        await model.clear(db)
        if model.calls:
            raise Boom

    view = await model.running(clear=clear_and_fail)
    position = await model.write(1)
    await view.wait(position, PATIENCE)
    with pytest.raises(Boom):
        await view.reset()
    assert await model.shown() == [1] and (await view.status()).position == position
    await view.wait(await model.write(2), PATIENCE)
    assert model.calls == [1, 2]


@on(*SQL)
async def test_the_table_has_the_given_name_and_only_a_worker_creates_it(model):
    async def tables():
        async with model.engine.connect() as db:
            return sorted(await db.run_sync(lambda c: sa.inspect(c).get_table_names(model.schema)))

    view = model.projection(checkpoint=SqlCheckpoint(model.engine, table="x", schema=model.schema))
    position = await model.write(1)
    assert (await view.status()).position is None and await tables() == ["numbers"]
    await model.start(view)
    await view.wait(position, PATIENCE)
    async with model.engine.connect() as db:
        rows = await db.exec_driver_sql(f"SELECT name, position FROM {named(model, 'x')}")
        assert list(rows) == [("view", str(position))]


@on(*SQL)
async def test_a_damaged_checkpoint_is_named_and_left_alone(model):
    await (await model.running()).stop()
    await execute(model.engine, f"UPDATE {named(model, 'natsoc_checkpoints')} SET position = '17'")
    with pytest.raises(Unsupported, match="checkpoint view is damaged"):
        await (await model.start(model.projection()))


@on("sqlite")
async def test_a_database_that_cannot_be_opened_fails_the_start(model, proxied, tmp_path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/missing/model.db")
    async with proxied(timeout=1) as (_, log):
        view = model.projection(log=log, checkpoint=SqlCheckpoint(engine))
        with pytest.raises(Unavailable, match="unable to open"):
            await view.run()
        with pytest.raises(Unavailable, match="unable to open"):
            await view.status()
        with pytest.raises(Behind, match="unable to open"):
            await view.wait(await model.write(1), 0)
    await engine.dispose()


@on(*SQL)
async def test_no_read_of_the_checkpoint_outlives_the_log(model, url):
    @sa.event.listens_for(model.engine.sync_engine, "engine_connect")
    def slowly(connection):
        reading.set()
        sa.util.await_only(asyncio.sleep(0.2))

    reading = asyncio.Event()
    position = await model.write(1)
    async with Log(model.log.stream).connect(url) as log:
        waiting = asyncio.create_task(model.projection(log=log).wait(position, PATIENCE))
        await reading.wait()
        waiting.cancel()
        await asyncio.wait([waiting])
    assert model.engine.pool.checkedout() == 0


async def catching_up_without_end(model, pace):
    async def slow(*_):
        await asyncio.sleep(pace)

    await model.log.ingest(Message("test.b.Counted", b'{"n": 1}') for _ in range(1000))
    await model.running(slow)
    await until(lambda: model.calls)


@on("sqlite")
async def test_projections_on_one_sqlite_file_take_turns(model, caplog):
    impatient = create_async_engine(model.engine.url, connect_args={"timeout": 0})
    try:
        await catching_up_without_end(model, 0.13)
        for name in ("second", "third"):
            view = await model.running(name=name, start="now", checkpoint=SqlCheckpoint(impatient))
            await view.wait(await model.write(2), 10)
        assert "locked" not in caplog.text
    finally:
        await model.close()
        await impatient.dispose()


@on("sqlite")
async def test_catching_up_lets_other_writers_into_a_sqlite_file(model):
    def write():
        with closing(sqlite3.connect(model.engine.url.database, timeout=5)) as db, db:
            db.execute("INSERT INTO numbers (n) VALUES (-1)")

    await catching_up_without_end(model, 1.05)
    await asyncio.to_thread(write)
    assert -1 in await model.shown()


if POSTGRES_URL:

    @on("postgres")
    async def test_postgresql_can_be_told_to_end_the_transaction_of_a_frozen_worker(model):
        settings = {"server_settings": {"idle_in_transaction_session_timeout": "500"}}
        engine = create_async_engine(POSTGRES_URL, connect_args=settings)
        gate = Gate(2)
        last = await model.commit(1, 2)
        checkpoint = SqlCheckpoint(engine, schema=model.schema, lease=PATIENCE)
        frozen = await model.running(gate, checkpoint=checkpoint)
        await gate.reached.wait()
        await (await model.running(lease=0.2)).wait(last, PATIENCE)
        gate.open.set()
        await in_state(frozen, "standby")
        assert await model.shown() == [1, 2]
        await frozen.stop()
        await engine.dispose()
