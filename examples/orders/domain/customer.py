"""A customer earns a loyalty point for each item that they pay for."""

from collections.abc import Iterable
from dataclasses import dataclass

from natsoc import Event

from .order import Line


class PointsAwarded(Event):
    order_id: str
    points: int


@dataclass(frozen=True)
class Customer:
    points: int = 0
    rewarded: frozenset[str] = frozenset()


def evolve(customer: Customer, event: PointsAwarded) -> Customer:
    return Customer(customer.points + event.points, customer.rewarded | {event.order_id})


def award_points(customer: Customer, order_id: str, lines: Iterable[Line]) -> list[PointsAwarded]:
    # The first release awarded points under other keys, so the saga's key alone is not enough.
    if order_id in customer.rewarded:
        return []
    return [PointsAwarded(order_id=order_id, points=sum(line.quantity for line in lines))]
