"""Processes take turns on a contested aggregate, and nothing depends on their doing so."""

import asyncio
import logging
from itertools import count

import pytest

from natsoc import Conflict, Unavailable, atomically
from natsoc._log.write import tickets
from tests.domain.support import (
    Account,
    Overdrawn,
    accounts_on,
    amounts,
    deposit,
    deposits,
    measure,
    on_one_node_and_three,
)
from tests.support import as_rival, cancel, soon, until, warnings_in

FILTER = "account.a.>"
STRANGER = "f" * 16
ANNOUNCEMENT = ".turns"


@pytest.fixture
def lasting_tickets(monkeypatch):
    """So that only an announcement ends a turn, however slow the machine is."""
    monkeypatch.setattr(tickets, "LAPSE_SECONDS", 200)


async def announce(site, text):
    await site.nc.publish(f"_natsoc-live.{site.stream}.turns", text.encode())


def rivals_of(accounts):
    return accounts.store.log._connected().turns._tickets.rivals


async def hears(site, accounts, sequence=0, filter=FILTER):
    """A stranger announces a ticket, until the log has heard of it."""

    async def has_heard():
        await announce(site, f"{STRANGER} {sequence} {filter}")
        return filter in rivals_of(accounts)

    await until(has_heard)


async def warmed(site, url=None, **options):
    """A repository that has `a` cached, and whose log is known to hear announcements."""
    accounts = accounts_on(await site.log(url, **{"timeout": 1000} | options))
    await accounts.execute("a", deposit())
    await hears(site, accounts, filter="account.unused.>")
    return accounts


async def waits(accounts, decide=None):
    """Start a command, and return it once it has yielded to another process."""
    task = asyncio.create_task(accounts.execute("a", decide or deposit(1)))
    own = accounts.store.log._connected().turns._tickets._own
    await until(lambda: FILTER in own and own[FILTER].announced)
    assert not task.done()
    return task


@on_one_node_and_three
async def test_processes_go_in_the_order_in_which_they_came_and_each_sends_all_it_has(
    site, lasting_tickets
):
    processes = [await warmed(site, url) for url in (site.urls * 3)[:3]]
    calls = []
    for accounts in processes:
        await hears(site, accounts)
    for n, accounts in enumerate(processes, 1):
        calls.append(await waits(accounts, deposit(n, n)))
        calls += [asyncio.create_task(accounts.execute("a", deposit(n, n))) for _ in range(4)]
        await until(lambda n=n: all(len(rivals_of(later)[FILTER]) > n for later in processes[n:]))
    await announce(site, f"{STRANGER} - {FILTER}")
    await soon(asyncio.gather(*calls))

    assert amounts(await processes[0].store.read("a")) == [1] * 10 + [2] * 10 + [3] * 10
    records = [record async for record in processes[0].store.log.replay("account.>")]
    assert len({record.stored_headers["Nats-Batch-Id"] for record in records}) == 3


@on_one_node_and_three
async def test_slow_work_gets_its_turn_against_a_process_that_never_rests(site, lasting_tickets):
    busy = await warmed(site)
    slow = await warmed(site, site.urls[-1])
    runs = []

    async def write():
        while not unit.done():
            await busy.execute("a", deposit(1))

    async def work(unit):
        runs.append(await unit.execute(slow, "a", deposit(100)))
        await asyncio.sleep(0.05)

    unit = asyncio.create_task(atomically(slow.store.log, work))
    await soon(asyncio.gather(unit, *(write() for _ in range(4))))
    assert amounts(await slow.store.read("a")).count(100) == 1 and len(runs) <= 6


async def test_a_ticket_covers_all_that_the_loser_loaded(site, lasting_tickets):
    rival = await warmed(site)
    loser = await warmed(site)
    await rival.execute("b", deposit(1))
    runs = count(1)
    proceed = asyncio.Event()

    async def work(unit):
        await unit.load(loser, "b")
        await unit.execute(loser, "a", deposit(1))
        if next(runs) < 3:
            await as_rival(rival.execute("a", deposit(1)))
        else:
            await proceed.wait()

    await loser.load("b")
    unit = asyncio.create_task(atomically(loser.store.log, work))
    await until(lambda: {FILTER, "account.b.>"} <= set(rivals_of(rival)))
    proceed.set()
    await soon(unit)
    await until(lambda: not {FILTER, "account.b.>"} & set(rivals_of(rival)))


async def test_a_ticket_holds_up_no_other_aggregate_and_no_read(site, lasting_tickets):
    accounts = await warmed(site)
    await hears(site, accounts)
    waiting = await waits(accounts)
    await soon(asyncio.gather(accounts.execute("b", deposit(1)), accounts.load("a")))
    await cancel(waiting)
    assert await site.count() == 1


async def test_a_commit_that_is_queued_is_not_held(site, proxy, lasting_tickets):
    accounts = await warmed(site, proxy.url)
    await accounts.execute("a", deposit(1))
    proxy.stall(replies=False)
    sent = proxy.wait_for_request("account.a.Deposited")
    calls = asyncio.gather(*(accounts.execute("a", deposit(1)) for _ in range(5)))
    await soon(sent)
    await hears(site, accounts)
    proxy.resume()
    assert (await soon(calls))[-1].version == 6


async def test_the_ticket_of_a_dead_holder_lapses(site):
    accounts = await warmed(site)
    await hears(site, accounts)
    assert (await soon(accounts.execute("a", deposit(1)))).version == 1
    assert FILTER not in rivals_of(accounts)


