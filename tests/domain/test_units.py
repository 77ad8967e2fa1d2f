import asyncio
from contextlib import AsyncExitStack

import pytest

from natsoc import (
    Conflict,
    EventStore,
    InvalidInput,
    Log,
    OutcomeUnknown,
    Repository,
    Unavailable,
    Unsupported,
    atomically,
)
from tests.domain.support import (
    Account,
    Deposited,
    Overdrawn,
    accounts_on,
    deposit,
    evolve,
    on_one_node_and_three,
    withdraw,
)
from tests.log.support import outlast_the_duplicate_window
from tests.support import as_rival


def transfer(accounts, source, target, cents):
    async def work(unit):
        await unit.execute(accounts, target, deposit(cents))
        return (await unit.execute(accounts, source, withdraw(cents))).state.balance

    return work


async def balances(accounts, ids):
    return [(await accounts.load(id)).state.balance for id in ids]


@on_one_node_and_three
async def test_a_unit_stores_all_its_events_or_none(site, log, accounts):
    await accounts.execute("a", deposit(10))
    done = await atomically(log, transfer(accounts, "a", "b", 3))
    assert (done.value, done.position, done.duplicate) == (7, await log.head(), False)
    with pytest.raises(Overdrawn):
        await atomically(log, transfer(accounts, "a", "b", 8))
    for each in (accounts, await site.accounts()):
        assert await balances(each, "ab") == [7, 3]


async def test_a_unit_spans_stores_and_sees_its_own_events(site, log, accounts):
    others = Repository(EventStore(log, "other", Deposited), initial=Account, evolve=evolve)

    async def work(unit):
        await unit.execute(accounts, "a", deposit(5))
        await unit.execute(others, "a", deposit(1))
        result = await unit.execute(accounts, "a", withdraw(2), expect=1)
        assert (result.state, result.version, result.position) == (Account(3), 2, None)
        loaded = await unit.load(accounts, "a")
        assert (loaded.state, loaded.version) == (Account(3), 2)
        assert (await accounts.load("a")).version == 0

    await atomically(log, work)
    subjects = [record.subject async for record in log.replay()]
    assert subjects == ["account.a.Deposited", "account.a.Withdrawn", "other.a.Deposited"]
    assert (await accounts.execute("a", deposit(1))).state == Account(4)
    assert await balances(await site.accounts(), "a") == [4]


async def test_a_commands_metadata_is_laid_over_the_units(log, accounts):
    async def work(unit):
        await unit.execute(accounts, "a", deposit(1))
        await unit.execute(accounts, "a", deposit(1), metadata={"step": 2})

    await atomically(log, work, metadata={"by": "ann", "step": 0})
    metadata = [recorded.metadata for recorded in (await accounts.store.read("a")).events]
    assert metadata == [{"by": "ann", "step": 0}, {"by": "ann", "step": 2}]


@on_one_node_and_three
@pytest.mark.parametrize("exists", [True, False])
async def test_an_aggregate_that_is_only_read_is_guarded(site, log, accounts, exists):
    rival = await site.accounts()
    seen = []
    await rival.execute("read", deposit(1) if exists else deposit())

    async def work(unit):
        seen.append((await unit.load(accounts, "read")).state.balance)
        if len(seen) == 1:
            await as_rival(rival.execute("read", deposit(10)))
        await unit.execute(accounts, "written", deposit(seen[-1]))

    await atomically(log, work)
    before = 1 if exists else 0
    assert seen == [before, before + 10]
    assert await balances(rival, ["written"]) == [before + 10]


