"""Letting the commands of one process on one aggregate queue up, instead of racing."""

import asyncio
from collections import deque
from collections.abc import Callable

from natsoc._errors import Unavailable
from natsoc._tasks import wait_at_most, wake
from natsoc._time import Deadline


class CommandQueue:
    """First come, first served, by aggregate filter. An idle aggregate takes no memory."""

    def __init__(self) -> None:
        self.running: dict[str, asyncio.Task[object] | None] = {}
        """The task whose command has its turn."""
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        self._granted: set[asyncio.Future[None]] = set()

    async def enter(self, filter: str, deadline: Deadline, spare: float = 0) -> None:
        """Wait for a turn, for as long as that leaves `spare` seconds to use it."""
        if filter not in self._waiting:
            self._waiting[filter], self.running[filter] = deque(), asyncio.current_task()
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting[filter].append(turn)
        try:
            await wait_at_most(turn, deadline.remaining - max(spare, deadline.margin))
        except BaseException:
            if turn in self._granted:
                self._granted.remove(turn)
                self.leave(filter)
            raise
        if turn not in self._granted:
            raise Unavailable(
                f"the writes queued for {filter} in this process left too little of the "
                f"{deadline.seconds:g} s timeout, so this one stored nothing; try later"
            )
        self._granted.remove(turn)
        self.running[filter] = asyncio.current_task()

    def leave(self, filter: str) -> None:
        waiting = self._waiting[filter]
        self.running.pop(filter, None)
        while waiting:
            if not (turn := waiting.popleft()).done():
                self._granted.add(turn)
                return wake(turn)
        del self._waiting[filter]

    async def enter_briefly(self, filter: str, deadline: Deadline) -> Callable[[], None]:
        """Take a turn that ends when the result is called, or after a fifth of the timeout."""
        # A waiter that is out of time fails here: releasing all waiters at once would cause more
        # conflicts.
        await self.enter(filter, deadline, spare=deadline.seconds / 5)

        def end() -> None:
            if not timer.cancelled():
                timer.cancel()
                self.leave(filter)

        timer = asyncio.get_running_loop().call_later(deadline.seconds / 5, end)
        return end
