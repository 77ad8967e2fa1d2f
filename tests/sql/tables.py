"""Folders as a table of states, whose constraints each test chooses."""

import sqlalchemy as sa

from natsoc import Event, EventStore, Repository, atomically
from natsoc.sql import StateTable
from tests.support import PATIENCE


class Put(Event):
    name: str | None = None
    parent: str | None = None
    size: int = 0


class Gone(Event):
    pass


def evolve(events, event):
    events.append(event)
    return events


def row(events, _):
    return None if isinstance(events[-1], Gone) else events[-1].model_dump()


class Folders:
    def __init__(self, model, log=None, **options):
        self.model = model
        self.store = EventStore(log or model.log, "other", Put | Gone, **options)
        self.repository = Repository(self.store, initial=list, evolve=evolve)

    async def create(self, *constraints, key=sa.Text, name="folders", columns=()):
        """The `Table` that the projection gets lacks the constraints, as after a migration."""

        def table(*more):
            own = [sa.Column(column, sa.Text) for column in ("name", "parent")]
            own += [sa.Column("size", sa.Integer), *(column._copy() for column in columns)]
            metadata = sa.MetaData(schema=self.model.schema)
            return sa.Table(name, metadata, sa.Column("id", key, primary_key=True), *own, *more)

        async with self.model.engine.begin() as db:
            await db.run_sync(table(*constraints).create)
        self.table = table()
        return self

    def refers_to_itself(self, on_delete="CASCADE", name="folders"):
        target = ".".join(filter(None, [self.model.schema, name, "id"]))
        return sa.ForeignKeyConstraint(["parent"], [target], ondelete=on_delete)

    def view(self, name="view", row=row, lease=3600, **options):
        options = {"checkpoint": self.model.checkpoint(lease), **options}
        return StateTable(name, self.repository, self.table, row, **options)

    async def running(self, **options):
        view = self.view(**options)
        await self.model.start(view)
        return view

    async def catch_up(self, **options):
        view = await self.running(**options)
        await view.caught_up(PATIENCE)
        await view.stop()
        return view

    async def commit(self, *changes):
        """One commit of pairs of an id and an event."""

        async def work(unit):
            for id, event in changes:
                await unit.execute(self.repository, id, lambda _, event=event: event)

        return (await atomically(self.store.log, work)).position

    async def write(self, *changes):
        """A commit for each pair of an id and an event."""
        return [await self.commit(change) for change in changes][-1]

    async def rows(self, column="name"):
        async with self.model.engine.connect() as db:
            return dict((await db.execute(sa.select(self.table.c.id, self.table.c[column]))).all())
