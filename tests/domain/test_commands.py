import asyncio

import pytest

from natsoc import (
    ANY,
    EXISTS,
    Conflict,
    InvalidInput,
    OutcomeUnknown,
    Repository,
    Unavailable,
)
from tests.domain.support import (
    Account,
    Deposited,
    Overdrawn,
    Withdrawn,
    accounts_on,
    deposit,
    deposits,
    evolve,
    on_one_node_and_three,
    versions,
    withdraw,
)
from tests.support import as_rival


def interrupted(rival, decide, times):
    """`decide`, but another process deposits 1 during each of its first runs."""

    async def slowly(account):
        slowly.seen.append(account.balance)
        if len(slowly.seen) <= times:
            await as_rival(rival.execute("a", deposit(1)))
        return decide(account)

    slowly.seen = []
    return slowly


def never(account):
    pytest.fail("decided")


@on_one_node_and_three
async def test_a_command_returns_what_it_stored(site, accounts):
    await accounts.execute("a", deposit(5))
    result = await accounts.execute("a", withdraw(2), metadata={"by": "ann"})
    assert (result.state, result.events) == (Account(3), [Withdrawn(cents=2)])
    assert (result.version, result.position.sequence, result.duplicate) == (2, 2, False)

    loaded = await (await site.accounts()).load("a")
    assert (loaded.state, loaded.version, loaded.position) == (Account(3), 2, result.position)
    assert (await accounts.store.read("a")).events[1].metadata == {"by": "ann"}


async def test_an_unknown_aggregate_has_the_initial_state(accounts):
    loaded = await accounts.load("a")
    assert (loaded.state, loaded.version, loaded.position) == (Account(), 0, None)


async def test_a_decision_is_a_list_one_event_or_any_iterable_sync_or_async(accounts):
    async def later(account):
        return deposits(1)

    def generate(account):
        yield Deposited(cents=1)

    for decide in (later, generate, lambda _: Deposited(cents=1), lambda _: (Deposited(cents=1),)):
        assert (await accounts.execute("a", decide)).events == deposits(1)
    assert (await accounts.load("a")).version == 4


async def test_no_events_means_no_write_and_no_key(site, accounts):
    first = await accounts.execute("a", deposit(5))
    for nothing in ([], None):
        result = await accounts.execute("a", lambda _, nothing=nothing: nothing, key="k")
        assert (result.events, result.state, result.version) == ([], Account(5), 1)
        assert (result.position, result.duplicate) == (first.position, False)
    assert await site.count() == 1
    assert (await accounts.execute("a", deposit(1), key="k")).version == 2


async def test_a_refusal_comes_out_as_raised_and_records_no_key(accounts):
    with pytest.raises(Overdrawn):
        await accounts.execute("a", withdraw(1), key="k")
    await accounts.execute("a", deposit(1))
    assert (await accounts.execute("a", withdraw(1), key="k")).state == Account(0)


async def test_a_load_can_stop_at_a_version_or_a_time(accounts):
    results = [await accounts.execute("a", deposit(n, n)) for n in (1, 10, 100)]
    events = (await accounts.store.read("a")).events

    loaded = await accounts.load("a", until=3)
    assert (loaded.state, loaded.version, loaded.position) == (Account(12), 3, events[2].position)
    loaded = await accounts.load("a", until=events[2].time)
    assert (loaded.state, loaded.version, loaded.position) == (Account(22), 4, results[1].position)
    loaded = await accounts.load("a", until=0)
    assert (loaded.state, loaded.version, loaded.position) == (Account(0), 0, None)
    assert (await accounts.load("a", until=99)).version == 6
    assert (await accounts.load("a")).state == Account(222)


@on_one_node_and_three
@pytest.mark.usefixtures("no_turns")
async def test_after_a_conflict_a_command_decides_again_on_the_new_state(site, accounts):
    decide = interrupted(await site.accounts(), deposit(10), times=2)
    result = await accounts.execute("a", decide)
    assert (decide.seen, result.state, result.version) == ([0, 1, 2], Account(12), 3)


@pytest.mark.parametrize("attempts", [1, 3])
@pytest.mark.usefixtures("no_turns")
async def test_a_command_gives_up_when_its_attempts_are_used_up(site, attempts):
    accounts = await site.accounts(attempts=attempts)
    decide = interrupted(await site.accounts(), deposit(10), times=99)
    with pytest.raises(Conflict) as caught:
        await accounts.execute("a", decide)
    error = caught.value
    assert f"{attempts} attempt" in str(error) and str(error).endswith("raise attempts")
    assert (error.aggregate_id, error.expected, error.actual) == ("a", attempts - 1, attempts)
    assert len(decide.seen) == attempts == (await accounts.load("a")).state.balance


