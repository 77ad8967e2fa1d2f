"""Noticing that a stream was deleted and made anew. Its guards would pass at the same sequences."""

import asyncio
from collections.abc import Callable
from time import monotonic

from natsoc._errors import HistoryLost, NatsocError, Unavailable
from natsoc._format.times import parse_time
from natsoc._time import Deadline
from natsoc._wire.api import Api
from natsoc._wire.stream import Stream

POLL_SECONDS = 2.0
TRUST_SECONDS = 5.0


class Replaced(HistoryLost):
    """The stream no longer has the history that was read from it."""


class Identity:
    """Looks at the stream in the background, so that a call seldom has to wait for a look.

    It must wait, by `check`, after `trusted_until`, and when the client's count of reconnects is
    no longer `reconnects`.
    """

    def __init__(self, api: Api, stream: Stream, reached: Callable[[], int]) -> None:
        self.trusted_until = monotonic() + TRUST_SECONDS
        self.reconnects = api.connection.stats["reconnects"]
        self._api = api
        self._connection = api.connection
        self.last_seen = stream
        self._reached = reached
        self._replaced = False
        self._look: asyncio.Task[NatsocError | None] | None = None
        self._poller: asyncio.Task[None] | None = None

    def watch(self) -> None:
        """Until the connection closes."""
        self._poller = asyncio.create_task(self._poll(), name="natsoc identity")
        self._connection.on_close(self._stop)

    async def check(self, deadline: Deadline) -> None:
        began, connection = monotonic(), self._connection
        while not self._replaced:
            if began < self.trusted_until and self.reconnects == connection.stats["reconnects"]:
                return
            if deadline.passed or connection.closed:
                why = connection.explain_silence(())
                raise Unavailable(f"stream {self.last_seen.name} gave no answer in time{why}")
            look = self._start_look()
            await asyncio.wait([look], timeout=deadline.remaining)
            error = look.result() if look.done() and not look.cancelled() else None
            if error and type(error) is not Unavailable:  # It may have begun before this call.
                raise error
        raise Replaced(
            f"stream {self.last_seen.name} was deleted and created anew; connect again, and "
            "rebuild what was derived from it"
        )

    def _start_look(self) -> "asyncio.Task[NatsocError | None]":
        if self._look is None or self._look.done():
            self._look = asyncio.create_task(self._look_once())
        return self._look

    async def _look_once(self) -> NatsocError | None:
        began, reconnects = monotonic(), self._connection.stats["reconnects"]
        earlier = self.last_seen
        try:
            info = await self._api.find_stream(earlier.name, self._connection.deadline())
        except NatsocError as error:
            return error
        if info is None:
            # The calls that wait go on, to fail in their own way. Any later one looks again.
            self.trusted_until, self.reconnects = monotonic(), reconnects
        elif is_anew(now := Stream(info, read_only=True), earlier, self._reached()):
            self.trusted_until, self._replaced = 0, True
        else:
            self.last_seen = now
            self.trusted_until, self.reconnects = began + TRUST_SECONDS, reconnects
        return None

    async def _poll(self) -> None:
        while not self._replaced and not self._connection.closed:
            await asyncio.sleep(POLL_SECONDS)
            await asyncio.wait([self._start_look()])

    async def _stop(self) -> None:
        tasks = [task for task in (self._poller, self._look) if task and task.cancel()]
        await asyncio.gather(*tasks, return_exceptions=True)


def is_anew(now: Stream, earlier: Stream, reached: int) -> bool:
    """Whether it was created after `earlier`, which got to `reached`. A restore is not that."""
    if now.incarnation and earlier.incarnation and now.incarnation != earlier.incarnation:
        return True
    # Another program's stream has no incarnation, and a copied configuration has the old one.
    # An edit and a restart change `created` too, so the messages must tell.
    if now.created == earlier.created or not reached:
        return False
    if earlier.messages:
        same_first = now.first_time == earlier.first_time
        return now.first_sequence <= earlier.first_sequence and not same_first
    if now.incarnation and earlier.incarnation:
        return not now.last_sequence
    is_younger = (parse_time(now.first_time) or 0) >= (parse_time(now.created) or 0)
    return not now.last_sequence or (reached > earlier.last_sequence and is_younger)
