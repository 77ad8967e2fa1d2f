"""Endpoints that change something."""

import logging
from collections import Counter
from functools import partial

from fastapi import APIRouter, Response

from natsoc import Behind, OutcomeUnknown, Unavailable

from ..domain import order, stock
from ..shop import Versioned, execute
from .dependencies import IfMatch, Key, Running, etag
from .problems import DATABASE_ERRORS, RETRY, problem_response
from .schemas import Delivery, Name, NewOrder, OrderView, Payment, Shipment, StockView

_logger = logging.getLogger(__name__)

router = APIRouter(tags=["commands"])


@router.post("/stock/{sku}/restock")
async def restock(
    sku: Name, body: Delivery, key: Key, versions: IfMatch, service: Running, response: Response
) -> StockView:
    """Add a delivery to a warehouse."""
    decide = partial(stock.restock, warehouse=body.warehouse, quantity=body.quantity)
    done = await execute(service.shop.stock, sku, decide, key, body.fingerprint, versions)
    response.headers["ETag"] = etag(done.version)
    return StockView(sku=sku, version=done.version, available=done.state.available)


@router.post("/orders", status_code=201)
async def place_order(body: NewOrder, key: Key, service: Running, response: Response) -> OrderView:
    """Place an order and reserve its stock, in as many warehouses as it takes."""
    items: Counter[str] = Counter()
    for item in body.items:
        items[item.sku] += item.quantity
    address = body.address.get_secret_value() if body.address else None
    done = await service.shop.place(body.customer, items, address, key, body.fingerprint)
    response.headers["Location"] = f"/orders/{done.id}"
    return _answer(done, response)


@router.post("/orders/{id}/pay")
async def pay_order(
    id: Name, body: Payment, key: Key, versions: IfMatch, service: Running, response: Response
) -> OrderView:
    """Record the payment of a placed order. The customer's points follow shortly."""
    decide = partial(order.pay, reference=body.reference)
    done = await execute(service.shop.orders, id, decide, key, body.fingerprint, versions)
    return _answer(done, response)


@router.post("/orders/{id}/ship")
async def ship_order(
    id: Name, body: Shipment, key: Key, versions: IfMatch, service: Running, response: Response
) -> OrderView:
    """Record the shipment of a paid order."""
    decide = partial(order.ship, tracking=body.tracking)
    done = await execute(service.shop.orders, id, decide, key, body.fingerprint, versions)
    return _answer(done, response)


@router.post("/orders/{id}/cancel")
async def cancel_order(
    id: Name, key: Key, versions: IfMatch, service: Running, response: Response
) -> OrderView:
    """Cancel an unpaid order and release its stock."""
    return _answer(await service.shop.cancel(id, key, versions), response)


@router.delete("/customers/{id}", status_code=204)
async def erase_customer(id: Name, service: Running) -> Response:
    """Erase a customer's addresses, from the log and the read model. Orders and points stay."""
    try:
        await service.shop.erase(id)
        # A repeat stores nothing, but the read model may still lack what the first call stored.
        head = await service.log.head()
        await service.read_model.projection.wait(head)
    except (OutcomeUnknown, Unavailable, Behind, *DATABASE_ERRORS) as error:
        _logger.warning("the erasure of customer %s is unfinished: %r", id, error)
        return problem_response(503, "unfinished", "the erasure is unfinished; repeat it", RETRY)
    return Response(status_code=204, headers={"Natsoc-Position": str(head)})


def _answer(done: Versioned[order.Order], response: Response) -> OrderView:
    response.headers["ETag"] = etag(done.version)
    return OrderView.of(done)
