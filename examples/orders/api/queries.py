"""Endpoints that read: from the SQL read model, or straight from the log."""

from typing import Annotated

from fastapi import APIRouter, Depends, Header, HTTPException, Path, Query, Response

from ..domain.order import Status
from ..domain.refusals import NoSuchOrder
from ..shop import load
from .dependencies import Running, etag
from .schemas import CustomerView, EventView, Name, OrderPage, OrderView, StockView

_LARGEST = 2**63 - 1  # The largest value of a SQL BIGINT.


async def _position(
    natsoc_position: Annotated[
        str | None, Header(description="From a command's response, to see that command's effect.")
    ] = None,
) -> None:
    """List the header in the API docs. `ReadYourWrites` is what reads it and waits."""


router = APIRouter(tags=["queries"], dependencies=[Depends(_position)])


@router.get("/orders")
async def list_orders(
    service: Running,
    customer: Name | None = None,
    status: Status | None = None,
    before: Annotated[int | None, Query(ge=1, le=_LARGEST)] = None,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
) -> OrderPage:
    """Orders from the read model, newest first."""
    # The extra row shows whether there is a next page.
    rows = await service.read_model.newest(
        limit + 1, before=before, customer=customer, status=status
    )
    return OrderPage(
        orders=[OrderView.model_validate(row) for row in rows[:limit]],
        next=rows[limit - 1]["sequence"] if len(rows) > limit else None,
    )


@router.get("/orders/{id}")
async def get_order(id: Name, service: Running, response: Response) -> OrderView:
    """An order from the read model."""
    row = await service.read_model.get(id)
    if row is None:
        raise NoSuchOrder
    response.headers["ETag"] = etag(row["version"])
    return OrderView.model_validate(row)


@router.get("/orders/{id}/history")
async def get_order_history(id: Name, service: Running) -> list[EventView]:
    """All that has happened to an order, from the log."""
    history = await service.shop.orders.store.read(id)
    if not history.events:
        raise NoSuchOrder
    return [
        EventView(
            version=event.version,
            time=event.time,
            type=type(event.data).__name__,
            data=event.data.model_dump(),
            correlation_id=event.correlation_id,
        )
        for event in history.events
    ]


@router.get("/orders/{id}/versions/{version}")
async def get_order_as_of(
    id: Name, version: Annotated[int, Path(ge=1, le=_LARGEST)], service: Running
) -> OrderView:
    """An order as it was at one version, from the log."""
    order = await load(service.shop.orders, id, version)
    if order.version == 0:
        raise NoSuchOrder
    if order.version < version:
        raise HTTPException(404, f"the order is only at version {order.version}")
    return OrderView.of(order)


@router.get("/stock/{sku}")
async def get_stock(sku: Name, service: Running, response: Response) -> StockView:
    """What is available of a product, from the log. An unknown product has nothing."""
    stock = await service.shop.stock.load(sku)
    response.headers["ETag"] = etag(stock.version)
    return StockView(sku=sku, version=stock.version, available=stock.state.available)


@router.get("/customers/{id}")
async def get_customer(id: Name, service: Running) -> CustomerView:
    """A customer's loyalty points, from the log. They are awarded shortly after a payment."""
    customer = await service.shop.customers.load(id)
    return CustomerView(id=id, points=customer.state.points)
