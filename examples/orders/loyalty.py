"""A process manager: it answers each payment with a command that awards points."""

from functools import partial

from natsoc import KvCheckpoint, Projection, Recorded

from .domain.customer import award_points
from .domain.order import OrderEvent, Paid
from .shop import Shop


def loyalty(shop: Shop, *, lease: float) -> Projection[None]:
    async def react(event: Recorded[OrderEvent], _: None) -> None:
        if isinstance(event.data, Paid):
            order = (await shop.orders.load(event.aggregate_id, at_least=event.position)).state
            award = partial(award_points, order_id=event.aggregate_id, lines=order.lines)
            # After a crash the event may come again. With its id as the key, it counts once.
            await shop.customers.execute(order.customer, award, key=event.event_id)

    return Projection("loyalty", [shop.orders.store], react, checkpoint=KvCheckpoint(lease=lease))
