"""The recent look at a stream, on which every answer rests.

Streams are scaled, moved, edited and restored under running services, and a leader that is cut off
goes on answering for some seconds. A *look* is the stream's description, from a leader that has
lately heard a majority.

- A call goes on only with a look that was asked for in the last second, and since the last
  reconnect. A write waits for one. A read shares its round trip.
- A call that finds the look half a second old renews it in the background. So a busy log never
  waits, and an idle one sends nothing.
- The look is the leader's lease. A majority was heard at most 2 s before it, and it is used for at
  most 1 s, which is less than the 4 s that must pass before another leader is elected.
- A leader that was frozen finds its followers' old replies waiting, and takes them for new. So once
  a look has gone unanswered, that leader is *doubted*. It serves no read until it has stored a
  write, or has heard a majority a second after it answered again.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from copy import copy
from time import monotonic
from typing import NamedTuple, TypeVar

from natsoc._errors import NatsocError, Unavailable
from natsoc._time import WHILE_SERVERS_CATCH_UP, Deadline
from natsoc._wire.denials import Denied
from natsoc._wire.stream import Stream
from natsoc._wire.stream_api import StreamApi

T = TypeVar("T")

TRUST_SECONDS = 1.0
_DOUBT_SECONDS = 1.0


def _is_lasting(failure: NatsocError) -> bool:
    return isinstance(failure, Denied) or not isinstance(failure, Unavailable)


class _Doubt(NamedTuple):
    """A leader that was silent, and must show anew that it has a majority."""

    term: tuple[str, str] | None
    since: float
    """When a node answered again."""


class Look:
    """Keeps the latest look at one stream, and renews it on demand."""

    def __init__(self, api: StreamApi, stream: Stream) -> None:
        """`stream` was just described. It serves as the first look if it shows a majority."""
        self.stream = stream
        self.on_renewal: Callable[[], None] = lambda: None
        self._api = api
        self._connection = api.connection
        self._stats = api.connection.stats
        self._asked = monotonic() if stream.leadership.has_quorum else -math.inf
        self.reconnects = self._stats["reconnects"]
        """The client's count of reconnects when the look was asked for."""
        self.last_stored = 0.0
        """When the latest write that the server has stored was sent."""
        self._renewal: asyncio.Task[NatsocError | None] | None = None
        self._unanswered_since: float | None = None
        self._doubt: _Doubt | None = None

    def is_recent(self) -> bool:
        """Whether a write may go on now. If the look is getting old, this starts to renew it."""
        age = monotonic() - self._asked
        if age < TRUST_SECONDS / 2 and self.reconnects == self._stats["reconnects"]:
            return True
        self._renew()
        return age < TRUST_SECONDS and not self._is_on_old_link

    def is_leased(self) -> bool:
        """Whether a read may go on now. That also needs a leader that is not doubted."""
        return self.is_recent() and self._doubt is None

    async def wait(self, deadline: Deadline) -> None:
        """Wait until a write may go on."""
        if not self.is_recent():
            await self._wait(monotonic() - TRUST_SECONDS, deadline, for_read=False)

    async def wait_for_lease(self, deadline: Deadline) -> None:
        """Wait until a read may go on."""
        if not self.is_leased():
            await self._wait(monotonic() - TRUST_SECONDS, deadline, for_read=True)

    async def wait_for_new(self, deadline: Deadline) -> Stream:
        """Wait for a look that is asked for after this call began, and that a read may use."""
        await self._wait(monotonic(), deadline, for_read=True)
        return self.stream

    async def read(self, ask: Callable[[], Awaitable[T]], deadline: Deadline) -> T:
        """The result of `ask`, from a leader that holds the lease. `ask` may be called again."""
        while True:
            if self._doubt:
                await self.wait_for_lease(deadline)
            was_recent = self.is_recent()
            earlier = self.stream
            try:
                answer = await ask()
            except Unavailable:
                self.note_silence()
                raise
            # While the answer was on its way, the look may have run out or the client reconnected.
            if was_recent and self.is_leased():
                return answer
            await self._wait(monotonic() - TRUST_SECONDS, deadline, for_read=True)
            # If one leader holds the lease before and after an answer, no other has given it.
            if self.stream.leadership.term == earlier.leadership.term:
                return answer

    def note_silence(self) -> None:
        """A request got no answer. Ask for a look, which a frozen leader will not answer either."""
        self._renew()

    def expire(self) -> None:
        """Stop trusting the present look, after a sign that the stream has changed."""
        self._asked = -math.inf

    def note_stored(self, sent: float) -> None:
        """A write that left at `sent` is stored, which proves that the leader has a majority."""
        if sent > self.last_stored:
            self.last_stored = sent
        if self._doubt and sent > self._doubt.since:
            self._doubt = None

    async def _wait(self, oldest: float, deadline: Deadline, *, for_read: bool) -> None:
        """Wait until there is a look that was asked for after `oldest`."""
        if self._serves(oldest, for_read):
            return
        name = self.stream.name
        failure: NatsocError | None = None
        retries = deadline.retry_loop(WHILE_SERVERS_CATCH_UP)
        async for _ in retries:
            if deadline.passed or self._connection.closed:
                break
            renewal = self._renew()
            await asyncio.wait([renewal], timeout=deadline.remaining)
            if renewal.done() and not renewal.cancelled():
                failure = renewal.result()
            if failure and _is_lasting(failure):
                raise copy(failure)
            if self._serves(oldest, for_read):
                return
            if not failure and for_read and self._doubt:
                failure = Unavailable(
                    f"the leader of stream {name} was silent, and has not yet shown that it still "
                    "has a majority; try later"
                )
            if not failure:
                retries.reset()
        why = self._connection.explain_silence(())
        raise copy(failure or Unavailable(f"stream {name} gave no answer in time{why}"))

    def _serves(self, oldest: float, for_read: bool) -> bool:
        if for_read and self._doubt:
            return False
        return self._asked >= oldest and not self._is_on_old_link

    @property
    def _is_on_old_link(self) -> bool:
        return self.reconnects != self._stats["reconnects"]

    def _renew(self) -> "asyncio.Task[NatsocError | None]":
        if self._renewal is None or self._renewal.done():
            self._renewal = self._connection.start_task(self._look(), "natsoc look")
        return self._renewal

    async def _look(self) -> NatsocError | None:
        """Take a new look. A failure is returned, since nobody may be waiting for this task."""
        asked = monotonic()
        reconnects = self._stats["reconnects"]
        try:
            self.stream = await self._describe(self._connection.deadline())
        except NatsocError as error:
            if not isinstance(error, Unavailable):
                self.expire()
            return error
        self._asked = asked
        self.reconnects = reconnects
        self.on_renewal()
        return None

    async def _describe(self, deadline: Deadline) -> Stream:
        """Describe the stream. Raises if no call may rely on that description."""
        asked = monotonic()
        reconnects = self._stats["reconnects"]
        request = self._api.start_describing(deadline)
        try:
            stream = await self._api.described(request, deadline)
        except Unavailable:
            self._note_unanswered(asked)
            raise
        if request.repeated or reconnects != self._stats["reconnects"]:
            self._note_unanswered(asked)
        self._doubt_after_silence()
        stream.check_quorum()
        if doubt := self._doubt:
            heard = asked - stream.leadership.unheard
            if stream.leadership.term != doubt.term or heard >= doubt.since + _DOUBT_SECONDS:
                self._doubt = None
        return stream

    def _note_unanswered(self, asked: float) -> None:
        if self._unanswered_since is None:
            self._unanswered_since = asked

    def _doubt_after_silence(self) -> None:
        """A node has answered. Doubt the leader if another may have been elected meanwhile.

        A single replica has no rival, and a brief silence is too short for an election.
        """
        silent_since = self._unanswered_since
        self._unanswered_since = None
        leadership = self.stream.leadership
        now = monotonic()
        if silent_since and now - silent_since > _DOUBT_SECONDS and leadership.group:
            self._doubt = _Doubt(leadership.term, now)