@on_one_node_and_three
@pytest.mark.parametrize("processes", [1, 2])
async def test_two_units_that_read_each_others_aggregate_never_both_act_on_the_old_state(
    site, processes
):
    repositories = [accounts_on(await site.log(url)) for url in (site.urls * 2)[:processes]]

    async def claim(accounts, own, theirs, both_have_read):
        async def work(unit):
            nonlocal both_have_read
            free = (await unit.load(accounts, theirs)).version == 0
            await unit.execute(accounts, own, deposit(1) if free else deposit())
            if both_have_read:
                await both_have_read.wait()
                both_have_read = None
            return free

        return (await atomically(accounts.store.log, work, attempts=99)).value

    for n in range(15):
        barrier = asyncio.Barrier(2)
        claimed = await asyncio.gather(
            claim(repositories[0], f"a{n}", f"b{n}", barrier),
            claim(repositories[-1], f"b{n}", f"a{n}", barrier),
        )
        assert sorted(claimed) == [False, True]
        assert await balances(repositories[0], [f"a{n}", f"b{n}"]) == claimed


@on_one_node_and_three
async def test_racing_transfers_conserve_money(site):
    processes = [accounts_on(await site.log(url)) for url in (site.urls * 2)[:2]]
    for id in range(3):
        await processes[0].execute(id, deposit(100))

    def move(n):
        accounts = processes[n % 2]
        work = transfer(accounts, n % 3, (n + 1) % 3, n % 3 + 1)
        return atomically(accounts.store.log, work, attempts=99)

    await asyncio.gather(*map(move, range(30)))
    assert await balances(await site.accounts(), range(3)) == [120, 90, 90]


@pytest.mark.usefixtures("no_turns")
async def test_a_unit_gives_up_after_its_attempts_and_names_the_aggregate(site, log, accounts):
    rival = await site.accounts()

    async def work(unit):
        await unit.execute(accounts, "a", deposit(1))
        await unit.load(accounts, "b")
        await as_rival(rival.execute("b", deposit(1)))

    with pytest.raises(Conflict, match="'b' during each of 3 attempts.*raise attempts") as caught:
        await atomically(log, work, attempts=3)
    error = caught.value
    assert (error.aggregate_id, error.filter) == ("b", "account.b.>")
    assert (error.expected, error.actual) == (2, 3)
    assert await balances(rival, "ab") == [0, 3]


async def test_a_wrong_expect_in_a_unit_is_not_retried(log, accounts):
    runs = []

    async def work(unit):
        runs.append(await unit.execute(accounts, "a", deposit(1)))
        await unit.execute(accounts, "b", deposit(1), expect=4)

    with pytest.raises(Conflict) as caught:
        await atomically(log, work)
    assert (caught.value.aggregate_id, caught.value.expected, len(runs)) == ("b", 4, 1)


async def test_a_stale_cache_changes_no_answer_and_uses_up_no_attempt(site, log, accounts):
    rival = await site.accounts()

    async def look(unit):
        return (await unit.load(accounts, "a")).state.balance

    await accounts.load("a")
    await rival.execute("a", deposit(5))
    assert (await atomically(log, transfer(accounts, "a", "b", 4), attempts=1)).value == 1
    await rival.execute("a", deposit(5))
    assert (await atomically(log, transfer(accounts, "a", "b", 1), attempts=1)).value == 5
    await rival.execute("a", deposit(5))
    done = await atomically(log, look, attempts=1)
    assert (done.value, done.position, done.duplicate) == (10, None, False)


async def test_a_unit_that_only_reads_sees_one_moment(site, log, accounts):
    rival = await site.accounts()
    runs = []
    await rival.execute("a", deposit(10))

    async def total(unit):
        runs.append((await unit.load(accounts, "a")).state.balance)
        if len(runs) == 1:
            await as_rival(atomically(rival.store.log, transfer(rival, "a", "b", 4)))
        return runs[-1] + (await unit.load(accounts, "b")).state.balance

    assert (await atomically(log, total)).value == 10


@on_one_node_and_three
async def test_a_units_key_is_kept_for_good_whatever_the_repeat_does(site):
    log = await site.log(config={"duplicate_window": 10**8})
    accounts = accounts_on(log)
    await accounts.execute("a", deposit(5))
    first = await atomically(log, transfer(accounts, "a", "b", 5), key="k")

    async def nothing(unit):
        pass

    await outlast_the_duplicate_window(site, "other.clock")
    stored = await site.count()
    for each in (accounts, await site.accounts()):
        for work in (
            transfer(each, "a", "b", 5),
            transfer(each, "a", "b", 0),
            transfer(each, "x", "y", 5),
            transfer(each, "x", "y", 0),
            nothing,
        ):
            again = await atomically(each.store.log, work, key="k")
            assert (again.duplicate, again.position) == (True, first.position)
    assert [record.sequence async for record in log.replay(after=stored)] == []
    with pytest.raises(InvalidInput, match="duplicate"):
        _ = again.value


