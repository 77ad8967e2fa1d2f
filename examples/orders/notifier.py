"""How a customer hears of an order. Give `create_app` your own notifier."""

import logging
from typing import Protocol

from .domain.order import Order

_logger = logging.getLogger(__name__)


class Notifier(Protocol):
    async def confirm(self, id: str, order: Order) -> None:
        """Tell the customer that the order is placed.

        If this raises, it is called again. A crash can also repeat a call, so give `id` to your
        mail provider as an idempotency key.
        """


class LogNotifier:
    async def confirm(self, id: str, order: Order) -> None:
        # Never log the address, since an erasure does not reach the logs.
        _logger.info("confirming order %s to customer %s", id, order.customer)
