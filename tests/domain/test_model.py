"""Random work through several logs on one real stream agrees with lists in memory."""

import asyncio
import math
import os
from dataclasses import dataclass, field
from typing import NamedTuple

import nats
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from natsoc import ANY, EXISTS, Conflict, Snapshots, atomically
from natsoc._log.write import tickets
from tests.domain.support import (
    Account,
    Overdrawn,
    Site,
    accounts_on,
    amounts,
    deposits,
    versions,
)

IDS = ["a", "a.b", "*"]
TOKENS = {"a": "a", "a.b": "a%2Eb", "*": "%2A"}

ids = st.sampled_from(IDS)
processes = st.integers(0, 2)
keys = st.none() | st.sampled_from("jklmn")
changes = st.lists(st.integers(-6, 9), max_size=3)
expectations = st.sampled_from(["present", "present", "behind", "ahead", ANY, EXISTS])
options = st.tuples(st.sampled_from([0, 1, 1024]), st.sampled_from([None, 1, 4]))


class Write(NamedTuple):
    version: int
    cents: list[int]
    position: object


@dataclass
class Aggregate:
    cents: list[int] = field(default_factory=list)
    keys: dict[str, Write] = field(default_factory=dict)

    @property
    def version(self):
        return len(self.cents)

    @property
    def state(self):
        return Account(sum(self.cents))

    def expect(self, kind):
        """The argument for this kind of expectation, and whether it holds."""
        if kind in (ANY, EXISTS):
            return kind, kind is ANY or self.version > 0
        version = max(0, self.version + {"present": 0, "behind": -1, "ahead": 1}[kind])
        return version, version == self.version

    def add(self, cents, key=None, position=None):
        self.cents += cents
        if key and cents:
            self.keys[key] = Write(self.version, cents, position)


def change(cents):
    def decide(account):
        if account.balance + sum(cents) < 0:
            raise Overdrawn
        return deposits(*cents)

    return decide


