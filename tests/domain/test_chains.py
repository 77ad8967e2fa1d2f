"""Commands on one aggregate decide on the commits that are still on their way."""

import asyncio
from collections import Counter
from time import monotonic
from unittest.mock import patch

import pytest

from natsoc import (
    ANY,
    Conflict,
    Guard,
    InvalidInput,
    OutcomeUnknown,
    Rejected,
    Repository,
    Snapshots,
    Unavailable,
    atomically,
)
from natsoc._log.write import tickets
from natsoc._time import Deadline
from tests.domain.support import (
    Account,
    Counting,
    Overdrawn,
    accounts_on,
    amounts,
    deposit,
    deposits,
    evolve,
    measure,
    on_one_node_and_three,
    on_three_nodes,
    store_on,
    versions,
    withdraw,
)
from tests.support import as_rival, cancel, soon, until

COMMIT = "Nats-Batch-Commit"


@pytest.fixture
async def hot(site, proxy):
    """A repository behind the proxy, with one attempt, that has cached `a` at a balance of 1."""
    return await warmed(await site.log(proxy.url), attempts=1)


async def warmed(log, **options):
    accounts = accounts_on(log, **options)
    await accounts.execute("a", deposit(1))
    return accounts


async def turns(count=200):
    """Enough turns of the loop for any call that waits for no server to get on."""
    for _ in range(count):
        await asyncio.sleep(0)


async def held(proxy, *calls):
    """Start the calls while nothing reaches the server. The first goes alone, the rest together."""
    proxy.stall(replies=False)
    tasks = [asyncio.ensure_future(call) for call in calls]
    await turns()
    assert not any(task.done() for task in tasks)
    return tasks


async def released(proxy, tasks):
    proxy.resume()
    return await soon(asyncio.gather(*tasks, return_exceptions=True))


def counted(decide):
    def counting(account):
        counting.seen.append(account.balance)
        return decide(account)

    counting.seen = []
    return counting


def in_unit(accounts, id, decide, **options):
    return atomically(accounts.store.log, lambda u: u.execute(accounts, id, decide), **options)


async def batch_ids(accounts):
    records = accounts.store.log.replay("account.>")
    return [r.stored_headers.get("Nats-Batch-Id", r.sequence) async for r in records]


async def stored(site, id="a"):
    history = await (await site.store()).read(id)
    assert versions(history) == list(range(1, history.version + 1))
    return amounts(history)


@on_one_node_and_three
async def test_commands_that_gather_go_as_one_batch_and_each_keeps_its_own(site, proxy, hot):
    calls = (hot.execute("a", deposit(n, n), key=f"{n}", metadata={"n": n}) for n in range(30))
    results = await released(proxy, await held(proxy, *calls))

    assert len(set(await batch_ids(hot))) <= 3
    events = (await (await site.store()).read("a", after=1)).events
    for n, (result, last) in enumerate(zip(results, events[1::2], strict=True)):
        assert (result.version, result.position) == (last.version, last.position)
        assert (result.state, result.events) == (Account(1 + n * (n + 1)), deposits(n, n))
        assert (last.metadata, last.event_id[-2:]) == ({"n": n}, "-2")
    again = await (await site.accounts()).execute("a", deposit(0), key="17")
    assert (again.duplicate, again.position) == (True, results[17].position)


