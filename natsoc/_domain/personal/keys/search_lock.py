"""Erasures search for values in the clear one at a time, so the second has little left to read."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from natsoc._errors import Unavailable


class SearchLock:
    """A lock for searches, which may take as long as they make progress.

    If a search times out, all those that wait for it fail too. Otherwise each would time out in
    turn, and the last would wait for all their timeouts.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._failures = 0
        self._reason = ""

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        failures_before = self._failures
        async with self._lock:
            if self._failures > failures_before:
                raise Unavailable(self._reason)
            try:
                yield
            except Unavailable as error:
                self._failures += 1
                self._reason = str(error)
                raise
