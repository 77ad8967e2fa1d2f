"""A timer's index is derived data. Whatever happens to it, no deadline is lost."""

import asyncio
import json
from base64 import b64decode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from natsoc import HistoryLost, Repository, Unsupported
from natsoc._format.times import to_nanoseconds
from natsoc._leases.lease import Deposed, Lease
from natsoc._projections import folding
from natsoc._projections.timetable import Timetable
from natsoc._wire import bucket
from natsoc._workflows import timer as timer_module
from natsoc._workflows.agenda import Agenda
from natsoc._workflows.index import Index
from tests.deployments.support import back_up, restore
from tests.domain.support import on_one_node_and_three
from tests.support import PATIENCE, in_state, running, soon, until
from tests.workflows.support import DAY, NOON, Order, Placed, after, evolve, pay, unpaid_until


def bucket_of(site):
    return f"KV_natsoc-timers-{site.stream}"


async def keys_in(site):
    info = await site.api("STREAM.INFO", {"subjects_filter": ">"}, stream=bucket_of(site))
    return sorted(subject.split(".", 2)[2] for subject in info["state"].get("subjects", ()))


async def holds_only(site, *keys):
    return await keys_in(site) == sorted(keys)


@on_one_node_and_three
async def test_a_new_worker_takes_the_deadlines_from_the_index_and_not_from_history(
    shop, open_shop
):
    def due(order):
        asked.append(order)
        return unpaid_until(order)

    ids = ["a.b", "Zoë =", "*", *map(str, range(40))]
    asked = []
    await asyncio.gather(*(shop.place(id, NOON) for id in ids))
    await shop.timer(digest=False).fire_due()
    timer = (await open_shop()).timer(due=due, digest=False)
    async with running(timer):
        await timer.wait(await shop.place("now", after(0)))
        await until(lambda: shop.has_expired("now"))
    assert NOON not in [order.pay_by for order in asked]
    assert await shop.timer().fire_due(now=NOON) == len(ids)
    assert await shop.has_expired("now", *ids)


async def test_an_entry_is_as_the_format_page_says(shop, site):
    await shop.place("a.b", NOON)
    await shop.timer(revision=2).fire_due()
    assert await keys_in(site) == ["expiry=402", "expiry=402.a=2Eb"]
    query = {"last_by_subj": "$KV.*.expiry=402.*"}
    message = (await site.api("STREAM.MSG.GET", query, stream=bucket_of(site)))["message"]
    assert json.loads(b64decode(message["data"])) == {"due": int(NOON.timestamp()) * 10**9}


@on_one_node_and_three
async def test_finished_and_purged_aggregates_leave_nothing_in_the_bucket(shop, site, monkeypatch):
    monkeypatch.setattr(bucket, "DELETED_FOR", "1s")
    for id in ("paid", "expires", "purged", "stays"):
        await shop.place(id, NOON if id == "stays" else after(-1))
    await shop.timer().fire_due(now=after(-60))
    await shop.orders.execute("paid", pay)
    await site.purge("order.purged.>")
    timer = shop.timer()
    async with running(timer):
        await until(lambda: holds_only(site, "expiry", "expiry.stays"))
        await timer.wait(await shop.place("paid", NOON))
    assert await shop.expired() == ["expires"]
    assert await shop.timer().fire_due(now=NOON) == 2


async def test_a_deadline_can_come_back_at_once_after_it_went(shop):
    timer = shop.timer()
    async with running(timer):
        for _ in range(3):
            await timer.wait(await shop.place("a", NOON))
            await timer.wait((await shop.orders.execute("a", pay)).position)
        await timer.wait(await shop.place("a", NOON))
    assert await shop.timer().fire_due(now=NOON) == 1


async def test_gaps_are_passed_and_a_purged_id_can_be_used_again(shop, site, open_shop):
    for _ in range(3):
        await shop.place("a", NOON + DAY)
    await shop.timer().fire_due()
    await shop.place("never seen", NOON)
    for filter in ("order.a.>", "order.never%20seen.>"):
        await site.purge(filter)
    shop = await open_shop()
    await shop.place("a", NOON)
    assert await shop.timer().fire_due(now=NOON) == 1