@on_one_node_and_three
@pytest.mark.parametrize("layout", ["{store}.{id}.{type}", "{store}.{id}", "{store}.{type}.{id}"])
async def test_every_kind_of_call_chains_in_the_order_of_the_calls(site, proxy, layout):
    store = store_on(await site.log(proxy.url), layout=layout)
    accounts = Repository(store, initial=Account, evolve=evolve, attempts=1)
    counts = Repository(store, initial=int, evolve=lambda count, _: count + 1, attempts=1)
    await accounts.execute("a", deposit(0))
    await counts.load("a")
    kinds = [
        lambda n: accounts.execute("a", lambda a: deposits(n + a.balance - sum(range(n)))),
        lambda n: store.append("a", deposits(n), expect=ANY),
        lambda n: counts.execute("a", deposits),
        lambda n: store.append("a", deposits(n), expect=n),
        lambda n: in_unit(accounts, "a", deposit(n), attempts=1),
    ]
    results = await released(
        proxy, await held(proxy, *(kinds[(n - 1) % 5](n) for n in range(1, 21)))
    )
    assert [result.position.sequence for result in results] == list(range(2, 22))
    assert amounts(await store_on(await site.log(), layout=layout).read("a")) == list(range(21))
    assert len(set(await batch_ids(accounts))) <= 3


@pytest.mark.parametrize("cache", [0, 10])
async def test_a_burst_on_a_cold_aggregate_keeps_its_order(site, cache):
    await (await site.accounts()).execute("a", deposit(0))
    accounts = await site.accounts(attempts=1, cache=cache)
    kinds = [
        lambda n: accounts.store.append("a", deposits(n), expect=ANY),
        lambda n: accounts.execute("a", deposit(n)),
        lambda n: in_unit(accounts, "a", deposit(n), attempts=1),
    ]
    await asyncio.gather(*(kinds[n % 3](n) for n in range(1, 60)))
    assert await stored(site) == list(range(60))


@on_one_node_and_three
async def test_no_answer_rests_on_a_state_that_is_never_stored(site, proxy, hot):
    """On the pending balance of 0 the last four would refuse, do nothing, conflict and repeat."""
    await (await site.accounts()).execute("a", withdraw(1))
    await (await site.accounts()).execute("a", deposit(10))
    empty = counted(lambda account: withdraw(1)(account) if account.balance == 1 else [])
    tasks = await held(
        proxy,
        hot.execute("a", empty, key="k"),
        hot.execute("a", withdraw(2)),
        hot.execute("a", lambda account: deposits(3) if account.balance else []),
        hot.store.append("a", deposits(4), expect=5),
        hot.execute("a", deposit(5), key="k"),
    )
    first, *others = await released(proxy, tasks)
    assert (first.events, empty.seen) == ([], [1, 10])
    assert [(result.version, result.duplicate) for result in others] == [
        (n, False) for n in (4, 5, 6, 7)
    ]
    assert await stored(site) == [1, 1, 10, 2, 3, 4, 5]


async def test_a_load_shows_nothing_that_is_pending(site, proxy, hot):
    lost = proxy.drop_request("account.a.Deposited", count=10**6)
    tasks = [asyncio.create_task(hot.execute("a", deposit(1))) for _ in range(5)]
    await turns()
    assert (await hot.load("a")).state == Account(1)
    lost.cancel()
    await asyncio.gather(*tasks)
    assert (await hot.load("a")).state == Account(6)


@on_one_node_and_three
async def test_a_chains_later_commits_do_not_make_a_refusal_stale(proxy, hot):
    refuse = counted(withdraw(99))
    idle = counted(deposit())
    decisions = [deposit(1), refuse, deposit(1), idle, deposit(1), refuse]
    tasks = await held(proxy, *(hot.execute("a", decide) for decide in decisions))
    _, early, second, nothing, _, late = await released(proxy, tasks)
    assert isinstance(early, Overdrawn) and isinstance(late, Overdrawn)
    assert (refuse.seen, idle.seen) == ([2, 4], [3])
    assert (nothing.state, nothing.version, nothing.position) == (Account(3), 3, second.position)


@on_one_node_and_three
async def test_a_guard_that_was_sent_before_a_call_began_does_not_make_it_fresh(site, proxy, hot):
    rival = await site.accounts()
    proxy.stall(requests=False)
    first = asyncio.create_task(hot.execute("a", deposit(1)))

    async def is_stored():
        return (await rival.load("a")).version == 2

    await until(is_stored)
    await rival.execute("a", deposit(100))
    second = asyncio.create_task(hot.execute("a", withdraw(50)))
    await turns()
    assert (await released(proxy, [first, second]))[1].state == Account(52)


