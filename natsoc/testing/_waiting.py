"""Waiting for a condition in another process."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from natsoc._time import Backoff, Deadline

_T = TypeVar("_T")

PATIENCE = 60.0
_POLLING = Backoff(0.003, 0.075, growth=1.5)


async def until(check: Callable[[], Awaitable[_T | None]], failure: Callable[[], str]) -> _T:
    """Poll until `check` gives a true value. A peer that does not answer counts as "not yet"."""
    async for _ in Deadline.after(PATIENCE).retry_loop(_POLLING):
        cause = None
        try:
            if found := await check():
                return found
        except (OSError, EOFError) as error:
            cause = error
    raise TimeoutError(f"after {PATIENCE:g} s, {failure()}") from cause
