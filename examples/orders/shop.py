"""The commands: the domain's decisions, run against the log."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar
from uuid import UUID, uuid5

from natsoc import Decide, Event, EventStore, Log, Repository, UnitOfWork, atomically

from .domain import customer, order, stock
from .domain.order import Line, Order
from .domain.stock import Reserved, Stock
from .intent import Intent

SUBJECTS = ["order.>", "stock.>", "customer.>"]

_ORDER_IDS = UUID("6f1d3c0e-52a7-4b9e-9d14-8a0c7be2f356")

S = TypeVar("S")
E = TypeVar("E", bound=Event)


@dataclass(frozen=True)
class Versioned(Generic[S]):
    id: str
    version: int
    state: S


class Shop:
    """Each command returns the state that it led to, and a retry returns that same state."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.orders = Repository(
            EventStore(log, "order", order.OrderEvent), initial=Order, evolve=order.evolve
        )
        self.stock = Repository(
            EventStore(log, "stock", stock.StockEvent), initial=Stock, evolve=stock.evolve
        )
        self.customers = Repository(
            EventStore(log, "customer", customer.PointsAwarded),
            initial=customer.Customer,
            evolve=customer.evolve,
        )

    async def place(
        self, customer: str, items: Mapping[str, int], intent: Intent
    ) -> Versioned[Order]:
        """Store the order and all its reservations, or nothing."""
        # The id follows from the key, so a retry names the same order on any copy of the service.
        id = str(uuid5(_ORDER_IDS, intent.key))

        async def work(unit: UnitOfWork) -> Order:
            lines = []
            for sku, quantity in items.items():
                reserve = partial(stock.reserve, order_id=id, sku=sku, quantity=quantity)
                for event in (await unit.execute(self.stock, sku, reserve)).events:
                    assert isinstance(event, Reserved)
                    lines.append(Line(sku, event.warehouse, event.quantity))
            place = partial(order.place, customer=customer, lines=lines)
            return (await unit.execute(self.orders, id, place)).state

        done = await atomically(self.log, work, key=intent.key, metadata=intent.metadata)
        if done.duplicate:
            await intent.check_retry(self.orders, id, version=1)
            return await load(self.orders, id, version=1)
        return Versioned(id, 1, done.value)

    async def cancel(self, id: str, intent: Intent) -> Versioned[Order]:
        """Cancel the order and release its stock, in one commit."""
        expect = await intent.expect(self.orders, id)

        async def work(unit: UnitOfWork) -> Versioned[Order]:
            cancelled = await unit.execute(self.orders, id, order.cancel, expect=expect)
            for line in cancelled.state.lines:
                release = partial(
                    stock.release, order_id=id, warehouse=line.warehouse, quantity=line.quantity
                )
                await unit.execute(self.stock, line.sku, release)
            return Versioned(id, cancelled.version, cancelled.state)

        done = await atomically(self.log, work, key=intent.key, metadata=intent.metadata)
        # Nothing follows a cancellation, so the present state is still the first answer.
        return await load(self.orders, id) if done.duplicate else done.value

    async def pay(self, id: str, reference: str, intent: Intent) -> Versioned[Order]:
        return await _execute(self.orders, id, partial(order.pay, reference=reference), intent)

    async def ship(self, id: str, tracking: str, intent: Intent) -> Versioned[Order]:
        return await _execute(self.orders, id, partial(order.ship, tracking=tracking), intent)

    async def restock(
        self, sku: str, warehouse: str, quantity: int, intent: Intent
    ) -> Versioned[Stock]:
        restock = partial(stock.restock, warehouse=warehouse, quantity=quantity)
        return await _execute(self.stock, sku, restock, intent)


async def load(repository: Repository[S, E], id: str, version: int | None = None) -> Versioned[S]:
    """An aggregate as it is now, or as it was at `version`."""
    loaded = await repository.load(id, until=version)
    return Versioned(id, loaded.version, loaded.state)


async def _execute(
    repository: Repository[S, E], id: str, decide: Decide[S, E], intent: Intent
) -> Versioned[S]:
    expect = await intent.expect(repository, id)
    done = await repository.execute(
        id, decide, key=intent.key, expect=expect, metadata=intent.metadata
    )
    if done.duplicate:
        await intent.check_retry(repository, id, done.version)
        return await load(repository, id, done.version)
    return Versioned(id, done.version, done.state)