async def test_many_refusals_share_one_look_at_the_head(proxy, hot):
    calls = [hot.execute("a", withdraw(99)) for _ in range(50)]
    traffic = await measure(proxy, asyncio.gather(*calls, return_exceptions=True))
    assert {type(error) for error in traffic.result} == {Overdrawn}
    assert len(traffic.requests) == 1


@on_one_node_and_three
async def test_a_key_repeated_within_a_chain_is_a_duplicate_of_its_first_use(site, proxy, hot):
    never = counted(deposit(9))
    await hot.store.append("a", [], expect=ANY, key="k")  # The store now knows the keys of `a`.
    tasks = await held(
        proxy,
        hot.execute("a", deposit(2)),
        hot.store.append("a", deposits(3), expect=ANY, key="k"),
        in_unit(hot, "a", deposit(4), key="u"),
        hot.execute("a", never, key="k"),
        hot.store.append("a", deposits(9), expect=ANY, key="k"),
        in_unit(hot, "a", deposit(9), key="u"),
        in_unit(hot, "b", deposit(9), key="u"),
        hot.execute("a", deposit(5)),
    )
    _, first, unit, *repeats, _ = await released(proxy, tasks)
    assert [r.position for r in repeats] == [first.position] * 2 + [unit.position] * 2
    assert all(repeat.duplicate for repeat in repeats)
    assert (repeats[0].events, repeats[0].version, never.seen) == (deposits(3), 3, [])
    assert (await stored(site), await stored(site, "b")) == ([1, 2, 3, 4, 5], [])


@on_one_node_and_three
async def test_one_callers_exception_cancellation_or_known_key_fails_no_other(site, proxy, hot):
    known = await hot.store.append("a", deposits(0), expect=ANY, key="known")
    await hot.load("a")
    calls = [hot.execute("a", deposit(n)) for n in range(2, 10)]
    calls[2:2] = [hot.execute("a", lambda _: 1 / 0)]
    tasks = await held(proxy, *calls)
    await cancel(tasks.pop(4))
    await turns()
    repeat = hot.store.append("a", deposits(99), expect=ANY, key="known")
    tasks += await held(proxy, repeat, hot.execute("a", deposit(10)))
    results = await released(proxy, tasks)
    assert isinstance(results.pop(2), ZeroDivisionError)
    assert results.pop(-2).position == known.position
    assert [result.version for result in results] == list(range(3, 11))
    assert await stored(site) == [1, 0, 2, 3, 4, 6, 7, 8, 9, 10]


@on_one_node_and_three
async def test_a_key_that_only_the_server_knows_fails_no_other(site, proxy):
    store = store_on(await site.log(proxy.url))
    known = await store.append("a", deposits(0), expect=0, key="known")
    await store.log.guard(store.filter("a"))
    keys = [None, "1", "2", "known", None, "5"]
    calls = (store.append("a", deposits(n), expect=ANY, key=key) for n, key in enumerate(keys, 1))
    results = await asyncio.gather(*calls)
    assert (results[3].duplicate, results[3].position) == (True, known.position)
    assert await stored(site) == [0, 1, 2, 3, 5, 6]


@on_one_node_and_three
async def test_after_a_rivals_write_the_chain_decides_again_in_order(site, proxy, hot):
    tasks = await held(proxy, *(hot.execute("a", deposit(n)) for n in range(2, 12)))
    await (await site.accounts()).execute("a", deposit(100))
    results = await released(proxy, tasks)
    assert results[-1].state == Account(166)
    assert await stored(site) == [1, 100, *range(2, 12)]


