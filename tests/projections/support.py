"""A read model that lists the numbers it was given, under any kind of checkpoint."""

import asyncio
import os
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from natsoc import ANY, Event, EventStore, KvCheckpoint, Message, Projection
from natsoc.sql import SqlCheckpoint
from tests.support import PATIENCE, in_state, until

POSTGRES_URL = os.environ.get("NATSOC_POSTGRES_URL")
SQL = ["sqlite", "postgres"] if POSTGRES_URL else ["sqlite"]
DURABLE = ["kv", *SQL]
EVERY = ["memory", *DURABLE]


def on(*kinds):
    return pytest.mark.parametrize("kind", kinds)


def on_three(kind):
    """A kind of checkpoint, for `on`, whose stream has three replicas."""
    return pytest.param(kind, marks=pytest.mark.natsoc(replicas=3, timeout=PATIENCE), id="three")


class Counted(Event):
    n: int


class Boom(Exception):
    pass


def numbers_table(schema):
    return sa.Table(
        "numbers",
        sa.MetaData(schema=schema),
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("n", sa.Integer),
    )


def named(model, table):
    return f"{model.schema}.{table}" if model.schema else table


async def execute(engine, *statements):
    async with engine.begin() as db:
        for statement in statements:
            await db.exec_driver_sql(statement)


async def enforce_foreign_keys(model):
    if model.kind == "sqlite":
        await model.engine.dispose()

        @sa.event.listens_for(model.engine.sync_engine, "connect")
        def enforce(connection, _):
            connection.cursor().execute("PRAGMA foreign_keys=ON")


class Gate:
    """A hook that holds the handler at one event."""

    def __init__(self, n):
        self.n = n
        self.reached = asyncio.Event()
        self.open = asyncio.Event()

    async def __call__(self, n, _):
        if n == self.n:
            self.reached.set()
            await self.open.wait()


class Poison:
    """A hook that fails at some events, until they are taken out of `at`."""

    def __init__(self, *at):
        self.at = set(at)

    async def __call__(self, n, _):
        if n in self.at:
            raise Boom(n)


async def stored_checkpoint(view):
    return await view._bind()[0].store.load()


async def change_checkpoint(view, **changes):
    stored = await stored_checkpoint(view)
    await view._bind()[0].store.swap(stored, stored._replace(**changes))


async def parked_counts(view):
    return {each.aggregate_id: each.count for each in await view.parked()}


async def until_parked(view, counts):
    async def check():
        return await parked_counts(view) == counts

    await until(check)


def answering(answer, asked=None):
    async def on_error(error, record, attempt):
        if asked is not None:
            asked.append((error, record, attempt))
        return answer

    return on_error


class Model:
    def __init__(self, log, kind, engine=None, schema=None):
        self.log = log
        self.kind = kind
        self.engine = engine
        self.schema = schema
        self.store = EventStore(log, "test", Counted)
        self.table = numbers_table(schema)
        self.calls = []
        """Every number that reached a handler, whatever became of it."""
        self.batches = []
        self._stores = {log: self.store}
        self._numbers = []
        self._runs = []

    def checkpoint(self, lease):
        if self.engine:
            return SqlCheckpoint(self.engine, schema=self.schema, lease=lease)
        return KvCheckpoint(lease=lease) if self.kind == "kv" else None

    def projection(self, hook=None, *, name="view", lease=PATIENCE * 2, log=None, **options):
        """Each call stands for one process. `hook` runs before an event takes effect."""

        async def handle(event, db):
            self.calls.append(event.data.n)
            if hook:
                await hook(event.data.n, db)
            if self.engine:
                await db.execute(self.table.insert(), {"n": event.data.n})
            else:
                self._numbers.append(event.data.n)

        async def handle_many(events, db):
            self.batches.append([event.data.n for event in events])
            if hook:
                for event in events:
                    await hook(event.data.n, db)
            if self.engine:
                await db.execute(self.table.insert(), [{"n": event.data.n} for event in events])
            else:
                self._numbers += self.batches[-1]

        if log and log not in self._stores:
            self._stores[log] = EventStore(log, "test", Counted)
        options = {"checkpoint": self.checkpoint(lease), "clear": self.clear, **options}
        handler = handle_many if options.get("batch_size") else handle
        return Projection(name, [self._stores[log or self.log]], handler, **options)

    async def clear(self, db):
        if self.engine:
            await db.execute(self.table.delete())
        self._numbers.clear()

    async def shown(self):
        if not self.engine:
            return list(self._numbers)
        async with self.engine.connect() as db:
            return list(await db.scalars(sa.select(self.table.c.n).order_by(self.table.c.id)))

    async def commit(self, *numbers):
        """One commit of all the numbers."""
        events = [Counted(n=n) for n in numbers]
        return (await self.store.append("a", events, expect=ANY)).position

    async def write(self, *numbers):
        """A commit for each number."""
        return [await self.commit(n) for n in numbers][-1]

    async def spread(self, *numbers):
        """A commit for each number, in the aggregate named by its hundreds. Returns positions."""
        await self.log.ingest(
            Message(f"test.{n // 100}.Counted", b'{"n": %d}' % n) for n in numbers
        )
        records = [record async for record in self.log.replay()][-len(numbers) :]
        return {n: record.position for n, record in zip(numbers, records, strict=True)}

    async def start(self, view):
        """The task of a run, once it has started or ended."""
        started = asyncio.get_running_loop().create_future()
        status = SimpleNamespace(started=lambda: started.set_result(None))
        run = asyncio.create_task(view.run(task_status=status))
        self._runs.append(run)
        await asyncio.wait([run, started], return_when=asyncio.FIRST_COMPLETED)
        return run

    async def running(self, hook=None, **options):
        view = self.projection(hook, **options)
        await self.start(view)
        return view

    async def outlast(self, lease):
        """Return once a standby with a longer lease has taken over from a silent worker."""
        silent, standby = (
            self.projection(name="control", checkpoint=KvCheckpoint(lease=seconds), start="now")
            for seconds in (3600, 1.5 * lease)
        )
        await self.start(silent)
        await self.start(standby)
        await in_state(standby, "working")

    async def close(self):
        for run in self._runs:
            run.cancel()
        await asyncio.gather(*self._runs, return_exceptions=True)
