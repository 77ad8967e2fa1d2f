"""A busy aggregate outgrows its latest keys in under a second, so most repeats have an old key."""

import asyncio

import pytest

from natsoc import Snapshots, atomically
from natsoc._domain.history import old_keys
from natsoc._format.keys import generated_key, make_key
from natsoc._log.write import key_index
from tests.domain.support import (
    Account,
    accounts_on,
    deposit,
    deposits,
    key_of_first_commit,
    measure,
    on_one_node_and_three,
)

LATER = 2000
FEW_REQUESTS = 50


@pytest.fixture
async def accounts(site, proxy):
    """The duplicate window is too short to recognise anything here."""
    return accounts_on(await site.log(proxy.url, config={"duplicate_window": 100_000_000}))


async def add_later_commits(accounts):
    for first in range(0, LATER, 100):
        keys = [f"later-{n}" for n in range(first, first + 100)]
        await asyncio.gather(*(accounts.execute("a", deposit(1), key=key) for key in keys))


@on_one_node_and_three
@pytest.mark.parametrize("reloaded", [False, True], ids=["written here", "loaded"])
async def test_an_old_key_costs_a_read_of_its_own_commit(site, proxy, accounts, reloaded):
    unkeyed = await accounts.execute("a", deposit(5, 6))
    keyed = await accounts.execute("a", deposit(7, 8, 9), key="old")
    await add_later_commits(accounts)
    if reloaded:
        accounts = accounts_on(await site.log(proxy.url))
        await accounts.load("a")
    await accounts.execute("a", deposit(), key=generated_key("0" * 24, "account.a.>"))

    for key, first in (await key_of_first_commit(site), unkeyed), ("old", keyed):
        traffic = await measure(proxy, accounts.execute("a", pytest.fail, key=key))
        repeat = traffic.result
        assert repeat.duplicate and repeat.state == Account(35 + LATER)
        assert (repeat.version, repeat.position) == (first.version, first.position)
        assert repeat.events == first.events
        assert len(traffic.requests) < FEW_REQUESTS


async def test_so_does_the_old_key_of_a_unit(proxy, accounts):
    async def work(unit):
        await unit.execute(accounts, "a", deposit(1, 2))
        await unit.execute(accounts, "b", deposit(3))

    first = await atomically(accounts.store.log, work, key="old")
    await add_later_commits(accounts)
    traffic = await measure(proxy, atomically(accounts.store.log, work, key="old"))
    assert (traffic.result.duplicate, traffic.result.position) == (True, first.position)
    assert len(traffic.requests) < FEW_REQUESTS


async def test_only_the_first_generated_key_of_a_lost_commit_costs_a_read(proxy, accounts):
    await add_later_commits(accounts)
    first, second = (generated_key(digit * 24, "account.a.>") for digit in "01")
    assert not (await accounts.execute("a", deposit(1), key=first)).duplicate
    traffic = await measure(proxy, accounts.execute("a", deposit(1), key=second))
    assert (traffic.result.duplicate, traffic.requests) == (False, ["account.a.Deposited"])


@pytest.mark.parametrize("snapshots", [None, Snapshots(Account, every=5)])
async def test_every_generated_key_is_found_wherever_the_search_cuts_the_history(
    site, monkeypatch, snapshots
):
    monkeypatch.setattr(old_keys, "_PART", 5)
    log = await site.log(config={"duplicate_window": 100_000_000})
    accounts = accounts_on(log, snapshots=snapshots)
    firsts = [await accounts.execute("a", deposit(*range(n % 4 + 1))) for n in range(12)]

    async def repeat_all(repository):
        for first in firsts:
            commit = (await site.message(first.position.sequence))[2]["Natsoc-Commit"].split()[0]
            key = generated_key(commit, "account.a.>")
            repeat = await repository.execute("a", pytest.fail, key=key)
            assert (repeat.position, repeat.events) == (first.position, first.events)

    await repeat_all(accounts)
    firsts.append(await accounts.execute("a", deposit(7)))
    firsts.append(await (await site.accounts()).execute("a", deposit(8)))
    await accounts.load("a")
    await repeat_all(accounts)
    await repeat_all(await site.accounts(snapshots=snapshots))


async def test_keys_with_one_hash_are_told_apart(accounts, monkeypatch):
    firsts = [await accounts.execute("a", deposit(n), key=f"old-{n}") for n in (1, 2, 3)]
    twins = {make_key(f"old-{n}", "account.a.>").id for n in (1, 2, 3, 4)}
    monkeypatch.setattr(key_index, "hash", lambda id: hash(id in twins or id), raising=False)
    await add_later_commits(accounts)
    for n, first in enumerate(firsts, 1):
        repeat = await accounts.execute("a", pytest.fail, key=f"old-{n}")
        assert (repeat.duplicate, repeat.position) == (True, first.position)
    assert not (await accounts.execute("a", deposit(4), key="old-4")).duplicate


async def test_a_key_whose_place_is_forgotten_is_still_found(site, accounts, monkeypatch):
    monkeypatch.setattr(key_index, "_MOST_PLACES", 10)
    await accounts.execute("a", deposit(5))
    await accounts.execute("a", deposit(7, 8), key="old")
    await add_later_commits(accounts)
    assert len(accounts._states._cache["a"].keys._places) == 10 * key_index._PLACE.size

    for key, events in (await key_of_first_commit(site), deposits(5)), ("old", deposits(7, 8)):
        repeat = await accounts.execute("a", pytest.fail, key=key)
        assert (repeat.duplicate, repeat.events) == (True, events)
