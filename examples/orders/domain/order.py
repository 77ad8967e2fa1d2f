"""An order is placed, then either paid and shipped, or cancelled, or it expires."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Annotated, Literal, assert_never

from natsoc import Event
from natsoc.privacy import Erased, Personal

from .refusals import NoSuchOrder, WrongStatus

Status = Literal["placed", "paid", "shipped", "cancelled", "expired"]


@dataclass(frozen=True)
class Line:
    """What one warehouse supplies of one product."""

    sku: str
    warehouse: str
    quantity: int


class Placed(Event):
    customer: str
    lines: tuple[Line, ...]
    pay_by: datetime | None = None  # Orders of the first release have no deadline.


class Addressed(Event):
    """An event of its own, so that an order with no address needs no encryption key."""

    customer: str
    address: Annotated[str | None, Personal(None, owner="customer")]


class Paid(Event):
    reference: str


class Shipped(Event):
    tracking: str


class Cancelled(Event):
    pass


class Expired(Event):
    pass


PlainEvent = Placed | Paid | Shipped | Cancelled | Expired
"""The events with no personal data. A store with no keyring can take only these."""
OrderEvent = PlainEvent | Addressed | Erased


@dataclass(frozen=True)
class Order:
    status: Status | None = None
    customer: str = ""
    lines: tuple[Line, ...] = ()
    pay_by: datetime | None = None
    address: str | None = field(default=None, repr=False)


def evolve(order: Order, event: OrderEvent) -> Order:
    match event:
        case Placed():
            return Order("placed", event.customer, event.lines, event.pay_by)
        case Addressed():
            return replace(order, address=event.address)
        case Paid():
            return replace(order, status="paid")
        case Shipped():
            return replace(order, status="shipped")
        case Cancelled():
            return replace(order, status="cancelled")
        case Expired():
            return replace(order, status="expired")
        case Erased():
            return replace(order, address=None)
        case _:
            assert_never(event)


def place(
    order: Order, customer: str, lines: Sequence[Line], pay_by: datetime, address: str | None
) -> list[OrderEvent]:
    if order.status is not None:
        raise WrongStatus("the order has been placed already")
    placed = Placed(customer=customer, lines=tuple(lines), pay_by=pay_by)
    if address:
        return [placed, Addressed(customer=customer, address=address)]
    return [placed]


def pay(order: Order, reference: str) -> list[OrderEvent]:
    _require(order, "placed", to_be="paid")
    return [Paid(reference=reference)]


def ship(order: Order, tracking: str) -> list[OrderEvent]:
    _require(order, "paid", to_be="shipped")
    return [Shipped(tracking=tracking)]


def cancel(order: Order) -> list[OrderEvent]:
    _require(order, "placed", to_be="cancelled")
    return [Cancelled()]


def expire(order: Order) -> list[OrderEvent]:
    _require(order, "placed", to_be="expired")
    return [Expired()]


def expires_at(order: Order) -> datetime | None:
    return order.pay_by if order.status == "placed" else None


def _require(order: Order, status: Status, *, to_be: Status) -> None:
    if order.status is None:
        raise NoSuchOrder
    if order.status != status:
        raise WrongStatus(f"the order is {order.status}; only a {status} order can be {to_be}")
