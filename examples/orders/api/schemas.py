"""The bodies of requests and responses, and the limits on input."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, Secret

from ..domain.order import Line, Order, Status
from ..shop import Versioned

# What gets past these limits is stored for good, and every read model has to cope with it.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=64)]
Address = Annotated[str, Field(pattern=r"^[^\x00]*$", min_length=1, max_length=500)]
Quantity = Annotated[int, Field(strict=True, ge=1, le=1_000_000)]
Warehouse = Literal["berlin", "lyon", "madrid"]


class Body(BaseModel, extra="forbid"):
    @property
    def fingerprint(self) -> str:
        """The text by which natsoc tells a repeat from another request under the same key.

        Defaults are left out, so that adding an optional field does not change old fingerprints.
        """
        return self.model_dump_json(exclude_defaults=True)


class Item(Body):
    sku: Name = Field(examples=["lamp"])
    quantity: Quantity = Field(examples=[2])


class NewOrder(Body):
    customer: Name = Field(examples=["customer-1"])
    # Each item may come from every warehouse, and a transaction holds at most 1,000 messages.
    items: list[Item] = Field(min_length=1, max_length=100)
    # `Secret` keeps the address out of the fingerprint. The fingerprint's digest outlives an
    # erasure, and could otherwise confirm a guess at the address.
    address: Secret[Address] | None = Field(default=None, examples=[None])


class Payment(Body):
    reference: Name = Field(examples=["payment-1"])


class Shipment(Body):
    tracking: Name = Field(examples=["parcel-1"])


class Delivery(Body):
    warehouse: Warehouse
    quantity: Quantity = Field(examples=[10])


class OrderView(BaseModel):
    id: str
    version: int
    status: Status
    customer: str
    lines: list[Line]
    pay_by: datetime | None
    address: str | None

    @classmethod
    def of(cls, order: Versioned[Order]) -> Self:
        return cls(id=order.id, version=order.version, **vars(order.state))


class OrderPage(BaseModel):
    orders: list[OrderView]
    next: int | None = Field(description="Pass it as `before` to get the next page.")


class EventView(BaseModel):
    version: int | None
    time: datetime
    type: str
    data: dict[str, Any]
    correlation_id: str | None


class StockView(BaseModel):
    sku: str
    version: int
    available: Mapping[str, int]


class CustomerView(BaseModel):
    id: str
    points: int
