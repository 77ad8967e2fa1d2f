"""What differs between deployments."""

import os
from typing import Self

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt


class Settings(BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True):
    nats_url: str = "nats://127.0.0.1:4222"
    database_url: str = "sqlite+aiosqlite:///orders.db"
    stream: str = "ORDERS"
    replicas: PositiveInt = 1
    timeout: PositiveFloat = 5.0
    lease: PositiveFloat = 5.0
    max_lag: NonNegativeInt = 10_000

    @classmethod
    def from_environment(cls) -> Self:
        """Read `ORDERS_NATS_URL`, `ORDERS_DATABASE_URL` and so on."""
        found = {name: os.environ.get(f"ORDERS_{name.upper()}") for name in cls.model_fields}
        return cls.model_validate({name: value for name, value in found.items() if value})