@on_one_node_and_three
@pytest.mark.parametrize("loss", ["STREAM.DELETE", "STREAM.PURGE"])
async def test_a_bucket_that_is_lost_under_a_worker_is_rebuilt(shop, site, loss, caplog):
    for id in ("a", "b", "paid"):
        await shop.place(id, NOON)
    await shop.orders.execute("paid", pay)
    timer = shop.timer(lease=1)
    async with running(timer):
        await timer.caught_up(PATIENCE)
        caplog.clear()
        await site.api(loss, stream=bucket_of(site))
        await until(lambda: "taken over or reset" in caplog.text)
        await timer.caught_up(PATIENCE)  # A cluster ignores requests about a stream being created.
        assert await keys_in(site) == ["expiry", "expiry.a", "expiry.b"]
        await shop.place("now", after(0))
        await until(lambda: shop.has_expired("now"))
    assert await shop.timer(lease=1).fire_due(now=NOON) == 2


async def test_a_bucket_that_is_lost_between_runs_is_rebuilt(shop, site):
    await shop.place("a", NOON)
    timer = shop.timer()
    await timer.fire_due()
    await site.api("STREAM.DELETE", stream=bucket_of(site))
    assert await timer.fire_due(now=NOON) == 1


async def test_a_damaged_entry_is_looked_at(shop, site):
    await shop.place("a", NOON)
    await shop.timer().fire_due()
    await site.foreign(f"$KV.natsoc-timers-{site.stream}.expiry.a", b"nonsense")
    assert await shop.timer().fire_due() == 0
    assert await shop.timer().fire_due(now=NOON) == 1


async def test_after_a_restore_and_a_reset_the_restored_deadlines_count(shop, site, open_shop):
    await shop.place("a", NOON)
    backup = await back_up(site.nc, site.stream)
    await shop.place("a", NOON + DAY)
    await shop.place("lost", NOON)
    await shop.timer().fire_due()
    await site.api("STREAM.DELETE")
    await restore(site.nc, backup)
    shop = await open_shop()
    timer = shop.timer()
    with pytest.raises(HistoryLost):
        await soon(timer.run())
    with pytest.raises(HistoryLost):
        await timer.fire_due(now=NOON)
    await timer.reset()
    assert await timer.fire_due(now=NOON) == 1 and await shop.expired() == ["a"]


@on_one_node_and_three
async def test_a_new_revision_builds_its_own_index_beside_the_old_one(shop, open_shop):
    def sooner(order):
        return None if order.ends else order.pay_by - DAY

    new = await open_shop()
    ids = [str(n) for n in range(30)]
    old = shop.timer()
    async with running(old):
        await old.wait(await shop.place("old", after(3600)))
        timer = new.timer(due=sooner, revision=2)
        async with running(timer):
            await until(lambda: shop.has_expired("old"))
            await asyncio.gather(*(shop.place(id, after(0)) for id in ids))  # Both fire these.
            await until(lambda: shop.has_expired("old", *ids))
            for each in (old, timer):
                await each.caught_up()
                assert (each.name, (await in_state(each, "working")).error) == ("expiry", None)
    assert await shop.has_expired("old", *ids)


@on_one_node_and_three
async def test_of_writes_at_once_to_one_entry_one_wins_and_none_is_an_error(shop):
    session = shop.log._connected()
    entries = session.bucket("timers", None)
    revision = 0
    await entries.put("other", b"x", session.deadline())
    for _ in range(10):
        puts = (entries.put("a", b"x", session.deadline(), revision=revision) for _ in range(8))
        (revision,) = filter(None, await asyncio.gather(*puts))
        assert (await entries.get("a", session.deadline())).sequence == revision


async def take_lease(timer, owner):
    """What a worker has when it begins, with nothing running."""
    store = timer._bind()[0].store
    old = await store.load()
    lease = Lease(store, await store.swap(old, old._replace(owner=owner)), lambda _: None)
    index = Index(store, lease)
    index.revisions = {each.id: each.revision async for each in store.entries(lease.stored.beat)}
    return index


async def times_in(timer):
    store = timer._bind()[0].store
    last = (await store.bucket.describe(store.session.deadline())).last_sequence
    return {entry.id: entry.due async for entry in store.entries(last)}


@on_one_node_and_three
@pytest.mark.parametrize("stale", [None, 99], ids=["erases", "puts off"])
@pytest.mark.parametrize("deposed_is_first", [True, False])
async def test_a_deposed_worker_cannot_undo_its_successors_entry(shop, stale, deposed_is_first):
    await shop.place("a", NOON)
    timer = shop.timer()
    await timer.fire_due()
    deposed, successor = [await take_lease(timer, owner) for owner in ("one", "two")]
    if deposed_is_first:
        await deposed.write({"a": stale})
    await successor.write({"a": 7})
    with pytest.raises(Deposed):
        await deposed.write({"a": 98} if deposed_is_first else {"a": stale})
    assert await times_in(timer) == {"a": 7}


