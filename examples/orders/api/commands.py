"""Endpoints that change something."""

from collections import Counter

from fastapi import APIRouter, Response

from ..domain.order import Order
from ..intent import Intent
from ..shop import Versioned
from .dependencies import IfMatch, Key, Running, etag
from .schemas import Delivery, Name, NewOrder, OrderView, Payment, Shipment, StockView

router = APIRouter(tags=["commands"])


@router.post("/stock/{sku}/restock")
async def restock(
    sku: Name, body: Delivery, key: Key, versions: IfMatch, service: Running, response: Response
) -> StockView:
    """Add a delivery to a warehouse."""
    intent = Intent(key, body, versions)
    stock = await service.shop.restock(sku, body.warehouse, body.quantity, intent)
    response.headers["ETag"] = etag(stock.version)
    return StockView(sku=sku, version=stock.version, available=stock.state.available)


@router.post("/orders", status_code=201)
async def place_order(body: NewOrder, key: Key, service: Running, response: Response) -> OrderView:
    """Place an order and reserve its stock, in as many warehouses as it takes."""
    items: Counter[str] = Counter()
    for item in body.items:
        items[item.sku] += item.quantity
    order = await service.shop.place(body.customer, items, Intent(key, body))
    response.headers["Location"] = f"/orders/{order.id}"
    return _answer(order, response)


@router.post("/orders/{id}/pay")
async def pay_order(
    id: Name, body: Payment, key: Key, versions: IfMatch, service: Running, response: Response
) -> OrderView:
    """Record the payment of a placed order. The customer's points follow shortly."""
    order = await service.shop.pay(id, body.reference, Intent(key, body, versions))
    return _answer(order, response)


@router.post("/orders/{id}/ship")
async def ship_order(
    id: Name, body: Shipment, key: Key, versions: IfMatch, service: Running, response: Response
) -> OrderView:
    """Record the shipment of a paid order."""
    order = await service.shop.ship(id, body.tracking, Intent(key, body, versions))
    return _answer(order, response)


@router.post("/orders/{id}/cancel")
async def cancel_order(
    id: Name, key: Key, versions: IfMatch, service: Running, response: Response
) -> OrderView:
    """Cancel an unpaid order and release its stock."""
    order = await service.shop.cancel(id, Intent(key, versions=versions))
    return _answer(order, response)


def _answer(order: Versioned[Order], response: Response) -> OrderView:
    response.headers["ETag"] = etag(order.version)
    return OrderView.of(order)
