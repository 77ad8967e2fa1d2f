"""`store.remove` and `unit.remove`, and what every call does afterwards."""

import asyncio

import httpx
import pytest

from natsoc import (
    ANY,
    EXISTS,
    AggregateRemoved,
    Conflict,
    Event,
    EventStore,
    InvalidInput,
    NoSuchAggregate,
    OutcomeUnknown,
    Projection,
    Removed,
    Repository,
    Snapshots,
    Unavailable,
    WrongVersion,
    atomically,
)
from natsoc._wire.bucket import Bucket
from natsoc.asgi import Problems
from tests.domain.removal.support import about_the_stream, add, catch_up, entries, findings_in
from tests.domain.support import Deposited, deposit, deposits, on_one_node_and_three, store_on
from tests.support import eventually, never_cancelled, soon, warnings_in

CALLS = {
    "load": lambda bank: bank.accounts.load("a"),
    "execute": lambda bank: bank.pay("a", 1),
    "a no-op": lambda bank: bank.accounts.execute("a", lambda _: []),
    "a repeat of execute": lambda bank: bank.pay("a", 1, key="executed"),
    "append": lambda bank: bank.store.append("a", deposits(1), expect=ANY),
    "append as new": lambda bank: bank.store.append("a", deposits(1), expect=0),
    "a repeat of append": lambda bank: bank.store.append("a", deposits(1), expect=0, key="added"),
    "unit.execute": lambda bank: bank.pay_all("b", "a"),
    "unit.load": lambda bank: atomically(bank.log, lambda unit: unit.load(bank.accounts, "a")),
}


@on_one_node_and_three
@pytest.mark.parametrize("is_purged", [False, True], ids=["kept", "purged"])
async def test_every_call_is_refused_whatever_its_process_has_cached(
    site, bank, open_bank, purge, is_purged
):
    warm = {name: await open_bank() for name in CALLS}
    for each in warm.values():
        await each.store.append("a", deposits(1), expect=0, key="added")
        await each.pay("a", 1, key="executed")
    for each in warm.values():
        await each.accounts.load("a")
        await each.store.append("a", deposits(1), expect=0, key="added")
    await bank.store.remove("a", expect=2)
    if is_purged:
        (await purge()).ok()
    for name, call in CALLS.items():
        for process in (warm[name], bank, await open_bank()):
            with pytest.raises(AggregateRemoved) as caught:
                await call(process)
            assert (caught.value.store, caught.value.aggregate_id) == ("account", "a"), name
    assert not isinstance(caught.value, Conflict)
    assert (await bank.store.read("a")).version == 3
    assert (await bank.accounts.load("b")).version == 0


async def test_expect_must_hold_and_a_repeat_changes_nothing_whatever_it_expects(site, bank, other):
    await bank.pay("a", 1, 2)
    with pytest.raises(WrongVersion):
        await bank.store.remove("a", expect=1)
    with pytest.raises(NoSuchAggregate):
        await bank.store.remove("b", expect=EXISTS)
    first = await bank.store.remove("a", expect=2, metadata={"by": "ann"})
    assert (first.version, first.position.sequence, first.duplicate) == (3, 3, False)
    for process, expect in [(bank, 2), (other, 0), (other, 99)]:
        again = await process.store.remove("a", expect=expect)
        assert (again.version, again.position, again.duplicate) == (3, first.position, True)
    await atomically(other.log, lambda unit: unit.remove(other.accounts, "a", expect=7))
    assert await site.count() == 3
    assert (await other.store.read("a")).events[-1].metadata == {"by": "ann"}


async def test_a_removal_of_unknown_outcome_is_finished_by_a_plain_repeat(site, bank, open_bank):
    await bank.pay("a", 1)
    proxy = await site.proxy()
    hasty = await eventually(lambda: open_bank(proxy.url, timeout=2), Unavailable)
    await eventually(lambda: hasty.accounts.load("a"), Unavailable)
    proxy.stall(requests=False)
    with pytest.raises(OutcomeUnknown, match="needs no key"):
        await hasty.store.remove("a", expect=1)
    proxy.resume()
    assert (await bank.store.remove("a", expect=1)).version == 2
    assert await site.count() == 2


async def test_the_history_stays_until_the_purge_and_evolve_never_gets_removed(bank, other, purge):
    await bank.pay("a", 1, 2)
    done = await bank.remove("a")
    assert [e.data for e in (await other.store.read("a")).events] == [*deposits(1, 2), Removed()]
    for until, state in [(1, 1), (3, 3), (done.position, 3)]:
        assert (await other.accounts.load("a", until=until)).state == state

    (await purge()).ok()
    for process in (bank, other):
        history = await process.store.read("a")
        assert [(e.version, e.data) for e in history.events] == [(3, Removed())]
        for until in (1, 3, done.position):
            with pytest.raises(AggregateRemoved, match="purged"):
                await process.accounts.load("a", until=until)
        for start in ({}, {"after_version": 1}):
            async with process.store.follow("a", **start) as feed:
                assert (await soon(anext(feed))).data == Removed()


@pytest.mark.parametrize("batch_size", [None, 10])
async def test_a_load_in_a_handler_gives_the_state_of_an_aggregate_removed_since(bank, batch_size):
    await bank.pay("a", 1, 2)
    await bank.remove("a")
    states = []

    async def handle(*_):
        states.append((await bank.accounts.load("a")).state)

    await catch_up(Projection("view", [bank.store], handle, batch_size=batch_size))
    assert set(states) == {3}
    with pytest.raises(AggregateRemoved):
        await bank.accounts.load("a")


