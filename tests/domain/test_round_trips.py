import pytest

from natsoc import ANY, Snapshots, atomically
from tests.domain.support import (
    Account,
    accounts_on,
    deposit,
    deposits,
    measure,
    on_one_node_and_three,
)


@pytest.fixture
async def watched(site, proxy):
    return accounts_on(await site.log(proxy.url))


@on_one_node_and_three
@pytest.mark.parametrize("key", [None, "k"])
async def test_a_command_on_a_cached_aggregate_is_one_round_trip(proxy, watched, key):
    await watched.execute("a", deposit(1))
    for size in (1, 3):
        command = watched.execute("a", deposit(*[1] * size), key=key and f"{key}{size}")
        traffic = await measure(proxy, command)
        assert (traffic.round_trips, traffic.requests) == (1, ["account.a.Deposited"] * size)


async def test_a_unit_on_cached_aggregates_is_one_round_trip(proxy, watched):
    async def work(unit):
        await unit.load(watched, "read")
        await unit.execute(watched, "a", deposit(1))
        await unit.execute(watched, "b", deposit(1))

    await watched.execute("first", deposit(1))
    await atomically(watched.store.log, work)
    traffic = await measure(proxy, atomically(watched.store.log, work, key="k"))
    assert (traffic.round_trips, traffic.result.duplicate) == (1, False)


async def test_an_append_is_two_round_trips_and_then_one(proxy, watched, store):
    await store.append("old", deposits(1), expect=0)
    await watched.load("none")
    for id, expect, round_trips in ("a", 0, 2), ("a", 1, 1), ("a", ANY, 1), ("old", 1, 2):
        traffic = await measure(proxy, watched.store.append(id, deposits(1), expect=expect))
        assert traffic.round_trips == round_trips


async def test_a_first_command_confirms_only_once_that_its_aggregate_is_new(proxy, watched, store):
    await store.append("old", deposits(1), expect=0)
    # The very first also reads the store's first event, to see whether that has a tenant.
    for id, requests in ("a", 4), ("b", 3):
        traffic = await measure(proxy, watched.execute(id, deposit(1)))
        assert (traffic.round_trips, len(traffic.requests)) == (requests, requests)


@on_one_node_and_three
async def test_a_load_of_20_events_is_two_round_trips(site, proxy, watched, accounts):
    for _ in range(20):
        await accounts.execute("a", deposit(1))
        await accounts.execute("b", deposit(1))
    traffic = await measure(proxy, watched.load("a"))
    assert traffic.result.state == Account(20)
    assert traffic.requests.count(f"$JS.API.DIRECT.GET.{site.stream}") == 19
    # The leader is asked for what a replica does not have yet.
    asked_again = "MSG.GET" in traffic.requests[-1]
    assert traffic.round_trips == 2 + asked_again
    assert site.replicas > 1 or not asked_again


async def test_looking_for_the_end_of_a_units_commit_adds_no_round_trip_to_a_load(
    proxy, watched, accounts
):
    async def work(unit):
        for id in "ab":
            await unit.execute(accounts, id, deposit(1))

    for _ in range(20):
        await atomically(accounts.store.log, work)
    traffic = await measure(proxy, watched.load("a"))
    assert (traffic.result.state, traffic.round_trips) == (Account(20), 2)
    assert len((await measure(proxy, watched.load("a"))).requests) == 1


async def test_a_cached_load_fetches_only_what_is_new(proxy, watched, accounts):
    await watched.execute("a", deposit(*[1] * 50))
    assert len((await measure(proxy, watched.load("a"))).requests) == 1
    await accounts.execute("a", deposit(1, 1, 1))
    traffic = await measure(proxy, watched.load("a"))
    assert (traffic.result.version, traffic.round_trips, len(traffic.requests)) == (53, 2, 4)


async def test_1000_events_in_1000_commits_take_four_round_trips(site, proxy, watched, accounts):
    for n in range(1000):
        await accounts.execute("a", deposit(n))
        if n % 3:
            await accounts.store.log.publish("other.x", b"", expect=None)

    traffic = await measure(proxy, watched.load("a"))
    assert traffic.result.state == Account(sum(range(1000)))
    assert traffic.round_trips <= 4 and len(traffic.requests) == 1000

    traffic = await measure(proxy, watched.store.read("a", last=5))
    assert (traffic.round_trips, len(traffic.requests)) == (2, 5)
    traffic = await measure(proxy, watched.store.read("a", after=100, until=103))
    assert [recorded.data.cents for recorded in traffic.result.events] == [100, 101, 102]
    assert traffic.round_trips <= 4 and len(traffic.requests) < 10


async def test_foreign_events_are_linked_by_the_next_commit(site, proxy, watched, accounts):
    for _ in range(10):
        await site.foreign_deposit("a", 1)
        await accounts.execute("a", deposit(1))
    for _ in range(99):
        await site.foreign_deposit("adopted", 1)
    await accounts.store.append("adopted", deposits(1), expect=99)
    for id, events in [("a", 20), ("adopted", 100)]:
        traffic = await measure(proxy, watched.load(id))
        assert (traffic.result.state, traffic.round_trips) == (Account(events), 2)
        assert len(traffic.requests) == events


async def test_a_snapshot_spares_the_events_before_it(site, proxy):
    snapshots = Snapshots(Account, every=100)
    writer = await site.accounts(snapshots=snapshots)
    await writer.execute("a", deposit(*[1] * 100))
    await writer.execute("a", deposit(1, 1))
    reader = accounts_on(await site.log(proxy.url), snapshots=snapshots, cache=0)
    await reader.load("a")
    traffic = await measure(proxy, reader.load("a"))
    assert (traffic.result.state, traffic.round_trips) == (Account(102), 2)
    assert len(traffic.requests) == 4