@on_one_node_and_three
@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("lose", ["request", "reply", "reply, and a rival", "request, and a rival"])
async def test_a_chain_that_is_not_answered_is_settled_as_one(site, proxy, hot, lose, key):
    decide = counted(deposit(2))
    rival = await site.accounts()
    tasks = await held(proxy, *(hot.execute("a", decide, key=key and f"{n}") for n in range(10)))
    is_stored = lose.startswith("reply")
    lost = proxy.drop_reply('"batch":') if is_stored else proxy.drop_request(COMMIT)
    proxy.resume()
    await soon(lost)
    proxy.refuse()
    await cancel(tasks.pop(5))
    if "rival" in lose:
        await rival.execute("a", deposit(100))
    results = await released(proxy, tasks)

    assert not any(result.duplicate for result in results)
    events = (await rival.store.read("a")).events
    assert all(events[result.version - 1].position == result.position for result in results)
    decided_again = lose == "request, and a rival"
    assert (len(decide.seen) > 10) == decided_again
    assert Counter(await stored(site))[2] == (9 if decided_again else 10)


@on_one_node_and_three
@pytest.mark.parametrize("kind", ["refusing", "repeating", "unit", "append"])
async def test_a_generated_key_finds_its_commit_in_a_batch_that_outlives_the_call(
    site, proxy, hot, kind
):
    def call(key=None):
        if kind == "append":
            return hot.store.append("a", deposits(5), expect=2, key=key)
        if kind == "unit":
            return in_unit(hot, "a", withdraw(3), key=key)
        return hot.execute("a", withdraw(3) if kind == "refusing" else deposit(5), key=key)

    (first,) = await held(proxy, hot.execute("a", deposit(2)))
    with patch.object(hot.store.log._connected(), "deadline", lambda: Deadline.after(2)):
        (hasty,) = await held(proxy, call())
    (patient,) = await held(proxy, hot.execute("a", deposit(1)))
    lost = proxy.drop_reply('"batch":')
    proxy.resume()
    await soon(lost)
    proxy.stall()
    with pytest.raises(OutcomeUnknown) as unknown:
        await hasty

    repeat = await held(proxy, call(unknown.value.key))
    *_, again = await released(proxy, [first, patient, *repeat])
    assert again.duplicate and again.position.sequence == 3
    assert len(await stored(site)) == 4


async def test_a_chain_that_cannot_be_settled_is_unknown_as_far_as_it_was_sent(site, proxy):
    hasty = await warmed(await site.log(proxy.url, timeout=2))
    first, *sent = await held(proxy, *(hasty.execute("a", deposit(n)) for n in range(2, 7)))
    lost = proxy.drop_reply('"batch":')
    proxy.resume()
    await soon(lost)
    proxy.stall()
    unsent = [hasty.execute("a", deposit(99)), hasty.execute("a", withdraw(99))]
    errors = await asyncio.gather(*sent, *unsent, return_exceptions=True)
    assert [type(error) for error in errors] == [OutcomeUnknown] * 4 + [Unavailable] * 2
    proxy.resume()
    other = await site.accounts()
    repeats = [await other.execute("a", deposit(99), key=error.key) for error in errors[:4]]
    assert [repeat.events for repeat in repeats] == [deposits(n) for n in range(3, 7)]
    assert ((await first).version, await stored(site)) == (2, [1, 2, 3, 4, 5, 6])


@on_three_nodes
async def test_no_rival_meets_a_state_in_the_middle_of_a_chain(site):
    """A refusal names the sequence that the leader compared its guard with."""
    log = await site.log()
    accounts = await site.accounts()
    met = set()
    await accounts.execute("a", deposit(1))

    async def probe(calls):
        while not calls.done():
            with pytest.raises(Conflict) as caught:
                await log.publish("account.a.Deposited", b"{}", expect=Guard("account.a.>", 0))
            met.add(caught.value.actual)

    for _ in range(5):
        calls = asyncio.gather(*(accounts.execute("a", deposit(1)) for _ in range(400)))
        await asyncio.gather(calls, *(probe(calls) for _ in range(4)))
    records = [record async for record in log.replay()]
    inside = {
        record.sequence
        for record in records
        if "Nats-Batch-Id" in record.stored_headers and COMMIT not in record.stored_headers
    }
    assert len(inside) > 1000 and met and not met & inside


