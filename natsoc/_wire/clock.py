"""Deadlines, back-off, and waiting that always ends."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from time import monotonic
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


class Deadline:
    """The time that one call may spend waiting, over all its requests and retries."""

    __slots__ = ("_running", "_stopped_at", "at", "seconds")

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.at = monotonic() + seconds
        self._running = 1
        self._stopped_at = 0.0

    @property
    def passed(self) -> bool:
        return monotonic() >= self.at

    @property
    def remaining(self) -> float:
        return max(0.0, self.at - monotonic())

    @property
    def margin(self) -> float:
        """With less time left than this, sending a write would only make its outcome unknown."""
        return min(self.seconds / 10, 0.25)

    def renew(self) -> None:
        """Start afresh: a long read is not late while it makes progress."""
        self.at = monotonic() + self.seconds

    @contextmanager
    def counting(self, on: bool) -> Iterator[None]:
        """Stop the clock round the caller's own code, or run it again for a wait inside that."""
        self._turn(1 if on else -1)
        try:
            yield
        finally:
            self._turn(-1 if on else 1)

    def _turn(self, step: int) -> None:
        if self._running == 0:
            self.at += monotonic() - self._stopped_at
        self._running += step
        self._stopped_at = monotonic()

    async def back_off(self, attempt: int, longest: float = 0.1) -> None:
        await asyncio.sleep(min(jitter(attempt, 0.001, longest), self.remaining))


def jitter(attempt: int, shortest: float, longest: float) -> float:
    """A pause that doubles with each attempt, spread so that rivals fall out of step."""
    return min(longest, shortest * 2.0 ** min(attempt, 30)) * random.uniform(0.3, 1)


def wake(future: "asyncio.Future[None] | None") -> None:
    if future is not None and not future.done():
        future.set_result(None)


async def wait_at_most(future: "asyncio.Future[None]", seconds: float) -> None:
    """Await a future, resolving it after `seconds` if nobody else has."""
    timer = future.get_loop().call_later(seconds, wake, future)
    try:
        await future
    finally:
        timer.cancel()


async def run_apart(work: Awaitable[T], seconds: float) -> T:
    """Run `work` in a task of its own, raising `TimeoutError` after `seconds`.

    nats-py swallows a cancellation that arrives while it waits for its buffer to drain. In another
    task it can swallow neither the caller's cancellation nor this timeout.
    """
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task], timeout=seconds)
        # Work that awaited something cancelled must not pass for a cancellation of the caller.
        if not task.done() or task.cancelled():
            raise TimeoutError
        return task.result()
    finally:
        task.cancel()
        task.add_done_callback(_ignore_outcome)


async def clean_up(work: Awaitable[object], seconds: float = 1.0) -> None:
    """Give `work` a short time to finish, even in a cancelled scope. It may fail."""
    with anyio.CancelScope(shield=True):
        try:
            await run_apart(work, seconds)
        except Exception:
            return


@asynccontextmanager
async def alongside(work: Coroutine[Any, Any, T]) -> AsyncIterator["asyncio.Task[T]"]:
    """Run `work` in a task that is cancelled at most once, and has ended when the block has.

    A cancel scope cancels every await inside it, which breaks the clean-up of libraries that were
    written for plain asyncio, such as database drivers.
    """
    task = asyncio.create_task(work)
    task.add_done_callback(_ignore_outcome)
    try:
        yield task
    finally:
        if task.cancel():
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])


async def contained(work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, run as by `alongside`."""
    async with alongside(work) as task:
        await asyncio.wait([task])
    return task.result()


def _ignore_outcome(task: "asyncio.Future[Any]") -> None:
    if not task.cancelled():
        task.exception()
