"""Values that were written before their fields were marked, and marks that a release changes."""

import asyncio
from datetime import UTC, date, datetime
from typing import Annotated

import pytest
from pydantic import AliasChoices, ConfigDict, Field, model_validator

from natsoc import ANY, Event, EventStore, Timer, atomically
from natsoc.privacy import Erased, Personal
from tests.domain.support import on_one_node_and_three
from tests.privacy.support import (
    SUBJECTS,
    Address,
    Paid,
    Registered,
    as_the_release_wrote_it,
    errors_in,
    release,
    values,
)

Secret = Annotated[str, Personal("")]
BEFORE = ("Elm St", "Oak St", "Paid")
AFTER = (None, "Oak St", "Paid", "Erased")


class Unmarked(Event, name="Placed"):
    customer: str
    address: Address


@pytest.fixture
async def old_orders(site):
    """Order o1 has clear values of two owners."""
    store = EventStore(await site.log(subjects=SUBJECTS), "order", Unmarked | Paid | Erased)
    await store.append("o1", [unmarked("c9", "Elm St"), unmarked("c7", "Oak St"), Paid()], expect=0)
    return store


def unmarked(customer, street):
    return Unmarked(customer=customer, address=Address(street=street))


async def first_of(store, id="c9"):
    """The first event, which a whole read and one that stops before `Erased` must agree on."""
    whole = await store.read(id)
    part = await store.read(id, until=1)
    assert whole.events[0].data == part.events[0].data
    return whole.events[0].data


@on_one_node_and_three
async def test_every_reader_hides_a_clear_value_once_its_owner_is_erased(
    old_orders, shop, open_shop, caplog
):
    first = (await shop.orders.store.read("o1")).events[0]

    async def read(shop, **options):
        return values(await shop.orders.store.read("o1", **options))

    async def no_op(shop):
        return (await shop.orders.execute("o1", lambda _: None)).state

    async def unit(shop):
        return (await atomically(shop.log, lambda unit: unit.load(shop.orders, "o1"))).value.state

    readers = [
        (lambda shop: shop.order("o1"), BEFORE, AFTER),
        (lambda shop: shop.order("o1", until=2), BEFORE[:2], AFTER[:2]),
        (lambda shop: shop.order("o1", until=first.position), BEFORE[:1], AFTER[:1]),
        (lambda shop: shop.order("o1", until=first.time), BEFORE, AFTER[:3]),
        (read, BEFORE, AFTER),
        (lambda shop: read(shop, last=4), BEFORE, AFTER),
        (lambda shop: read(shop, until=1), BEFORE[:1], AFTER[:1]),
        (lambda shop: read(shop, until=2, last=2), BEFORE[:2], AFTER[:2]),
        (lambda shop: shop.follow(2, "o1"), BEFORE[:2], AFTER[:2]),
        (lambda shop: shop.follow(2), BEFORE[:2], AFTER[:2]),
        (lambda shop: shop.project(), BEFORE, AFTER),
        (lambda shop: shop.project(concurrency=4), BEFORE, AFTER),
        (no_op, BEFORE, AFTER),
        (unit, BEFORE, AFTER),
    ]
    processes = [await open_shop() for _ in readers]  # Else the first would refresh for the rest.
    for process, (reader, before, _) in zip(processes, readers, strict=True):
        assert tuple(await reader(process)) == before
    caplog.clear()
    assert await shop.keyring.erase("c9") == await shop.log.head()
    (error,) = errors_in(caplog)
    assert "order 'o1', first at sequence 1" in error and "Elm" not in error
    for process, (reader, _, after) in zip(processes, readers, strict=True):
        assert tuple(await reader(process)) == after


async def test_a_projection_hides_it_although_the_erasure_is_many_pages_later(old_orders, shop):
    await old_orders.append("o1", [Paid()] * 900, expect=ANY)
    await old_orders.append("o1", [Paid()] * 900, expect=ANY)
    await shop.keyring.erase("c9")
    assert (await shop.project())[:2] == await shop.follow(2) == [None, "Oak St"]


async def test_a_timer_forgets_a_deadline_that_came_from_a_clear_value(shop, other, site):
    async def work(unit, id, now):
        await unit.execute(other.customers, id, lambda _: Registered(email=""))

    def due(state):
        return datetime(int(state[-1]), 1, 1, tzinfo=UTC) if state[0] and state[-1] else None

    for id in ("c7", "c9"):
        await site.foreign(f"customer.{id}.Registered", {"email": "2100"})
    timer = Timer("birthday", other.customers, due=due, work=work)
    assert await timer.fire_due() == 0
    await shop.keyring.erase("c9")
    assert await timer.fire_due(now=datetime(2101, 1, 1, tzinfo=UTC)) == 1
    assert await shop.customer("c9") == ("", "Erased")


async def test_a_clear_value_from_after_an_erasure_is_kept_until_the_next(old_orders, shop):
    await shop.keyring.erase("c9")
    assert await shop.keyring.erase("c9") is None
    await old_orders.append("o1", [unmarked("c9", "Ash St")], expect=ANY)
    await shop.place("o1", "c9", "Fir St")
    assert await shop.order("o1") == (*AFTER, "Ash St", "Fir St")
    assert await shop.order("o1", until=5) == (*AFTER, "Ash St")
    await shop.keyring.erase("c9")
    assert await shop.order("o1") == (*AFTER, None, None, "Erased")


