"""The cache never changes an answer."""

import dataclasses
import gc
import pickle
import sys
import threading
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

import pytest
from pydantic import BaseModel, ConfigDict

from natsoc import Conflict, Event, EventStore, InvalidInput, Log, Repository, atomically
from tests.domain.support import (
    Account,
    Counting,
    Overdrawn,
    accounts_on,
    deposit,
    deposits,
    key_of_first_commit,
    on_one_node_and_three,
    withdraw,
)


@pytest.fixture
async def stale(site):
    """Has a balance of 1 at version 1 cached, while the stream has 11 at version 2."""
    accounts = await site.accounts(attempts=1)
    await accounts.execute("a", deposit(1))
    await (await site.accounts()).execute("a", deposit(10), key="theirs")
    return accounts


async def test_a_load_is_fresh(stale):
    assert (await stale.load("a")).state == Account(11)


@on_one_node_and_three
async def test_a_withdrawal_is_not_refused_on_a_stale_balance(stale):
    assert (await stale.execute("a", withdraw(11))).state == Account(0)


async def test_a_stale_cache_uses_up_no_attempt(stale):
    assert (await stale.execute("a", deposit(100))).state == Account(111)


async def test_a_no_op_is_not_reported_on_a_stale_state(stale):
    result = await stale.execute("a", lambda account: deposits(100) if account.balance > 1 else [])
    assert result.state == Account(111)


async def test_the_present_version_meets_expect(stale):
    assert (await stale.execute("a", deposit(100), expect=2)).version == 3


@pytest.mark.parametrize("decide", [deposit(1), deposit(), withdraw(99)])
async def test_the_cached_version_does_not_meet_expect(stale, decide):
    with pytest.raises(Conflict) as caught:
        await stale.execute("a", decide, expect=1)
    assert (caught.value.expected, caught.value.actual) == (1, 2)


@on_one_node_and_three
@pytest.mark.parametrize("decide", [deposit(1), deposit(1, 2), deposit(), withdraw(99)])
async def test_a_key_that_the_cache_has_not_seen_is_found(stale, decide):
    result = await stale.execute("a", decide, key="theirs")
    assert (result.duplicate, result.events, result.state) == (True, deposits(10), Account(11))


@on_one_node_and_three
async def test_a_purged_aggregate_is_new_again(site, accounts):
    for id in "abc":
        await accounts.execute(id, deposit(5))
    await site.purge("account.>")
    assert (await accounts.load("a")).version == 0
    with pytest.raises(Overdrawn):
        await accounts.execute("b", withdraw(5))
    await (await site.accounts()).execute("c", deposit(1, 1))
    assert (await accounts.execute("c", deposit(1))).state == Account(3)


async def test_a_repeat_of_a_purged_command_is_a_duplicate_within_the_window(site, accounts):
    first = await accounts.execute("a", deposit(5), key="k")
    await site.purge("account.a.>")
    for each in (accounts, await site.accounts()):
        again = await each.execute("a", deposit(5), key="k")
        assert (again.duplicate, again.position) == (True, first.position)
        assert (again.state, again.events, again.version) == (Account(0), [], 0)


async def test_the_cache_does_not_outlive_a_connection(site):
    log = Log(site.stream, subjects=["account.>"])
    accounts = accounts_on(log)
    async with log.connect(site.nc):
        await accounts.execute("a", deposit(5))
    await site.api("STREAM.DELETE")
    async with log.connect(site.nc):
        await accounts.store.append("a", deposits(1), expect=0)
        assert (await accounts.execute("a", deposit(1))).state == Account(2)


@pytest.mark.parametrize(("size", "folded"), [(0, 6), (1, 6), (2, 4), (3, 3)])
async def test_the_latest_aggregates_are_kept(site, store, size, folded):
    for id in "abc":
        await store.append(id, deposits(1), expect=0)
    evolve = Counting()
    accounts = await site.accounts(evolve=evolve, cache=size)
    for id in "abacab":
        await accounts.load(id)
    assert evolve.calls == folded


class Tagged(Event):
    tags: list[str]


@dataclass
class Mutable:
    lists: list = field(default_factory=list)


@dataclass(frozen=True)
class FrozenOutside:
    lists: list = field(default_factory=list)


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)
    lists: list = []


