"""Code that may run again cannot write behind its own back, and what it reads is guarded."""

import asyncio
from datetime import UTC, datetime

import pytest
from anyio import from_thread, to_thread

from natsoc import (
    ANY,
    Conflict,
    InvalidInput,
    LogCheckpoint,
    Message,
    Projection,
    Repository,
    Timer,
    atomically,
)
from tests.domain.support import (
    Overdrawn,
    amounts,
    deposit,
    deposits,
    on_one_node_and_three,
    withdraw,
)
from tests.support import as_rival, running, soon

NOW = datetime(2100, 1, 1, tzinfo=UTC)


def execute(accounts, **key):
    return accounts.execute("fees", deposit(1), **key)


def append(accounts, **key):
    return accounts.store.append("fees", deposits(1), expect=ANY, **key)


def unit(accounts, **key):
    def work(unit):
        return unit.execute(accounts, "fees", deposit(1))

    return atomically(accounts.store.log, work, **key)


def publish(accounts, **key):
    return accounts.store.log.publish("account.fees.Deposited", b'{"cents":1}', expect=None, **key)


async def transact(accounts, **key):
    async with accounts.store.log.transaction(**key) as tx:
        tx.publish("account.fees.Deposited", b'{"cents":1}')


def ingest(accounts, **_):
    return accounts.store.log.ingest([Message("account.fees.Deposited", b'{"cents":1}')])


KEYED_WRITES = [execute, append, unit, publish, transact]


async def in_decide(accounts, code):
    async def decide(account):
        await code()

    await accounts.execute("a", decide)


async def in_work(accounts, code):
    await atomically(accounts.store.log, lambda _: code())


async def in_a_units_decide(accounts, code):
    async def decide(account):
        await code()

    await atomically(accounts.store.log, lambda unit: unit.execute(accounts, "a", decide))


async def in_a_task_of_work(accounts, code):
    await in_work(accounts, lambda: asyncio.ensure_future(code()))


async def in_a_thread_of_work(accounts, code):
    async def call():
        await code()

    await in_work(accounts, lambda: to_thread.run_sync(from_thread.run, call))


async def in_a_saga(accounts, code):
    async def handle(event, unit):
        await code()

    async def stop(*_):
        return "stop"

    checkpoint = LogCheckpoint(accounts.store.log)
    saga = Projection("saga", [accounts.store], handle, checkpoint=checkpoint, on_error=stop)
    async with running(saga) as run:
        await soon(run)


async def in_a_timer(accounts, code):
    async def work(unit, id, now):
        await code()

    await Timer("timer", accounts, due=lambda _: NOW, work=work).fire_due(now=NOW)


PLACES = [
    in_decide,
    in_work,
    in_a_units_decide,
    in_a_task_of_work,
    in_a_thread_of_work,
    in_a_saga,
    in_a_timer,
]


@pytest.mark.parametrize("place", PLACES)
async def test_no_write_to_its_own_log_passes_even_with_a_key(accounts, place):
    await accounts.execute("a", deposit(1))
    for write in [*KEYED_WRITES, ingest]:
        for key in (None, "k"):
            with pytest.raises(InvalidInput, match="may run again.*use unit.execute"):
                await place(accounts, lambda write=write, key=key: write(accounts, key=key))
    assert (await accounts.load("fees")).version == 0


async def test_a_sync_decide_cannot_write_through_a_task_while_its_unit_runs(log, accounts):
    tasks = []

    def decide(account):
        tasks.append(asyncio.ensure_future(execute(accounts)))

    async def work(unit):
        await unit.execute(accounts, "a", decide)
        await tasks[0]

    with pytest.raises(InvalidInput, match="may run again"):
        await atomically(log, work)


@pytest.mark.parametrize("write", KEYED_WRITES)
@pytest.mark.parametrize("place", [in_decide, in_work])
async def test_a_write_to_another_log_needs_a_key(site, accounts, place, write):
    other = await site.accounts()
    with pytest.raises(InvalidInput, match="another log.*give it a key"):
        await place(accounts, lambda: write(other))
    for _ in range(2):
        await place(accounts, lambda: write(other, key="k"))
    assert amounts(await other.store.read("fees")) == [1]


@pytest.mark.parametrize("place", [in_decide, in_work])
async def test_a_task_is_free_once_the_attempt_that_started_it_has_ended(accounts, place):
    ended = asyncio.Event()
    tasks = []

    async def later():
        await ended.wait()
        return await execute(accounts)

    async def start():
        tasks.append(asyncio.create_task(later()))

    await place(accounts, start)
    ended.set()
    assert (await tasks[0]).version == 1


