"""Going past an event that keeps failing. The numbers 100 to 199 are aggregate 1's, and so on."""

import asyncio
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from natsoc import Behind, InvalidInput, Log, Position, Repository, Unavailable, atomically
from natsoc._projections import definition
from natsoc._projections.parking import ParkingLimits
from tests.projections.support import (
    DURABLE,
    EVERY,
    SQL,
    Boom,
    Counted,
    Gate,
    Poison,
    answering,
    enforce_foreign_keys,
    execute,
    named,
    on,
    parked_counts,
    until_parked,
)
from tests.support import PATIENCE, api, in_state, soon, until, warnings_in

pytestmark = pytest.mark.natsoc(timeout=PATIENCE)

WAYS = pytest.mark.parametrize(
    ("kind", "concurrency"), [*((kind, 1) for kind in EVERY), ("memory", 4), ("kv", 4)]
)


async def until_at(view, position):
    async def check():
        return (await view.status()).position == position

    await until(check)


@WAYS
async def test_an_event_is_parked_with_its_aggregates_later_ones_and_all_else_goes_on(
    model, concurrency, no_retries
):
    began = datetime.now(UTC)
    at = await model.spread(100, 101, 200, 102, 201)
    view = await model.running(Poison(101), park_after=3, concurrency=concurrency)
    await until_at(view, (await model.spread(103, 202))[202])
    assert sorted(await model.shown()) == [100, 200, 201, 202]
    assert model.calls.count(101) == 3 and not {102, 103} & set(model.calls)

    (parked,) = await view.parked()
    status = await view.status()
    assert (parked.store, parked.aggregate_id, parked.position) == ("test", "1", at[101])
    assert (parked.error, parked.attempts, parked.count) == ("Boom: 101", 3, 3)
    assert began <= parked.since <= datetime.now(UTC)
    assert (status.state, status.lag, status.parked, status.error) == ("working", 0, 3, None)

    await view.wait(at[100], 0)
    for waiting in (view.wait(at[101], 0), view.wait(at[200], 0.01), view.caught_up(0)):
        with pytest.raises(Behind, match="parked") as behind:
            await waiting
        assert isinstance(behind.value.__cause__, Boom)


@WAYS
async def test_parked_events_are_retried_in_order_until_they_succeed(
    model, concurrency, quick_retries
):
    at = await model.spread(100, 101, 102, 200)
    poison = Poison(100, 101)
    view = await model.running(poison, park_after=1, concurrency=concurrency)
    await until_parked(view, {"1": 3})
    await until(lambda: model.calls.count(100) >= 4)
    assert (await view.parked())[0].attempts >= 2
    poison.at.remove(100)
    await until(lambda: model.calls.count(101) >= 3)
    (parked,) = await view.parked()
    assert (parked.position, parked.error, parked.count) == (at[101], "Boom: 101", 2)
    poison.at.clear()
    await view.wait((await model.spread(103))[103], PATIENCE)
    assert [n for n in await model.shown() if n != 200] == [100, 101, 102, 103]
    assert await view.parked() == [] and (await view.status()).parked == 0


@on(*DURABLE)
async def test_another_process_sees_what_is_parked_and_honours_it_without_park_after(
    model, no_retries
):
    at = await model.spread(100, 200, 101)
    poison = Poison(100)
    first = await model.running(poison, park_after=1)
    other = model.projection(poison)
    await until_parked(other, {"1": 2})
    with pytest.raises(Behind, match="Boom: 100"):
        await other.wait(at[200], 0)
    await first.stop()

    await model.start(other)
    await until_at(other, (await model.spread(102, 201))[201])
    assert await parked_counts(other) == {"1": 3} and model.calls.count(100) == 2
    await other.stop()
    await (await model.running()).caught_up(PATIENCE)
    assert await model.shown() == [200, 201, 100, 101, 102]


@on(*EVERY)
async def test_the_rest_of_a_commit_takes_effect_once(model, no_retries):
    counts = Repository(model.store, initial=int, evolve=lambda count, _: count + 1)

    async def work(unit):
        await unit.execute(counts, "1", lambda _: [Counted(n=n) for n in (100, 101, 102)])
        await unit.execute(counts, "2", lambda _: [Counted(n=200), Counted(n=201)])

    await atomically(model.log, work)
    view = await model.running(Poison(101, 201), park_after=2)
    await until_parked(view, {"1": 2, "2": 1})
    assert await model.shown() == [100, 200]