@pytest.mark.usefixtures("no_turns")
async def test_a_refusal_is_decided_again_if_the_aggregate_moved_meanwhile(site, accounts):
    decide = interrupted(await site.accounts(), withdraw(2), times=2)
    assert (await accounts.execute("a", decide)).state == Account(0)


@pytest.mark.usefixtures("no_turns")
async def test_on_a_busy_aggregate_the_last_refusal_stands(site):
    accounts = await site.accounts(attempts=3)
    decide = interrupted(await site.accounts(), withdraw(100), times=99)
    with pytest.raises(Overdrawn):
        await accounts.execute("a", decide)
    assert decide.seen == [0, 1, 2]


async def test_a_command_that_expects_a_version_is_not_retried(site, accounts):
    await accounts.execute("a", deposit(5), expect=0)
    with pytest.raises(Conflict) as caught:
        await accounts.execute("a", never, expect=0)
    assert (caught.value.expected, caught.value.actual) == (0, 1)

    decide = interrupted(await site.accounts(), deposit(10), times=1)
    with pytest.raises(Conflict) as caught:
        await accounts.execute("a", decide, expect=1)
    assert (caught.value.expected, caught.value.actual, decide.seen) == (1, 2, [5])


async def test_a_command_can_expect_that_the_aggregate_exists(accounts):
    with pytest.raises(Conflict):
        await accounts.execute("a", never, expect=EXISTS)
    await accounts.execute("a", deposit(1), expect=ANY)
    assert (await accounts.execute("a", deposit(1), expect=EXISTS)).version == 2


@on_one_node_and_three
async def test_a_known_key_returns_the_first_write_and_the_present_state(site, accounts):
    await accounts.execute("a", deposit(100))
    first = await accounts.execute("a", deposit(1, 2), key="k", expect=1)
    await (await site.accounts()).execute("a", deposit(10))
    for each in (accounts, await site.accounts(), await site.accounts(cache=0)):
        again = await each.execute("a", never, key="k", expect=1)
        assert (again.events, again.version, again.position) == (deposits(1, 2), 3, first.position)
        assert (again.state, again.duplicate) == (Account(113), True)


async def test_append_and_execute_share_an_aggregates_keys(accounts):
    await accounts.store.append("a", deposits(1), expect=0, key="appended")
    await accounts.execute("a", deposit(2), key="executed")
    assert (await accounts.execute("a", never, key="appended")).events == deposits(1)
    assert (await accounts.store.append("a", deposits(2), expect=1, key="executed")).duplicate


@pytest.mark.parametrize("decide", [deposit(1), withdraw(99), deposit()])
async def test_a_key_stored_by_another_process_during_the_last_attempt_is_found(site, decide):
    accounts = await site.accounts(attempts=1)
    rival = await site.accounts()

    async def overtaken(account):
        await rival.execute("a", deposit(7), key="k")
        return decide(account)

    result = await accounts.execute("a", overtaken, key="k")
    assert (result.duplicate, result.events, await site.count()) == (True, deposits(7), 1)


@on_one_node_and_three
async def test_one_key_sent_to_several_processes_at_once_is_applied_once(site):
    processes = [accounts_on(await site.log(url)) for url in (site.urls * 3)[:3]]
    for n in range(1, 16):
        commands = [each.execute("a", deposit(1, 1), key=f"k{n}") for each in processes]
        results = await asyncio.gather(*commands)
        assert sorted(result.duplicate for result in results) == [False, True, True]
        assert {(r.version, r.state.balance) for r in results} == {(2 * n, 2 * n)}


async def test_commands_in_one_process_queue_in_order_and_never_conflict(site):
    accounts = await site.accounts(attempts=1)
    seen = []

    async def decide(account):
        seen.append(account.balance)
        await asyncio.sleep(0)
        return deposits(1)

    results = await asyncio.gather(*(accounts.execute("a", decide) for _ in range(100)))
    assert seen == [result.version - 1 for result in results] == list(range(100))


async def test_two_repositories_on_one_store_share_its_queue(site):
    first = await site.accounts(attempts=1)
    second = Repository(first.store, initial=int, evolve=lambda count, _: count + 1, attempts=1)
    commands = [each.execute("a", lambda _: deposits(1)) for each in [first, second] * 20]
    assert [result.version for result in await asyncio.gather(*commands)] == list(range(1, 41))


