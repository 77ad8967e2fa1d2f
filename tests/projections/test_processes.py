"""Real workers that are killed at random, or that block their event loops."""

import asyncio
import json
import random
import sys
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

from natsoc import Behind
from natsoc._projections.live import survey
from tests.projections.support import SQL, on
from tests.support import PATIENCE, until

pytestmark = pytest.mark.natsoc(timeout=PATIENCE)


@asynccontextmanager
async def workers(model, url, folder, blocks_for=0, **options):
    """Yields a function that starts a worker, and the running workers by their process ids."""
    database = model.engine and model.engine.url.render_as_string(hide_password=False)
    arguments = {"url": url, "stream": model.log.stream, "kind": model.kind, "database": database}
    arguments |= {"schema": model.schema, "folder": str(folder), "blocks_for": blocks_for}
    started = {}

    async def start():
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.projections.busy_worker"),
            json.dumps(arguments | {"options": options}),
            cwd=Path(__file__).parents[2],
        )
        started[process.pid] = process

    (folder / "effects").touch()
    try:
        yield start, started
    finally:
        for process in started.values():
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def effects(folder):
    """Pairs of a process id and a number."""
    lines = (folder / "effects").read_text().split("\n")[:-1]
    return [tuple(map(int, line.split())) for line in lines]


def by_aggregate(numbers):
    return sorted(numbers, key=lambda n: n // 100)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {"batch_size": 20}) for kind in SQL),
        ("kv", {"concurrency": 8}),
        pytest.param("kv", {"concurrency": 8}, marks=pytest.mark.natsoc(replicas=3), id="kv-r3"),
    ],
    ids=str,
)
@pytest.mark.long
async def test_killed_workers_lose_nothing_and_keep_each_aggregates_order(
    model, url, tmp_path, options
):
    numbers = [100 * id + n for n in range(20) for id in range(1, 31)]
    reader = model.projection()
    at = {}

    async def shown():
        return await model.shown() if model.engine else [n for _, n in effects(tmp_path)]

    async def has_passed(sequence):
        position = (await reader.status()).position
        return position and position.sequence >= sequence

    async with workers(model, url, tmp_path, park_after=1, **options) as (start, started):
        await start()
        for round in range(3):
            await start()
            at |= await model.spread(*numbers[200 * round : 200 * round + 200])
            await until(partial(has_passed, 200 * round + random.randrange(1, 150)), 2 * PATIENCE)
            with suppress(ProcessLookupError):
                started[effects(tmp_path)[-1][0]].kill()
            status = await reader.status()
            parked = await reader.parked()
            held_from = {int(each.aggregate_id): each.position for each in parked}
            passed = [n for n in at if at[n] <= status.position]
            due = {n for n in passed if n // 100 not in held_from or at[n] < held_from[n // 100]}
            assert due <= set(await shown()), "the checkpoint has passed unfinished work"
        with pytest.raises(Behind, match="parked"):
            await reader.wait(at[numbers[-1]], 0)
        (tmp_path / "cured").touch()
        await reader.caught_up(2 * PATIENCE)

    found = await shown()
    assert by_aggregate(found if model.engine else dict.fromkeys(found)) == sorted(numbers)
    assert "takes over" in (tmp_path / "log").read_text() and await reader.parked() == []


@pytest.mark.long
@on("kv", *SQL)
async def test_workers_whose_handler_blocks_past_the_lease_make_progress_and_say_why(
    model, url, tmp_path
):
    # Workers that take turns get past an event now and then by luck, but not past six.
    reader = model.projection()
    numbers = [1, 2, 3, 4, 5, 6]
    async with workers(model, url, tmp_path, blocks_for=1) as (start, _):
        await start()
        await start()

        async def both_run():
            return len(await survey(model.log._connected(), 0.2)) == 2

        await until(both_run, 2 * PATIENCE)
        await reader.wait(await model.write(*numbers), PATIENCE)
        await until(lambda: "event loop was blocked" in (tmp_path / "log").read_text())
    handled = [n for _, n in effects(tmp_path)]
    assert sorted(set(handled)) == numbers and len(handled) <= len(numbers) + 2
    assert model.kind == "kv" or await model.shown() == numbers
    assert "thread, or raise lease" in (tmp_path / "log").read_text()
