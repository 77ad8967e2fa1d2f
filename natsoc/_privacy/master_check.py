"""Making sure that other processes can read the keys that this one is about to wrap."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from time import monotonic

from natsoc._domain.personal.sealing import Key, Unreadable
from natsoc._format.record import Record
from natsoc._log.session import Bucket, Session
from natsoc._time import Deadline

TRUST_SECONDS = 1.0
"""A rotation can end under a process that was never given the new master key."""
_TRIED = 16
"""So that one damaged key stops no writes."""


@dataclass(slots=True)
class MasterCheck:
    """The bucket's oldest keys decide which master key is right. One that opens is the *witness*.

    If there is none yet, two processes can each file a first key. Each looks again afterwards, and
    the earlier one wins.
    """

    session: Session
    bucket: Bucket
    open: Callable[[str, Record | None], Key]
    witness: str = ""
    unproved: set[str] = field(default_factory=set)
    """The keys that this process has filed with no witness."""
    _trusted_until: float = 0.0
    _looking: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def find_fault(self, deadline: Deadline) -> Unreadable | None:
        async with self._looking:
            if monotonic() < self._trusted_until:
                return None
            fault = None if await self._witness_opens(deadline) else await self._search(deadline)
            if self.witness:
                self._trusted_until = monotonic() + TRUST_SECONDS
            return fault

    async def _witness_opens(self, deadline: Deadline) -> bool:
        entry = await self.bucket.get(self.witness, deadline) if self.witness else None
        return entry is not None and isinstance(self.open(self.witness, entry), bytes)

    async def _search(self, deadline: Deadline) -> Unreadable | None:
        self.witness = ""
        stream = await self.bucket.describe_at_quorum(deadline)
        if stream is None:
            return None
        faults: list[Unreadable] = []
        async with aclosing(
            self.session.read_bucket(self.bucket, stream, stream.last_sequence)
        ) as entries:
            async for name, entry in entries:
                key = self.open(name, entry) if entry.data else None
                if isinstance(key, bytes) and not (faults and name in self.unproved):
                    self.witness = name
                    self.unproved.clear()
                    return None
                if isinstance(key, Unreadable):
                    faults.append(key)
                if len(faults) == _TRIED:
                    break
        return faults[0] if faults else None
