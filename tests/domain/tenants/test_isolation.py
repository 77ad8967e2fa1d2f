"""Two tenants use the same ids, keys and owners through every public call.

Their calls take turns on one stream. Each tenant's calls are then made alone, on stores that have
no tenants. Whatever it can observe must be the same both times.
"""

import asyncio
import tempfile
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from itertools import count
from pathlib import Path

import nats
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from sqlalchemy.ext.asyncio import create_async_engine

import natsoc
from natsoc import ANY, KvCheckpoint, LogCheckpoint, NatsocError, Projection, atomically, context
from natsoc._cli.app import run
from tests.domain.removal.support import kept_in, server_options, until_deleted
from tests.domain.support import Deposited, Site, deposit, deposits
from tests.domain.tenants.support import (
    ODD_NAMES,
    START,
    SUBJECTS,
    Mentioned,
    Named,
    Service,
    listed,
    rows_of,
)
from tests.support import PATIENCE, until

IDS = ["1", "b", "b.c"]
"""With the tenants `a` and `a.b`, a careless join would make two of these the same."""
POISON = 13
BY_A_SAGA = 1000

_streams = count()


class Calls:
    """Each method is a call that a tenant can make. It returns what the tenant learns."""

    def __init__(self, service):
        self.service = service

    async def append(self, id, other, cents, key):
        done = await self.service.store.append(id, deposits(cents), expect=ANY, key=key)
        return done.version, done.duplicate

    async def create(self, id, other, cents, key):
        return (await self.service.store.append(id, deposits(cents), expect=0)).version

    async def execute(self, id, other, cents, key):
        fingerprint = key and str(cents % 2)
        done = await self.service.accounts.execute(
            id, deposit(cents), key=key, fingerprint=fingerprint
        )
        return done.state, done.events, done.version, done.duplicate

    async def transfer(self, id, other, cents, key):
        async def work(unit):
            await unit.execute(self.service.accounts, id, deposit(-cents))
            return (await unit.execute(self.service.accounts, other, deposit(cents))).state

        done = await atomically(self.service.log, work, key=key)
        return "duplicate" if done.duplicate else done.value

    async def load(self, id, other, cents, key):
        loaded = await self.service.accounts.load(id, until=cents if key else None)
        return loaded.state, loaded.version

    async def read(self, id, other, cents, key):
        return [shown(event) for event in (await self.service.store.read(id)).events]

    async def ids(self, id, other, cents, key):
        return await listed(self.service.store.ids())

    async def remove(self, id, other, cents, key):
        return (await self.service.store.remove(id, expect=cents)).duplicate

    async def name(self, id, other, cents, key):
        events = [Named(name=f"n{cents}"), Mentioned(friend=other, name=f"m{cents}")]
        return (await self.service.people.execute(id, lambda _: events, key=key)).state

    async def erase(self, id, other, cents, key):
        return await self.service.keyring.erase(id) is None

    async def claim(self, id, other, cents, key):
        await atomically(self.service.log, lambda u: self.service.names.claim(u, other, owner=id))

    async def release(self, id, other, cents, key):
        value = other if key else None
        await atomically(self.service.log, lambda u: self.service.names.release(u, value, owner=id))

    async def owner(self, id, other, cents, key):
        owner = await self.service.names.owner(id)
        assert owner is None or owner.tenant == natsoc.current_tenant()
        return owner and owner.id


def shown(event):
    assert event.tenant == natsoc.current_tenant()
    return event.store, event.aggregate_id, event.version, event.data


