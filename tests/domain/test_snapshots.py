import asyncio
import json
import logging
from base64 import b64decode
from dataclasses import dataclass, make_dataclass
from datetime import date
from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel

from natsoc import HistoryLost, Repository, Snapshots, atomically
from natsoc._format.keys import make_key
from tests.domain.support import (
    Account,
    Counting,
    deposit,
    deposits,
    on_one_node_and_three,
)

EVERY_10 = Snapshots(Account, every=10)


async def cold_load(site, id="a", snapshots=EVERY_10):
    """The balance that a new process loads, and how many events it folds for that."""
    evolve = Counting()
    accounts = await site.accounts(evolve=evolve, snapshots=snapshots)
    return (await accounts.load(id)).state.balance, evolve.calls


async def writer(site, snapshots=EVERY_10):
    """A repository with the same code as that of `cold_load`, and so with the same digest."""
    return await site.accounts(evolve=Counting(), snapshots=snapshots)


async def stored_entry(site, id="a"):
    bucket = f"natsoc-snapshots-{site.stream}"
    query = {"last_by_subj": f"$KV.{bucket}.account.{id}.Account.1.*"}
    return (await site.api("STREAM.MSG.GET", query, stream=f"KV_{bucket}"))["message"]


async def subject(site, id="a"):
    return (await stored_entry(site, id))["subject"]


async def stored_snapshot(site):
    return b64decode((await stored_entry(site))["data"])


@pytest.fixture
async def saved(site):
    """12 deposits of 1, with a snapshot after the 10th."""
    accounts = await writer(site)
    for n in range(12):
        await accounts.execute("a", deposit(1), key=f"k{n}")
    return accounts


@on_one_node_and_three
async def test_a_load_starts_from_the_latest_snapshot(site, saved):
    assert await cold_load(site) == (12, 2)
    await saved.execute("a", deposit(*[1] * 8))
    assert await cold_load(site) == (20, 0)


async def test_loads_and_units_save_snapshots_too(site, store):
    await store.append("a b.c", deposits(*[1] * 15), expect=0)
    assert await cold_load(site, "a b.c") == (15, 15)
    assert await cold_load(site, "a b.c") == (15, 0)

    accounts = await writer(site)

    async def work(unit):
        for id in "xy":
            await unit.execute(accounts, id, deposit(*[1] * 10))

    await atomically(accounts.store.log, work, key="k")
    assert [await cold_load(site, id) for id in "xy"] == [(10, 0), (10, 0)]


async def test_a_snapshot_is_plain_json(site, saved):
    document = json.loads(await stored_snapshot(site))
    assert (document["version"], json.loads(document["state"])) == (10, {"balance": 10})


async def test_history_stays_linked_after_a_start_from_a_snapshot(site, saved):
    await saved.execute("a", deposit(*[1] * 8))
    await (await writer(site)).execute("a", deposit(1))
    assert (await site.message(21))[2]["Natsoc-Links"] == f"1 a {'1,' * 12}8:8"


async def test_a_load_as_of_a_version_ignores_a_later_snapshot(site, saved):
    accounts = await writer(site)
    assert (await accounts.load("a", until=4)).state == Account(4)


async def test_a_damaged_snapshot_is_ignored_and_replaced(site, saved):
    good = await stored_snapshot(site)
    changed = good.replace(b'balance\\":10', b'balance\\":99')
    assert changed != good
    for damaged in (b"", b"\x80\x04pickle", b"[]", good[:-5], changed):
        await site.foreign(await subject(site), damaged)
        assert await cold_load(site) == (12, 12)
        assert await cold_load(site) == (12, 0)


async def test_a_deleted_bucket_is_made_again(site, saved):
    await site.api("STREAM.DELETE", stream=f"KV_natsoc-snapshots-{site.stream}")
    assert (await saved.execute("a", deposit(*[1] * 8))).state == Account(20)
    await saved.execute("a", deposit(*[1] * 10))
    assert await cold_load(site) == (30, 0)


async def test_a_snapshot_of_another_revision_is_ignored(site, saved):
    assert await cold_load(site, snapshots=Snapshots(Account, every=10, revision=2)) == (12, 12)
    assert await cold_load(site) == (12, 2)