async def test_a_refused_or_empty_unit_records_no_key(site, log, accounts):
    with pytest.raises(Overdrawn):
        await atomically(log, transfer(accounts, "a", "b", 1), key="k")
    await atomically(log, lambda unit: unit.load(accounts, "a"), key="k")
    assert await site.count() == 0
    assert not (await atomically(log, transfer(accounts, "a", "b", 0), key="k")).duplicate


@on_one_node_and_three
async def test_one_key_in_several_units_at_once_is_applied_once(site):
    processes = [accounts_on(await site.log(url)) for url in (site.urls * 3)[:3]]
    for n in range(10):
        units = [
            atomically(each.store.log, transfer(each, f"a{m % 2}", f"b{m % 2}", 0), key=f"k{n}")
            for m, each in enumerate(processes)
        ]
        results = await asyncio.gather(*units)
        assert sorted(done.duplicate for done in results) == [False, True, True]
        assert len({done.position for done in results}) == 1


async def test_a_unit_of_unknown_outcome_is_finished_by_its_key_with_no_marker(site, log, accounts):
    proxy = await site.proxy()
    hasty = accounts_on(await site.log(proxy.url, timeout=1))
    await hasty.execute("a", deposit(5))
    await hasty.load("b")
    proxy.stall(requests=False)
    with pytest.raises(OutcomeUnknown) as caught:
        await atomically(hasty.store.log, transfer(hasty, "a", "b", 5))
    proxy.resume()
    for each in (hasty, accounts):
        for work in (transfer(each, "a", "b", 5), transfer(each, "b", "a", 5)):
            assert (await atomically(each.store.log, work, key=caught.value.key)).duplicate
    assert await site.count() == 3


async def test_loads_that_fail_use_up_the_timeout_like_any_others(site):
    proxy = await site.proxy()
    hasty = accounts_on(await site.log(proxy.url, timeout=1))

    async def work(unit):
        proxy.stall()
        with pytest.raises(Unavailable):
            await unit.load(hasty, "a")
        proxy.resume()
        await unit.execute(hasty, "b", deposit(1))

    with pytest.raises(Unavailable):
        await atomically(hasty.store.log, work)
    assert await site.count() == 0


async def test_a_unit_takes_no_queue_lock(log, accounts):
    async def decide(account):
        if account.balance == 0:
            await as_rival(atomically(log, lambda unit: unit.execute(accounts, "a", deposit(5))))
        return withdraw(0)(account)

    assert (await accounts.execute("a", decide)).state == Account(5)


async def losing_once(log, accounts, retry):
    """A unit that conflicts on `a`, and awaits `retry` in its second run."""
    runs = 0

    async def work(unit):
        nonlocal runs
        await unit.execute(accounts, "a", deposit(0))
        runs += 1
        if runs == 1:
            await as_rival(accounts.execute("a", deposit(0)))
        else:
            await retry()

    return await atomically(log, work)


async def test_a_retry_that_is_stuck_in_its_work_does_not_stop_another(site):
    log = await site.log(timeout=4)
    accounts = accounts_on(log)
    stuck = asyncio.Event()

    async def for_ever():
        stuck.set()
        await asyncio.Event().wait()

    first = asyncio.create_task(losing_once(log, accounts, for_ever))
    await stuck.wait()
    assert (await losing_once(log, accounts, lambda: asyncio.sleep(0))).position
    first.cancel()
    await asyncio.wait([first])


