"""Tables, parking and timers of a `per_tenant` store."""

from datetime import timedelta
from uuid import uuid4

import pytest
import sqlalchemy as sa

import natsoc
from natsoc import ANY, EventStore, InvalidInput, KvCheckpoint, Projection, Repository, context
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc.sql import SqlCheckpoint
from tests.domain.removal.support import catch_up, entries
from tests.domain.support import Deposited, deposit
from tests.domain.tenants.support import ODD_NAMES, START, add, due_if_odd, rows_of
from tests.projections.support import DURABLE, SQL, change_checkpoint, on, stored_checkpoint
from tests.support import PATIENCE, until


@on(*SQL)
async def test_a_table_has_a_row_for_each_tenant_and_id(service, database):
    table = await service.table(*database)
    for cents, tenant in enumerate(ODD_NAMES):
        await service.pay(tenant, "1", cents)
        await service.pay(tenant, "2", cents)
    view = service.filling(database[0], table)
    await catch_up(view)
    for tenant, id in [("a", "1"), ("ab", "2")]:
        with context(tenant=tenant):
            await service.store.remove(id, expect=ANY)
    await catch_up(view)
    every = {(tenant, id, cents) for cents, tenant in enumerate(ODD_NAMES) for id in "12"}
    assert set(await rows_of(database[0], table)) == every - {("a", "1", 0), ("ab", "2", 3)}


@on(*SQL)
async def test_each_column_of_the_key_has_its_own_type(service, database, no_retries):
    table = await service.table(*database, key_types=(sa.Uuid, sa.Integer))
    tenant = uuid4()
    for each, id in [(tenant, 7), (tenant, 8), ("acme", 7), (tenant, "007")]:
        await service.pay(each, id, 5)
    with context(tenant=tenant):
        await service.store.remove(8, expect=1)
    view = service.filling(database[0], table, park_after=1)

    async def has_no_lag():
        return (await view.status()).lag == 0

    async with natsoc.running(view):
        await until(has_no_lag)
    assert await rows_of(database[0], table) == [(tenant, 7, 5)]
    first, second = await view.parked()
    assert (first.tenant, first.aggregate_id) == ("acme", "7")
    assert "the tenant 'acme'" in first.error
    assert (second.tenant, second.aggregate_id) == (str(tenant), "007")


async def test_tenants_that_a_column_takes_for_one_do_not_share_a_row(service, database):
    table = await service.table(*database, key_types=(sa.Text(collation="NOCASE"), sa.Text))
    await service.pay("acme", "1", 5)
    await service.pay("ACME", "1", 6)
    view = service.filling(database[0], table, park_after=1)
    async with natsoc.running(view):
        (parked,) = await until(view.parked)
    assert parked.tenant == "ACME" and "would share a row" in parked.error
    assert await rows_of(database[0], table) == [("acme", "1", 5)]


@pytest.mark.parametrize("key", [["id"], ["id", "tenant_id"], ["tenant", "id", "more"]])
async def test_a_key_that_is_not_the_tenant_and_then_the_id_is_refused(service, database, key):
    columns = [sa.Column(name, sa.Text, primary_key=True) for name in key]
    with pytest.raises(InvalidInput, match="first the tenant"):
        service.filling(database[0], sa.Table("t", sa.MetaData(), *columns))


async def test_sqlite_finds_rows_by_its_index(service, database):
    engine = database[0]
    table = await service.table(*database)
    sent = []
    sa.event.listen(engine.sync_engine, "before_cursor_execute", lambda *given: sent.append(given))
    await service.pay("acme", "1", 5)
    await service.pay("zeta", "1", 5)
    await catch_up(service.filling(engine, table, lambda *_: None))
    ((_, _, query, values, *_),) = [each for each in sent if "SELECT balances.tenant" in each[2]]
    async with engine.connect() as db:
        plan = str((await db.exec_driver_sql(f"EXPLAIN QUERY PLAN {query}", values)).all())
    assert "SEARCH balances" in plan and "SCAN balances" not in plan


async def test_a_refresh_goes_on_from_a_tenants_aggregate(service, database):
    table = await service.table(*database)
    tenants = ["a", "a-b", "a.b", "b"]
    for tenant in tenants:
        await service.pay(tenant, "1", 5)
    view = service.filling(database[0], table)
    await catch_up(view)
    async with database[0].begin() as db:
        await db.execute(table.update().values(cents=0))
    await change_checkpoint(view, stale_from="a.1")  # which is after a%2Eb.1 and a-b.1
    await catch_up(service.filling(database[0], table))
    assert [cents for *_, cents in await rows_of(database[0], table)] == [5, 0, 0, 5]


@on(*DURABLE)
async def test_the_next_worker_retries_a_parked_event_in_its_tenant(service, database, kind):
    handled = []

    def view(poisoned):
        async def handle(event, _):
            if event.tenant == poisoned:
                raise ValueError
            handled.append((natsoc.current_tenant(), event.aggregate_id, event.data.cents))

        engine, schema = database
        checkpoint = KvCheckpoint() if kind == "kv" else SqlCheckpoint(engine, schema=schema)
        return Projection("view", [service.store], handle, checkpoint=checkpoint, park_after=1)

    await service.pay("a.b", "1", 1)
    await service.pay("a", "1", 2)
    first = view(poisoned="a.b")
    async with natsoc.running(first):
        await until(lambda: handled)
    stored = await stored_checkpoint(first)
    assert StoredCheckpoint.from_bytes("view", stored.to_bytes(), 0).parked[0].tenant == "a.b"
    await service.pay("a.b", "1", 3)
    await catch_up(view(poisoned=None))
    assert handled == [("a", "1", 2), ("a.b", "1", 1), ("a.b", "1", 3)]


async def test_a_handler_has_the_tenant_of_its_event_and_no_other(service):
    shared = EventStore(service.log, "other", Deposited)
    await service.pay("acme", "1", 1)
    with context(tenant="acme"):
        await shared.append("1", [Deposited(cents=1)], expect=0)
    tenants = []

    async def handle(event, _):
        tenants.append(natsoc.current_tenant())

    with context(tenant="of the caller"):
        await catch_up(Projection("view", [service.store, shared], handle))
    assert tenants == ["acme", None]


async def test_a_timer_keeps_each_tenants_deadline_for_its_next_worker(site, service, open_service):
    fired = []

    async def work(unit, id, now):
        await unit.execute(other.accounts, id, deposit(1))
        fired.append((natsoc.current_tenant(), id))

    await service.pay("a/b", "c", 1)
    await service.pay("a", "b/c", 3)
    await service.pay("zeta", "c", 2)
    timer = service.timer(work)
    async with natsoc.running(timer):
        await timer.caught_up(PATIENCE)
    assert set(await entries(site, "timers")) == {"odd", "odd.a=2Fb/c", "odd.a/b=2Fc"}
    other = await open_service()
    assert await other.timer(work).fire_due(now=START + timedelta(days=1)) == 2
    assert fired == [("a/b", "c"), ("a", "b/c")]


async def test_a_timer_that_moves_to_a_store_with_tenants_drops_its_old_deadlines(service):
    async def work(unit, id, now):
        await unit.execute(service.accounts, id, deposit(1))

    old = Repository(EventStore(service.log, "other", Deposited), initial=int, evolve=add)
    await old.execute("1", deposit(1))
    await catch_up(natsoc.Timer("odd", old, due=due_if_odd, work=work))
    await service.pay("acme", "1", 1)
    timer = service.timer(work)
    await timer.reset()
    assert await timer.fire_due(now=START + timedelta(days=1)) == 1
