"""Waiting for a condition in another process."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

_T = TypeVar("_T")

PATIENCE = 60.0


async def until(check: Callable[[], Awaitable[_T | None]], failure: Callable[[], str]) -> _T:
    """Poll until `check` gives a true value. A peer that does not answer counts as "not yet"."""
    deadline = time.monotonic() + PATIENCE
    delay = 0.002
    while True:
        cause = None
        try:
            if found := await check():
                return found
        except (OSError, EOFError) as error:
            cause = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"after {PATIENCE:g} s, {failure()}") from cause
        await asyncio.sleep(delay)
        delay = min(delay * 1.5, 0.05)
