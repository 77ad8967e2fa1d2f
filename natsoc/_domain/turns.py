"""Letting the writes of one process to one aggregate queue up, instead of racing."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from natsoc._errors import Unavailable
from natsoc._wire.clock import Deadline, wait_at_most, wake


class Turns:
    """First come, first served, by aggregate filter. An idle aggregate takes no memory."""

    def __init__(self) -> None:
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        self._granted: set[asyncio.Future[None]] = set()

    async def take(self, filter: str, deadline: Deadline) -> None:
        queue = self._waiting.get(filter)
        if queue is None:
            self._waiting[filter] = deque()
            return
        turn = asyncio.get_running_loop().create_future()
        queue.append(turn)
        try:
            await wait_at_most(turn, deadline.remaining - deadline.margin)
        except BaseException:
            if turn in self._granted:
                self._granted.remove(turn)
                self.give_up(filter)
            raise
        if turn not in self._granted:
            raise Unavailable(
                f"the writes queued for {filter} in this process took more than "
                f"{deadline.seconds:g} s, so this one was not started; try later"
            )
        self._granted.remove(turn)

    def give_up(self, filter: str) -> None:
        queue = self._waiting[filter]
        while queue:
            if not (turn := queue.popleft()).done():
                self._granted.add(turn)
                return wake(turn)
        del self._waiting[filter]


_retrying: dict[tuple[object, str], asyncio.Future[None]] = {}


@asynccontextmanager
async def staggered(scope: object, filter: str, deadline: Deadline) -> AsyncIterator[None]:
    """Start a retry when the one before it, over the same aggregate, has ended.

    Of rivals that retry together only one can win. This is a back-off and not a lock: it excludes
    nobody, and a retry that has waited most of its time goes ahead.
    """
    earlier, own = _retrying.get((scope, filter)), asyncio.get_running_loop().create_future()
    _retrying[scope, filter] = own
    try:
        if earlier:
            await asyncio.wait([earlier], timeout=deadline.remaining * 0.8)
        yield
    finally:
        wake(own)
        if _retrying.get((scope, filter)) is own:
            del _retrying[scope, filter]
