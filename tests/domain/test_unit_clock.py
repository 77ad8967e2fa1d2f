"""A unit's clock stops for the caller's code, and for none of natsoc's own reads."""

import asyncio
from time import monotonic

import pytest

from natsoc import Event, EventStore, InvalidInput, Removed, Repository, Unique, atomically
from natsoc._domain import store as store_module
from natsoc._domain.attempt import Attempt
from tests.domain.support import deposit


class Opened(Event):
    region: str


async def test_a_removal_has_its_time_although_work_took_longer_than_the_timeout(site):
    log = await site.log(timeout=2)
    store = EventStore(log, "account", Opened | Removed, layout="account.{id}.{region}.{type}")
    accounts = Repository(store, initial=int, evolve=lambda count, _: count + 1)
    await store.append("a", [Opened(region="north")], expect=0)

    async def work(unit):
        await unit.load(accounts, "a")
        await asyncio.sleep(2.1)  # stands for a slow call to another service
        await unit.remove(accounts, "a")  # which reads the newest event, for its region

    await atomically(log, work)
    assert (await store.read("a")).events[-1].subject == "account.a.north.Removed"


async def test_a_read_in_a_unit_has_one_timeout_for_its_guard_and_its_events(
    log, accounts, monkeypatch
):
    await accounts.execute("a", deposit(1))
    load_and_guard = Attempt.load_and_guard
    open_history = store_module.open_history
    times = {}

    async def note_start(*arguments):
        view = await load_and_guard(*arguments)
        times["guarded"] = monotonic()
        return view

    async def note_deadline(session, filter, deadline, floor):
        times["deadline set"] = deadline.began
        return await open_history(session, filter, deadline, floor)

    monkeypatch.setattr(Attempt, "load_and_guard", note_start)
    monkeypatch.setattr(store_module, "open_history", note_deadline)
    await atomically(log, lambda _: accounts.store.read("a"))
    assert times["deadline set"] < times["guarded"]


async def test_a_claim_on_a_unit_that_has_ended_is_refused_as_such(log):
    names = Unique(log, "other", secret="x" * 32)

    async def work(unit):
        return unit

    unit = (await atomically(log, work)).value
    unit._attempt.deadline = unit._attempt.deadline.later(-3600)
    with pytest.raises(InvalidInput):
        await names.claim(unit, "ann", owner=1)
