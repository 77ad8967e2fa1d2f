"""A table of states and a timer in a process of their own, in one of two versions of their code."""

import asyncio
import json
import sys
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from natsoc import EventStore, Log, Repository, Timer, running
from natsoc._projections import refresh
from natsoc.sql import SqlCheckpoint, StateTable
from tests.projections.support import Counted

FAR_OFF = datetime(2100, 1, 1, tzinfo=UTC)


def totals_table(schema):
    key = sa.Column("id", sa.Text, primary_key=True)
    return sa.Table("totals", sa.MetaData(schema=schema), key, sa.Column("total", sa.Integer))


def due_in(version, total):
    """Each version has deadlines that the other lacks, or has later."""
    return FAR_OFF + timedelta(days=version * total) if total % 3 != version else None


def make(log, engine, schema, version, lease):
    async def work(*_):
        raise AssertionError("nothing is due")

    totals = Repository(
        EventStore(log, "test", Counted), initial=int, evolve=lambda total, event: total + event.n
    )
    checkpoint = SqlCheckpoint(engine, schema=schema, lease=lease)
    table = StateTable(
        "totals",
        totals,
        totals_table(schema),
        lambda total, _: {"total": version * total},
        checkpoint=checkpoint,
    )
    timer = Timer("days", totals, due=lambda total: due_in(version, total), work=work, lease=lease)
    return table, timer


async def main(url, stream, database, schema, version):
    refresh._AT_ONCE = 2
    async with Log(stream, timeout=30).connect(url) as log:
        views = make(log, create_async_engine(database), schema, version, lease=0.3)
        async with running(*views) as workers:
            await workers.wait()


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))
