"""Letting the writes of one process to one aggregate queue up, instead of racing."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from natsoc._errors import Unavailable
from natsoc._tasks import wait_at_most, wake
from natsoc._time import Deadline


class Turns:
    """First come, first served, by aggregate filter. An idle aggregate takes no memory."""

    def __init__(self) -> None:
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        self.holders: dict[str, asyncio.Task[object] | None] = {}
        self._granted: set[asyncio.Future[None]] = set()

    async def take(self, filter: str, deadline: Deadline, spare: float = 0) -> None:
        """Wait for a turn, for as long as that leaves `spare` seconds to use it."""
        queue = self._waiting.get(filter)
        if queue is None:
            self._waiting[filter], self.holders[filter] = deque(), asyncio.current_task()
            return
        turn = asyncio.get_running_loop().create_future()
        queue.append(turn)
        try:
            await wait_at_most(turn, deadline.remaining - max(spare, deadline.margin))
        except BaseException:
            if turn in self._granted:
                self._granted.remove(turn)
                self.give_up(filter)
            raise
        if turn not in self._granted:
            raise Unavailable(
                f"the writes queued for {filter} in this process left too little of the "
                f"{deadline.seconds:g} s timeout, so this one stored nothing; try later"
            )
        self._granted.remove(turn)
        self.holders[filter] = asyncio.current_task()

    def give_up(self, filter: str) -> None:
        queue = self._waiting[filter]
        self.holders.pop(filter, None)
        while queue:
            if not (turn := queue.popleft()).done():
                self._granted.add(turn)
                return wake(turn)
        del self._waiting[filter]


_retries: WeakKeyDictionary[object, Turns] = WeakKeyDictionary()


@asynccontextmanager
async def staggered(scope: object, filter: str, deadline: Deadline) -> AsyncIterator[None]:
    """Start a retry when the one before it, over the same aggregate, has ended or is slow.

    Of rivals that retry together only one can win. This is a back-off and not a lock: a retry that
    is stuck in its caller's code holds up the next for a fifth of the timeout.
    """
    turns, fifth = _retries.setdefault(scope, Turns()), deadline.seconds / 5
    # Those whose time runs out give up. Let go together, they would crowd out the one that can win.
    await turns.take(filter, deadline, spare=fifth)
    held = True

    def pass_on() -> None:
        nonlocal held
        if held:
            held = False
            turns.give_up(filter)

    timer = asyncio.get_running_loop().call_later(fifth, pass_on)
    try:
        yield
    finally:
        timer.cancel()
        pass_on()
