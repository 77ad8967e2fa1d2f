"""Sharing a SQLite file fairly.

The file has one writer at a time, and no queue: the others try ten times a second, and give up
after five seconds. A projection that is catching up would shut them all out. So once this process
has kept the file busy for a while, it pauses for long enough that another writer gets in.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from time import monotonic

_LONGEST_SECONDS = 2.0
_PAUSE_SECONDS = 0.11
_IDLE_WEIGHT = 10
"""A file that is free for a tenth of the time needs no pauses."""


class FileLock:
    """The projections of this process queue up here, and pause now and then for other writers."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._held = 0.0
        self._released = monotonic()

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        async with self._lock:
            self._held = max(0, self._held - (monotonic() - self._released) * _IDLE_WEIGHT)
            if self._held > _LONGEST_SECONDS:
                await asyncio.sleep(_PAUSE_SECONDS)
                self._held = 0
            taken = monotonic()
            try:
                yield
            finally:
                self._released = monotonic()
                self._held += self._released - taken


@lru_cache(maxsize=1024)
def file_lock(loop: asyncio.AbstractEventLoop, file: str | None) -> FileLock:
    """The lock of a file. It is not per engine, since several engines can share a file."""
    return FileLock()
