"""Overload: the one bound on what is under way, and the one test of whether a call is too late.

Calls wait here, reads and writes alike, before they cost the server anything.
"""

import asyncio
import math
from collections import deque
from time import monotonic

from natsoc._errors import Unavailable
from natsoc._time import Deadline
from natsoc._wire.pace import Pace

_STEPS = 3
"""The loads and writes of a usual call, one after another."""
_PER_TURN = 256
"""Waking more calls in one turn of the event loop would keep replies waiting past deadlines."""
_LONG_QUEUE = 5000
"""In a queue that is longer than this, a call that would wait long is refused at once: more waiting
tasks would only keep the garbage collector busy. A shorter queue may be waiting out an election.
"""
_SHORT_SECONDS = 1.0
"""A queue that has overflowed is more than a burst, and waiting will not drain it. It is then kept
short, until no call has been refused for this long.
"""
_QUEUE_SECONDS = 0.1


class Admission:
    """Admits calls in the order in which they came.

    An admitted call holds no place, so a call that is made inside another cannot deadlock.
    """

    def __init__(self, stream: str, pace: Pace, timeout: float) -> None:
        self.under_way = 0
        """How many loads and writes are running. Whoever adds one calls `end` when it is over."""
        self._timeout = timeout
        self._has_queue = False
        self._stream = stream
        self._pace = pace
        self._loop = asyncio.get_running_loop()
        self._queue: deque[tuple[asyncio.Future[bool], Deadline]] = deque()
        self._next: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._since = 0.0  # when the present queue formed
        self._admitted = 0  # how many calls have left it since then
        self._longest = math.inf  # how long it may grow
        self._short_until = 0.0
        self._overloaded_until = 0.0
        """One timeout after a call last waited here, or was refused for want of time. Only until
        then is the pace sure to be up to date.
        """

    @property
    def must_wait(self) -> bool:
        return self._has_queue or self.under_way >= self._pace.limit

    async def wait(self, deadline: Deadline) -> None:
        now = monotonic()
        longest = self._pace.limit if now < self._short_until else self._longest
        if len(self._queue) >= longest:
            self._short_until = now + _SHORT_SECONDS
        else:
            admitted: asyncio.Future[bool] = self._loop.create_future()
            self._queue.append((admitted, deadline))
            self._has_queue = True
            self._overloaded_until = deadline.at
            self._next = self._next or self._loop.call_soon(self._admit)
            if await admitted:
                return
        raise Unavailable(
            f"stream {self._stream} is overloaded: the calls queued in this process left too "
            f"little of the {deadline.seconds:g} s timeout, so this one stored nothing; try later"
        )

    def __enter__(self) -> None:
        """Counts its block as under way."""
        self.under_way += 1

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        self.under_way -= 1
        if self._has_queue and not self._next:
            self._next = self._loop.call_soon(self._admit)

    def is_too_late(self, deadline: Deadline, now: float, needed: float) -> bool:
        """Whether to refuse a call, with nothing sent, that still needs `needed` seconds."""
        if now + needed < deadline.at - deadline.margin:
            return False
        self._overloaded_until = now + deadline.seconds
        return True

    def may_be_overloaded(self, now: float, first_queued: float) -> bool:
        """Without overload the pace may be out of date, so no call should be refused by it."""
        return now < self._overloaded_until or now - first_queued >= _QUEUE_SECONDS

    def time_to_send(self, messages: int) -> float:
        """How long the last of these messages, in flight or queued, would wait for its ack."""
        return min(self._pace.time_for(min(messages, self._pace.limit)), self._timeout / 2)

    def may_join_a_chain(self, deadline: Deadline) -> bool:
        """Whether a call has the time to decide on commits that are not stored yet.

        If its commit is refused later, all behind it must decide again. So this asks for more time
        than sending does, though for less than admission, which the call has just passed.
        """
        now = monotonic()
        if now >= self._overloaded_until:
            return True
        return not self.is_too_late(deadline, now, 0.75 * self._time_needed(deadline))

    def _time_needed(self, deadline: Deadline) -> float:
        return min(_STEPS * self._pace.time_for(self.under_way), deadline.seconds / 2)

    def _admit(self) -> None:
        queue = self._queue
        woken = 0
        now = monotonic()
        room = self._pace.limit - self.under_way
        needed = self._time_needed(queue[0][1]) if queue else 0
        # A call that is probably too late is refused only to make way for one that is not.
        if needed and now >= queue[-1][1].at - queue[-1][1].margin - needed:
            needed = 0
        while queue and woken < _PER_TURN:
            admitted, deadline = queue[0]
            in_time = not self.is_too_late(deadline, now, needed if room > 0 else 0)
            if not admitted.done():
                if in_time and room <= 0:
                    break
                admitted.set_result(in_time)
                woken += 1
                if in_time:
                    room -= 1
                    self._admitted += 1
            queue.popleft()
        self._measure(now)
        # This runs again after the woken calls have, and so have counted themselves in.
        self._next = self._loop.call_soon(self._admit) if woken else None
        self._has_queue = bool(queue or woken)
        if queue and not woken and not self._timer:
            deadline = queue[0][1]
            self._timer = self._loop.call_later(deadline.at - deadline.margin - now, self._expire)

    def _measure(self, now: float) -> None:
        """Limit the queue to the calls that its present rate would admit in half the timeout."""
        if not self._queue:
            self._since = 0.0
            self._admitted = 0
            self._longest = math.inf
        elif not self._since:
            self._since = now
        else:
            _, deadline = self._queue[0]
            share_of_timeout = (now - self._since) / deadline.seconds
            if share_of_timeout > 0.1:
                self._longest = max(self._admitted / share_of_timeout / 2, _LONG_QUEUE)

    def _expire(self) -> None:
        self._timer = None
        self._next = self._next or self._loop.call_soon(self._admit)


def too_late(filter: str, deadline: Deadline) -> Unavailable:
    return Unavailable(
        f"the writes queued for {filter} left too little of the {deadline.seconds:g} s timeout, "
        "so this one stored nothing; try later"
    )
