import os
from contextlib import asynccontextmanager

import nats
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import Log
from natsoc._projections import retries
from natsoc.testing import FaultProxy
from tests.projections.support import POSTGRES_URL, Model, numbers_table
from tests.support import PATIENCE, api


@pytest.fixture
def natsoc_subjects():
    return ["test.>", "other.>"]


@pytest.fixture
def kind():
    """The checkpoint of a test that names none with `on`."""
    return "memory"


@pytest.fixture
def quick_retries(monkeypatch):
    """Parked events are retried many times a second."""
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.02)
    monkeypatch.setattr(retries, "LONGEST_PAUSE", 0.05)


@pytest.fixture
def no_retries(monkeypatch):
    """Parked events are retried only when a worker starts."""
    monkeypatch.setattr(retries, "FIRST_PAUSE", 3600)
    monkeypatch.setattr(retries, "LONGEST_PAUSE", 3600)


@pytest.fixture
def url(request, natsoc_url):
    marker = request.node.get_closest_marker("natsoc")
    replicated = marker and marker.kwargs.get("replicas", 1) > 1
    return request.getfixturevalue("natsoc_cluster").url if replicated else natsoc_url


@pytest.fixture
async def nc(url):
    async with await nats.connect(url) as client:
        yield client


@pytest.fixture
async def database(kind, tmp_path):
    """An engine and a schema of this test's own, with an empty read model."""
    if kind not in ("sqlite", "postgres"):
        yield None, None
        return
    if kind == "sqlite":
        engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/model.db")
        schema = None
    else:
        engine = create_async_engine(POSTGRES_URL)
        schema = f"test_{os.urandom(6).hex()}"
    async with engine.begin() as db:
        await db.execute(
            sa.schema.CreateSchema(schema) if schema else sa.text("PRAGMA journal_mode=WAL")
        )
        await db.run_sync(numbers_table(schema).create)
    yield engine, schema
    if schema:
        async with engine.begin() as db:
            await db.execute(sa.schema.DropSchema(schema, cascade=True))
    await engine.dispose()


@pytest.fixture
async def model(database, natsoc_log, kind, nc):
    """As in a service, the runs end first, then the log, and the engine last."""
    model = Model(natsoc_log, kind, *database)
    yield model
    await model.close()
    subjects = f"$KV.natsoc-checkpoints-{natsoc_log.stream}.>"
    for name in (await api(nc, "STREAM.NAMES", {"subject": subjects}))["streams"] or ():
        await api(nc, f"STREAM.DELETE.{name}")


@pytest.fixture
def proxied(model, url):
    """Opens the model's stream again, behind a proxy. The model's runs end with the block."""

    @asynccontextmanager
    async def connect(timeout=PATIENCE):
        async with (
            FaultProxy(url) as proxy,
            Log(model.log.stream, timeout=timeout).connect(proxy.url) as log,
        ):
            try:
                yield proxy, log
            finally:
                proxy.resume()
                await model.close()

    return connect
