"""The settings, each from an `ORDERS_` environment variable. README.md describes them."""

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
    # The URLs can hold passwords, so they stay out of a repr, as the secrets do.
    nats_url: Annotated[str, Field(repr=False)] = "nats://127.0.0.1:4222"
    database_url: Annotated[str, Field(repr=False)] = "sqlite+aiosqlite:///orders.db"
    stream: str = "ORDERS"
    replicas: PositiveInt | None = None
    timeout: PositiveFloat = 5.0
    lease: PositiveFloat = 5.0
    max_lag: NonNegativeInt = 10_000
    pay_within: Annotated[float, Field(gt=0, le=366 * 86_400)] = 900.0
    master_key: Annotated[str, Field(repr=False)] = ""
    token: Annotated[str | None, Field(repr=False)] = None

    @field_validator("master_key")
    @classmethod
    def _check_master_key(cls, keys: str) -> str:
        if keys and not all(re.fullmatch("[0-9a-fA-F]{64}", key) for key in keys.split(",")):
            raise ValueError("a master key is 64 hex digits; make one with `openssl rand -hex 32`")
        return keys

    @field_validator("token")
    @classmethod
    def _check_token(cls, token: str | None) -> str | None:
        if token is not None and not re.fullmatch("[!-~]{32,}", token):
            raise ValueError(
                "a token is 32 or more ASCII characters with no spaces; make one with "
                "`openssl rand -hex 32`, or unset the variable to answer only local callers"
            )
        return token

    @classmethod
    def from_environment(cls) -> Self:
        """An empty variable counts as unset. An empty token is refused, as a secret gone astray."""
        given = {}
        for name in map(_variable, cls.model_fields):
            value = os.environ.get(name)
            if value or name == "ORDERS_TOKEN":
                given[name] = value
        return cls.model_validate(given)
