"""A busy aggregate outgrows its latest keys in under a second, so most repeats have an old key."""

import asyncio
from base64 import b64decode
from uuid import uuid4
from zlib import crc32

import pytest

from natsoc import Snapshots, atomically
from natsoc._domain.history import old_keys
from natsoc._format import snapshots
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
from tests.log.support import outlast_the_duplicate_window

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


async def test_the_old_key_of_a_unit_costs_a_read_of_its_own_commit(proxy, accounts):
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


@pytest.mark.parametrize("saving", [None, Snapshots(Account, every=5)])
async def test_every_generated_key_is_found_wherever_the_search_cuts_the_history(
    site, monkeypatch, saving
):
    monkeypatch.setattr(old_keys, "_PART", 5)
    log = await site.log(config={"duplicate_window": 100_000_000})
    accounts = accounts_on(log, snapshots=saving)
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
    await repeat_all(await site.accounts(snapshots=saving))


async def test_keys_with_one_hint_are_told_apart(accounts, monkeypatch):
    firsts = [await accounts.execute("a", deposit(n), key=f"old-{n}") for n in (1, 2, 3)]
    twins = {make_key(f"old-{n}", "account.a.>").id.encode() for n in (1, 2, 3, 4)}
    monkeypatch.setattr(snapshots, "crc32", lambda id: 7 if id in twins else crc32(id))
    await add_later_commits(accounts)
    for n, first in enumerate(firsts, 1):
        repeat = await accounts.execute("a", pytest.fail, key=f"old-{n}")
        assert (repeat.duplicate, repeat.position) == (True, first.position)
    assert not (await accounts.execute("a", deposit(4), key="old-4")).duplicate


class BehindASnapshot:
    """An account whose snapshot has some keys itself, some as hints, and two chunks beside it."""

    KEYS = ("old", "later-0", "later-450", "later-750", "later-1999")

    def __init__(self, site, proxy):
        self.site = site
        self.proxy = proxy
        self.bucket = f"natsoc-snapshots-{site.stream}"

    async def new_process(self):
        log = await self.site.log(self.proxy.url, config={"duplicate_window": 100_000_000})
        return accounts_on(log, snapshots=Snapshots(Account, every=100))

    async def write(self):
        accounts = await self.new_process()
        await accounts.execute("a", deposit(7, 8), key="old")
        await add_later_commits(accounts)
        await outlast_the_duplicate_window(self.site, "other.clock")

    async def subjects(self, filter):
        query = {"subjects_filter": f"$KV.{self.bucket}.account.a.{filter}"}
        info = await self.site.api("STREAM.INFO", query, stream=f"KV_{self.bucket}")
        return list(info["state"].get("subjects", ()))

    async def assert_knows_every_key(self):
        accounts = await self.new_process()
        for key in self.KEYS:
            repeat = await accounts.execute("a", pytest.fail, key=key)
            assert repeat.events == (deposits(7, 8) if key == "old" else deposits(1))
        assert not (await accounts.execute("a", deposit(1), key=uuid4())).duplicate


@pytest.fixture
async def long(site, proxy, monkeypatch):
    monkeypatch.setattr(key_index, "_CHUNK", 300)
    long = BehindASnapshot(site, proxy)
    await long.write()
    assert len(await long.subjects("keys.*")) == 2
    return long


@on_one_node_and_three
async def test_a_key_behind_a_snapshot_is_kept_for_good(long):
    await long.assert_knows_every_key()


async def test_a_key_behind_a_snapshot_costs_no_read_of_the_history(long, monkeypatch):
    monkeypatch.setattr(old_keys, "_commits_in_parts", pytest.fail)
    await long.assert_knows_every_key()
    accounts = await long.new_process()
    await accounts.execute("a", deposit(1), key="new")
    traffic = await measure(long.proxy, accounts.execute("a", deposit(1), key="newer"))
    assert traffic.requests == ["account.a.Deposited"]


async def test_keys_pass_from_snapshot_to_snapshot_through_processes_that_use_none(long):
    for _ in range(3):
        await (await long.new_process()).execute("a", deposit(*[1] * 100))
    await long.assert_knows_every_key()


@pytest.mark.parametrize("damage", [b"", b"12345678", b"odd"])
async def test_a_key_whose_chunk_is_lost_is_found_in_the_history(site, long, damage):
    for subject in await long.subjects("keys.*"):
        await site.foreign(subject, damage)
    await long.assert_knows_every_key()


async def test_a_key_that_an_earlier_releases_snapshot_dropped_is_found(site, long):
    (subject,) = await long.subjects("Account.>")
    answer = await site.api("STREAM.MSG.GET", {"last_by_subj": subject}, stream=f"KV_{long.bucket}")
    snapshot = snapshots.Snapshot.from_bytes(b64decode(answer["message"]["data"]))
    snapshot.older_keys = None
    snapshot.keys = dict(list(snapshot.keys.items())[-1000:])
    await site.foreign(subject, snapshot.to_bytes())
    await long.assert_knows_every_key()
