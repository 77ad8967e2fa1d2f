"""A web service whose lifespan is the docs' own, for uvicorn to run in several processes."""

import asyncio
import os
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI

from natsoc import ANY, EventStore, KvCheckpoint, Log, Projection, running
from tests.projections.support import Counted

FOLDER = Path(os.environ["SERVICE_FOLDER"])
log = Log(os.environ["SERVICE_STREAM"], timeout=30)
store = EventStore(log, "test", Counted)


def note(name, line):
    with (FOLDER / name).open("a") as file:
        file.write(f"{line}\n")


def projection(name, **options):
    async def handle(event, _):
        if event.data.n == 99:  # It is in hand when the signal comes.
            note(f"{name} in hand", os.getpid())
            while not (FOLDER / "release").exists():
                await asyncio.sleep(0.01)
        note(name, event.data.n)

    async def clear(_):
        (FOLDER / name).write_text("")

    checkpoint = KvCheckpoint(lease=3600)
    return Projection(name, [store], handle, checkpoint=checkpoint, clear=clear, **options)


strict = projection("strict", start="now")
tolerant = projection("tolerant", allow_gaps=True)


@asynccontextmanager
async def lifespan(app):
    async with log.connect(os.environ["SERVICE_NATS"]), running(strict, tolerant) as workers:
        app.state.workers = workers
        note("started", os.getpid())
        yield
        note("stopping", os.getpid())
    note("stopped", os.getpid())


app = FastAPI(lifespan=lifespan)


@app.post("/{n}")
async def write(n: int):
    await store.append("a", [Counted(n=n)], expect=ANY)
    return [view.name for view in app.state.workers.failed]
