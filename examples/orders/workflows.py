"""What the service does by itself. Each workflow runs in one copy, while the others stand by."""

from datetime import datetime
from functools import partial

import anyio

from natsoc import KvCheckpoint, LogCheckpoint, Projection, Recorded, Timer, UnitOfWork

from .domain.customer import award_points
from .domain.order import OrderEvent, Paid, Placed, expire, expires_at
from .notifier import Notifier
from .shop import Shop


def expiry(shop: Shop, *, lease: float) -> Timer:
    """A timer that expires each order that is unpaid at its deadline.

    The commit fails if the order has changed, so a payment and an expiry are never both stored.
    """

    async def work(unit: UnitOfWork, id: str, now: datetime) -> None:
        await shop.close(unit, id, expire, expect=None)

    return Timer("expiry", shop.orders, due=expires_at, work=work, lease=lease)


def loyalty(shop: Shop, *, lease: float) -> Projection[UnitOfWork]:
    """A saga that awards points for each payment, exactly once."""

    async def react(event: Recorded[OrderEvent], unit: UnitOfWork) -> None:
        if isinstance(event.data, Paid):
            order = (await unit.load(shop.orders, event.aggregate_id)).state
            award = partial(award_points, order_id=event.aggregate_id, lines=order.lines)
            await unit.execute(shop.customers, order.customer, award)

    checkpoint = LogCheckpoint(shop.log, lease=lease)
    return Projection("loyalty", [shop.orders.store], react, checkpoint=checkpoint, concurrency=16)


def confirmations(
    shop: Shop, notifier: Notifier, *, lease: float, timeout: float
) -> Projection[None]:
    """A projection that calls the notifier for each new order.

    A call to another service cannot be part of a commit, so it is made at least once.
    """

    async def send(event: Recorded[OrderEvent], _: None) -> None:
        if isinstance(event.data, Placed):
            # Load the current state, so that a late retry does not send an erased address.
            order = await shop.orders.load(event.aggregate_id, at_least=event.position)
            with anyio.fail_after(timeout):
                await notifier.confirm(event.aggregate_id, order.state)

    return Projection(
        "confirmations",
        [shop.orders.store],
        send,
        checkpoint=KvCheckpoint(lease=lease),
        start="now",  # The first run must not confirm every order in history.
        concurrency=32,
        park_after=3,
    )
