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


class _Doubt(NamedTuple):
    term: tuple[str, str] | None
    since: float
    """When a node answered again."""


class Look:
    def __init__(self, api: StreamApi, stream: Stream) -> None:
        """`stream` has just been described. It is the first look, if it shows a majority."""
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
        """The same for a read."""
        return self.is_recent() and self._doubt is None

    async def wait(self, deadline: Deadline) -> None:
        """Until a write may go on."""
        if not self.is_recent():
            await self._wait(monotonic() - TRUST_SECONDS, deadline, for_read=False)

    async def wait_for_lease(self, deadline: Deadline) -> None:
        """Until a read may go on."""
        if not self.is_leased():
            await self._wait(monotonic() - TRUST_SECONDS, deadline, for_read=True)

    async def wait_for_new(self, deadline: Deadline) -> Stream:
        """For a look that is asked for after this call began, and is good for a read."""
        await self._wait(monotonic(), deadline, for_read=True)
        return self.stream

    async def read(self, ask: Callable[[], Awaitable[T]], deadline: Deadline) -> T:
        """The answer to `ask`, from a leader that holds the lease. It may be asked again."""
        while True:
            if self._doubt:
                await self.wait_for_lease(deadline)
            was_recent, earlier = self.is_recent(), self.stream
            try:
                answer = await ask()
            except Unavailable:
                self.note_silence()
                raise
            if was_recent and self.is_leased():  # An answer can also outlast the look, or the link.
                return answer
            await self._wait(monotonic() - TRUST_SECONDS, deadline, for_read=True)
            # If one leader holds the lease before and after an answer, no other has given it.
            if self.stream.leadership.term == earlier.leadership.term:
                return answer

    def note_silence(self) -> None:
        """A request has got no answer. If the leader is frozen, neither will a look."""
        self._renew()

    def expire(self) -> None:
        """For a sign that the stream is no longer as it was seen."""
        self._asked = -math.inf

    def note_stored(self, sent: float) -> None:
        """Only a leader with a majority can store a write. `sent` is when that one was sent."""
        if sent > self.last_stored:
            self.last_stored = sent
        if self._doubt and sent > self._doubt.since:
            self._doubt = None

    async def _wait(self, oldest: float, deadline: Deadline, *, for_read: bool) -> None:
        """Until there is a look that was asked for after `oldest`."""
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
            if failure and (isinstance(failure, Denied) or not isinstance(failure, Unavailable)):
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
        asked, reconnects = monotonic(), self._stats["reconnects"]
        try:
            self.stream = await self._describe(self._connection.deadline())
        except NatsocError as error:
            if not isinstance(error, Unavailable):
                self.expire()
            return error
        self._asked, self.reconnects = asked, reconnects
        self.on_renewal()
        return None

    async def _describe(self, deadline: Deadline) -> Stream:
        """The stream as it is now. It raises if no call may rest on that."""
        asked, reconnects = monotonic(), self._stats["reconnects"]
        request = self._api.start_describing(deadline)
        try:
            stream = await self._api.described(request, deadline)
        except Unavailable:
            self._unanswered_since = self._unanswered_since or asked
            raise
        if request.repeated or reconnects != self._stats["reconnects"]:
            self._unanswered_since = self._unanswered_since or asked
        self._doubt_after_silence()
        stream.check_quorum()
        if doubt := self._doubt:
            heard = asked - stream.leadership.unheard
            if stream.leadership.term != doubt.term or heard >= doubt.since + _DOUBT_SECONDS:
                self._doubt = None
        return stream

    def _doubt_after_silence(self) -> None:
        """A single replica has no rival, and a brief silence is too short for an election."""
        silent_since, self._unanswered_since = self._unanswered_since, None
        leadership, now = self.stream.leadership, monotonic()
        if silent_since and now - silent_since > _DOUBT_SECONDS and leadership.group:
            self._doubt = _Doubt(leadership.term, now)
