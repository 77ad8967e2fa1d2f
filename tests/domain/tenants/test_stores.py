"""`per_tenant` stores: where the tenant comes from, layouts, and the setting's check."""

import asyncio
from contextlib import asynccontextmanager
from enum import StrEnum
from typing import Annotated
from uuid import uuid4

import httpx
import pytest
from fastapi import Depends, FastAPI, Header

from natsoc import (
    ANY,
    AggregateRemoved,
    DecodeError,
    EventStore,
    InvalidInput,
    Log,
    LogCheckpoint,
    OutcomeUnknown,
    Projection,
    Repository,
    Unsupported,
    WrongVersion,
    atomically,
    context,
    current_tenant,
)
from natsoc.testing import recorded
from tests.domain.removal.support import catch_up, entries
from tests.domain.support import Deposited, deposit, deposits, measure, on_one_node_and_three
from tests.domain.tenants.support import ODD_NAMES, SUBJECTS, Service, add, claim, listed
from tests.support import soon


async def first_of(feed):
    async with feed:
        return await soon(anext(feed))


CALLS = {
    "append": lambda s: s.store.append("1", deposits(1), expect=ANY),
    "remove": lambda s: s.store.remove("1", expect=ANY),
    "read": lambda s: s.store.read("1"),
    "ids": lambda s: listed(s.store.ids()),
    "follow one": lambda s: first_of(s.store.follow("1")),
    "follow all": lambda s: first_of(s.store.follow()),
    "load": lambda s: s.accounts.load("1"),
    "load until": lambda s: s.accounts.load("1", until=1),
    "execute": lambda s: s.accounts.execute("1", deposit(1)),
    "create": lambda s: s.accounts.execute("1", deposit(1), expect=0),
    "unit.load": lambda s: atomically(s.log, lambda unit: unit.load(s.accounts, "1")),
    "unit.execute": lambda s: atomically(s.log, lambda u: u.execute(s.accounts, "1", deposit(1))),
    "unit.remove": lambda s: atomically(s.log, lambda unit: unit.remove(s.accounts, "1")),
}
OTHER_CALLS = {
    "filter": lambda s: s.store.filter("1"),
    "erase": lambda s: s.keyring.erase("1"),
    "claim": lambda s: claim(s.names, "x", "1"),
    "release": lambda s: atomically(s.log, lambda unit: s.names.release(unit, owner="1")),
    "owner": lambda s: s.names.owner("x"),
}


async def test_a_forgotten_tenant_is_an_error_in_every_call(site, service):
    await service.pay("acme", "1", 5)
    for call in (CALLS | OTHER_CALLS).values():
        with pytest.raises(InvalidInput, match=r"context\(tenant="):
            await call(service)
    assert await site.count() == 1