@on_one_node_and_three
@pytest.mark.parametrize("product", ["first", "last"])
async def test_units_on_one_product_chain_and_never_oversell(site, product):
    accounts = await site.accounts()
    await accounts.execute("stock", deposit(60))

    def place(n):
        async def work(unit):
            steps = [(f"order{n}", deposit(1)), ("stock", withdraw(1))]
            if product == "first":
                steps.reverse()
            for id, decide in steps:
                await unit.execute(accounts, id, decide)

        return atomically(accounts.store.log, work, key=f"{n}", attempts=1)

    results = await asyncio.gather(*map(place, range(80)), return_exceptions=True)
    assert Counter(type(each).__name__ for each in results) == {"Committed": 60, "Overdrawn": 20}
    assert len(set(await batch_ids(accounts))) < 50
    assert (await (await site.accounts()).load("stock")).state == Account(0)
    assert len([id async for id in accounts.store.ids()]) == 61


@on_one_node_and_three
async def test_units_that_cross_neither_deadlock_nor_see_two_moments(site):
    accounts = accounts_on(await site.log(timeout=1000))
    for id in "abc":
        await accounts.execute(id, deposit(10))

    def call(n):
        async def work(unit):
            total = 0
            for id, cents in zip(("abc", "cba", "bca")[n % 3], (1, -1, 0), strict=True):
                done = await unit.execute(accounts, id, deposit(cents) if n % 4 else deposit())
                total += done.state.balance
                await asyncio.sleep(0)
            return total

        return atomically(accounts.store.log, work, attempts=1)

    assert {done.value for done in await soon(asyncio.gather(*map(call, range(60))))} == {30}


async def test_a_slow_unit_holds_up_nobody_until_it_has_been_overtaken(site, monkeypatch):
    monkeypatch.setattr(tickets, "LAPSE_SECONDS", 200)
    accounts = await warmed(await site.log(timeout=1000), attempts=1)
    runs = asyncio.Queue()
    proceed = asyncio.Queue()

    async def work(unit):
        await unit.execute(accounts, "a", deposit(100))
        runs.put_nowait(None)
        await proceed.get()

    slow = asyncio.create_task(atomically(accounts.store.log, work, attempts=1))
    await runs.get()
    await soon(accounts.execute("a", deposit(2)))
    proceed.put_nowait(None)
    await runs.get()
    later = asyncio.create_task(accounts.execute("a", deposit(3)))
    await accounts.load("a")
    proceed.put_nowait(None)
    await soon(asyncio.gather(slow, later))
    assert await stored(site) == [1, 2, 100, 3]


async def test_a_unit_that_its_own_process_always_overtakes_ends_at_the_timeout(site):
    accounts = await warmed(await site.log(timeout=2))

    async def work(unit):
        await unit.execute(accounts, "a", deposit(100))
        await as_rival(accounts.execute("a", deposit(1)))

    with pytest.raises(Unavailable):
        await soon(atomically(accounts.store.log, work))
    assert set(await stored(site)) == {1}


@pytest.mark.parametrize("kind", ["execute", "atomically"])
async def test_a_chained_history_loads_in_as_few_round_trips_as_any(site, proxy, accounts, kind):
    def call(n):
        if kind == "execute":
            return accounts.execute("a", deposit(n))
        return in_unit(accounts, "a", deposit(n), key=f"{n}")  # Markers lie between the events.

    for start in range(0, 1000, 250):
        await asyncio.gather(*map(call, range(start, start + 250)))
    last = (await site.message(await site.count()))[2]
    assert ("Natsoc-Links" in last, "Natsoc-Steps" in last) == (
        kind == "execute",
        kind != "execute",
    )
    traffic = await measure(proxy, accounts_on(await site.log(proxy.url)).load("a"))
    assert traffic.result.state == Account(sum(range(1000)))
    assert traffic.round_trips <= 4 and len(traffic.requests) <= 1001


