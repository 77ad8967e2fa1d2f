"""The domain that every benchmark uses."""

from dataclasses import dataclass

from natsoc import Event


class Added(Event):
    sku: str
    quantity: int
    cents: int
    warehouse: str
    note: str


@dataclass(frozen=True, slots=True)
class Order:
    lines: int = 0
    cents: int = 0


def evolve(order: Order, event: Added) -> Order:
    return Order(order.lines + 1, order.cents + event.cents)


def next_line(order: Order) -> Added:
    """About 150 bytes as JSON."""
    return Added(
        sku=f"sku-{order.lines:08}",
        quantity=3,
        cents=1999,
        warehouse="rotterdam-2",
        note="Leave the parcel with the porter if nobody answers the door bell",
    )


PAYLOAD = next_line(Order()).model_dump_json().encode()
