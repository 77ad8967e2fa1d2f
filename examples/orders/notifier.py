"""How a customer hears of an order. Give `create_app` your own notifier."""

import logging
from typing import Protocol

from .domain.order import Order

_logger = logging.getLogger(__name__)


class Notifier(Protocol):
    async def confirm(self, id: str, order: Order) -> None:
        """Raise to be called again. A crash repeats calls too, so use `id` as idempotency key."""


class LogNotifier:
    async def confirm(self, id: str, order: Order) -> None:
        # Not the address: an erasure does not reach the logs.
        _logger.info("confirming order %s to customer %s", id, order.customer)