async def test_a_thousand_requests_at_once_each_see_only_their_own_tenant(service):
    async def in_tenant(tenant: Annotated[str | None, Header()] = None):
        with context(tenant=tenant):
            yield

    app = FastAPI(dependencies=[Depends(in_tenant)])
    all_inside = asyncio.Barrier(1000)

    @app.post("/{cents}")
    async def pay(cents: int):
        await all_inside.wait()
        await atomically(
            service.log, lambda u: u.execute(service.accounts, "1", deposit(cents)), key=str(cents)
        )
        history = await service.store.read("1")
        return [[event.tenant, event.data.cents] for event in history.events]

    @app.get("/")
    async def show():
        return (await service.accounts.load("1")).state

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://t") as http:
        sent = [(f"t.{n % 250}", n // 250) for n in range(1000)]
        answers = await asyncio.gather(
            *(http.post(f"/{cents}", headers={"tenant": tenant}) for tenant, cents in sent)
        )
        for (tenant, cents), answer in zip(sent, answers, strict=True):
            assert {name for name, _ in answer.json()} == {tenant}
            assert answer.json().count([tenant, cents]) == 1
        assert (await http.get("/", headers={"tenant": "t.7"})).json() == 0 + 1 + 2 + 3
        with pytest.raises(InvalidInput, match="no tenant"):
            await http.get("/")


def test_a_context_inherits_sets_and_restores_the_tenant():
    event = recorded(Deposited(cents=1), tenant="zeta", aggregate_id="a.b")
    assert (event.tenant, event.aggregate_id) == ("zeta", "a.b")
    assert "'a.b' of tenant 'zeta'" in repr(event)
    with context(tenant="acme"):
        with context(metadata={"a": 1}), context(caused_by=recorded(Deposited(cents=1))):
            assert current_tenant() == "acme"
        with context(caused_by=event):
            assert current_tenant() == "zeta"
        with context(caused_by=event, tenant="third"):
            assert current_tenant() == "third"
        assert current_tenant() == "acme"
    assert current_tenant() is None


def test_a_tenant_is_named_as_an_id_is():
    uuid = uuid4()
    for given, text in [(0, "0"), (uuid, str(uuid)), (StrEnum("T", {"A": "acme"}).A, "acme")]:
        with context(tenant=given):
            assert current_tenant() == text
    for bad in ["", "x" * 257, True, 1.5, b"a", "a\ud800b"]:
        with pytest.raises(InvalidInput, match="a tenant"), context(tenant=bad):
            pass


async def test_no_id_reaches_into_a_tenant(service):
    await service.pay("acme", "1", 5)
    shared = EventStore(service.log, "other", Deposited)
    for store in (service.store, shared):
        with context(tenant="zeta"), pytest.raises(InvalidInput, match="Unicode"):
            await store.read("acme\ud8001")


@on_one_node_and_three
async def test_any_text_is_a_tenant_of_its_own(site, service, open_service):
    tenants = [*ODD_NAMES, "ë" * 128]
    for cents, tenant in enumerate(tenants):
        await service.pay(tenant, "é" * 128, cents, 0)
        await service.name(tenant, "é" * 128, tenant)
    other = await open_service()
    for cents, tenant in enumerate(tenants):
        assert await other.balance(tenant, "é" * 128) == cents
        assert await other.names_of(tenant, "é" * 128) == (tenant,)
    assert await listed(other.store.tenants()) == sorted(tenants)
    assert len(await entries(site, "snapshots")) == len(tenants)


async def test_a_tenant_whose_aggregates_are_all_removed_is_not_listed(site, service):
    for tenant in ("acme", "zeta"):
        await service.pay(tenant, "1", 1, 1)
    with context(tenant="acme"):
        async for id in service.store.ids():
            await service.store.remove(id, expect=ANY)
        with pytest.raises(AggregateRemoved, match="'1' of tenant 'acme'") as caught:
            await service.accounts.load("1")
    assert caught.value.aggregate_id == "1"
    assert await listed(service.store.tenants()) == ["zeta"]
    assert [key.split(".")[1] for key in await entries(site, "snapshots")] == ["zeta/1"]
    with pytest.raises(InvalidInput, match="not per_tenant"):
        await listed(EventStore(service.log, "other", Deposited).tenants())


async def test_an_error_names_the_tenant_and_has_the_id_as_it_was_given(service):
    with pytest.raises(WrongVersion, match="account '1' of tenant 'a.b'") as caught:
        await service.pay("a.b", "1", 1, expect=3)
    assert (caught.value.aggregate_id, caught.value.filter) == ("1", "account.a%2Eb.1.>")


@on_one_node_and_three
async def test_a_unit_may_switch_tenants_and_use_a_shared_store(service):
    fees = Repository(EventStore(service.log, "other", Deposited), initial=int, evolve=add)

    async def move(unit):
        await unit.execute(service.accounts, "1", deposit(-10))
        with context(tenant="zeta"):
            await unit.execute(service.accounts, "1", deposit(9))
        await unit.execute(fees, "all", deposit(1))

    with context(tenant="acme"):
        await atomically(service.log, move, key="k")
        assert (await atomically(service.log, move, key="k")).duplicate
    assert [await service.balance(tenant, "1") for tenant in ("acme", "zeta")] == [-10, 9]
    (event,) = (await fees.store.read("all")).events
    assert event.tenant is None


async def test_the_key_of_an_unknown_outcome_is_the_tenants_own(site, proxy):
    service = Service(await site.log(proxy.url, subjects=SUBJECTS, timeout=1))

    async def pay(unit):
        await unit.execute(service.accounts, "1", deposit(1))
        if not stalls:
            stalls.append(proxy.stall(requests=False))

    stalls = []
    with context(tenant="acme"), pytest.raises(OutcomeUnknown) as caught:
        await service.pay("acme", "1", 0)
        await atomically(service.log, pay)
    proxy.resume()
    service = Service(await site.log(subjects=SUBJECTS))
    for tenant, is_repeat in [("acme", True), ("zeta", False)]:
        with context(tenant=tenant):
            assert (await atomically(service.log, pay, key=caught.value.key)).duplicate == is_repeat
        assert await service.balance(tenant, "1") == 1


@pytest.mark.parametrize(
    ("options", "subject", "filter"),
    [
        ({}, "account.a%2Eb.7.Deposited", "account.a%2Eb.7.>"),
        ({"layout": "{store}.{tenant}.{id}"}, "account.a%2Eb.7", "account.a%2Eb.7"),
        (
            {"layout": "other.{tenant}.{type}.x.{id}"},
            "other.a%2Eb.Deposited.x.7",
            "other.a%2Eb.*.x.7",
        ),
        (
            {"layout": "other.{tenant}.{id}.{cents}", "guard_filter": "other.{tenant}.{id}.*"},
            "other.a%2Eb.7.5",
            "other.a%2Eb.7.*",
        ),
    ],
)
async def test_a_layout_says_where_the_tenant_goes(site, open_service, options, subject, filter):
    service = await open_service(**options)
    await service.pay("a.b", 7, 5)
    await service.pay("a", 7, 6)
    assert (await site.message(1))[0] == subject
    with context(tenant="a.b"):
        assert service.store.filter(7) == filter
        assert await listed(service.store.ids()) == ["7"]
        assert (await first_of(service.store.follow())).tenant == "a.b"
        await service.store.remove(7, expect=1)
    assert await listed(service.store.tenants()) == ["a"]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"layout": "other.{id}.{type}"}, "one {tenant} before"),
        ({"layout": "other.{id}.{tenant}"}, "one {tenant} before"),
        ({"layout": "other.{tenant}.{tenant}.{id}"}, "one {tenant} before"),
        ({"guard_filter": "account.*.{id}.>"}, "other aggregates too"),
        ({"guard_filter": "account.{id}.{tenant}.>"}, "where the layout has it"),
        ({"per_tenant": "yes"}, "True or False"),
        ({"per_tenant": False, "layout": "other.{tenant}.{id}"}, "give per_tenant=True"),
    ],
)
def test_a_layout_that_would_mix_tenants_is_refused(options, says):
    with pytest.raises(InvalidInput, match=says):
        EventStore(Log("S"), "account", Deposited, **{"per_tenant": True, **options})