async def test_a_snapshot_of_a_state_that_has_since_gained_a_field_is_ignored(site, saved):
    wider = make_dataclass("Account", [("balance", int, 0), ("count", int, 0)])
    accounts = await site.accounts(
        initial=wider,
        evolve=lambda state, event: wider(state.balance + event.cents, state.count + 1),
        snapshots=Snapshots(wider),
    )
    assert (await accounts.load("a")).state == wider(12, 12)


async def test_another_aggregates_snapshot_is_ignored(site, saved):
    await saved.execute("b", deposit(5, 5))
    await site.foreign((await subject(site)).replace(".a.", ".b."), await stored_snapshot(site))
    assert await cold_load(site, "b") == (10, 2)


@pytest.mark.parametrize("events", [0, 3, 10, 12])
@pytest.mark.parametrize("how", ["purged", "deleted"])
async def test_a_snapshot_of_a_history_that_is_gone_is_ignored(site, saved, how, events):
    if how == "purged":
        await site.purge("account.a.>")
    else:
        await site.api("STREAM.DELETE")
    await (await site.accounts()).execute("a", deposit(*[100] * events))
    assert await cold_load(site) == (100 * events, events)


async def test_a_snapshot_is_ignored_in_a_stream_rebuilt_from_edited_records(site, saved):
    records = [record async for record in saved.store.log.replay()]
    records[0].data = b'{"cents":101}'
    await site.api("STREAM.DELETE")
    await (await site.log()).ingest(records)
    assert await cold_load(site) == (112, 12)


async def test_a_snapshot_does_not_hide_a_gap_after_it(site, saved):
    await site.delete(11)
    with pytest.raises(HistoryLost):
        await cold_load(site)


async def test_a_snapshot_at_a_foreign_event_works(site, log):
    for _ in range(10):
        await site.foreign_deposit("a", 1)
    assert await cold_load(site) == (10, 10)
    await site.foreign_deposit("a", 1)
    assert await cold_load(site) == (11, 1)


class Ledger(BaseModel):
    days: dict[date, tuple[Decimal, ...]] = {}


async def test_a_rich_state_comes_back_equal(site, store):
    def evolve(state, event):
        return Ledger(days={date(2030, 1, event.cents): (Decimal("0.10"),)})

    def ledgers(evolve):
        snapshots = Snapshots(Ledger | None, every=1, digest=False)
        return Repository(store, initial=lambda: None, evolve=evolve, snapshots=snapshots)

    result = await ledgers(evolve).execute("a", deposit(2))
    assert (await ledgers(lambda *_: pytest.fail("folded")).load("a")).state == result.state


@dataclass(frozen=True)
class Loose:
    value: Any = None


@pytest.mark.parametrize("value", [(1, 2), "x" * 2**21], ids=["changed by JSON", "too large"])
async def test_a_state_that_cannot_be_saved_fails_no_command(site, value, caplog):
    options = {"initial": Loose, "evolve": lambda *_: Loose(value)}
    for _ in range(2):
        loose = await site.accounts(**options, snapshots=Snapshots(Loose, every=1))
        with caplog.at_level(logging.WARNING, "natsoc"):
            assert (await loose.execute("a", deposit(1))).state == Loose(value)
        assert (await loose.load("a")).state == Loose(value)
    assert "could not save the snapshot account.a.Loose.1" in caplog.text


async def test_snapshots_can_have_a_bucket_of_their_own(site):
    snapshots = Snapshots(Account, every=1, bucket=site.stream)
    await (await writer(site, snapshots)).execute("a", deposit(1))
    assert await cold_load(site, snapshots=snapshots) == (1, 0)
    await site.api("STREAM.DELETE", stream=f"KV_{site.stream}")


async def test_loads_that_catch_up_together_lose_none_of_the_latest_keys(site):
    def commit(n):
        key = make_key(f"request-{n}", "account.a.>").id
        stamps = {"Natsoc-Commit": f"{n:024x} 1 1", "Natsoc-Key": key}
        return site.foreign_deposit("a", 1, stamps)

    snapshots = Snapshots(Account, every=1)
    accounts = await site.accounts(snapshots=snapshots)
    await accounts.execute("a", deposit(1))
    for n in range(2300):
        await commit(n)
    await asyncio.gather(accounts.load("a"), accounts.load("a"))
    for repository in (accounts, await site.accounts(snapshots=snapshots)):
        for n in (1300, 2299):
            assert (await repository.execute("a", deposit(1), key=f"request-{n}")).duplicate
