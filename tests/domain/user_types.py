"""A user's module, for mypy to check. Each `type: ignore` marks a mistake that it must report."""

from dataclasses import dataclass
from datetime import datetime
from typing import assert_never, assert_type

from sqlalchemy import Table
from sqlalchemy.ext.asyncio import AsyncConnection

from natsoc import (
    ANY,
    EXISTS,
    Decide,
    Event,
    EventStore,
    Expect,
    KvCheckpoint,
    Log,
    LogCheckpoint,
    Position,
    Projection,
    Recorded,
    Repository,
    Snapshots,
    Timer,
    UnitOfWork,
    atomically,
    context,
)
from natsoc.sql import SqlCheckpoint, StateTable
from natsoc.testing import given, recorded


class Placed(Event):
    sku: str


class Paid(Event, name="paid", revision=2, aliases=("charged",)):
    cents: int


class Stranger(Event):
    pass


OrderEvent = Placed | Paid


@dataclass(frozen=True)
class Order:
    paid: int = 0


def evolve(order: Order, event: OrderEvent) -> Order:
    return order


def evolve_paid(order: Order, event: Paid) -> Order:
    return order


def pay(order: Order) -> list[Paid]:
    return [Paid(cents=1)]


async def place(order: Order) -> list[OrderEvent]:
    return [Placed(sku="a")]


def stray(order: Order) -> list[Stranger]:
    return []


def of_another_state(count: int) -> list[Paid]:
    return []


log = Log("ORDERS")
store = EventStore(log, "order", Placed | Paid)
orders = Repository(store, initial=Order, evolve=evolve, snapshots=Snapshots(Order))
assert_type(store, EventStore[OrderEvent])
assert_type(EventStore(log, "alias", OrderEvent), EventStore[OrderEvent])
assert_type(EventStore(log, "single", Paid), EventStore[Paid])
assert_type(orders, Repository[Order, OrderEvent])


async def results_have_the_users_types() -> None:
    result = await orders.execute("42", pay, expect=EXISTS)
    assert_type(result.state, Order)
    assert_type(result.events, list[OrderEvent])
    assert_type(result.position, Position | None)
    assert_type((await orders.execute(42, place)).state, Order)
    assert_type((await orders.load("42")).state, Order)
    assert_type((await store.read("42")).events[0], Recorded[OrderEvent])
    await orders.execute("42", lambda order: [Placed(sku="a"), Paid(cents=order.paid)])
    await store.append("42", [Placed(sku="a"), Paid(cents=1)], expect=ANY)

    async def work(unit: UnitOfWork) -> str:
        assert_type((await unit.load(orders, "42")).state, Order)
        assert_type((await unit.execute(orders, "42", pay)).state, Order)
        return "done"

    assert_type((await atomically(log, work)).value, str)


async def annotated(decide: Decide[Order, OrderEvent], expect: int | Expect) -> None:
    await orders.execute("42", decide, expect=expect)


def given_has_the_users_types() -> None:
    placed = given(Placed(sku="a"), initial=Order, evolve=evolve)
    assert_type(placed.when(pay).then(Paid(cents=1)), Order)
    both = given(Placed(sku="a"), Paid(cents=1), initial=Order, evolve=evolve)
    assert_type(both.when(place).then_raises(KeyError), KeyError)
    given(initial=Order, evolve=evolve).when(place).then(Placed(sku="a"))


def a_complete_match(event: Recorded[OrderEvent]) -> str:
    match event.data:
        case Placed(sku=sku):
            return sku
        case Paid(cents=cents):
            return str(cents)
        case _:
            assert_never(event.data)


def a_match_that_misses_an_event(event: Recorded[OrderEvent]) -> str:
    match event.data:
        case Placed(sku=sku):
            return sku
        case _:
            assert_never(event.data)  # type: ignore[arg-type]


async def mistakes() -> None:
    print((await orders.load("42")).state.total)  # type: ignore[attr-defined]
    await store.append("42", [Stranger()], expect=0)  # type: ignore[list-item]
    await store.append("42", [Paid(cents=1)])  # type: ignore[call-arg]
    await orders.execute("42", stray)  # type: ignore[arg-type]
    await orders.execute("42", of_another_state)  # type: ignore[arg-type]
    Repository(store, initial=Order, evolve=evolve_paid)  # type: ignore[arg-type]
    Paid(cents="1")  # type: ignore[arg-type]


async def projections(sql: SqlCheckpoint, table: Table) -> None:
    async def one(event: Recorded[OrderEvent], _: None) -> None: ...

    async def many(events: list[Recorded[OrderEvent]], _: None) -> None: ...

    async def many_in_sql(events: list[Recorded[OrderEvent]], db: AsyncConnection) -> None: ...

    def row(order: Order, event: Recorded[OrderEvent]) -> dict[str, int] | None:
        return {"paid": order.paid}

    def row_of_another_state(text: str, event: Recorded[OrderEvent]) -> None: ...

    Projection("p", [store], one, checkpoint=KvCheckpoint(), concurrency=8, park_after=3)
    Projection("p", [store], many, batch_size=5)
    Projection("p", [store], many_in_sql, checkpoint=sql, batch_size=5)
    StateTable("p", orders, table, row, checkpoint=sql)
    await one(recorded(Paid(cents=1)), None)
    async with store.follow("42") as feed:
        assert_type(await anext(feed), Recorded[OrderEvent])

    Projection("p", [store], one, batch_size=5)  # type: ignore[arg-type]
    Projection("p", [store], many)  # type: ignore[arg-type]
    Projection("p", [store], many, checkpoint=sql, batch_size=5)  # type: ignore[arg-type]
    StateTable("p", orders, table, row_of_another_state, checkpoint=sql)  # type: ignore[arg-type]


async def workflows(sql: SqlCheckpoint, now: datetime) -> None:
    async def step(event: Recorded[OrderEvent], unit: UnitOfWork) -> None:
        assert_type(event.correlation_id, str | None)
        with context(caused_by=event, correlation_id="a", metadata={"n": 1}):
            assert_type((await orders.load("42", until=event.position)).state, Order)

    async def plain(event: Recorded[OrderEvent], _: None) -> None: ...

    async def in_sql(event: Recorded[OrderEvent], db: AsyncConnection) -> None: ...

    async def work(unit: UnitOfWork, id: str, now: datetime) -> None: ...

    async def work_on_the_state(unit: UnitOfWork, order: Order, now: datetime) -> None: ...

    def due(text: str) -> None: ...

    saga = LogCheckpoint(store.log)
    assert_type(Projection("p", [store], step, checkpoint=saga), Projection[UnitOfWork])
    timer = Timer("t", orders, due=lambda order: None if order.paid else now, work=work)
    assert_type(await timer.fire_due(now=now), int)
    await orders.execute("42", pay, key="k", fingerprint=b"body")

    Projection("p", [store], plain, checkpoint=saga)  # type: ignore[arg-type]
    Projection("p", [store], in_sql, checkpoint=saga)  # type: ignore[arg-type]
    Projection("p", [store], step, checkpoint=KvCheckpoint())  # type: ignore[misc]
    Projection("p", [store], step, checkpoint=sql)  # type: ignore[arg-type]
    Projection("p", [store], step)  # type: ignore[arg-type]
    Timer("t", orders, due=lambda order: None, work=work_on_the_state)  # type: ignore[arg-type]
    Timer("t", orders, due=due, work=work)  # type: ignore[arg-type]
    Timer("t", orders, due=lambda order: order.unpaid, work=work)  # type: ignore[attr-defined]
    await orders.execute("42", pay, key="k", fingerprint={})  # type: ignore[arg-type]
