"""Events that kill their process, and workers that keep failing."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from natsoc import Unavailable
from natsoc._projections import crashes
from natsoc._projections.definition import Definition
from tests.projections.support import (
    DURABLE,
    SQL,
    Gate,
    Poison,
    answering,
    change_checkpoint,
    on,
    on_three,
    stored_checkpoint,
    until_parked,
)
from tests.support import PATIENCE, in_state, soon, until

pytestmark = pytest.mark.natsoc(timeout=PATIENCE)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "how", "options"),
    [
        ("kv", "kill", {}),
        ("kv", "kill", {"concurrency": 8}),
        ("sqlite", "exit", {}),
        *((kind, "kill", {"batch_size": 50}) for kind in SQL),
    ],
)
async def test_an_event_that_kills_the_process_is_parked_and_no_other(model, url, how, options):
    database = model.engine and model.engine.url.render_as_string(hide_password=False)
    arguments = {"url": url, "stream": model.log.stream, "kind": model.kind, "database": database}
    arguments |= {"schema": model.schema, "how": how, "options": options | {"park_after": 2}}
    at = await model.spread(100, 200, 300, 201, 101, 202, 301)
    for _ in range(6):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.projections.dying_worker", json.dumps(arguments)),
            cwd=Path(__file__).parents[2],
        )
        if await asyncio.wait_for(process.wait(), 2 * PATIENCE) == 0:
            break
    (parked,) = await model.projection().parked()
    assert (process.returncode, parked.position, parked.attempts) == (0, at[201], 2)
    assert parked.error.startswith("Crashed")
    assert not model.engine or await model.shown() == [100, 200, 300, 101, 301]

    cured = await model.running(park_after=2)
    await cured.caught_up(PATIENCE)
    assert model.calls == [201, 202]


async def leave_as_if_killed(model, **changes):
    await (await model.running()).stop()
    await change_checkpoint(model.projection(), owner="killed", **changes)


@on(*DURABLE)
async def test_a_crash_with_nothing_known_to_be_in_hand_counts_against_no_event(model):
    await leave_as_if_killed(model)
    last = await model.write(1, 2)
    asked = []
    view = await model.running(lease=0.2, park_after=1, on_error=answering("retry", asked))
    await view.wait(last, PATIENCE)
    assert await model.shown() == [1, 2] and asked == []


@on("kv")
async def test_a_retry_that_has_killed_a_worker_is_not_repeated_at_once(model):
    await model.spread(100)
    first = await model.running(Poison(100), park_after=1)
    await until_parked(first, {"1": 1})
    await first.stop()
    await change_checkpoint(first, owner="killed", alone=(1,))
    model.calls.clear()
    await model.spread(200)
    view = await model.running(lease=0.2, park_after=1)
    await until(lambda: 200 in model.calls)
    (parked,) = await view.parked()
    assert model.calls == [200] and parked.error.startswith("Crashed")


@on("kv")
async def test_after_a_crash_a_slow_event_holds_up_the_others_only_for_a_while(model, monkeypatch):
    monkeypatch.setattr(crashes, "PROBATION_SECONDS", 0.2)
    await leave_as_if_killed(model)
    await model.spread(100, 200)
    view = await model.running(Gate(100), lease=0.2, park_after=1, concurrency=4)
    await until(lambda: model._numbers == [200])
    assert (await stored_checkpoint(view)).alone == (), "a crash would be blamed on it"


@on(*DURABLE, on_three("kv"))
async def test_a_worker_that_keeps_failing_lets_a_standby_with_newer_code_try(model):
    old = await model.running(Poison(2), lease=0.5)
    new = await model.running(lease=3600)
    await new.wait(await model.write(1, 2, 3), PATIENCE)
    assert await model.shown() == [1, 2, 3]
    assert (await new.status()).state == "working"
    await in_state(old, "standby")


@on("kv", "sqlite")
async def test_a_worker_whose_clear_keeps_failing_lets_a_standby_try(model):
    async def broken(_):
        raise RuntimeError

    await model.running(lease=0.5, clear=broken)
    new = await model.running(lease=3600)
    await new.wait(await model.write(1), PATIENCE)
    assert await model.shown() == [1]


@on("kv")
async def test_with_no_standby_a_failing_worker_keeps_its_term(model, caplog):
    await model.write(1)
    view = await model.running(Poison(1), lease=0.2)
    await in_state(view, "failing")
    await model.outlast(lease=1)
    assert "lets a standby try" not in caplog.text


@pytest.mark.parametrize(("kind", "concurrency"), [("kv", 1), ("kv", 4), ("sqlite", 1)])
async def test_attempts_survive_a_change_of_worker(model, concurrency):
    async def stop_at_second(error, record, attempt):
        attempts.append(attempt)
        if attempt == 2:
            await first.stop()

    attempts = []
    await model.write(1)
    options = {"park_after": 3, "on_error": stop_at_second, "concurrency": concurrency}
    first = model.projection(Poison(1), **options)
    await soon(await model.start(first))
    await until_parked(await model.running(Poison(1), **options), {"a": 1})
    assert attempts[:3] == [1, 2, 3] and (await first.parked())[0].attempts >= 3


@on("memory", "kv", "sqlite")
async def test_an_exception_that_cannot_be_printed_is_parked(model):
    class Mute(Exception):
        def __str__(self):
            raise ValueError

        __repr__ = __str__

    async def hook(n, _):
        if n == 100:
            raise Mute

    await model.spread(100, 200)
    view = await model.running(hook, park_after=2)
    await until_parked(view, {"1": 1})
    assert (await view.parked())[0].error == "Mute: its __str__ fails"
    await until(lambda: 200 in model.calls)


@on("kv")
async def test_a_worker_that_cannot_read_lets_a_standby_try(model, monkeypatch):
    async def unseal(definition, session, items):
        if definition is old._definition:
            raise Unavailable("its keys are out of reach")

    monkeypatch.setattr(Definition, "unseal", unseal)
    old = await model.running(lease=0.5)
    new = await model.running(lease=3600)
    await new.wait(await model.write(1), PATIENCE)
    assert (await stored_checkpoint(new)).epoch == 2, "the first took the lease back"


@on("kv")
async def test_quick_events_do_not_keep_a_worker_on_probation(model, monkeypatch):
    async def hook(n, _):
        in_hand.add(n)
        await asyncio.sleep(0)
        most.append(len(in_hand))
        in_hand.remove(n)

    monkeypatch.setattr(crashes, "PROBATION_SECONDS", 0.01)
    await leave_as_if_killed(model)
    await model.spread(*range(0, 200_000, 100))
    in_hand = set()
    most = []
    await (await model.running(hook, lease=0.2, park_after=1, concurrency=4)).caught_up(PATIENCE)
    assert max(most) == 4