async def test_a_chain_saves_snapshots_of_stored_states(site):
    snapshots = Snapshots(Account, every=50)
    writer = await site.accounts(snapshots=snapshots, evolve=Counting())
    await asyncio.gather(*(writer.execute("a", deposit(1), key=f"{n}") for n in range(200)))
    counting = Counting()
    reader = await site.accounts(snapshots=snapshots, evolve=counting)
    assert (await reader.load("a")).state == Account(200) and counting.calls < 200
    assert (await reader.execute("a", deposit(1), key="7")).version == 8


async def test_closing_the_log_ends_a_chain_and_leaves_nothing(site, proxy):
    log = type(await site.log())(site.stream, timeout=1000)
    async with log.connect(proxy.url):
        accounts = await warmed(log)
        session = log._session
        lost = proxy.drop_request("account.a", count=10**6)
        tasks = [asyncio.create_task(accounts.execute("a", deposit(1))) for _ in range(4)]
        await turns()
    errors = await soon(asyncio.gather(*tasks, return_exceptions=True))
    assert [type(error) for error in errors] == [OutcomeUnknown] + [Unavailable] * 3
    assert not lost.done() and not session.admission.under_way
    assert not any(lane.is_busy for lane in session.lanes.values())


async def test_without_copies_a_state_is_neither_copied_nor_inspected(site, store):
    class Untouchable(dict):
        def __deepcopy__(self, _):
            raise AssertionError("copied")

    def added(state, event):
        return Untouchable(state, **{str(len(state)): event.cents})

    shared = Repository(store, initial=Untouchable, evolve=added, copy=False)
    results = await asyncio.gather(*(shared.execute("a", deposit(n)) for n in range(3)))
    assert [len(result.state) for result in results] == [1, 2, 3]
    assert (await shared.load("a")).state is results[-1].state
    with pytest.raises(InvalidInput, match="deepcopy"):
        await Repository(store, initial=Untouchable, evolve=added).load("a")
    with pytest.raises(InvalidInput, match="True or False"):
        Repository(store, initial=Untouchable, evolve=added, copy="no")


async def test_a_new_aggregates_first_key_is_kept_while_a_slow_command_rests_on_it(site, proxy):
    accounts = accounts_on(await site.log(proxy.url))
    await accounts.load("a")

    async def slow(account):
        await first
        return deposits(2)

    (first,) = await held(proxy, accounts.execute("a", deposit(1), key="k"))
    await released(proxy, await held(proxy, accounts.execute("a", slow)))
    assert (await accounts.execute("a", withdraw(99), key="k")).duplicate


async def test_a_rerun_gets_to_load_an_aggregate_that_others_keep_busy(site):
    accounts = await warmed(await site.log())
    runs = []

    async def append_until_done():
        while not unit.done():
            await accounts.store.append("b", deposits(1), expect=ANY)

    async def work(unit):
        runs.append(await unit.execute(accounts, "a", deposit(1)))
        if len(runs) == 1:
            await asyncio.gather(
                *(as_rival(accounts.store.append(id, deposits(1), expect=ANY)) for id in "ab")
            )
        else:
            await unit.load(accounts, "b")

    unit = asyncio.create_task(atomically(accounts.store.log, work))
    await asyncio.gather(unit, *(append_until_done() for _ in range(300)))
    assert await stored(site) == [1, 1, 1]


async def test_a_full_stream_does_not_make_a_burst_decide_again_and_again(site):
    accounts = await warmed(await site.log(config={"max_msgs": 1}))
    decide = counted(deposit(1))
    calls = (accounts.execute("a", decide) for _ in range(300))
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(error) for error in errors} == {Rejected} and len(decide.seen) < 1500


