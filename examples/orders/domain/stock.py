"""The stock of one product, over all warehouses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import assert_never

from natsoc import Event

from .refusals import OutOfStock


class Restocked(Event):
    warehouse: str
    quantity: int


class Reserved(Event):
    order_id: str
    warehouse: str
    quantity: int


class Released(Event):
    order_id: str
    warehouse: str
    quantity: int


StockEvent = Restocked | Reserved | Released


@dataclass(frozen=True)
class Stock:
    available: Mapping[str, int] = field(default_factory=dict)
    """For each warehouse, the quantity that no order has reserved."""


def evolve(stock: Stock, event: StockEvent) -> Stock:
    before = stock.available.get(event.warehouse, 0)
    match event:
        case Restocked() | Released():
            after = before + event.quantity
        case Reserved():
            after = before - event.quantity
        case _:
            assert_never(event)
    return Stock({**stock.available, event.warehouse: after})


def restock(stock: Stock, warehouse: str, quantity: int) -> list[StockEvent]:
    return [Restocked(warehouse=warehouse, quantity=quantity)]


def reserve(stock: Stock, order_id: str, sku: str, quantity: int) -> list[StockEvent]:
    """Take from the fullest warehouses first, which makes the fewest parcels."""
    total = sum(stock.available.values())
    if total < quantity:
        raise OutOfStock(f"{sku}: {quantity} wanted, {total} available")
    events: list[StockEvent] = []
    fullest_first = sorted(stock.available.items(), key=lambda item: (-item[1], item[0]))
    for warehouse, held in fullest_first:
        if taken := min(held, quantity):
            events.append(Reserved(order_id=order_id, warehouse=warehouse, quantity=taken))
            quantity -= taken
    return events


def release(stock: Stock, order_id: str, warehouse: str, quantity: int) -> list[StockEvent]:
    return [Released(order_id=order_id, warehouse=warehouse, quantity=quantity)]