@WAYS
async def test_on_error_is_asked_first_and_at_each_retry(model, concurrency, quick_retries):
    asked = []

    async def on_error(error, record, attempt):
        asked.append((error.args[0], attempt))
        return "skip" if (error.args[0], attempt) in [(100, 2), (200, 4)] else None

    await model.spread(100, 200, 201)
    options = {"park_after": 2, "concurrency": concurrency, "on_error": on_error}
    await (await model.running(Poison(100, 200), **options)).caught_up(PATIENCE)
    assert sorted(asked) == [(100, 1), (100, 2), (200, 1), (200, 2), (200, 3), (200, 4)]
    assert await model.shown() == [201]


@WAYS
async def test_skip_drops_one_parked_event_and_no_other(model, concurrency, no_retries, caplog):
    at = await model.spread(100, 101, 102, 200)
    view = await model.running(Poison(100), park_after=1, concurrency=concurrency)
    asker = view if model.kind == "memory" else model.projection()
    await until_at(view, at[200])
    await asker.skip(at[200])
    await asker.skip(at[101])
    assert await parked_counts(asker) == {"1": 2}
    await asker.skip(at[100])
    await asker.skip(at[100])
    await asker.caught_up(PATIENCE)
    assert await model.shown() == [200, 102]
    assert [text for text in warnings_in(caplog) if "skips" in text] == [
        f"projection view skips parked sequence {n}, as asked" for n in (2, 1)
    ]


@on("kv")
@pytest.mark.parametrize("succeeds", [False, True])
async def test_skip_of_an_event_that_is_being_retried_waits_for_that(
    model, quick_retries, succeeds
):
    gate = Gate(100)

    async def hook(n, db):
        if len(model.calls) > 1:
            await gate(n, db)
        if n == 100 and not (succeeds and gate.open.is_set()):
            raise Boom

    at = await model.spread(100)
    view = await model.running(hook, park_after=1, concurrency=2)
    await gate.reached.wait()
    await until_parked(view, {"1": 1})
    skipping = asyncio.create_task(view.skip(at[100]))
    await until(lambda: view._runner._term.schedule._dropping)
    assert not skipping.done()
    gate.open.set()
    await soon(skipping)
    assert model.calls == [100, 100] and await model.shown() == [100] * succeeds


@on("kv")
async def test_skip_needs_a_worker_and_a_position_of_this_stream(model, url, no_retries):
    at = await model.spread(100)
    view = await model.running(Poison(100), park_after=1)
    await until_parked(view, {"1": 1})
    await view.stop()
    async with Log(model.log.stream, timeout=1).connect(url) as log:
        with pytest.raises(Unavailable, match="no worker"):
            await model.projection(log=log).skip(at[100])
    for wrong in (None, 1, Position.parse("00000001-0000000000000001-00000000")):
        with pytest.raises(InvalidInput):
            await view.skip(wrong)
    assert await parked_counts(view) == {"1": 1}


@on("sqlite")
async def test_a_handler_can_skip(model, no_retries):
    async def hook(n, _):
        if n == 100:
            raise Boom
        await view.skip(at[100])

    at = await model.spread(100)
    view = model.projection(hook, park_after=1)
    await model.start(view)
    await until_parked(view, {"1": 1})
    await view.wait((await model.spread(200))[200], PATIENCE)


@WAYS
@pytest.mark.parametrize("numbers", [(100, 200, 300), (100, 101, 102, 103)], ids=str)
async def test_at_the_limit_it_stalls_and_later_recovers(
    model, concurrency, numbers, monkeypatch, quick_retries
):
    monkeypatch.setattr(definition, "ParkingLimits", lambda size: ParkingLimits(size, 2, 3))
    at = await model.spread(*numbers)
    poison = Poison(*numbers)
    view = await model.running(poison, park_after=1, concurrency=concurrency)

    async def is_stalled():
        status = await view.status()
        return (status.state, status.parked) == ("failing", len(numbers) - 1)

    await until(is_stalled)
    assert (await view.status()).lag > 0
    poison.at.clear()
    await view.wait(at[numbers[-1]], PATIENCE)
    assert sorted(await model.shown()) == list(numbers)


@on("kv")
async def test_a_failure_for_lack_of_room_ends_when_the_event_is_parked(
    model, monkeypatch, no_retries
):
    monkeypatch.setattr(definition, "ParkingLimits", lambda size: ParkingLimits(size, 2, 2))
    at = await model.spread(100, 101, 102)
    view = await model.running(Poison(100), park_after=1, concurrency=2)
    await until_parked(view, {"1": 2})
    await in_state(view, "failing")
    await view.skip(at[101])
    await until_at(view, at[102])
    await in_state(view, "working")


