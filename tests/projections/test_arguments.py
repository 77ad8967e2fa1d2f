"""Bad input is refused with its cause, before it can do harm."""

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import EventStore, InvalidInput, KvCheckpoint, Log, Position, Projection, Unsupported
from natsoc.sql import SqlCheckpoint
from tests.projections.support import Counted, on
from tests.support import PATIENCE, api

STORE = EventStore(Log("ONE"), "test", Counted)
FILE = create_async_engine("sqlite+aiosqlite:///never-opened.db")
FOREIGN = Position.parse("00000001-0000000000000001-00000000")


async def handle(event, target):
    pass


async def takes_one(event):
    pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[({"name": name}, "name") for name in ("", "a.b", "a b", "*", "x" * 201, 7, None)],
        ({"stores": []}, "list of one or more stores"),
        ({"stores": STORE}, "list of one or more stores"),
        ({"stores": ["test"]}, "EventStore"),
        ({"stores": [STORE, EventStore(Log("TWO"), "test", Counted)]}, "on one log"),
        ({"handle": None}, "handle"),
        ({"handle": takes_one}, r"handle.*\(event, target\)"),
        ({"on_error": "skip"}, r"on_error.*\(error, record, attempt\)"),
        ({"on_error": handle}, "on_error"),
        ({"clear": True}, "clear"),
        ({"clear": handle}, r"clear.*\(target\)"),
        *[({"start": start}, "start") for start in ("end", 0, None, str(FOREIGN))],
        *[({"checkpoint": bad}, "checkpoint") for bad in ("kv", KvCheckpoint)],
        *[
            ({name: bad}, name)
            for name in ("concurrency", "batch_size", "park_after")
            for bad in (0, -1, 1.5, True, "2")
        ],
        ({"concurrency": None}, "concurrency"),
        *[({name: 10_001}, f"{name} can be at most") for name in ("concurrency", "batch_size")],
        ({"concurrency": 2, "batch_size": 1}, "batch_size cannot go with concurrency"),
        ({"concurrency": 2, "checkpoint": SqlCheckpoint(FILE)}, "cannot go with SqlCheckpoint"),
        ({"handle": takes_one, "batch_size": 5}, r"handle.*\(events, target\)"),
    ],
)
def test_a_bad_argument_is_refused_when_the_projection_is_made(arguments, message):
    with pytest.raises(InvalidInput, match=message):
        Projection(**{"name": "view", "stores": [STORE], "handle": handle, **arguments})


@pytest.mark.parametrize(
    "arguments", [{"bucket": "a.b"}, {"bucket": ""}, {"lease": 0}, {"lease": float("inf")}]
)
def test_a_bad_key_value_checkpoint_is_refused(arguments):
    with pytest.raises(InvalidInput, match=next(iter(arguments))):
        KvCheckpoint(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"engine": "sqlite+aiosqlite:///x.db"}, "create_async_engine"),
        ({"engine": sa.create_engine("sqlite://")}, "create_async_engine"),
        ({"engine": create_async_engine("sqlite+aiosqlite://")}, "database file"),
        ({"table": ""}, "table"),
        ({"table": None}, "table"),
        ({"schema": 7}, "schema"),
        ({"lease": -1}, "lease"),
    ],
)
def test_a_bad_sql_checkpoint_is_refused(arguments, message):
    with pytest.raises(InvalidInput, match=message):
        SqlCheckpoint(**{"engine": FILE, **arguments})


async def test_wait_refuses_what_is_not_a_position_of_its_stream(model):
    view = await model.running()
    position = await model.write(1)
    for bad in (1, str(position), FOREIGN):
        with pytest.raises(InvalidInput, match="osition"):
            await view.wait(bad)
    for timeout in (-1, "1", float("nan")):
        with pytest.raises(InvalidInput, match="timeout"):
            await view.wait(position, timeout)


@on("memory", "kv", "sqlite")
async def test_a_start_in_another_stream_is_refused_and_stores_nothing(model):
    view = model.projection(start=FOREIGN)
    with pytest.raises(InvalidInput, match="not of stream"):
        await view.run()
    assert (await view.status()).position is None


@on("kv")
async def test_a_damaged_key_is_named_and_deleting_it_starts_again(model, nc):
    bucket = f"{model.log.stream}_own"
    position = await model.write(1)
    view = model.projection(checkpoint=KvCheckpoint(bucket=bucket))
    await model.start(view)
    try:
        await view.wait(position, PATIENCE)
        await view.stop()
        keys = await nc.jetstream().key_value(bucket)
        good = (await keys.get("view")).value
        for bad in (b"{", good.replace(str(position).encode(), b"17")):
            await keys.put("view", bad)
            with pytest.raises(Unsupported, match="checkpoint view is damaged"):
                await view.run()
        await keys.delete("view")
        await model.start(view)
        await view.wait(position, PATIENCE)
        await view.stop()
        assert model.calls == [1, 1]
    finally:
        await api(nc, f"STREAM.DELETE.KV_{bucket}")
