"""Letting the commands of one process decide on an aggregate one at a time, in the order of calls.

A turn ends when the commit is handed to the log, not when it is stored. Turns only spare wasted
work: whoever was overtaken finds out when it commits.
"""

import asyncio
from heapq import heappop, heappush
from itertools import count

from natsoc._errors import Unavailable
from natsoc._time import Deadline

_numbers = count()


class Caller:
    """One call, as it waits for turns and holds them."""

    __slots__ = ("_timer", "insists", "is_execute", "number", "task", "turns", "was_passed")

    def __init__(self, is_execute: bool = False) -> None:
        self.number = next(_numbers)
        self.is_execute = is_execute
        self.turns: list[Turn] = []
        """Those that it has taken, and may still have."""
        self.insists = False
        """Whether it keeps its turns while its own async code runs."""
        self.was_passed = False
        """Whether that code itself has written to an aggregate whose turn it kept."""
        self.task: asyncio.Task[object] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def insist(self, seconds: float) -> None:
        if not self.insists:
            self.insists, self.was_passed, self.task = True, False, asyncio.current_task()
            self._timer = asyncio.get_running_loop().call_later(seconds, self.leave_all)

    def leave_all(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer, self.insists = None, False
        while self.turns:
            self.turns.pop().leave(self)


_Waiter = tuple[int, int, Caller, "asyncio.Future[bool]"]


class Turn:
    __slots__ = ("_executes", "_others", "deciding", "holder")

    def __init__(self) -> None:
        self.holder: Caller | None = None
        self.deciding: Caller | None = None
        """An `execute` that is in an async `decide`. Appends and units need not wait for that."""
        self._executes: list[_Waiter] = []
        self._others: list[_Waiter] = []

    def try_take(self, caller: Caller) -> bool:
        if self.holder is None and not (self.deciding and caller.is_execute):
            self.holder = caller
            caller.turns.append(self)
        return self.holder is caller

    async def take(self, caller: Caller, filter: str, deadline: Deadline) -> None:
        holder = self.holder if self.holder is not caller else None
        if holder and holder.insists and holder.task is asyncio.current_task():
            holder.was_passed = True  # This call is inside that one, and would wait for itself.
            holder.leave_all()
        if self.try_take(caller):
            return
        loop = asyncio.get_running_loop()
        granted: asyncio.Future[bool] = loop.create_future()
        waiter = caller.number, next(_numbers), caller, granted
        heappush(self._executes if caller.is_execute else self._others, waiter)
        # A waiter that is out of time fails here: releasing all waiters at once would cause more
        # conflicts.
        timer = loop.call_later(deadline.remaining - deadline.margin, _refuse, granted)
        try:
            if not await granted:
                raise too_late(filter, deadline)
        finally:
            timer.cancel()

    def leave(self, caller: Caller) -> None:
        if self.holder is caller:
            self.holder = None
            if self._executes or self._others:
                self.pass_on()

    def pass_on(self) -> None:
        while self.holder is None:
            lines = [self._others] if self.deciding else [self._others, self._executes]
            if not (lines := [line for line in lines if line]):
                return
            _, _, caller, granted = heappop(min(lines, key=lambda line: line[0]))
            if not granted.done():
                self.try_take(caller)
                granted.set_result(True)


def too_late(filter: str, deadline: Deadline) -> Unavailable:
    return Unavailable(
        f"the writes queued for {filter} in this process left too little of the "
        f"{deadline.seconds:g} s timeout, so this one stored nothing; try later"
    )


def _refuse(granted: "asyncio.Future[bool]") -> None:
    if not granted.done():
        granted.set_result(False)
