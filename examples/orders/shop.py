"""The commands: the domain's decisions, run against the log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Generic, TypeVar
from uuid import UUID, uuid5

from natsoc import (
    Decide,
    DecodeError,
    Event,
    EventStore,
    KeyReused,
    Log,
    Position,
    Repository,
    UnitOfWork,
    atomically,
)
from natsoc.privacy import Keyring

from . import upgrade
from .domain import customer, order, stock
from .domain.order import Line, Order, OrderEvent
from .domain.refusals import NoAddresses
from .domain.stock import Reserved, Stock

SUBJECTS = ["order.>", "stock.>", "customer.>"]

# Never change this namespace: a repeat of an earlier request would look for another order id.
_ORDER_IDS = UUID("6f1d3c0e-52a7-4b9e-9d14-8a0c7be2f356")

S = TypeVar("S")
E = TypeVar("E", bound=Event)


@dataclass(frozen=True)
class Versioned(Generic[S]):
    """An aggregate's state at one version."""

    id: str
    version: int
    state: S


class Shop:
    """The repositories, and the commands that change several aggregates at once.

    A command returns the state that it led to. A repeat under the same key returns the same state.
    """

    def __init__(self, log: Log, pay_within: float, master_keys: Sequence[bytes]) -> None:
        self.log = log
        self.pay_within = timedelta(seconds=pay_within)
        self.keyring = Keyring(log, master_keys) if master_keys else None
        events: Any = OrderEvent if self.keyring else order.PlainEvent
        self.orders: Repository[Order, OrderEvent] = Repository(
            EventStore(log, "order", events, keyring=self.keyring),
            initial=Order,
            evolve=order.evolve,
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
        self, buyer: str, items: Mapping[str, int], address: str | None, key: str, fingerprint: str
    ) -> Versioned[Order]:
        """Store the order and all its reservations, or nothing."""
        if address and not self.keyring:
            raise NoAddresses
        # The id follows from the key, so a retry names the same order on any copy of the service.
        id = str(uuid5(_ORDER_IDS, key))
        pay_by = datetime.now(UTC) + self.pay_within

        async def work(unit: UnitOfWork) -> Versioned[Order]:
            lines = []
            for sku, quantity in items.items():
                reserve = partial(stock.reserve, order_id=id, sku=sku, quantity=quantity)
                reserved = await unit.execute(self.stock, sku, reserve)
                for event in reserved.events:
                    assert isinstance(event, Reserved)
                    lines.append(Line(sku, event.warehouse, event.quantity))
            place = partial(
                order.place, customer=buyer, lines=lines, pay_by=pay_by, address=address
            )
            placed = await unit.execute(self.orders, id, place)
            return Versioned(id, placed.version, placed.state)

        done = await atomically(self.log, work, key=key, fingerprint=fingerprint)
        if not done.duplicate:
            return done.value
        first = await _first_answer(self.orders, id, done.position, fingerprint)
        # The fingerprint leaves the address out, so compare it here, unless it has been erased.
        if first.state.address not in (address, None):
            raise KeyReused("the key was first used with another address")
        return first

    async def cancel(self, id: str, key: str, versions: frozenset[int]) -> Versioned[Order]:
        expect = await _expected(self.orders, id, versions)
        work = partial(self.close, id=id, decide=order.cancel, expect=expect)
        done = await atomically(self.log, work, key=key)
        if done.duplicate:
            return await load(self.orders, id, done.position)
        return done.value

    async def close(
        self, unit: UnitOfWork, id: str, decide: Decide[Order, OrderEvent], expect: int | None
    ) -> Versioned[Order]:
        """Cancel or expire an order, and release its stock in the same commit."""
        closed = await unit.execute(self.orders, id, decide, expect=expect)
        for line in closed.state.lines:
            release = partial(
                stock.release, order_id=id, warehouse=line.warehouse, quantity=line.quantity
            )
            await unit.execute(self.stock, line.sku, release)
        return Versioned(id, closed.version, closed.state)

    async def erase(self, customer: str) -> None:
        if not self.keyring:
            raise NoAddresses
        await self.keyring.erase(customer)

    async def check_master_key(self) -> None:
        """Raise unless this copy can decrypt the newest stored address.

        A copy with the wrong key must not start, since it would stall every projection that it ran.
        """
        newest = await self.log.guard("order.*.Addressed")
        try:
            async for record in self.log.replay(newest.filter, after=max(0, newest.sequence - 1)):
                order_id = record.subject.split(".")[1]
                await self.orders.load(order_id)
        except DecodeError as error:
            raise RuntimeError(
                "cannot read the stored addresses; set ORDERS_MASTER_KEY to the key that they were "
                "stored with"
            ) from error


async def execute(
    repository: Repository[S, E],
    id: str,
    decide: Decide[S, E],
    key: str,
    fingerprint: str,
    versions: frozenset[int],
) -> Versioned[S]:
    """Run a command on one aggregate. If there are `versions`, it must be at one of them."""
    expect = await _expected(repository, id, versions)
    done = await repository.execute(id, decide, key=key, fingerprint=fingerprint, expect=expect)
    if done.duplicate:
        return await _first_answer(repository, id, done.position, fingerprint)
    return Versioned(id, done.version, done.state)


async def load(repository: Repository[S, E], id: str, until: int | Position | None) -> Versioned[S]:
    loaded = await repository.load(id, until=until)
    return Versioned(id, loaded.version, loaded.state)


async def _first_answer(
    repository: Repository[S, E], id: str, position: Position | None, fingerprint: str
) -> Versioned[S]:
    """The state that a repeated command led to when it was first stored, at `position`."""
    await upgrade.check_repeat(repository.store, id, position, fingerprint)
    return await load(repository, id, position)


async def _expected(repository: Repository[S, E], id: str, versions: frozenset[int]) -> int | None:
    """Choose one of `versions` for `expect`, which takes only one. The write then checks it."""
    if len(versions) > 1:
        current = await repository.load(id)
        if current.version in versions:
            return current.version
    return max(versions, default=None)
