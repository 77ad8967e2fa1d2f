"""A service that uses only the first release's public names, so that any natsoc can run it.

It reads calls as lines of JSON, and answers each with one.
"""

import asyncio
import json
import sys
from dataclasses import dataclass
from inspect import signature

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

import natsoc
from natsoc import (
    ANY,
    Event,
    EventStore,
    Guard,
    KvCheckpoint,
    Log,
    Position,
    Projection,
    Repository,
    Snapshots,
    atomically,
)
from natsoc.sql import SqlCheckpoint


class Added(Event):
    by: str
    saw: int | None  # the count of events that it was decided on


@dataclass(frozen=True)
class Tally:
    count: int = 0


def snapshots(every, digest=False):
    """Without a digest, they have the keys that the releases before it gave them."""
    options = {"digest": digest} if "digest" in signature(Snapshots).parameters else {}
    return Snapshots(Tally, every=every, **options)


class Service:
    def __init__(self, log):
        self.log, self.store, self.folded = log, EventStore(log, "tally", Added), 0
        self.tallies = self.repository()

    def repository(self, **options):
        return Repository(self.store, initial=Tally, evolve=self.evolve, attempts=100, **options)

    def evolve(self, tally, _):
        self.folded += 1
        return Tally(tally.count + 1)

    async def package(self):
        return natsoc.__file__

    async def write(self, kind, id, key, every=None):
        tallies = self.repository(snapshots=snapshots(every)) if every else self.tallies

        def add_two(tally):
            return [Added(by=key, saw=tally.count), Added(by=key, saw=tally.count + 1)]

        async def work(unit):
            await unit.execute(tallies, id, add_two)
            await unit.execute(tallies, "other", add_two)

        options = {"key": key, "metadata": {"key": key}}
        if kind == "execute":
            done = await tallies.execute(id, add_two, **options)
        elif kind == "append":
            done = await self.store.append(id, [Added(by=key, saw=None)] * 2, expect=ANY, **options)
        else:
            done = await atomically(self.log, work, attempts=100, **options)
        return {"position": str(done.position), "duplicate": done.duplicate}

    async def read(self, id):
        return [
            {**e.data.model_dump(), **e.metadata}
            | {"version": e.version, "id": e.event_id, "time": e.time.isoformat()}
            for e in (await self.store.read(id)).events
        ]

    async def publish(self, key, sequence):
        guard = None if sequence is None else Guard("tally.raw.>", sequence)
        return (await self.log.publish("tally.raw.x", b"", expect=guard, key=key)).sequence

    async def load_cold(self, id, digest=False):
        before, cold = self.folded, self.repository(snapshots=snapshots(10**6, digest))
        return {"count": (await cold.load(id)).state.count, "folded": self.folded - before}

    async def undecodable(self, id):
        try:
            await self.tallies.load(id)
        except natsoc.DecodeError as error:
            return str(error)

    async def refusal(self, database, token):
        try:
            await self.project(database, token)
        except ExceptionGroup as errors:
            return repr(errors.exceptions[0])

    async def project(self, database, token):
        """Run a projection up to `token`. Returns the versions that its handler was given."""
        engine, versions = database and create_async_engine(database), []

        async def handle(event, db):
            versions.append(event.version)
            if db:
                await db.execute(sa.text("CREATE TABLE IF NOT EXISTS seen (version INT UNIQUE)"))
                await db.execute(sa.text("INSERT INTO seen VALUES (:n)"), {"n": event.version})

        checkpoint = SqlCheckpoint(engine, lease=3600) if engine else KvCheckpoint(lease=3600)
        view = Projection("view", [self.store], handle, checkpoint=checkpoint)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(view.run())
            await view.wait(Position.parse(token))
            await view.stop()
        if engine:
            await engine.dispose()
        return versions


async def main(url, stream, replicas):
    log = Log(stream, subjects=["tally.>"], replicas=int(replicas), timeout=30)
    async with log.connect(url):
        service = Service(log)
        while line := await asyncio.to_thread(sys.stdin.readline):
            name, *arguments = json.loads(line)
            print(json.dumps(await getattr(service, name)(*arguments)), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
