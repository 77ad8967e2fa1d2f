"""Moving a projection to an imported copy of its stream, and the commands that ask its worker."""

import io
import json
import os
import sys
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from natsoc import (
    HistoryLost,
    InvalidInput,
    KvCheckpoint,
    LogCheckpoint,
    Message,
    Projection,
    Timer,
    running,
)
from natsoc.sql import SqlCheckpoint, StateTable
from tests.domain.removal.support import catch_up
from tests.domain.support import Deposited, deposit, on_one_node_and_three
from tests.projections.support import SQL, change_checkpoint, on, stored_checkpoint
from tests.support import PATIENCE, eventually, in_state, soon, until


@pytest.fixture
def copy(site, natsoc, open_bank, tmp_path):
    """Replaces the stream by a copy in which every sequence is higher, and opens a bank there."""

    async def copy(edit=lambda lines: lines):
        file = tmp_path / "copy"
        (await natsoc("export", file, "--force")).ok()
        opening, *lines, closing = map(json.loads, file.read_text().splitlines())
        lines = edit(lines)
        closing["messages"] = len(lines)
        file.write_text("".join(f"{json.dumps(each)}\n" for each in (opening, *lines, closing)))
        await site.api("STREAM.DELETE")
        bank = await open_bank()
        await bank.log.ingest([Message(f"other.{os.urandom(4).hex()}", b"")] * 5)
        (await natsoc("import", file)).ok()
        return bank

    return copy


def payments(bank, **options):
    return bank.view("payments", **{"checkpoint": KvCheckpoint(), **options})


@on_one_node_and_three
async def test_it_goes_on_with_the_one_event_that_was_left(bank, copy):
    await bank.pay("a", 1, 2)
    await bank.pay_all("a", "o1", cents=3, key="with a marker")
    await catch_up(payments(bank)[0])
    await bank.pay("b", 4)

    view, seen = payments(await copy())
    with pytest.raises(HistoryLost, match=r"relocate it, which repeats no .* repeats every event"):
        await soon(view.run())
    await view.relocate()
    first = await stored_checkpoint(view)
    await view.relocate()
    assert await stored_checkpoint(view) == first
    await catch_up(view)
    assert seen == [("b", 4)]


async def test_it_follows_a_copy_of_a_copy_and_a_checkpoint_that_ends_at_a_marker(
    bank, copy, purge
):
    await bank.pay("a", 1)
    await bank.remove("a")
    (await purge()).ok()
    await catch_up(payments(bank)[0])
    for cents in (2, 3):
        await bank.pay("b", cents)
        bank = await copy()
        view, seen = payments(bank)
        await view.relocate()
        await catch_up(view)
        assert seen == [("b", cents)]


@pytest.mark.parametrize(("start", "expected"), [("beginning", [1, 2]), ("now", [2])])
async def test_one_that_has_handled_nothing_keeps_its_start(bank, copy, start, expected):
    view, _ = payments(bank, start=start)
    await bank.pay("a", 1)
    await view.reset()
    await bank.pay("a", 2)
    view, seen = payments(await copy(), start=start)
    await view.relocate()
    await catch_up(view)
    assert [cents for _, cents in seen] == expected


@pytest.mark.parametrize("is_purged_first", [False, True])
async def test_one_that_began_now_does_not_rest_on_another_stores_event(
    bank, copy, purge, is_purged_first
):
    await bank.pay_all("a", "o1")
    view, _ = payments(bank, start="now", stores=[bank.store])
    if not is_purged_first:
        await catch_up(view)
    await bank.others.store.remove("o1", expect=1)
    (await purge()).ok()
    await catch_up(view)
    await bank.pay("a", 2)
    new = await copy()
    view, seen = payments(new, start="now", stores=[new.store])
    await view.relocate()
    await catch_up(view)
    assert seen == [("a", 2)]


async def test_a_purge_waits_until_it_is_relocated(bank, copy, purge):
    await bank.pay("a", 1)
    await catch_up(payments(bank)[0])
    await bank.remove("a")
    view, _ = payments(await copy())
    assert "relocate or reset it first" in (await purge()).failure()
    await view.relocate()
    await catch_up(view)
    (await purge()).ok()


async def test_it_is_no_cure_for_a_gap(site, bank):
    await bank.pay("a", 1, 2)
    await site.delete(1)
    view, _ = payments(bank)
    for call in (view.run, view.relocate):
        with pytest.raises(HistoryLost, match="lacks sequences"):
            await soon(call())