async def test_retries_that_run_out_of_time_in_the_queue_give_up_and_do_not_stampede(site):
    log = await site.log(timeout=2)
    accounts = accounts_on(log)
    runs = []
    await accounts.execute("a", deposit(1))

    async def work(unit):
        runs.append(await unit.execute(accounts, "a", deposit(1)))
        await asyncio.sleep(0.05)

    calls = (atomically(log, work) for _ in range(60))
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    refused = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    assert {type(error) for error in refused} == {Unavailable} and len(runs) <= 2 * 60
    assert (await accounts.execute("a", deposit(1))).version == 62 - len(refused)


async def test_a_unit_may_work_on_several_aggregates_at_once(log, accounts):
    async def work(unit):
        await asyncio.gather(*(unit.execute(accounts, n % 5, deposit(1)) for n in range(10)))

    await atomically(log, work)
    assert await balances(accounts, range(5)) == [2] * 5


async def test_overlapping_commands_on_one_aggregate_in_a_unit_are_refused(site, log, accounts):
    async def work(unit):
        async def outer(account):
            await unit.execute(accounts, "a", deposit(1))
            return deposit(1)(account)

        await unit.execute(accounts, "a", outer)

    with pytest.raises(InvalidInput, match="at once"):
        await atomically(log, work)
    assert await site.count() == 0


async def test_a_unit_is_useless_once_it_has_ended(log, accounts):
    async def leak(unit):
        return unit

    unit = (await atomically(log, leak)).value
    with pytest.raises(InvalidInput, match="has ended"):
        await unit.execute(accounts, "a", deposit(1))


async def test_a_unit_refuses_a_repository_that_it_cannot_guard_soundly(site, log, accounts):
    twin = Repository(accounts.store, initial=Account, evolve=evolve)

    async def through_both(unit):
        await unit.load(accounts, "a")
        await unit.load(twin, "a")

    with pytest.raises(InvalidInput, match="one repository"):
        await atomically(log, through_both)
    with pytest.raises(InvalidInput, match="on the Log"):
        await atomically(log, transfer(await site.accounts(), "a", "b", 0))


async def test_without_the_markers_subject_only_units_that_need_a_marker_are_refused(site):
    config = {"subjects": ["account.>"], "allow_atomic": True, "allow_direct": True}
    await site.api("STREAM.CREATE", {"name": site.stream, **config})
    log = await site.log(subjects=None)
    accounts = accounts_on(log)

    async def surplus_guard(unit):
        await unit.load(accounts, "a")
        await unit.execute(accounts, "b", deposit(1))

    await atomically(log, transfer(accounts, "a", "b", 0))
    with pytest.raises(Unsupported, match="_natsoc"):
        await atomically(log, surplus_guard)
    with pytest.raises(Unsupported, match="_natsoc"):
        await atomically(log, transfer(accounts, "a", "b", 0), key="k")
    assert await site.count() == 2


async def test_a_unit_whose_log_is_connected_anew_is_unavailable(site, store):
    log = Log(site.stream)
    accounts = accounts_on(log)

    async with AsyncExitStack() as connection:

        async def work(unit):
            await connection.aclose()
            await connection.enter_async_context(log.connect(site.nc))
            await unit.execute(accounts, "a", deposit(1))

        await connection.enter_async_context(log.connect(site.nc))
        with pytest.raises(Unavailable, match="closed"):
            await atomically(log, work)
    assert (await store.read("a")).version == 0


async def test_a_repository_on_another_log_is_bad_input_even_if_that_is_not_connected(log):
    elsewhere = accounts_on(Log("ELSEWHERE"))
    with pytest.raises(InvalidInput, match="Log given to atomically"):
        await atomically(log, lambda unit: unit.load(elsewhere, "a"))


async def test_an_exception_that_is_false_refuses_like_any_other(site, log, accounts):
    class Problems(Exception):
        def __len__(self):
            return 0

    def refuse(_):
        raise Problems

    async def work(unit):
        await unit.execute(accounts, "a", deposit(1))
        raise Problems

    with pytest.raises(Problems):
        await atomically(log, work)
    with pytest.raises(Problems):
        await accounts.execute("a", refuse)
    assert await site.count() == 0