async def test_a_slow_command_holds_up_only_its_own_aggregate_and_not_for_ever(site):
    accounts = accounts_on(await site.log(timeout=1))
    deciding = asyncio.Event()
    release = asyncio.Event()

    async def slow(account):
        deciding.set()
        await release.wait()
        return deposits(1)

    first = asyncio.create_task(accounts.execute("a", slow))
    await deciding.wait()
    await accounts.execute("b", deposit(1))
    for _ in range(2):  # Together they outlast the timeout, which `slow` does not use up.
        with pytest.raises(Unavailable, match="queued"):
            await accounts.execute("a", never)
    release.set()
    assert (await first).version == 1


async def test_cancelled_commands_store_nothing_and_leave_the_queue_moving(accounts):
    deciding = asyncio.Event()

    async def stuck(account):
        deciding.set()
        await asyncio.Event().wait()

    first, second, third, last = (
        asyncio.create_task(accounts.execute("a", decide))
        for decide in (stuck, never, never, deposit(1))
    )
    await deciding.wait()
    second.cancel()
    first.cancel()
    await asyncio.sleep(0)
    third.cancel()  # It has been given its turn, and has not yet woken.
    assert (await last).version == 1
    assert first.cancelled() and second.cancelled() and third.cancelled()


@on_one_node_and_three
async def test_racing_processes_never_overdraw(site):
    processes = [accounts_on(await site.log(url), attempts=99) for url in (site.urls * 3)[:3]]
    await processes[0].execute("a", deposit(40))
    commands = [processes[n % 3].execute("a", withdraw(1)) for n in range(60)]
    outcomes = await asyncio.gather(*commands, return_exceptions=True)
    assert sorted(type(o).__name__ for o in outcomes) == ["Executed"] * 40 + ["Overdrawn"] * 20
    assert versions(await processes[0].store.read("a")) == list(range(1, 42))


@on_one_node_and_three
async def test_commands_that_share_batches_each_get_their_own_outcome(site, accounts):
    for n in range(1, 4):
        results = await asyncio.gather(*(accounts.execute(id, deposit(id, n)) for id in range(30)))
    cold = await site.accounts()
    for id, result in enumerate(results):
        loaded = await cold.load(id)
        assert (loaded.state, loaded.position) == (Account(3 * id + 6), result.position)


@on_one_node_and_three
async def test_a_command_whose_ack_is_lost_is_decided_and_stored_once(site):
    proxy = await site.proxy()
    accounts = accounts_on(await site.log(proxy.url))
    lost = proxy.drop_reply(f'{{"stream":"{site.stream}","seq":', cut=True)
    decide = interrupted(None, deposit(1, 2), times=0)
    result = await accounts.execute("a", decide, key="k")
    assert lost.done() and (decide.seen, result.duplicate, result.version) == ([0], False, 2)
    assert (await accounts.execute("a", deposit(4))).state == Account(7)


async def test_a_command_of_unknown_outcome_is_finished_by_its_key(site, accounts):
    proxy = await site.proxy()
    hasty = accounts_on(await site.log(proxy.url, timeout=1))
    await hasty.execute("a", deposit(5))
    proxy.stall(requests=False)
    with pytest.raises(OutcomeUnknown) as caught:
        await hasty.execute("a", withdraw(5))
    proxy.resume()
    for each in (hasty, accounts):
        again = await each.execute("a", withdraw(5), key=caught.value.key)
        assert (again.duplicate, again.state) == (True, Account(0))


async def test_an_event_that_evolve_raises_on_is_not_stored(site, store):
    def fragile(account, event):
        return Account(account.balance + 100 // event.cents)

    accounts = Repository(store, initial=Account, evolve=fragile)
    with pytest.raises(InvalidInput, match="Deposited was not stored") as caught:
        await accounts.execute("a", deposit(1, 0))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert (await site.count(), (await accounts.load("a")).state) == (0, Account(0))


async def test_an_error_of_evolve_on_a_stored_event_says_which_event(store):
    await store.append("a", deposits(1, 0), expect=0)
    accounts = Repository(store, initial=Account, evolve=lambda _, event: 1 / event.cents)
    with pytest.raises(ZeroDivisionError, match="sequence 2 on account.a.Deposited"):
        await accounts.load("a")


async def test_two_repositories_can_fold_one_store_differently(store):
    accounts = Repository(store, initial=Account, evolve=evolve)
    counts = Repository(store, initial=int, evolve=lambda count, _: count + 1)
    await accounts.execute("a", deposit(5, 5))
    assert (await counts.execute("a", deposit(5))).state == 3
    assert (await accounts.load("a")).state == Account(15)