async def test_other_tasks_write_while_work_is_waiting(log, accounts):
    waiting = asyncio.Event()
    written = asyncio.Event()

    async def work(unit):
        waiting.set()
        await written.wait()

    task = asyncio.create_task(atomically(log, work))
    await soon(waiting.wait())
    assert (await execute(accounts)).version == 1
    written.set()
    await task


async def load(accounts):
    return (await accounts.load("collateral")).state.balance


async def read(accounts):
    history = await accounts.store.read("collateral")
    return 100 if amounts(history) == [100] else 0


async def load_in_a_task(accounts):
    return await asyncio.ensure_future(load(accounts))


@on_one_node_and_three
@pytest.mark.parametrize("look", [load, read, load_in_a_task])
@pytest.mark.parametrize("where", ["this process", "another"])
async def test_what_work_reads_past_its_unit_is_guarded(site, log, accounts, look, where):
    rival = accounts if where == "this process" else await site.accounts()
    await rival.execute("collateral", deposit(100))
    seen = []

    async def lend(unit):
        seen.append(await look(accounts))
        if len(seen) == 1:
            await as_rival(rival.execute("collateral", withdraw(100)))
        if seen[-1] < 100:
            raise Overdrawn
        await unit.execute(accounts, "loan", deposit(100))

    with pytest.raises(Overdrawn):
        await atomically(log, lend)
    assert seen == [100, 0] and (await accounts.load("loan")).version == 0


async def test_a_refusal_that_rests_on_a_direct_load_is_checked_too(site, log, accounts):
    rival = await site.accounts()

    async def lend(unit):
        if await load(accounts) < 100:
            await as_rival(rival.execute("collateral", deposit(100)))
            raise Overdrawn
        await unit.execute(accounts, "loan", deposit(100))

    assert (await atomically(log, lend)).position


@pytest.mark.parametrize("order", ["before", "after"])
async def test_a_direct_load_shows_what_is_stored_and_can_go_with_the_units_own_commands(
    log, accounts, order
):
    await accounts.execute("collateral", deposit(100))
    other_fold = Repository(accounts.store, initial=int, evolve=lambda count, _: count + 1)

    async def work(unit):
        if order == "after":
            await unit.execute(accounts, "collateral", withdraw(30))
        seen = await load(accounts), (await other_fold.load("collateral")).state
        if order == "before":
            await unit.execute(accounts, "collateral", withdraw(30))
        return seen

    assert (await atomically(log, work, attempts=1)).value == (100, 1)
    assert await load(accounts) == 70


async def test_a_load_that_is_older_than_the_units_own_runs_it_again(site, log, accounts):
    rival = await site.accounts()
    seen = []

    async def work(unit):
        seen.append(await load(accounts))
        if len(seen) == 1:
            await as_rival(rival.execute("collateral", deposit(5)))
            await as_rival(accounts.load("collateral"))
        await unit.execute(accounts, "collateral", deposit(seen[-1]))

    await atomically(log, work)
    assert (seen, await load(accounts)) == ([0, 5], 10)


async def test_a_load_of_the_past_or_of_another_log_is_not_guarded(site, log, accounts):
    other = await site.accounts()
    await other.execute("collateral", deposit(100))

    async def work(unit):
        await accounts.load("collateral", until=1)
        await other.load("collateral")
        await as_rival(other.execute("collateral", deposit(1)))
        await unit.execute(accounts, "loan", deposit(1))

    assert (await atomically(log, work, attempts=1)).position


@pytest.mark.usefixtures("no_turns")
async def test_a_unit_that_always_loses_a_direct_load_names_the_aggregate(site, log, accounts):
    rival = await site.accounts()

    async def work(unit):
        await load(accounts)
        await as_rival(rival.execute("collateral", deposit(1)))
        await unit.execute(accounts, "loan", deposit(1))

    with pytest.raises(Conflict, match="'collateral' during each of 2 attempts"):
        await atomically(log, work, attempts=2)


@on_one_node_and_three
async def test_units_that_load_past_themselves_lose_no_update_under_load(site, accounts):
    def count_up(accounts):
        async def work(unit):
            total = sum([(await accounts.load(id)).version for id in "ab"])
            await unit.execute(accounts, "ab"[total % 2], deposit(total))

        return atomically(accounts.store.log, work)

    processes = accounts, await site.accounts()
    await asyncio.gather(*(count_up(processes[n % 2]) for n in range(24)))
    stored = [amounts(await accounts.store.read(id)) for id in "ab"]
    assert stored == [list(range(0, 24, 2)), list(range(1, 24, 2))]
