"""The first release's worker beside checkpoints that hold more than it knows."""

import pytest
from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import Event, EventStore, KvCheckpoint, Log, Projection
from natsoc.sql import SqlCheckpoint
from tests.projections.support import until_parked
from tests.promises.support import RELEASED, unpack
from tests.promises.test_data import service
from tests.support import PATIENCE, running, until


class Added(Event):
    by: str


@pytest.fixture
async def released(tmp_path, natsoc_url, natsoc_stream):
    release = unpack(RELEASED[0], tmp_path / "release", "natsoc")
    async with service(release, natsoc_url, natsoc_stream) as call:
        yield call


@pytest.fixture
async def store(released, natsoc_url, natsoc_stream):
    async with Log(natsoc_stream, timeout=PATIENCE).connect(natsoc_url) as log:
        yield EventStore(log, "tally", Added)


async def write(released, id):
    return (await released("write", "append", id, f"key of {id}"))["position"]


@pytest.mark.parametrize("kind", ["kv", "sqlite"])
async def test_it_stops_while_anything_is_parked_and_goes_on_afterwards(
    released, store, kind, tmp_path
):
    async def handle(event, _):
        if event.aggregate_id in poison:
            raise ValueError

    database = f"sqlite+aiosqlite:///{tmp_path}/model.db" if kind == "sqlite" else None
    engine, poison = database and create_async_engine(database), {"b"}
    assert await released("project", database, await write(released, "a")) == [1, 2]

    checkpoint = SqlCheckpoint(engine) if engine else KvCheckpoint()
    view = Projection("view", [store], handle, checkpoint=checkpoint, park_after=1)
    token = await write(released, "b")
    async with running(view):
        await until_parked(view, {"b": 2})
        await view.stop()
    assert "from a later natsoc" in await released("refusal", database, token)

    poison.clear()
    async with running(view):
        await view.caught_up(PATIENCE)
        await view.stop()
    token = (await released("write", "append", "a", "later"))["position"]
    assert await released("project", database, token) == [3, 4]
    assert str((await view.status()).position) == token
    if engine:
        await engine.dispose()


async def test_it_repeats_what_was_finished_ahead_and_misses_nothing(released, store):
    async def handle(event, _):
        if event.aggregate_id == "a":
            raise ValueError
        seen.append(event.version)

    await write(released, "a")
    token, seen = await write(released, "b"), []
    view = Projection("view", [store], handle, checkpoint=KvCheckpoint(), concurrency=2)
    async with running(view):
        await until(lambda: seen == [1, 2])
        await view.stop()
    assert await released("project", None, token) == [1, 2, 1, 2]
