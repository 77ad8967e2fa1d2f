"""Making sure that other processes can read the keys that this one is about to wrap.

The bucket has a *witness*: a key that encrypts nothing. The first writer stores it, by the same
compare-and-set as any key, and a rotation wraps it anew. A process may store other keys only if it
can unwrap the witness.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from time import monotonic

from natsoc._domain.personal.sealing import FoundKey, Unreadable
from natsoc._errors import Unavailable
from natsoc._format.personal import WITNESS
from natsoc._format.record import Record
from natsoc._log.session import Bucket, Session
from natsoc._tasks import run_in_own_task
from natsoc._time import Deadline

TRUST_SECONDS = 1.0
"""How long a check holds. A rotation can finish while a process lacks the new master key."""
_VOTERS = 64
"""How many of the oldest keys are tried in a bucket that has no witness."""


@dataclass(slots=True)
class MasterCheck:
    session: Session
    bucket: Bucket
    open: Callable[[str, Record | None], FoundKey]
    file: Callable[[str, Deadline], Awaitable[FoundKey]]
    _trusted_until: float = 0.0
    _looking: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def find_fault(self, deadline: Deadline) -> Unreadable | None:
        """Why this process must store no new keys, or `None` if it may."""
        if self._is_trusted():
            return None
        return await run_in_own_task(self._look_in_turn(deadline))

    async def _look_in_turn(self, deadline: Deadline) -> Unreadable | None:
        try:
            # The call that holds the lock may have more time left than this one.
            async with asyncio.timeout(deadline.remaining):  # noqa: TID251
                await self._looking.acquire()
        except TimeoutError:
            raise Unavailable(
                f"bucket {self.bucket.name} gave no answer in time; try later"
            ) from None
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
            witness = await self._ask_oldest(deadline)
            if witness is None:
                witness = await self.file(WITNESS, deadline)
        if isinstance(witness, Unreadable):
            return witness
        self._trusted_until = monotonic() + TRUST_SECONDS
        return None

    async def _ask_oldest(self, deadline: Deadline) -> Unreadable | None:
        """A fault, if most of the bucket's oldest keys cannot be unwrapped.

        An earlier release stored no witness, and let a process with any master key store keys. So
        one bad key proves nothing.
        """
        stream = await self.bucket.describe_at_quorum(deadline)
        if stream is None:
            return None
        keys: list[FoundKey] = []
        entries = self.session.read_bucket(self.bucket, stream, stream.last_sequence, deadline)
        async with aclosing(entries):
            async for name, entry in entries:
                key = self.open(name, entry) if entry.data else None
                if key:
                    keys.append(key)
                if len(keys) == _VOTERS:
                    break
        faults = [key for key in keys if isinstance(key, Unreadable)]
        return faults[0] if 2 * len(faults) > len(keys) else None
