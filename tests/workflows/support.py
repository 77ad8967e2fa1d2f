"""A shop whose orders expire, and whose customers get a point for each payment."""

import asyncio
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from natsoc import ANY, Event, EventStore, LogCheckpoint, Projection, Repository, Timer
from tests.support import PATIENCE

SUBJECTS = ["order.>", "stock.>", "customer.>"]
NOON = datetime(2100, 1, 1, 12, tzinfo=UTC)
DAY = timedelta(days=1)


class Placed(Event):
    pay_by: datetime


class Paid(Event):
    pass


class Expired(Event):
    pass


class Counted(Event):
    order: str


class Boom(Exception):
    pass


class TooLate(Exception):
    pass


@dataclass(frozen=True)
class Order:
    pay_by: datetime | None = None
    ends: tuple[str, ...] = ()


def evolve(order, event):
    if isinstance(event, Placed):
        return Order(event.pay_by)
    return replace(order, ends=(*order.ends, type(event).__name__))


def unpaid_until(order):
    return None if order.ends else order.pay_by


def pay(order):
    if "Expired" in order.ends:
        raise TooLate
    return None if order.ends else Paid()


def after(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


def counter(log, name):
    store = EventStore(log, name, Counted)
    return Repository(store, initial=int, evolve=lambda count, _: count + 1)


class Shop:
    """The shop as one process has it. Its customers are on `target`, which may be another log."""

    def __init__(self, log, target=None):
        self.log = log
        self.target = target or log
        self.store = EventStore(log, "order", Placed | Paid | Expired)
        self.orders = Repository(self.store, initial=Order, evolve=evolve)
        self.stock = counter(log, "stock")
        self.customers = counter(self.target, "customer")
        self.calls = []
        """The orders that `award` or `expire` ran for, whatever became of it."""

    async def place(self, id, pay_by):
        return (await self.store.append(id, [Placed(pay_by=pay_by)], expect=ANY)).position

    async def pay_many(self, ids):
        """One payment for each id, with no regard to its order. Returns the last position."""
        done = await asyncio.gather(*(self.store.append(id, [Paid()], expect=ANY) for id in ids))
        return max(each.position for each in done)

    async def award(self, event, unit):
        if isinstance(event.data, Paid):
            id = event.aggregate_id
            self.calls.append(id)
            await unit.execute(self.customers, int(id) % 5, lambda _: Counted(order=id))

    async def expire(self, unit, id, now):
        self.calls.append(id)
        await unit.execute(self.orders, id, lambda _: Expired())
        await unit.execute(self.stock, "sku", lambda _: Counted(order=id))

    def saga(self, handle=None, name="loyalty", lease=2 * PATIENCE, **options):
        checkpoint = LogCheckpoint(self.target, lease=lease)
        return Projection(
            name, [self.store], handle or self.award, checkpoint=checkpoint, **options
        )

    def timer(self, name="expiry", **options):
        defaults = {"due": unpaid_until, "work": self.expire, "lease": 2 * PATIENCE}
        return Timer(name, self.orders, **defaults | options)

    async def awarded(self):
        """The orders that points are stored for, sorted, with any repeats."""
        store = self.customers.store
        histories = [await store.read(id) async for id in store.ids()]
        return sorted(int(event.data.order) for each in histories for event in each.events)

    async def expired(self):
        """The orders whose stock was put back, in the order in which that happened."""
        return [event.data.order for event in (await self.stock.store.read("sku")).events]

    async def has_expired(self, *ids):
        return sorted(await self.expired()) == sorted(ids)