async def test_a_slow_unit_that_a_rival_overtook_holds_up_nobody(site):
    accounts = await warmed(await site.log(timeout=1000))
    runs = asyncio.Queue()
    await (await site.accounts()).execute("a", deposit(2))

    async def work(unit):
        if (await unit.execute(accounts, "a", deposit(100))).version == 3:
            runs.put_nowait(None)
            await asyncio.Event().wait()

    slow = asyncio.create_task(atomically(accounts.store.log, work))
    await runs.get()
    assert (await soon(accounts.execute("a", deposit(3)))).version == 3
    await cancel(slow)


async def test_a_rerun_that_outlasts_its_turn_costs_neither_an_attempt_nor_time(site):
    accounts = await warmed(await site.log(timeout=2))
    runs = []

    async def work(unit):
        runs.append(await unit.execute(accounts, "a", deposit(100)))
        if len(runs) < 8:  # Each rerun waits here for a fifth of the timeout.
            await as_rival(accounts.execute("a", deposit(1)))

    await atomically(accounts.store.log, work, attempts=1)
    assert await stored(site) == [1] * 8 + [100]


async def test_a_stale_cache_with_no_time_for_another_attempt_is_no_conflict(site, monkeypatch):
    """Under overload a cache goes stale with no rival, after a write of unknown outcome."""
    accounts = await warmed(await site.log())
    await accounts_on(await site.log()).execute("a", deposit(2))
    with monkeypatch.context() as patch:
        # A margin of half the timeout leaves time for one attempt.
        patch.setattr(Deadline, "after", lambda s: Deadline(monotonic() + s, s, s / 2))
        with pytest.raises(Unavailable, match="nothing was stored"):
            await accounts.execute("a", deposit(4))
    assert (await accounts.load("a")).version == 2


async def test_a_unit_that_loads_behind_pending_commits_gets_no_position_for_them(proxy, hot):
    loads = []

    async def look(unit):
        loads.append(await unit.load(hot, "a"))

    calls = [hot.execute("a", deposit(1)), hot.execute("a", deposit(1))]
    _, last, _ = await released(proxy, await held(proxy, *calls, atomically(hot.store.log, look)))
    await atomically(hot.store.log, look)
    assert [(each.version, each.position) for each in loads] == [(3, None), (3, last.position)]


async def test_a_key_is_known_to_a_repository_that_decided_on_its_commit(site, proxy):
    log = await site.log(proxy.url, config={"duplicate_window": 10**8})
    accounts = await warmed(log)
    keyed = accounts.store.append("a", deposits(2), expect=ANY, key="k")
    await released(proxy, await held(proxy, keyed, accounts.execute("a", deposit(3))))
    again = await accounts.execute("a", pytest.fail, key="k")
    assert (again.duplicate, again.version, again.state) == (True, 2, Account(6))


async def test_a_refusal_on_a_state_that_was_just_read_asks_nothing_more(site, proxy):
    await (await site.accounts()).execute("a", deposit(1))
    accounts = accounts_on(await site.log(proxy.url))

    async def be_refused():
        with pytest.raises(Overdrawn):
            await accounts.execute("a", withdraw(2))

    assert len((await measure(proxy, be_refused())).requests) == 1


async def test_a_read_that_a_pending_check_overlaps_still_counts(site, proxy, hot):
    store = hot.store
    rival = await site.store()
    proceed = asyncio.Event()
    for _ in range(3):  # After these, an append reads the head before it trusts its cache.
        await rival.append("a", deposits(1), expect=ANY)
        await store.append("a", deposits(1), expect=ANY)
    await hot.load("a")

    async def look(unit):
        await unit.load(hot, "a")
        await proceed.wait()

    looking = asyncio.create_task(atomically(store.log, look))
    await turns()
    version = (await rival.append("a", deposits(1), expect=ANY)).version
    (appending,) = await held(proxy, store.append("a", deposits(1), expect=version))
    proceed.set()
    await turns()
    assert (await released(proxy, [appending, looking]))[0].version == version + 1