@pytest.mark.parametrize("lost", ["drop_request", "drop_reply"])
async def test_no_update_is_lost_with_every_announcement(site, proxy, lost):
    getattr(proxy, lost)(ANNOUNCEMENT, count=10**9)
    processes = [accounts_on(await site.log(url)) for url in (proxy.url, site.urls[0], proxy.url)]

    async def write(accounts):
        for _ in range(10):
            await accounts.execute("a", lambda account: deposits(account.balance + 1))

    await asyncio.gather(*(write(accounts) for accounts in processes * 2))
    assert amounts(await processes[0].store.read("a")) == [2**n for n in range(60)]


async def test_forged_tickets_hold_a_call_for_a_part_of_its_timeout(site, lasting_tickets):
    accounts = await warmed(site, timeout=4)
    await hears(site, accounts)
    assert (await accounts.execute("a", deposit(1))).version == 1
    assert FILTER in rivals_of(accounts)


async def test_the_table_of_tickets_is_bounded_and_takes_no_nonsense(
    site, monkeypatch, lasting_tickets
):
    monkeypatch.setattr(tickets, "MOST_AGGREGATES", 20)
    monkeypatch.setattr(tickets, "MOST_RIVALS", 5)
    accounts = await warmed(site)
    nonsense = ["", "x", f"{STRANGER} 1", f"{STRANGER} -1 b", f"{STRANGER} {'9' * 5000} b"]
    for text in [*nonsense, f"{STRANGER} 1 {'b' * 5000}", f"{STRANGER} ١ b", f"{STRANGER} - b"]:
        await announce(site, text)
    await site.nc.publish(f"_natsoc-live.{site.stream}.turns", b"\xff\xfe")
    await hears(site, accounts, filter="c")
    assert set(rivals_of(accounts)) == {"account.unused.>", "c"}
    for n in range(50):
        await announce(site, f"{n:016x} {n} c")
        await announce(site, f"{STRANGER} {n} account.{n}.>")
    await announce(site, f"{STRANGER} - c")
    await until(lambda: STRANGER not in rivals_of(accounts)["c"])
    assert len(rivals_of(accounts)) == 20 and len(rivals_of(accounts)["c"]) == 4
    assert (await accounts.execute("a", deposit(1))).version == 1


async def test_no_announcement_is_stored_in_a_stream_that_would_take_it(site, caplog):
    caplog.set_level(logging.WARNING)
    subjects = ["account.>", f"_natsoc-live.{site.stream}.>"]
    processes = [accounts_on(await site.log(subjects=subjects)) for _ in range(3)]
    caplog.clear()  # Connecting to an old server warns of its version.
    await asyncio.gather(*(each.execute("a", deposit(1)) for each in processes * 10))
    assert await site.count() == 30 and not warnings_in(caplog)


@pytest.mark.parametrize("in_a_unit", [False, True])
async def test_by_default_a_command_tries_until_its_timeout_and_its_own_time_counts(
    site, in_a_unit
):
    accounts = accounts_on(await site.log(timeout=4))
    runs = []

    async def decide(account):
        runs.append(await site.foreign_deposit("a", 1))
        await asyncio.sleep(0.1)
        return deposits(100)

    def work(unit):
        return unit.execute(accounts, "a", decide)

    call = atomically(accounts.store.log, work) if in_a_unit else accounts.execute("a", decide)
    with pytest.raises(Conflict, match="raise the log's timeout"):
        await soon(call)
    assert 1 < len(runs) <= 41 and set(amounts(await accounts.store.read("a"))) == {1}


async def test_by_default_ten_lost_races_are_not_the_end(site, accounts):
    async def decide(account):
        if account.balance < 12:
            await site.foreign_deposit("a", 1)
        return deposits(100)

    assert (await accounts.execute("a", decide)).state == Account(112)


async def test_a_cache_that_has_been_losing_asks_first_until_it_is_right_again(site, proxy):
    watched = accounts_on(await site.log(proxy.url))
    other = await site.accounts()

    async def writes():
        traffic = await measure(proxy, watched.execute("a", deposit(1)))
        return traffic.requests.count("account.a.Deposited"), traffic.round_trips

    await watched.execute("a", deposit(1))
    costs = []
    for _ in range(6):
        await other.execute("a", deposit(1))
        costs.append(await writes())
    assert costs[0][0] == 2 and costs[2:] == [(1, 3)] * 4
    for _ in range(100):
        await watched.execute("a", deposit(1))
    assert await writes() == (1, 1)


async def test_a_refusal_whose_state_is_always_overtaken_by_a_load_ends(site):
    accounts = accounts_on(await site.log(timeout=2))
    for id in "ab":
        await accounts.execute(id, deposit(1))

    async def disturb():
        await site.foreign_deposit("a", 1)
        await accounts.load("a")
        await asyncio.gather(*(accounts.execute("b", deposit(1)) for _ in range(40)))

    async def refuse(account):
        await as_rival(disturb())
        raise Overdrawn

    with pytest.raises((Unavailable, Overdrawn)):
        await soon(accounts.execute("a", refuse))


@pytest.mark.parametrize("rival_is", ["in this process", "in another"])
async def test_a_turn_outlasts_an_announcement_while_its_holder_lives(site, monkeypatch, rival_is):
    monkeypatch.setattr(tickets, "LAPSE_SECONDS", 0.3)
    slow = await warmed(site)
    busy = slow if rival_is == "in this process" else await warmed(site)

    async def write():
        while not unit.done():
            await busy.execute("a", deposit(1))

    async def work(unit):
        await unit.execute(slow, "a", deposit(100))
        await asyncio.sleep(0.5)

    unit = asyncio.create_task(atomically(slow.store.log, work))
    await soon(asyncio.gather(unit, write()))
    assert amounts(await slow.store.read("a")).count(100) == 1