class Bank(RuleBasedStateMachine):
    def __init__(self, runner, urls, replicas):
        super().__init__()
        self.run = runner.run
        name = f"MODEL_{os.urandom(6).hex()}"
        self.site = Site(urls, name, replicas, self.run(nats.connect(urls[0])))
        self.model = {id: Aggregate() for id in IDS}
        self.unit_keys = {}
        self.processes = []

    def start(self, n, cache, every):
        log = self.run(self.site.log(self.site.urls[n % len(self.site.urls)]))
        return accounts_on(log, cache=cache, snapshots=every and Snapshots(Account, every=every))

    def teardown(self):
        site = self.site
        try:
            for accounts in self.processes:
                for id, aggregate in self.model.items():
                    assert self.run(accounts.load(id)).state == aggregate.state
                    assert amounts(self.run(accounts.store.read(id))) == aggregate.cents
        finally:
            self.run(site.exits.aclose())
            for stream in (site.stream, f"KV_natsoc-snapshots-{site.stream}"):
                self.run(site.api("STREAM.DELETE", stream=stream, check=False))
            self.run(site.nc.close())

    @initialize(each=st.tuples(options, options, options))
    def connect(self, each):
        self.processes = [self.start(n, *chosen) for n, chosen in enumerate(each)]

    @rule(n=processes, chosen=options)
    def restart(self, n, chosen):
        self.processes[n] = self.start(n, *chosen)

    @rule(id=ids, cents=st.integers(0, 9))
    def write_as_a_foreigner(self, id, cents):
        self.run(self.site.foreign_deposit(TOKENS[id], cents))
        self.model[id].add([cents])

    @rule(n=processes, id=ids)
    def write_enough_commits_for_another_level_of_links(self, n, id):
        for cents in range(21):
            self.run(self.processes[n].execute(id, lambda _, cents=cents: deposits(cents)))
            self.model[id].add([cents])

    @rule(n=processes, id=ids, cents=changes, kind=expectations, key=keys)
    def append(self, n, id, cents, kind, key):
        aggregate = self.model[id]
        expect, holds = aggregate.expect(kind)
        call = self.processes[n].store.append(id, deposits(*cents), expect=expect, key=key)
        if first := aggregate.keys.get(key):
            result = self.run(call)
            assert result.duplicate
            assert (result.version, result.position) == (first.version, first.position)
        elif not holds:
            self.conflicts(call, aggregate)
        else:
            result = self.run(call)
            aggregate.add(cents, key, result.position)
            assert (result.duplicate, result.version) == (False, aggregate.version)

    @rule(n=processes, id=ids, cents=changes, kind=st.none() | expectations, key=keys)
    def execute(self, n, id, cents, kind, key):
        aggregate = self.model[id]
        expect, holds = aggregate.expect(kind) if kind else (None, True)
        call = self.processes[n].execute(id, change(cents), expect=expect, key=key)
        if first := aggregate.keys.get(key):
            result = self.run(call)
            assert (result.duplicate, result.state) == (True, aggregate.state)
            assert Write(result.version, [e.cents for e in result.events], result.position) == first
        elif not holds:
            self.conflicts(call, aggregate)
        elif aggregate.state.balance + sum(cents) < 0:
            with pytest.raises(Overdrawn):
                self.run(call)
        else:
            result = self.run(call)
            aggregate.add(cents, key, result.position)
            assert (result.duplicate, result.events) == (False, deposits(*cents))
            assert (result.state, result.version) == (aggregate.state, aggregate.version)

    @rule(n=processes, steps=st.lists(st.tuples(ids, changes), max_size=4), key=keys)
    def work_on_several(self, n, steps, key):
        accounts = self.processes[n]

        async def work(unit):
            return [(await unit.execute(accounts, id, change(cents))).state for id, cents in steps]

        balances = {id: self.model[id].state.balance for id in IDS}
        states = []
        for id, cents in steps:
            balances[id] += sum(cents)
            states.append(Account(balances[id]))
        call = atomically(accounts.store.log, work, key=key, attempts=1)
        if key in self.unit_keys:
            done = self.run(call)
            assert (done.duplicate, done.position) == (True, self.unit_keys[key])
        elif any(state.balance < 0 for state in states):
            with pytest.raises(Overdrawn):
                self.run(call)
        else:
            done = self.run(call)
            assert done.value == states
            assert (done.position is not None) == any(cents for _, cents in steps)
            for id, cents in steps:
                self.model[id].add(cents)
            if key and done.position:
                self.unit_keys[key] = done.position

    @rule(n=processes, id=ids, other=processes, key=keys, in_a_unit=st.booleans())
    def spend_all_that_another_process_has_just_added_to(self, n, id, other, key, in_a_unit):
        self.load(n, id, None)
        self.append(other, id, [7], ANY, None)
        everything = [-self.model[id].state.balance]
        if in_a_unit:
            self.work_on_several(n, [(id, everything)], key)
        else:
            self.execute(n, id, everything, None, key)

    @rule(id=ids, ticket=st.sampled_from(["0", "7", "9" * 20, "-"]))
    def announce_as_a_stranger_who_then_dies(self, id, ticket):
        text = f"{'f' * 16} {ticket} account.{TOKENS[id]}.>"
        self.run(self.site.nc.publish(f"_natsoc-live.{self.site.stream}.turns", text.encode()))
        self.run(self.site.nc.flush())

    @rule(n=processes)
    def announce_nothing_from_now_on(self, n):
        """As if it had no permission, or all its announcements were lost."""
        self.processes[n].store.log._connected().turns._tickets._silent_until = math.inf

    @rule(calls=st.lists(st.tuples(processes, ids, ids), min_size=2, max_size=12))
    def race(self, calls):
        """Each call deposits the versions that it saw, so its events tell what it rested on."""

        def add_version(accounts, id, other):
            async def work(unit):
                for each in dict.fromkeys([id, other]):
                    version = (await unit.load(accounts, each)).version
                    await unit.execute(accounts, each, lambda _, version=version: deposits(version))

            return atomically(accounts.store.log, work)

        async def run_all():
            await asyncio.gather(*(add_version(self.processes[n], *two) for n, *two in calls))

        self.run(run_all())
        for _, *two in calls:
            for id in set(two):
                self.model[id].add([self.model[id].version])

    @rule(n=processes, id=ids, until=st.none() | st.integers(0, 30))
    def load(self, n, id, until):
        loaded = self.run(self.processes[n].load(id, until=until))
        cents = self.model[id].cents
        assert (loaded.state.balance, loaded.version) == (sum(cents[:until]), len(cents[:until]))

    @rule(
        n=processes,
        id=ids,
        after=st.integers(0, 25),
        until=st.none() | st.integers(0, 50),
        last=st.none() | st.integers(1, 25),
    )
    def read(self, n, id, after, until, last):
        history = self.run(self.processes[n].store.read(id, after=after, until=until, last=last))
        numbered = list(enumerate(self.model[id].cents, 1))[:until]
        wanted = numbered[after:][-last if last else 0 :]
        assert list(zip(versions(history), amounts(history), strict=True)) == wanted
        assert history.version == len(numbered)

    @rule(n=processes)
    def list_ids(self, n):
        async def listed():
            return sorted([id async for id in self.processes[n].store.ids()])

        assert self.run(listed()) == sorted(id for id in IDS if self.model[id].cents)

    def conflicts(self, call, aggregate):
        with pytest.raises(Conflict) as caught:
            self.run(call)
        assert caught.value.actual == aggregate.version


@pytest.mark.long
@pytest.mark.parametrize(("replicas", "examples"), [(1, 10), (3, 2)], ids=["R1", "R3"])
def test_random_work_agrees_with_a_model_in_memory(urls, replicas, examples, monkeypatch):
    monkeypatch.setattr(tickets, "LAPSE_SECONDS", 0.05)
    with asyncio.Runner() as runner:
        run_state_machine_as_test(
            lambda: Bank(runner, urls, replicas),
            settings=settings(max_examples=examples, stateful_step_count=50),
        )
