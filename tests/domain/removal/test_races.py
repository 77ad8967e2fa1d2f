"""A removal, and a purge, beside everything else that touches an aggregate."""

import asyncio
import json
from datetime import UTC, datetime
from typing import Annotated

import pytest

from natsoc import (
    ANY,
    AggregateRemoved,
    Event,
    EventStore,
    LogCheckpoint,
    Projection,
    Removed,
    Repository,
    Timer,
    WrongVersion,
    atomically,
)
from natsoc.privacy import Erased, Keyring, Personal
from tests.domain.removal.support import add, catch_up, entries, findings_in, held_at
from tests.domain.support import Deposited, deposit, deposits, on_one_node_and_three
from tests.support import as_rival, soon

pytestmark = on_one_node_and_three
LONG_AGO = datetime(2001, 1, 1, tzinfo=UTC)


async def test_exactly_the_acknowledged_commands_come_before_removed(bank, other):
    """Two processes send chains, appends and units, while both remove the aggregate."""
    for round in range(8):
        id = f"a{round}"
        await bank.pay(id, 0)
        calls = {}
        for cents in range(1, 25):
            process = (bank, other)[cents % 2]
            if cents % 3 == 0:
                calls[cents] = process.store.append(id, deposits(cents), expect=ANY)
            elif cents % 3 == 1:
                calls[cents] = process.pay(id, cents)
            else:
                calls[cents] = process.pay_all(id, f"o{round}", cents=cents)
            if cents == 3 * round + 1:
                calls["by store"] = bank.remove(id)
                calls["by unit"] = atomically(
                    other.log, lambda u, id=id: u.remove(other.accounts, id)
                )
        ended = await asyncio.gather(*calls.values(), return_exceptions=True)
        outcomes = dict(zip(calls, ended, strict=True))
        by_store = outcomes.pop("by store")
        by_unit = outcomes.pop("by unit")
        assert by_store.duplicate == (by_unit.position is not None)
        done = [cents for cents, each in outcomes.items() if not isinstance(each, AggregateRemoved)]
        assert not any(isinstance(outcomes[cents], Exception) for cents in done)
        _, *paid, last = [event.data for event in (await bank.store.read(id)).events]
        assert (sorted(event.cents for event in paid), last) == (done, Removed())
        in_units = sum(cents for cents in done if cents % 3 == 2)
        assert (await bank.others.load(f"o{round}")).state == in_units


async def test_a_command_behind_a_removal_that_fails_is_not_refused(bank, other):
    await bank.pay("a", 1)
    await other.pay("a", 2)
    stale = bank.store.remove("a", expect=1)
    removal, paid = await asyncio.gather(stale, bank.pay("a", 4), return_exceptions=True)
    assert isinstance(removal, WrongVersion)
    assert paid.state == 7


async def test_a_removal_while_decide_runs_refuses_the_command(bank, other):
    async def decide(_):
        await as_rival(other.remove("a"))
        return deposits(2)

    await bank.pay("a", 1)
    with pytest.raises(AggregateRemoved):
        await bank.accounts.execute("a", decide)
    assert (await bank.store.read("a")).version == 2


async def test_closing_a_period_carries_over_a_posting_that_races_with_it(bank, other):
    rivals = [other.pay("old", 20)]

    async def close(unit):
        old = await unit.load(bank.accounts, "old")
        if rivals:
            await as_rival(rivals.pop())
        await unit.execute(bank.accounts, "new", deposit(old.state), expect=0)
        await unit.remove(bank.accounts, "old")

    await bank.pay("old", 1)
    await atomically(bank.log, close)
    assert (await other.accounts.load("new")).state == 21


@pytest.mark.parametrize("call", ["load", "execute", "until"])
async def test_a_load_whose_aggregate_is_purged_under_it_gives_no_wrong_state(
    site, bank, open_bank, purge, call
):
    for cents in (1, 2, 3):
        await bank.pay("a", cents)
        await bank.pay("b", cents)
    proxy = await site.proxy()
    far = await open_bank(proxy.url)
    calls = {
        "load": lambda: far.accounts.load("a"),
        "execute": lambda: far.accounts.execute("a", lambda _: []),
        "until": lambda: far.accounts.load("a", until=3),
    }
    # The load gets its head, and then no events until they have been purged.
    holds = [proxy.drop_request(each, count=10**6) for each in ("DIRECT.GET", '{"seq":')]
    has_head = proxy.wait_for_request("DIRECT.GET")
    loading = asyncio.create_task(calls[call]())
    await soon(has_head)
    await bank.remove("a")
    (await purge()).ok()
    for hold in holds:
        hold.cancel()
    with pytest.raises(AggregateRemoved):
        await soon(loading)


def timer_on(bank, work):
    """An account is due while its balance is odd."""
    return Timer("odd", bank.accounts, due=lambda cents: LONG_AGO if cents % 2 else None, work=work)


