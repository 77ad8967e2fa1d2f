"""Making sure that other processes can read the keys that this one is about to wrap.

The bucket has a *witness*: a key that encrypts nothing. The first writer files it, by the same
compare-and-set as any key, and a rotation wraps it anew. Only who can unwrap it may file others.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from time import monotonic

import anyio

from natsoc._domain.personal.sealing import FoundKey, Unreadable
from natsoc._errors import Unavailable
from natsoc._format.personal import WITNESS
from natsoc._format.record import Record
from natsoc._log.session import Bucket, Session
from natsoc._time import Deadline

TRUST_SECONDS = 1.0
"""A rotation can end under a process that was never given the new master key."""
_VOTERS = 64


@dataclass(slots=True)
class MasterCheck:
    session: Session
    bucket: Bucket
    open: Callable[[str, Record | None], FoundKey]
    file: Callable[[str, Deadline], Awaitable[FoundKey]]
    _trusted_until: float = 0.0
    _looking: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def find_fault(self, deadline: Deadline) -> Unreadable | None:
        if self._is_trusted():
            return None
        # The call that holds the lock may have more time left than this one.
        with anyio.move_on_after(deadline.remaining) as waiting:
            await self._looking.acquire()
        if waiting.cancelled_caught:
            raise Unavailable(f"bucket {self.bucket.name} gave no answer in time; try later")
        try:
            return None if self._is_trusted() else await self._look(deadline)
        finally:
            self._looking.release()

    def _is_trusted(self) -> bool:
        return monotonic() < self._trusted_until

    async def _look(self, deadline: Deadline) -> Unreadable | None:
        entry = await self.bucket.get(WITNESS, deadline)
        if entry and entry.data:
            witness = self.open(WITNESS, entry)
        else:
            witness = await self._ask_oldest(deadline) or await self.file(WITNESS, deadline)
        if isinstance(witness, Unreadable):
            return witness
        self._trusted_until = monotonic() + TRUST_SECONDS
        return None

    async def _ask_oldest(self, deadline: Deadline) -> Unreadable | None:
        """An earlier release filed no witness, and let any process file keys. So most decide."""
        stream = await self.bucket.describe_at_quorum(deadline)
        if stream is None:
            return None
        keys: list[FoundKey] = []
        entries = self.session.read_bucket(self.bucket, stream, stream.last_sequence, deadline)
        async with aclosing(entries):
            async for name, entry in entries:
                if entry.data and (key := self.open(name, entry)):
                    keys.append(key)
                if len(keys) == _VOTERS:
                    break
        faults = [key for key in keys if isinstance(key, Unreadable)]
        return faults[0] if 2 * len(faults) > len(keys) else None