class Tuple(NamedTuple):
    lists: list


SHARED = Mutable()


@pytest.mark.parametrize(
    "initial", [Mutable, FrozenOutside, FrozenModel, lambda: Tuple([]), lambda: SHARED]
)
async def test_code_that_mutates_states_and_events_cannot_corrupt_the_cache(log, initial):
    def evolve(state, event):
        state.lists.append(event.tags)
        return state

    def careless(state):
        state.lists.append("decide")
        return [Tagged(tags=["x"])]

    def refuse(state):
        state.lists.clear()
        raise Overdrawn

    things = Repository(EventStore(log, "other", Tagged), initial=initial, evolve=evolve)
    result = await things.execute("a", careless)
    result.events[0].tags.append("event")
    result.state.lists[0].append("result")
    (await things.load("a")).state.lists.append("load")
    (await things.load("a", until=1)).state.lists.append("until")
    with pytest.raises(Overdrawn):
        await things.execute("a", refuse)
    assert (await things.execute("a", careless)).state.lists == [["x"], ["x"]]
    assert (await things.load("b")).state.lists == []


async def test_an_immutable_state_is_not_copied(accounts):
    assert (await accounts.execute("a", deposit(1))).state is (await accounts.load("a")).state


async def test_a_state_may_be_a_read_only_mapping(store):
    def evolve(state, event):
        return MappingProxyType({**state, event.cents: True})

    seen = Repository(store, initial=lambda: MappingProxyType({}), evolve=evolve)
    assert (await seen.execute("a", deposit(1, 2))).state == {1: True, 2: True}


async def test_a_state_may_be_nested_as_deep_as_its_history_is_long(store):
    chain = Repository(store, initial=tuple, evolve=lambda state, event: (state, event))
    assert (await chain.execute("a", deposit(*range(1000)))).state[1].cents == 999


async def test_a_state_that_cannot_be_copied_is_refused_before_the_write(site, store):
    locks = Repository(store, initial=list, evolve=lambda state, _: [*state, threading.Lock()])
    with pytest.raises(InvalidInput, match="deepcopy"):
        await locks.execute("a", deposit(1))
    assert await site.count() == 0


@pytest.mark.parametrize("in_a_unit", [False, True])
async def test_too_many_events_are_not_refused_on_a_stale_state(stale, in_a_unit):
    def decide(account):
        return deposits(*[1] * (1001 if account.balance == 1 else 1))

    if in_a_unit:
        await atomically(stale.store.log, lambda unit: unit.execute(stale, "a", decide))
    else:
        await stale.execute("a", decide)
    assert (await stale.load("a")).state == Account(12)


async def test_too_many_events_on_the_true_state_are_refused(site, stale):
    with pytest.raises(InvalidInput, match="1,?000"):
        await stale.execute("a", deposit(*[1] * 1001))
    assert await site.count() == 2


@dataclass(frozen=True)
class Remembering:
    cents: tuple = ()

    @cached_property
    def listed(self):
        return list(self.cents)


class RememberingModel(BaseModel, frozen=True):
    cents: tuple = ()

    @cached_property
    def listed(self):
        return list(self.cents)


@pytest.mark.parametrize("kind", [Remembering, RememberingModel])
@pytest.mark.parametrize("in_a_mapping", [False, True])
@pytest.mark.parametrize("computed_by_evolve", [False, True])
async def test_a_cached_property_cannot_corrupt_the_cache(
    store, kind, in_a_mapping, computed_by_evolve
):
    def evolve(state, event):
        new = kind(cents=(*inner(state).cents, event.cents))
        assert not computed_by_evolve or new.listed
        return outer(new)

    def inner(state):
        return state["inner"] if in_a_mapping else state

    def outer(state):
        return MappingProxyType({"inner": state}) if in_a_mapping else state

    def careless(state):
        inner(state).listed.append("decide")

    things = Repository(store, initial=lambda: outer(kind()), evolve=evolve)
    await things.execute("a", deposit(1))
    await things.execute("a", careless)
    assert inner((await things.load("a")).state).listed == [1]