class World:
    """One stream, and what each tenant has observed in it. Without tenants, that one is `None`."""

    def __init__(self, site, services, tenants, folder):
        self.site = site
        self.services = services
        self.service = services[0]
        self.tenants = tenants
        self.folder = folder
        self.seen = {tenant: defaultdict(list) for tenant in tenants}

    def note(self, tenant, where, what):
        self.seen[tenant][where].append(what)

    async def live(self, calls):
        async with AsyncExitStack() as feeds:
            await self.make(calls[: len(calls) // 2])
            for tenant in self.tenants:
                for id in (None, "1"):
                    await feeds.enter_async_context(self.following(tenant, id))
            await self.make(calls[len(calls) // 2 :])
        await self.project()
        await self.run_saga()
        await self.fire_timers()
        await self.fill_table()
        await self.look_afresh("before the purge")
        await self.export()
        await self.purge()
        await self.look_afresh("after the purge")
        return self.seen

    async def make(self, calls):
        for tenant, process, name, *arguments in calls:
            if name == "pause":
                continue
            with context(tenant=tenant):
                try:
                    result = await getattr(Calls(self.services[process]), name)(*arguments)
                except NatsocError as error:
                    owner = getattr(error, "owner", None)
                    result = type(error), getattr(error, "aggregate_id", None), owner and owner.id
            self.note(tenant, "calls", (name, result))

    @asynccontextmanager
    async def following(self, tenant, id):
        async def read():
            with context(tenant=tenant):
                async for event in feed:
                    self.note(tenant, f"feed of {id}", shown(event))

        with context(tenant=tenant):
            feed = self.service.store.follow(id)
        async with feed, asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(read())
            yield
            await feed.caught_up()
            reading.cancel()

    async def project(self):
        async def each(event, _):
            if event.data == Deposited(cents=POISON):
                raise ValueError
            self.note(event.tenant, ("projection", event.store, event.aggregate_id), shown(event))

        async def batch(events, _):
            assert natsoc.current_tenant() is None
            for event in events:
                # An erasure writes to several people at once, and so in no set order.
                where = "batches" if event.store == "account" else ("batches", event.aggregate_id)
                with context(caused_by=event):
                    self.note(event.tenant, where, shown(event))

        stores = [self.service.store, self.service.people.store]
        parking = Projection(
            "each", stores, each, checkpoint=KvCheckpoint(), park_after=1, concurrency=4
        )
        batches = Projection("batches", stores, batch, batch_size=5)

        async def has_no_lag():
            return (await parking.status()).lag == 0

        async with natsoc.running(parking, batches):
            await batches.caught_up(PATIENCE)
            await until(has_no_lag)
        for parked in await parking.parked():
            self.note(parked.tenant, "parked", (parked.store, parked.aggregate_id, parked.count))
        await self.site.api("STREAM.DELETE", stream=f"KV_natsoc-checkpoints-{self.site.stream}")

    async def run_saga(self):
        async def reward(event, unit):
            if event.aggregate_id in IDS and isinstance(event.data, Deposited):
                await unit.execute(self.service.accounts, "bonus", deposit(BY_A_SAGA))

        checkpoint = LogCheckpoint(self.service.log)
        saga = Projection("saga", [self.service.store], reward, checkpoint=checkpoint)
        async with natsoc.running(saga):
            await saga.caught_up(PATIENCE)

    async def fire_timers(self):
        async def make_even(unit, id, now):
            done = await unit.execute(self.service.accounts, id, deposit(1))
            self.note(natsoc.current_tenant(), ("firing", id), done.state)

        await self.service.timer(make_even).fire_due(now=START + timedelta(days=1))

    async def fill_table(self):
        engine = create_async_engine(f"sqlite+aiosqlite:///{self.folder}/model.db")
        table = await self.service.table(engine, None)
        for factor in (1, 2):  # The second refreshes the rows.

            def row(cents, _, factor=factor):
                return {"cents": cents * factor} if cents else None

            view = self.service.filling(engine, table, row)
            async with natsoc.running(view):
                await view.caught_up(PATIENCE)
            for *tenant, id, cents in await rows_of(engine, table):
                self.note(tenant[0] if tenant else None, "rows", (id, cents))
        await engine.dispose()

    async def look_afresh(self, when):
        """With nothing cached, and so from snapshots and the bucket of keys."""
        service = Service(await self.site.log(subjects=SUBJECTS), self.service.per_tenant)
        for tenant in self.tenants:
            with context(tenant=tenant):
                for id in await listed(service.store.ids()):
                    self.note(tenant, when, (id, (await service.accounts.load(id)).state))
                for id in IDS:
                    self.note(tenant, when, (await service.people.load(id)).state)
                    self.note(tenant, when, await Calls(service).read(id, None, None, None))
                    self.note(tenant, when, await Calls(service).owner(id, None, None, None))

    async def command(self, name, *arguments):
        words = [name, self.site.stream, *arguments, *server_options(self.site.urls[0])]
        assert await asyncio.to_thread(run, list(map(str, words))) == 0

    async def export(self):
        for number, tenant in enumerate(self.tenants):
            file = self.folder / f"{number}.jsonl"
            await self.command("export", file, *([f"--tenant={tenant}"] if tenant else []))
            for subject, data in kept_in(file).values():
                store, *_, id, name = ["", *subject.split(".")][-4 if tenant else -3 :]
                if store in ("account", "person"):
                    self.note(tenant, ("export", store, id), (name, data))

    async def purge(self):
        await self.command("purge", "--before", "0s", "--wait", "1ms", "--discard")
        await until_deleted(self.site)


async def observe(urls, replicas, tenants, calls):
    site = Site(urls, f"TENANTS{next(_streams)}", replicas, await nats.connect(urls[0]))
    async with site.exits:
        site.exits.push_async_callback(site.nc.close)
        for bucket in ("snapshots", "checkpoints", "timers", "keys"):
            stream = f"KV_natsoc-{bucket}-{site.stream}"
            site.exits.push_async_callback(site.api, "STREAM.DELETE", stream=stream, check=False)
        site.exits.push_async_callback(site.api, "STREAM.DELETE")
        logs = [await site.log(subjects=SUBJECTS) for _ in range(2)]
        services = [Service(log, per_tenant=tenants != [None]) for log in logs]
        folder = Path(site.exits.enter_context(tempfile.TemporaryDirectory()))
        return await World(site, services, tenants, folder).live(calls)


async def compare(urls, replicas, tenants, calls):
    together = await observe(urls, replicas, tenants, [(tenants[n], *rest) for n, *rest in calls])
    for number, tenant in enumerate(tenants):
        own = [(None, *rest) if n == number else (None, 0, "pause") for n, *rest in calls]
        alone = await observe(urls, replicas, [None], own)
        assert together[tenant] == alone[None]
    return together


NAMES = [name for name in vars(Calls) if not name.startswith("_")]
ids = st.sampled_from(IDS)
keys = st.sampled_from([None, "k", "l"])
cents = st.sampled_from([1, 2, 3, POISON])
either = st.integers(0, 1)
calls = st.tuples(either, either, st.sampled_from(NAMES), ids, ids, cents, keys)
names = st.sampled_from(ODD_NAMES) | st.text(
    st.characters(min_codepoint=1, codec="utf-8"), min_size=1, max_size=20
)

EVERY_CALL = [
    (0, 0, "execute", "b.c", "b", 1, None),
    *[(n, n, name, "1", "b", 1 + n, "k") for name in NAMES if name != "remove" for n in (0, 1)],
    *[(n, 1 - n, "name", "b", "1", 3, "l") for n in (0, 1)],
    *[(n, 1 - n, "claim", "1", "1", 3, "l") for n in (0, 1)],
    *[(n, 0, "transfer", "b", "b.c", 2 + n, "l") for n in (0, 1)],
    (0, 0, "erase", "b", "b", 1, None),
    (0, 1, "release", "1", "1", 1, None),
    (0, 0, "remove", "b", "b", 2, None),
    (1, 0, "append", "1", "b", POISON, None),
    *[(n, 0, "append", "1", "b", 2, None) for n in (0, 1)],
]


@pytest.mark.parametrize("replicas", [1, pytest.param(3, marks=pytest.mark.long)], ids=["R1", "R3"])
async def test_each_tenant_sees_what_it_would_see_alone(urls, replicas, no_retries):
    seen = await compare(urls, replicas, ["a", "a.b"], EVERY_CALL)
    first = seen["a"]
    second = seen["a.b"]
    assert ("remove", False) in first["calls"]
    assert not first["parked"] and second["parked"] == [("account", "1", 2)]
    for where in ("feed of None", "feed of 1", "batches", "rows", "after the purge"):
        assert first[where] and second[where] and first[where] != second[where]
    assert {where[0] for where in [*first, *second]} >= {"projection", "firing", "export"}


@pytest.mark.long
@pytest.mark.timeout(600)
def test_tenants_stay_apart_whatever_their_names_and_calls(natsoc_url, no_retries):
    @settings(max_examples=8, phases=[Phase.explicit, Phase.generate])
    @given(st.lists(names, min_size=2, max_size=2, unique=True), st.lists(calls, min_size=60))
    @example(["*", ">"], EVERY_CALL)
    @example(["a b", "a%20b"], EVERY_CALL)
    def check(tenants, calls):
        asyncio.run(compare([natsoc_url], 1, tenants, calls))

    check()