async def test_a_copy_that_lacks_the_last_event_changes_nothing(bank, copy):
    with pytest.raises(InvalidInput, match="no checkpoint"):
        await payments(bank)[0].relocate()
    for id in "abc":
        await bank.pay(id, 1)
    await catch_up(payments(bank)[0])
    view, _ = payments(await copy(lambda lines: lines[:-1]))
    before = await stored_checkpoint(view)
    with pytest.raises(HistoryLost, match="lacks.*nothing was changed"):
        await view.relocate()
    assert await stored_checkpoint(view) == before


@pytest.mark.usefixtures("no_retries")
@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("is_from_earlier_release", [False, True])
async def test_parked_events_stay_parked_unless_the_copy_lacks_them(
    bank, copy, concurrency, is_from_earlier_release
):
    async def fail(event):
        assert event.aggregate_id == "ok"

    for id, cents in [("bad", 1), ("dropped", 2), ("ok", 3), ("bad", 4), ("ok", 5)]:
        await bank.pay(id, cents)
    for worker in range(2):  # The second has to pass the ids on, or to find them.
        view, _ = payments(bank, hook=fail, park_after=1, concurrency=concurrency)
        if worker and is_from_earlier_release:
            await change_checkpoint(view, last_event=None, event_ids="")
        last = await bank.pay("ok", 6)
        async with running(view):
            await until(lambda view=view, last=last: has_reached(view, last.position))

    new = await copy(lambda lines: [each for each in lines if "dropped" not in each["subject"]])
    view, seen = payments(new, park_after=1, concurrency=concurrency)
    await view.relocate()
    assert [(each.aggregate_id, each.count) for each in await view.parked()] == [("bad", 2)]
    await catch_up(view)
    assert seen == [("bad", 1), ("bad", 4)]


async def has_reached(view, position):
    return (await view.status()).position == position


async def test_events_that_were_finished_ahead_of_others_are_not_repeated(bank, copy):
    async def fail(event):
        assert event.aggregate_id != "slow"

    async def is_ahead():
        ahead = (await stored_checkpoint(view)).ahead
        return ahead and (ahead.sequence, ahead.unfinished) == (5, (2, 4))

    await bank.pay_all("a", "slow", "b", cents=1)
    await bank.pay_all("slow", "a", cents=2)
    view, _ = payments(bank, hook=fail, concurrency=4)
    async with running(view):
        await until(is_ahead)
    await bank.pay("b", 3)
    view, seen = payments(await copy(), concurrency=4)
    await view.relocate()
    await catch_up(view)
    assert sorted(seen) == [("b", 3), ("slow", 1), ("slow", 2)]


async def test_a_store_that_was_dropped_goes_on_from_its_own_place(bank, copy):
    await bank.pay_all("a", "o1", cents=1)
    await catch_up(payments(bank)[0])
    await bank.pay_all("o1", "a", cents=2)
    await catch_up(payments(bank, stores=[bank.store])[0])
    view, seen = payments(await copy())
    await view.relocate()
    await catch_up(view)
    assert seen == [("o1", 2)]


async def test_a_checkpoint_of_an_earlier_release_is_matched_by_its_time(bank, copy):
    await bank.pay("a", 1, 2)
    view, _ = payments(bank)
    await catch_up(view)
    await change_checkpoint(view, last_event=None)
    await bank.pay("a", 3)
    view, seen = payments(await copy())
    await view.relocate()
    await catch_up(view)
    assert seen == [("a", 3)]


@on(*SQL)
async def test_a_table_takes_in_the_edits_of_events_that_it_had_handled(database, bank, copy):
    engine, schema = database
    columns = sa.Column("id", sa.Text, primary_key=True), sa.Column("cents", sa.Integer)
    table = sa.Table("balances", sa.MetaData(schema=schema), *columns)
    async with engine.begin() as db:
        await db.run_sync(table.create)

    def view(bank):
        checkpoint = SqlCheckpoint(engine, schema=schema)
        return StateTable(
            "t", bank.accounts, table, lambda n, _: {"cents": n}, checkpoint=checkpoint
        )

    await bank.pay("a", 900)
    await bank.pay("cut out", 1)
    await bank.pay("b", 1)
    await catch_up(view(bank))
    await bank.pay("b", 2)
    new = view(await copy(lambda lines: [lines[0] | {"data": '{"cents":90}'}, *lines[2:]]))
    await new.relocate()
    await catch_up(new)
    async with engine.connect() as db:
        assert dict((await db.execute(table.select())).all()) == {"a": 90, "b": 3}


