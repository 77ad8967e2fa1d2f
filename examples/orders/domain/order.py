"""An order is placed, then either paid and shipped, or cancelled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, assert_never

from natsoc import Event

from .refusals import NoSuchOrder, WrongStatus

Status = Literal["placed", "paid", "shipped", "cancelled"]


@dataclass(frozen=True)
class Line:
    """What one warehouse supplies of one product."""

    sku: str
    warehouse: str
    quantity: int


class Placed(Event):
    customer: str
    lines: tuple[Line, ...]


class Paid(Event):
    reference: str


class Shipped(Event):
    tracking: str


class Cancelled(Event):
    pass


OrderEvent = Placed | Paid | Shipped | Cancelled


@dataclass(frozen=True)
class Order:
    status: Status | None = None
    customer: str = ""
    lines: tuple[Line, ...] = ()


def evolve(order: Order, event: OrderEvent) -> Order:
    match event:
        case Placed():
            return Order("placed", event.customer, event.lines)
        case Paid():
            return replace(order, status="paid")
        case Shipped():
            return replace(order, status="shipped")
        case Cancelled():
            return replace(order, status="cancelled")
        case _:
            assert_never(event)


def place(order: Order, customer: str, lines: Sequence[Line]) -> list[OrderEvent]:
    if order.status is not None:
        raise WrongStatus("the order has been placed already")
    return [Placed(customer=customer, lines=tuple(lines))]


def pay(order: Order, reference: str) -> list[OrderEvent]:
    _require(order, "placed", to_be="paid")
    return [Paid(reference=reference)]


def ship(order: Order, tracking: str) -> list[OrderEvent]:
    _require(order, "paid", to_be="shipped")
    return [Shipped(tracking=tracking)]


def cancel(order: Order) -> list[OrderEvent]:
    _require(order, "placed", to_be="cancelled")
    return [Cancelled()]


def _require(order: Order, status: Status, *, to_be: Status) -> None:
    if order.status is None:
        raise NoSuchOrder
    if order.status != status:
        raise WrongStatus(f"the order is {order.status}; only a {status} order can be {to_be}")
