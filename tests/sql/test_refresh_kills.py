"""Workers are killed in the middle of a refresh, while two versions take turns and events come."""

import asyncio
import json
import random
import sys
from collections import Counter
from pathlib import Path

import pytest

from natsoc import ANY, Log, running
from natsoc._format.times import to_nanoseconds
from tests.projections.support import SQL, Counted, on, on_three, stored_checkpoint
from tests.sql.changing_worker import due_in, make, totals_table
from tests.support import PATIENCE, api, until

pytestmark = [pytest.mark.natsoc(timeout=PATIENCE), pytest.mark.long]
AGGREGATES = 400


@on(*SQL, on_three("sqlite"))
async def test_no_row_stays_stale_and_no_deadline_is_lost(model, url, nc):
    async def add(id):
        await model.store.append(id, [Counted(n=1)], expect=ANY)
        totals[id] += 1

    async def checkpoints():
        return [await stored_checkpoint(view) for view in watchers]

    async def has_got_some_way(before, first):
        await add(f"{draw.randrange(AGGREGATES):03}")
        pairs = list(zip(before, await checkpoints(), strict=True))
        has_taken_both = all(new.epoch > old.epoch for old, new in pairs)
        _, new = pairs[first]
        return has_taken_both and (new.stale_from is None or new.stale_from >= goal)

    draw = random.Random()
    totals = Counter()
    async with model.engine.begin() as db:
        table = totals_table(model.schema)
        await db.run_sync(table.create)
    await asyncio.gather(*(add(f"{id:03}") for id in range(AGGREGATES)))
    database = model.engine.url.render_as_string(hide_password=False)
    arguments = {"url": url, "stream": model.log.stream, "database": database}
    async with Log(model.log.stream, timeout=PATIENCE).connect(url) as log:
        watchers = make(log, model.engine, model.schema, 1, lease=0.3)
        async with running(*watchers):
            for view in watchers:
                await view.caught_up(PATIENCE)

        interrupted = 0
        for version in (2, 1, 2, 2, 1, 1):
            before = await checkpoints()
            goal = f"{draw.randrange(1, AGGREGATES // 2):03}"
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "tests.sql.changing_worker"),
                json.dumps(arguments | {"schema": model.schema, "version": version}),
                cwd=Path(__file__).parents[2],
            )
            try:
                first = draw.randrange(2)
                await until(lambda b=before, f=first: has_got_some_way(b, f), 2 * PATIENCE)
            finally:
                process.kill()
                await process.wait()
            interrupted += any(stored.stale_from for stored in await checkpoints())
        assert interrupted

        digests = [stored.digest for stored in await checkpoints()]
        async with running(*watchers):
            for view in watchers:
                await view.caught_up(2 * PATIENCE)
        assert [stored.digest for stored in await checkpoints()] == digests, "it did not resume"
        store = watchers[1]._bind()[0].store
        index = {each.id: each.due async for each in store.entries((await store.load()).beat)}
    await api(nc, f"STREAM.DELETE.KV_natsoc-timers-{model.log.stream}")

    async with model.engine.connect() as db:
        assert dict((await db.execute(table.select())).all()) == totals
    deadlines = {id: to_nanoseconds(due) for id, n in totals.items() if (due := due_in(1, n))}
    assert {id: index.get(id) for id in deadlines} == deadlines