async def test_a_removal_ends_a_deadline_also_while_it_fires(site, bank, other, purge):
    fired = []

    async def work(unit, id, _):
        fired.append(id)
        if id == "racing":
            await as_rival(other.remove(id))
        if id == "itself":
            await unit.remove(bank.accounts, id)
        else:
            await unit.execute(bank.accounts, id, deposit(1))

    timer = timer_on(bank, work)
    for id in ("before", "purged", "racing", "itself", "kept"):
        await bank.pay(id, 1)
    assert await timer.fire_due(now=LONG_AGO.replace(year=2000)) == 0
    await other.remove("purged")
    (await purge()).ok()
    await other.remove("before")

    assert await timer.fire_due() == 2
    assert sorted(fired) == ["itself", "kept", "racing"]
    assert (await bank.store.read("racing")).version == 2
    assert list(await entries(site, "timers")) == ["odd"]


async def test_a_saga_reads_a_removed_source_and_is_refused_by_a_removed_target(bank, other, purge):
    refused = []
    rivals = [other.others.store.remove("o-b", expect=ANY)]

    async def copy(event, unit):
        if isinstance(event.data, Deposited):
            source = await unit.load(bank.accounts, event.aggregate_id)
            try:
                await unit.execute(bank.others, f"o-{event.aggregate_id}", deposit(source.state))
            except AggregateRemoved as error:
                refused.append(error.aggregate_id)
            if event.aggregate_id == "b" and rivals:
                await as_rival(rivals.pop())

    await bank.pay("a", 5)
    await bank.remove("a")
    await bank.pay("b", 6)
    saga = Projection("saga", [bank.store], copy, checkpoint=LogCheckpoint(bank.log))
    await catch_up(saga)
    assert refused == ["o-b"]
    assert (await bank.store.read("a")).version == 2
    (await purge()).ok()
    await saga.reset()
    await catch_up(saga)
    loaded = await bank.others.load("o-a")
    assert (loaded.state, loaded.version) == (5, 1)
    assert [event.data for event in (await bank.others.store.read("o-b")).events] == [Removed()]


class Named(Event):
    name: Annotated[str, Personal("")]


def people_on(log):
    keyring = Keyring(log, [bytes(32)])
    return keyring, EventStore(log, "account", Named | Erased | Removed, keyring=keyring)


async def live_keys(site):
    keys = await entries(site, "keys")
    return [name for name, value in keys.items() if name[0] != "=" and json.loads(value)["wrapped"]]


async def test_an_erasure_that_races_with_a_removal_leaves_it_removed_and_erased(site):
    keyring, store = people_on(await site.log())
    _, rival = people_on(await site.log())
    for round in range(8):
        id = f"p{round}"
        await store.append(id, [Named(name="Ann")], expect=0)
        assert await live_keys(site) == [f"{id}.account.{id}.0"]
        remover = (store, rival)[round % 2]
        if round < 2:
            await remover.remove(id, expect=ANY)
        await asyncio.gather(keyring.erase(id), remover.remove(id, expect=ANY))
        first, *rest = [event.data for event in (await rival.read(id)).events]
        assert first == Named(name="")
        assert sorted(rest, key=repr) == [Erased(owner=id), Removed()]
        for each in (store, rival):
            with pytest.raises(AggregateRemoved):
                await each.append(id, [Named(name="Ann")], expect=ANY)
        assert await keyring.erase(id) is None
    assert await live_keys(site) == []
    assert [id async for id in store.ids()] == []


async def test_an_erasure_after_the_purge_destroys_the_key_of_what_the_file_has(
    site, natsoc, purge, tmp_path
):
    keyring, store = people_on(await site.log())
    await store.append("p", [Named(name="Ann")], expect=0)
    assert '<encrypted> {"name":""}' in (await natsoc("read")).ok()
    await store.remove("p", expect=1)
    (await purge("--to", tmp_path / "old")).ok()
    assert await live_keys(site) == ["p.account.p.0"]

    keyring, store = people_on(await site.log())
    assert await keyring.erase("p") is not None
    assert await live_keys(site) == []
    assert [event.data for event in (await store.read("p")).events] == [
        Removed(),
        Erased(owner="p"),
    ]
    with pytest.raises(AggregateRemoved):
        await Repository(store, initial=int, evolve=add).load("p")
    assert (await purge("--json")).objects[0]["events"] == 0
    assert findings_in((await natsoc("check", "--deep")).ok()) == []


async def test_a_purge_is_finished_with_its_file_after_an_erasure_in_between(site, purge, tmp_path):
    keyring, store = people_on(await site.log())
    await store.append("p", [Named(name="Ann")], expect=0)
    await store.remove("p", expect=1)
    command = "purge", "--before", "0s", "--wait", "1ms", "--to", tmp_path / "old"
    async with held_at(site, "MSG.DELETE", *command):
        await keyring.erase("p")
    assert "keep that one's file" in (await purge("--to", tmp_path / "new", "--dry-run")).err
    assert "Purged 1 event" in (await purge("--to", tmp_path / "old")).ok()