@pytest.mark.parametrize(
    ("config", "works"),
    [
        ({}, True),
        ({"max_age": 3600 * 10**9}, False),
        ({"discard": "old", "max_bytes": 10**6}, False),
    ],
    ids=["plain", "max_age", "discard old"],
)
async def test_an_operators_bucket_works_unless_it_drops_old_values(shop, site, config, works):
    name = bucket_of(site)
    plain = {"name": name, "subjects": [f"$KV.{name[3:]}.>"], "max_msgs_per_subject": 1}
    await site.api("STREAM.CREATE", plain | config, stream=name)
    await shop.place("a", NOON)
    if not works:
        with pytest.raises(Unsupported, match="drops old values"):
            await soon(shop.timer().run())
        return
    assert await shop.timer().fire_due(now=NOON) == 1
    assert await times_in(shop.timer()) == {}


def test_a_time_that_keeps_being_put_off_does_not_grow_the_timetable():
    timetable = Timetable()
    timetable.set("first", 0)
    for due in range(1, 10_000):
        timetable.set("sliding", due)
    assert len(timetable._heap) < 100
    assert [timetable.pop(), timetable.next_due, timetable.pop()] == ["first", 9999, "sliding"]


TIMES = st.none() | st.integers(1, 9)
STEPS = st.tuples(st.sampled_from(["set", "take", "finish", "fail"]), st.sampled_from("abc"), TIMES)


@given(st.lists(STEPS, max_size=40))
def test_the_agenda_never_forgets_the_latest_time_nor_looks_twice_at_once(steps):
    agenda = Agenda(slots=2)
    true_times = {}
    looking = {}
    for step, id, time in steps:
        if step == "set":
            agenda.set(id, time)
            true_times[id] = time
        elif step == "take" and (taken := agenda.take(time or 0)):
            assert taken not in looking and len(looking) < 2
            looking[taken] = true_times[taken]  # It may be out of date when the look ends.
        elif step == "finish" and id in looking:
            agenda.finish(id, looking.pop(id))
        elif step == "fail" and id in looking:
            del looking[id]
            agenda.fail(id, 5) if time else agenda.fail_in_place(id, 0)
    for id, time in looking.items():
        agenda.finish(id, time)
    agenda.end_pauses(5, 0)
    looked_at = {}
    while agenda.next_due < 10:
        time = agenda.next_due
        id = agenda.take(time)
        looked_at[id] = time
        agenda.finish(id, None)
    assert all(looked_at[id] <= time for id, time in true_times.items() if time)
    assert not agenda.failures


def a_day_sooner(order):
    return order.pay_by - DAY  # also of one that is paid


@on_one_node_and_three
async def test_deadlines_follow_a_new_due_with_no_new_revision(shop, open_shop):
    async def put_off(unit, id, now):
        new.calls.append(id)
        await unit.execute(new.orders, id, lambda _: Placed(pay_by=NOON + 9 * DAY))

    for id in ("unpaid", "paid"):
        await shop.place(id, NOON)
    await shop.orders.execute("paid", pay)
    assert await shop.timer().fire_due(now=NOON - DAY) == 0
    new = await open_shop()
    assert await new.timer(due=a_day_sooner, work=put_off).fire_due(now=NOON - DAY) == 2
    assert sorted(new.calls) == ["paid", "unpaid"]


async def test_no_deadline_waits_for_a_refresh(shop, monkeypatch):
    async def never(*_):
        await asyncio.Event().wait()

    await shop.place("old", after(-1))
    await shop.timer().fire_due(now=after(-60))
    monkeypatch.setattr(folding.Folding, "as_of", never)
    timer = shop.timer(due=lambda order: unpaid_until(order))
    async with running(timer):
        await timer.wait(await shop.place("new", after(0)))
        await until(lambda: shop.has_expired("old", "new"))


@pytest.mark.parametrize("kept", [1000, 5], ids=["all fit into memory", "few do"])
async def test_a_new_timer_folds_each_event_at_most_twice(shop, monkeypatch, kept):
    def counting(order, event):
        folds.append(event)
        return evolve(order, event)

    monkeypatch.setattr(folding, "RECENT", kept)
    monkeypatch.setattr(timer_module, "_BATCH", 10)
    for day in range(10):
        for id in range(40):  # The count depends on their order, which only this makes sure of.
            await shop.place(id, NOON + day * DAY)
    folds = []
    shop.orders = Repository(shop.store, initial=Order, evolve=counting, cache=0)
    timer = shop.timer()
    await timer.fire_due()
    assert len(folds) <= (400 if kept > 40 else 440)
    assert list((await times_in(timer)).values()) == [to_nanoseconds(NOON + 9 * DAY)] * 40