@pytest.mark.long
async def test_keys_take_little_memory_and_old_ones_are_still_known(site):
    log = await site.log(config={"duplicate_window": 100_000_000})
    accounts = accounts_on(log)

    async def add(numbers):
        for n in numbers:
            await accounts.execute("a", deposit(1), key=f"request-{n}")
        return held_by(accounts._states._cache["a"].keys)

    await accounts.execute("a", deposit(1))
    generated = await key_of_first_commit(site)
    before = await add(range(1500))
    assert await add(range(1500, 4500)) - before < 3000 * 20
    for key, version in ("request-0", 2), (generated, 1):
        repeat = await accounts.execute("a", pytest.fail, key=key)
        assert (repeat.duplicate, repeat.version, repeat.state) == (True, version, Account(4501))
    assert not (await accounts.execute("a", deposit(1), key="new")).duplicate


def held_by(root):
    """The bytes of all the data that `root` refers to."""
    seen = {}
    pending = [root]
    while pending:
        each = pending.pop()
        if id(each) not in seen and not isinstance(each, type):
            seen[id(each)] = sys.getsizeof(each)
            pending += [*gc.get_referents(each), *(each if isinstance(each, dict) else ())]
    return sum(seen.values())


async def test_commits_with_no_key_take_no_room_in_the_cache(store):
    counts = Repository(store, initial=int, evolve=lambda count, _: count + 1)
    for _ in range(1150):
        await counts.execute("a", deposit(1))
    (view,) = counts._states._cache.values()
    assert view.state.value == 1150 and held_by([view.tip, view.state, view.keys]) < 8000


class Copied:
    copies = 0

    def __deepcopy__(self, _):
        Copied.copies += 1
        return Copied()


async def test_a_mutable_state_is_copied_twice_for_a_command_and_once_if_its_result_is_read(store):
    things = Repository(store, initial=Copied, evolve=lambda state, _: state)
    await things.execute("a", deposit(1))
    Copied.copies = 0
    results = [await things.execute("a", deposit(1)) for _ in range(10)]
    assert Copied.copies == 20
    assert results[0].state is results[0].state and Copied.copies == 21


async def test_a_result_with_a_mutable_state_is_still_a_plain_value(store):
    def evolve(state, event):
        state.append(event.cents)
        return state

    lists = Repository(store, initial=list, evolve=evolve)
    results = [await lists.execute("a", deposit(n)) for n in range(4)]
    assert dataclasses.asdict(results[0])["state"] == [0]
    assert pickle.loads(pickle.dumps(results[1])) == results[1] and "[0, 1, 2]" in repr(results[2])
    assert dataclasses.replace(results[3], version=0).state == [0, 1, 2, 3]
    assert not hasattr(results[3], "stat")


@pytest.mark.parametrize("keep", [slice(None), slice(1, None), slice(None, None, -1)])
async def test_the_unchanged_parts_of_a_frozen_state_are_not_inspected_again(store, keep):
    class Line(tuple):
        __slots__ = ()

        def __iter__(self):
            inspected.append(self)
            return super().__iter__()

    def evolve(state, event):
        return Account((*state.balance[keep], Line([event.cents])))

    inspected = []
    lines = tuple(Line([n]) for n in range(100))
    orders = Repository(store, initial=lambda: Account(lines), evolve=evolve)
    await orders.execute("a", deposit(100))
    inspected.clear()
    assert (await orders.execute("a", deposit(101))).state is (await orders.load("a")).state
    assert inspected == [(101,)]


async def test_a_mutable_part_is_noticed_wherever_it_joins_a_frozen_state(store):
    def evolve(state, event):
        return (*state[: event.cents], (event.cents, []), *state[event.cents + 1 :])

    things = Repository(store, initial=lambda: tuple((n, ()) for n in range(20)), evolve=evolve)
    for place in (0, 7, 20):
        (await things.execute(place, deposit(place))).state[place][1].append("mutated")
        assert (await things.load(place)).state[place] == (place, [])


async def test_no_refusal_rests_on_an_earlier_read_that_found_the_aggregate_empty(site):
    accounts = await site.accounts(attempts=1)
    for id in range(10):  # After these, a command expects its aggregate to be new.
        await accounts.execute(id, deposit(1))
    await accounts.store.read("a")
    await (await site.accounts()).execute("a", deposit(100))
    assert (await accounts.execute("a", withdraw(10))).state == Account(90)