async def test_another_programs_events_are_read_by_the_layout(site, service):
    await site.foreign("account.acme.1.Deposited", {"cents": 5})
    await site.foreign("account.Zoë.1.Deposited", {"cents": 6})
    assert (await service.pay("acme", "1", 1)).state == 6
    with pytest.raises(DecodeError, match="escapes otherwise"):
        await service.balance("Zoë", "1")


async def ignore(*_):
    pass


@pytest.mark.parametrize("was_per_tenant", [False, True])
async def test_a_store_that_was_written_under_the_other_setting_is_refused(
    site, open_service, was_per_tenant
):
    first = await open_service(per_tenant=was_per_tenant)
    second = await open_service(per_tenant=not was_per_tenant)
    assert await second.balance("acme", "1") == 0
    await first.pay("acme", "1", 5)
    await first.name("acme", "1", "Ann")
    projecting = {"project": lambda s: Projection("view", [s.store], ignore).run()}
    for call in (CALLS | projecting | {"erase": OTHER_CALLS["erase"]}).values():
        with context(tenant="acme"), pytest.raises(Unsupported, match="would look new"):
            await soon(call(second))
    with pytest.raises(Unsupported, match="would look new"):  # an id that is a tenant's name
        await second.pay("1", "acme", 1)
    assert await site.count() == 2


