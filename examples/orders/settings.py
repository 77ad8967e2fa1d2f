"""What differs between deployments."""

import os
import re
from typing import Annotated, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator


def _variable(name: str) -> str:
    return f"ORDERS_{name.upper()}"


class Settings(
    BaseModel,
    frozen=True,
    extra="forbid",
    hide_input_in_errors=True,
    alias_generator=_variable,
    populate_by_name=True,
):
    nats_url: str = "nats://127.0.0.1:4222"
    database_url: str = "sqlite+aiosqlite:///orders.db"
    stream: str = "ORDERS"
    replicas: PositiveInt | None = None
    timeout: PositiveFloat = 5.0
    lease: PositiveFloat = 5.0
    max_lag: NonNegativeInt = 10_000
    pay_within: Annotated[float, Field(gt=0, le=366 * 86_400)] = 900.0
    master_key: Annotated[str, Field(repr=False)] = ""

    @field_validator("master_key")
    @classmethod
    def _check_master_key(cls, keys: str) -> str:
        if keys and not all(re.fullmatch("[0-9a-fA-F]{64}", key) for key in keys.split(",")):
            raise ValueError("a master key is 64 hex digits; make one with `openssl rand -hex 32`")
        return keys

    @classmethod
    def from_environment(cls) -> Self:
        names = map(_variable, cls.model_fields)
        return cls.model_validate({name: os.environ[name] for name in names if os.getenv(name)})