async def test_only_the_first_erasure_reads_the_history(old_orders, open_shop, proxy):
    async def erase(owner):
        """In a new process. Returns how many requests and decoded events that took."""
        shop = await open_shop(proxy.url)
        codec = shop.orders.store._codec
        seen = set()
        class_of = codec.marked.keyless.class_of
        codec.marked.keyless.class_of = lambda record: seen.add(record.sequence) or class_of(record)
        with proxy.record() as requests:
            await shop.keyring.erase(owner)
        return len(requests), len(seen)

    async def grow(numbers):
        await asyncio.gather(
            *(old_orders.append(n, [unmarked(f"x{n}", "Ash St")] * 20, expect=0) for n in numbers)
        )

    await grow(range(10))
    assert (await erase("x0"))[1] > 200
    few_requests, few_events = await erase("x1")
    await grow(range(10, 200))
    await erase("x2")
    requests, events = await erase("x150")
    assert requests <= few_requests + 2 and max(events, few_events) < 30
    assert await (await open_shop()).order(150) == (*[None] * 20, "Erased")


async def test_a_field_that_is_marked_after_an_earlier_search_is_found(shop, site):
    class WithPlan(Event, name="Registered"):
        email: Secret
        plan: Secret

    for n in range(100):
        await site.foreign(f"customer.c{n}.Registered", {"email": "", "plan": "private"})
    await shop.keyring.erase("nobody")
    store = await release(site, WithPlan)
    await store._keyring.erase("c9")
    assert (await first_of(store)).plan == ""


class Renamed(Event, name="Registered", revision=2):
    value: Secret

    @classmethod
    def upcast(cls, data, revision):
        return {"value": data["old"].upper()}


class Reformatted(Event, name="Registered", revision=2):
    value: Annotated[date | None, Personal(None)]

    @classmethod
    def upcast(cls, data, revision):
        return {"value": datetime.strptime(data["old"], "%d/%m/%Y").date().isoformat()}


class Aliased(Event, name="Registered"):
    model_config = ConfigDict(extra="forbid")
    value: Secret = Field(validation_alias=AliasChoices("value", "old"))


class Validated(Event, name="Registered"):
    value: Secret

    @model_validator(mode="before")
    @classmethod
    def rename(cls, data):
        return {"value": data["old"]} if "old" in data else data


@pytest.mark.parametrize("event", [Renamed, Reformatted, Aliased, Validated])
async def test_a_clear_value_is_hidden_under_its_new_name_and_form(site, event):
    store = await release(site, event)
    await site.foreign("customer.c9.Registered", {"old": "03/02/1990"})
    assert (await first_of(store)).value
    await store._keyring.erase("c9")
    assert not (await first_of(store)).value


async def test_a_value_that_an_upcast_makes_up_is_not_on_disk(site, caplog):
    class Added(Event, name="Registered", revision=2):
        plan: str
        phone: Secret

        @classmethod
        def upcast(cls, data, revision):
            return data | {"phone": "unknown"}

    store = await release(site, Added)
    await site.foreign("customer.c9.Registered", {"plan": "now"})
    assert await store._keyring.erase("c9") is None
    assert not errors_in(caplog)


by_both_releases = pytest.mark.parametrize("is_released", [False, True], ids=["new", "released"])


@by_both_releases
async def test_a_second_field_that_is_marked_later_is_hidden_for_its_own_owner(site, is_released):
    class Before(Event, name="Gift"):
        email: Secret
        friend: str
        old: str

    class After(Event, name="Gift", revision=2):
        email: Secret
        friend: str
        street: Annotated[str, Personal("", owner="friend")]

        @classmethod
        def upcast(cls, data, revision):
            return {"email": data["email"], "friend": data["friend"], "street": data["old"]}

    old = await release(site, Before)
    await old.append("c9", [Before(email="zoe", friend="c7", old="Elm St")], expect=0)
    await old._keyring.erase("c9")
    if is_released:
        await as_the_release_wrote_it(site)
    store = await release(site, After)
    assert await first_of(store) == After(email="", friend="c7", street="Elm St")
    await store._keyring.erase("c7")
    assert await first_of(store) == After(email="", friend="c7", street="")


@by_both_releases
async def test_a_value_is_hidden_for_the_owner_that_its_mark_names_today(
    site, open_shop, caplog, is_released
):
    class Ownerless(Event, name="Placed"):
        customer: str
        address: Annotated[Address | None, Personal(None)]

    old = await release(site, Ownerless, "order")
    await old.append("o1", [Ownerless(customer="c9", address=Address(street="Elm St"))], expect=0)
    if is_released:
        await as_the_release_wrote_it(site)
    shop = await open_shop()
    await shop.keyring.erase("c9")
    assert await shop.order("o1") == (None, "Erased")
    assert await shop.order("o1", until=1) == (None,)
    assert "order 'o1'" in errors_in(caplog)[0]


@by_both_releases
@pytest.mark.parametrize(
    ("annotation", "replacement"),
    [
        (Annotated[str | None, Personal(None)], None),
        (Annotated[str, Personal("nobody@gone"), Field(pattern="@")], "nobody@gone"),
    ],
    ids=["changed", "tightened"],
)
async def test_an_erased_value_reads_as_todays_replacement(
    site, caplog, is_released, annotation, replacement
):
    class Before(Event, name="Registered"):
        email: Annotated[str, Personal("n/a")]

    class After(Event, name="Registered"):
        email: annotation

    old = await release(site, Before)
    for id in ("c8", "c9"):
        await old.append(id, [Before(email="zoe@example.com")], expect=0)
    await old._keyring.erase("c8")
    if is_released:
        await as_the_release_wrote_it(site)
    store = await release(site, After)
    assert (await first_of(store, "c9")).email == "zoe@example.com"
    for id in ("c8", "c9"):
        await store._keyring.erase(id)
        assert (await first_of(store, id)).email == replacement
    assert not errors_in(caplog)