async def test_a_unit_looks_for_its_own_key_first(bank, other, purge):
    async def close(unit):
        await unit.execute(bank.accounts, "a", deposit(1))
        await unit.remove(bank.accounts, "a", expect=1)

    first = await atomically(bank.log, close, key="close")
    for _ in range(2):
        for call in (atomically(bank.log, close, key="close"), other.pay_all("a", key="close")):
            again = await call
            assert (again.duplicate, again.position) == (True, first.position)
        (await purge()).ok()


async def test_a_unit_that_goes_on_after_its_own_removal_stores_nothing(site, bank):
    async def work(unit):
        await unit.remove(bank.accounts, "a")
        await unit.execute(bank.accounts, "a", deposit(1))

    with pytest.raises(AggregateRemoved):
        await atomically(bank.log, work)
    assert await site.count() == 0
    assert (await bank.pay("a", 5)).state == 5


async def test_removed_is_stored_only_by_remove_and_only_by_a_store_that_lists_it(site, bank):
    with pytest.raises(InvalidInput, match=r"call store\.remove"):
        await bank.store.append("a", [Removed()], expect=0)
    with pytest.raises(InvalidInput, match=r"call store\.remove"):
        await bank.accounts.execute("a", lambda _: Removed())
    with pytest.raises(InvalidInput, match="inside a decide"):
        await bank.accounts.execute("a", lambda _: bank.remove("b"))
    unaware = store_on(await site.log())
    with pytest.raises(InvalidInput, match=r"must include natsoc\.Removed"):
        await unaware.remove("a", expect=ANY)
    assert await site.count() == 0

    await bank.remove("a")
    with pytest.raises(AggregateRemoved):
        await unaware.append("a", deposits(1), expect=ANY)


async def test_an_event_of_the_stores_own_named_removed_removes_nothing(site, purge):
    class ItemRemoved(Event, name="Removed"):
        pass

    class Closed(Removed):
        pass

    log = await site.log()
    with pytest.raises(InvalidInput, match="list a subclass"):
        EventStore(log, "account", ItemRemoved | Removed)
    store = EventStore(log, "account", ItemRemoved | Closed)
    for id in "ab":
        await store.append(id, [ItemRemoved(), ItemRemoved()], expect=0)
    await store.remove("b", expect=2)
    assert (await purge("--json")).objects[0]["events"] == 2
    assert [id async for id in store.ids()] == ["a"]
    assert (await store.append("a", [ItemRemoved()], expect=2)).version == 3


class Regional(Deposited, name="Deposited"):
    region: str = "eu"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layout": "{store}.{id}"},
        {"layout": "{store}.{type}.{id}"},
        {"layout": "{store}.{id}.events.{region}.{type}"},
        {"layout": "{store}.{id}.{type}", "type_header": "Kind", "guard_filter": "account.{id}.*"},
        {"layout": "{store}.{region}.{id}", "guard_filter": "account.*.{id}"},
    ],
    ids=str,
)
async def test_any_layout_and_any_id_can_be_removed_and_purged(site, natsoc, purge, options):
    store = EventStore(await site.log(), "account", Regional | Removed, **options)
    gone = ["a", "a.b", "*", "Zoë >", "Removed"]
    kept = ["ab", "a%2Eb", "events", "Deposited"]
    for id in gone + kept:
        await store.append(id, [Regional(cents=1), Regional(cents=2)], expect=0)
    for id in gone:
        await store.remove(id, expect=2)
    (outcome,) = (await purge("--json")).objects
    assert (outcome["aggregates"], outcome["events"]) == (5, 10)
    assert sorted([id async for id in store.ids()]) == sorted(kept)
    for id in gone + kept:
        assert len((await store.read(id)).events) == (1 if id in gone else 2)
    assert findings_in((await natsoc("check", "--deep")).ok()) == []


async def test_a_removal_drops_the_snapshots_of_every_repository(site, open_bank, caplog):
    bank = await open_bank(snapshots=Snapshots(int, every=1))
    second = Repository(bank.store, initial=float, evolve=add, snapshots=Snapshots(float, every=1))
    for id in "abc":
        await bank.pay(id, 1)
        await second.load(id)
    await bank.remove("a", "with no snapshot")
    await atomically(bank.log, lambda unit: unit.remove(bank.accounts, "b"))
    assert about_the_stream(warnings_in(caplog)) == []
    assert {key.split(".")[1] for key in await entries(site, "snapshots")} == {"c"}


async def test_a_removal_gives_up_on_its_snapshots_without_cancelling_its_caller(
    open_bank, monkeypatch, caplog
):
    async def never_ends(bucket, deadline):
        await asyncio.Future()

    bank = await open_bank(snapshots=Snapshots(int, every=1))
    await bank.pay("a", 1)
    monkeypatch.setattr(Bucket, "find", never_ends)
    await never_cancelled(bank.remove("a"))
    assert "could not drop the snapshots" in caplog.text


async def test_a_removed_aggregate_is_gone_over_http(bank):
    async def app(*_):
        await bank.accounts.load("a")

    await bank.remove("a")
    async with httpx.AsyncClient(transport=httpx.ASGITransport(Problems(app))) as client:
        answer = await client.get("http://test/")
    assert (answer.status_code, answer.json()["title"]) == (410, "Gone")
