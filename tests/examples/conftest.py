import os
from contextlib import suppress

import nats
import pytest
from nats.js.errors import NotFoundError
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import create_async_engine

from examples.orders.settings import Settings
from tests.examples.support import serving


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite+aiosqlite:///{tmp_path / 'orders.db'}"


@pytest.fixture
async def database_url(sqlite_url):
    """A new database: on PostgreSQL if NATSOC_POSTGRES_URL is set, else on SQLite."""
    url = os.environ.get("NATSOC_POSTGRES_URL")
    if not url:
        assert not os.environ.get("NATSOC_REQUIRE_POSTGRES"), "NATSOC_POSTGRES_URL is not set"
        yield sqlite_url
        return
    name = f"orders_{os.urandom(6).hex()}"
    engine = create_async_engine(url, isolation_level="AUTOCOMMIT")
    async with engine.connect() as db:
        await db.exec_driver_sql(f"CREATE DATABASE {name}")
        yield make_url(url).set(database=name).render_as_string(hide_password=False)
        await db.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
    await engine.dispose()


@pytest.fixture
async def jetstream(natsoc_url):
    async with await nats.connect(natsoc_url) as client:
        yield client.jetstream(timeout=30)


@pytest.fixture
async def settings(natsoc_url, natsoc_stream, sqlite_url, jetstream):
    yield Settings(nats_url=natsoc_url, stream=natsoc_stream, database_url=sqlite_url, timeout=20)
    for kind in ("checkpoints", "timers", "keys"):
        with suppress(NotFoundError):
            await jetstream.delete_key_value(f"natsoc-{kind}-{natsoc_stream}")


@pytest.fixture
def sql_settings(settings, database_url):
    """For tests whose result can depend on the database."""
    return settings.model_copy(update={"database_url": database_url})


@pytest.fixture
async def shop(settings):
    async with serving(settings) as shop:
        yield shop
