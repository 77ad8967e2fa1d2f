"""What must come before a call under a key is refused, or ends as a no-op.

Such an answer says that no write under the key is stored, and that none will be. Reading cannot
show that: an earlier write may still be in the network, and a deposed leader does not know what its
successor has stored.
"""

import asyncio
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from time import monotonic

from natsoc._errors import Conflict, NatsocError, OutcomeUnknown, Unavailable
from natsoc._format.keys import Key
from natsoc._log.read.reader import Reader
from natsoc._log.write.commit import Commit, lone_marker
from natsoc._log.write.unsettled import Unsettled
from natsoc._time import AFTER_REQUEST, Deadline

_POLL_SECONDS = 0.1
"""The server does not answer a write that it forbids, so a waiting call looks for a denial."""


class Refusals:
    def __init__(
        self,
        reader: Reader,
        unsettled: Unsettled,
        write: Callable[[Commit, Deadline], Awaitable[int]],
    ) -> None:
        self._reader = reader
        self._unsettled = unsettled
        self._write = write
        self._marking: asyncio.Task[None] | None = None
        self._refused_at = 0.0
        """When the server last refused a marker."""

    async def prepare(
        self, key: Key, began: float, deadline: Deadline, guards: Container[str] = ()
    ) -> bool:
        """Make it safe to refuse a call under `key`, which started at the time `began`.

        Returns whether the call must read again what it has read.
        """
        was_resent = await self._settle_earlier_write(key, deadline)
        stream = self._reader.stream
        # Writers that guard the whole stream would fail each other for ever with their markers.
        can_write = stream.has_markers and not stream.read_only and ">" not in guards
        if stream.leadership.group and can_write:
            await self._prove_leader(began, deadline)
            return True
        return was_resent

    async def _settle_earlier_write(self, key: Key, deadline: Deadline) -> bool:
        """Resend this process's write of unknown outcome under `key`, and return whether it had
        one.

        Afterwards that write is stored, or one of its guards has moved past it.
        """
        commit = self._unsettled.to_resend(key)
        if commit is None:
            return False
        with suppress(Conflict):
            await self._write(commit, deadline)
        self._unsettled.forget(key.id)
        return True

    async def _prove_leader(self, began: float, deadline: Deadline) -> None:
        """Only a leader with a majority can store a write, and every later read includes that one.

        Any write will do that was sent after the call began. Otherwise all waiting calls share an
        empty marker. If the server refuses that, the look at the stream has to do.
        """
        reader = self._reader
        subject = reader.stream.marker("guard")
        while max(reader.look.last_stored, self._refused_at) < began:
            if reader.connection.is_denied([subject]):
                return
            if deadline.passed or reader.connection.closed:
                raise Unavailable(
                    f"stream {reader.stream.name} stores no write, so its leader may not know of "
                    "an earlier call under this key; try later"
                )
            if self._marking is None or self._marking.done():
                self._marking = reader.connection.start_task(self._mark(subject), "natsoc marker")
            await asyncio.wait([self._marking], timeout=min(deadline.remaining, _POLL_SECONDS))

    async def _mark(self, subject: str) -> None:
        deadline = self._reader.deadline()
        try:
            await self._write(lone_marker(subject), deadline)
        except (Unavailable, OutcomeUnknown):
            await AFTER_REQUEST.pause(1, deadline.remaining)
        except NatsocError:
            self._refused_at = monotonic()