@on("kv")
async def test_an_outage_parks_a_thousand_aggregates_and_their_list_can_be_stored(
    model, no_retries, caplog
):
    async def down(*_):
        raise Boom('"\N{PILE OF POO}\x01' * 500)

    caplog.set_level("CRITICAL", "natsoc")
    await model.spread(*range(0, 101_000, 100))
    view = await model.running(down, park_after=1, concurrency=64)
    reader = model.projection()

    async def is_full():
        return (await reader.status()).parked == 1000

    await until(is_full)
    await until(lambda: len(model.calls) > 1020)  # The other ten are still being tried.
    await view.stop()
    assert len(await reader.parked()) == 1000


@on(*EVERY)
async def test_reset_clears_what_is_parked(model, no_retries):
    await model.spread(100, 200, 101)
    poison = Poison(100)
    view = await model.running(poison, park_after=1)
    await until_parked(view, {"1": 2})
    poison.at.clear()
    await view.reset()
    await view.caught_up(PATIENCE)
    assert await model.shown() == [100, 200, 101] and await view.parked() == []


@on("kv")
async def test_a_bucket_that_cannot_be_written_parks_nothing(model, proxied, caplog):
    async with proxied(timeout=1) as (proxy, log):
        asked = []
        view = await model.running(log=log, park_after=1, on_error=answering(None, asked))
        await view.wait(await model.write(1), PATIENCE)
        proxy.drop_request(b"PUB $KV.")
        await model.projection().wait(await model.write(2), PATIENCE)
    assert isinstance(asked[0][0], Unavailable) and model.calls == [1, 2]
    assert "parks" not in caplog.text


@on(*SQL)
async def test_a_database_connection_that_is_lost_under_the_handler_parks_nothing(model, caplog):
    async def cut(n, db):
        if len(model.calls) == 1 and model.kind == "postgres":
            await db.execute(sa.text("SELECT pg_terminate_backend(pg_backend_pid())"))
        elif len(model.calls) == 1:
            await (await db.get_raw_connection()).driver_connection.close()

    view = await model.running(cut, park_after=1)
    await view.wait(await model.write(1), PATIENCE)
    assert model.calls == [1, 1] and await model.shown() == [1] and "parks" not in caplog.text


@on("kv")
async def test_a_parked_event_that_was_deleted_stays_listed_unless_gaps_are_allowed(
    model, nc, quick_retries
):
    await model.spread(100, 101, 200)
    view = await model.running(Poison(100), park_after=1)
    await until_parked(view, {"1": 2})
    await api(nc, f"STREAM.MSG.DELETE.{model.log.stream}", {"seq": 1})

    async def says_so():
        return "lacks sequence 1" in (await view.parked())[0].error

    await until(says_so)
    await until(lambda: 200 in model.calls)
    await view.stop()
    await (await model.running(allow_gaps=True)).caught_up(PATIENCE)
    assert await model.shown() == [200, 101]


@pytest.mark.natsoc(replicas=3)
@on("kv")
async def test_what_is_parked_outlasts_changes_of_leader(model, natsoc_cluster, quick_retries):
    await model.spread(100, 200, 101)
    poison = Poison(100)
    view = await model.running(poison, park_after=1, concurrency=4)
    await until_parked(view, {"1": 2})
    for stream in (model.log.stream, f"KV_natsoc-checkpoints-{model.log.stream}"):
        await natsoc_cluster.step_down(stream)
    poison.at.clear()
    await view.caught_up(PATIENCE)
    assert await model.shown() == [200, 100, 101]
    await in_state(view, "working")


@on(*SQL)
async def test_parked_events_that_a_deferred_constraint_ties_are_retried_together(
    model, quick_retries
):
    family = named(model, "family")

    async def hook(n, db):
        await poison(n, db)
        await db.execute(sa.text(f"INSERT INTO {family} VALUES ({n}, 2)"))

    await enforce_foreign_keys(model)
    parent = f"parent INT REFERENCES {family} DEFERRABLE INITIALLY DEFERRED"
    await execute(model.engine, f"CREATE TABLE {family} (n INT PRIMARY KEY, {parent})")
    await model.commit(1, 2)
    poison = Poison(1)
    view = await model.running(hook, park_after=1)
    await until_parked(view, {"a": 2})
    poison.at.clear()
    await view.caught_up(PATIENCE)
    assert await model.shown() == [1, 2]