async def test_a_saga_and_a_timer_go_on(bank, copy):
    handled = []
    due = datetime(2100, 1, 1, tzinfo=UTC)

    def workers(bank):
        async def mirror(event, unit):
            handled.append(event.data)
            await unit.execute(bank.others, "o1", deposit(event.data.cents))

        async def work(unit, id, _):
            await unit.remove(bank.accounts, id)

        saga = Projection("saga", [bank.store], mirror, checkpoint=LogCheckpoint(bank.log))
        return saga, Timer("ends", bank.accounts, due=lambda _: due, work=work)

    await bank.pay("a", 1)
    for each in workers(bank):
        await catch_up(each)
    await bank.pay("b", 2)
    new = await copy()
    saga, timer = workers(new)
    for each in (saga, timer):
        await each.relocate()
    await catch_up(saga)
    assert handled == [Deposited(cents=1), Deposited(cents=2)]
    assert (await new.others.load("o1")).state == 3
    assert await timer.fire_due(now=due) == 2


async def ask_worker(natsoc, *arguments):
    """On a busy machine the worker's answer can miss the survey, and then nothing is done."""

    async def attempt():
        ran = await natsoc(*arguments, "--wait", "0.3s")
        assert "no worker" not in ran.err
        return ran

    return await eventually(attempt)


@on_one_node_and_three
async def test_the_command_line_has_a_lost_worker_relocate(bank, copy, natsoc):
    await bank.pay("a", 1)
    await catch_up(payments(bank)[0])
    await bank.pay("a", 2)
    view, seen = payments(await copy())
    assert "no worker" in (await natsoc("relocate", "payments", "--wait", "1ms")).failure()
    async with running(view) as workers:
        await in_state(view, "lost")
        assert (await natsoc("projections", "--check", "--wait", "1ms")).status == 1
        (await ask_worker(natsoc, "relocate", "payments")).ok()
        await view.caught_up(PATIENCE)
        assert (seen, dict(workers.failed)) == ([("a", 2)], {})
        assert (await natsoc("projections", "--check")).status == 0


async def test_the_command_line_resets_once_however_often_it_has_to_ask(bank, other, natsoc):
    cleared = []

    async def handle(*_):
        pass

    async def clear(_):
        cleared.append(1)
        if len(cleared) > 1:  # It outlasts three of the command's requests.
            for _ in range(3):
                await asked.next_msg(PATIENCE)

    asked = await bank.log._connected().connection.client.subscribe("_natsoc-live.*.reset.view")
    worker, standby = (
        Projection("view", [each.store], handle, checkpoint=KvCheckpoint(lease=60), clear=clear)
        for each in (bank, other)
    )
    async with running(worker):
        await worker.caught_up(PATIENCE)
        async with running(standby):
            (outcome,) = (await ask_worker(natsoc, "reset", "view", "--yes", "--json")).objects
    assert (len(cleared), len(outcome["workers"])) == (2, 1)


async def test_a_reset_asks_first_and_tells_why_the_worker_could_not(bank, natsoc, monkeypatch):
    async def handle(*_):
        pass

    view = Projection("view", [bank.store], handle, checkpoint=KvCheckpoint())
    monkeypatch.setattr(sys, "stdin", io.StringIO(""))
    async with running(view):
        assert "nothing was reset" in (await ask_worker(natsoc, "reset", "view")).err
        assert "needs its clear=" in (await ask_worker(natsoc, "reset", "view", "-y")).failure()


@pytest.mark.usefixtures("no_retries")
@pytest.mark.parametrize("park_after", [None, 1], ids=["failing", "parked"])
async def test_projections_check_fails_on_one_in_trouble(bank, natsoc, park_after):
    async def fail(_):
        raise ValueError

    async def is_in_trouble():
        stored = await stored_checkpoint(view)
        return stored.error or stored.parked

    view, _ = payments(bank, hook=fail, park_after=park_after)
    await bank.pay("a", 1)
    async with running(view):
        await until(is_in_trouble)
        assert (await natsoc("projections", "--check", "--wait", "1ms")).status == 1
        assert (await natsoc("projections", "--wait", "1ms")).status == 0