async def test_a_store_whose_layout_had_the_tenant_as_an_attribute_is_refused(site):
    class Paid(Deposited):
        tenant: str

    layout = "account.{tenant}.{id}.{type}"
    old = EventStore(
        await site.log(), "account", Paid, layout=layout, guard_filter="account.*.{id}.>"
    )
    await old.append("1", [Paid(tenant="acme", cents=1)], expect=0)
    new = EventStore(await site.log(), "account", Paid, per_tenant=True)
    with context(tenant="acme"), pytest.raises(Unsupported, match="lacks the header"):
        await new.read("1")


async def test_a_tenant_costs_no_request_of_its_own(service, open_service, proxy):
    await service.pay("acme", "1", 1)
    other = await open_service(proxy.url)

    async def requests_to_read(tenants):
        async def read(tenant):
            with context(tenant=tenant):
                await other.store.read("1")

        traffic = await measure(proxy, asyncio.gather(*map(read, tenants)))
        return len(traffic.requests)

    cold = await requests_to_read(range(20))
    one = await requests_to_read([20])
    assert await requests_to_read(range(21, 41)) == 20 * one
    assert cold == 20 * one + 1  # for the store's first event


async def test_a_key_with_no_tenant_is_refused_in_a_unit_that_reaches_one(site, service):
    async def pay(unit):
        with context(tenant="acme"):
            await unit.execute(service.accounts, "1", deposit(1))

    with pytest.raises(InvalidInput, match="its key would be shared"):
        await atomically(service.log, pay, key="request-1")
    assert await site.count() == 0
    await atomically(service.log, pay)
    assert await service.balance("acme", "1") == 1


async def test_a_saga_on_a_shared_store_may_enter_a_tenant(service):
    async def reward(event, unit):
        with context(tenant=event.aggregate_id):
            await unit.execute(service.accounts, "1", deposit(event.data.cents))

    shared = EventStore(service.log, "other", Deposited)
    await shared.append("acme", deposits(5), expect=0)
    await catch_up(Projection("saga", [shared], reward, checkpoint=LogCheckpoint(service.log)))
    assert await service.balance("acme", "1") == 5


async def test_an_async_generator_cannot_leave_its_consumer_in_another_tenant():
    async def each_tenant():
        with context(tenant="zeta"):
            yield current_tenant()

    with context(tenant="acme"):
        with pytest.raises(InvalidInput, match="async generator"):
            await anext(each_tenant())
        async with asynccontextmanager(each_tenant)() as inside:
            assert inside == "zeta"
        assert current_tenant() == "acme"
    assert await listed(each_tenant()) == ["zeta"]  # as a streaming response does


def test_none_as_the_tenant_is_no_tenant_and_not_the_outer_one():
    with context(tenant="acme"), context(tenant=None):
        assert current_tenant() is None


async def test_ids_are_of_the_tenant_that_asked_for_them(service):
    await service.pay("acme", "1", 1)
    await service.pay("zeta", "2", 1)
    with context(tenant="acme"):
        ids = service.store.ids()
    with context(tenant="zeta"):
        assert await listed(ids) == ["1"]


@pytest.mark.parametrize("was_per_tenant", [False, True])
@pytest.mark.parametrize("layout", ["other.{tenant}.x.{id}.{type}", "other.x.{tenant}.{id}"])
async def test_the_other_setting_is_also_found_in_a_custom_layout(
    open_service, layout, was_per_tenant
):
    def open(per_tenant):
        own = layout if per_tenant else layout.replace("{tenant}.", "")
        return open_service(per_tenant=per_tenant, layout=own)

    await (await open(was_per_tenant)).pay("acme", "1", 5)
    with pytest.raises(Unsupported, match="would look new"):
        await (await open(not was_per_tenant)).pay("acme", "1", 5)


async def test_a_neighbour_with_tenants_is_not_taken_for_the_other_setting(site):
    log = await site.log()
    tenants = EventStore(log, "a", Deposited, layout="other.x.{tenant}.{id}", per_tenant=True)
    with context(tenant="y"):
        await tenants.append("1", deposits(1), expect=0)
    shared = EventStore(log, "b", Deposited, layout="other.y.{id}")
    assert (await shared.append("1", deposits(1), expect=0)).version == 1
