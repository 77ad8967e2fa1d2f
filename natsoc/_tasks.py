"""Waiting that always ends, and tasks that are cancelled safely."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


def wake(future: "asyncio.Future[None] | None") -> None:
    if future is not None and not future.done():
        future.set_result(None)


def is_cancelled() -> bool:
    """Whether this task itself is being cancelled, and not only something that it awaited."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


async def wait_at_most(future: "asyncio.Future[None]", seconds: float) -> None:
    """Await a future, resolving it after `seconds` if nobody else has."""
    timer = future.get_loop().call_later(seconds, wake, future)
    try:
        await future
    finally:
        timer.cancel()


async def run_with_timeout(work: Awaitable[T], seconds: float) -> T:
    """Run `work` in a task of its own, raising `TimeoutError` after `seconds`.

    A timeout must never cancel a task of the user's. If the user's own timeout fires in the same
    turn of the loop, one takes the other's cancellation for its own, or lets it escape.

    Also, nats-py swallows a cancellation that arrives while it waits for its buffer to drain. In
    another task it can swallow neither the caller's cancellation nor this timeout.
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
        task.add_done_callback(ignore_outcome)


async def clean_up(work: Awaitable[object], seconds: float = 1.0) -> None:
    """Give `work` a short time to finish, even in a cancelled scope. Its errors are ignored."""
    with anyio.CancelScope(shield=True):
        try:
            await run_with_timeout(work, seconds)
        except Exception:
            return


@asynccontextmanager
async def background_task(work: Coroutine[Any, Any, T]) -> AsyncIterator["asyncio.Task[T]"]:
    """Run `work` in a task that is cancelled at most once, and has ended when the block has.

    A cancel scope cancels every await inside it, which breaks the clean-up of libraries that were
    written for plain asyncio, such as database drivers.
    """
    task = asyncio.create_task(work)
    task.add_done_callback(ignore_outcome)
    try:
        yield task
    finally:
        if task.cancel():
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])


async def run_in_own_task(work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, run as by `background_task`."""
    async with background_task(work) as task:
        await asyncio.wait([task])
    return task.result()


async def run_together(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run one or more `works`, each in a task, and return their results once all have ended.

    `asyncio.gather` will not do: it replaces a cancellation with a new one, which the cancel scope
    that sent the first does not recognise, and so lets through.
    """
    tasks = [asyncio.create_task(work) for work in works]
    for task in tasks:
        task.add_done_callback(ignore_outcome)
    try:
        await asyncio.wait(tasks)
    finally:
        if running := [task for task in tasks if task.cancel()]:
            with anyio.CancelScope(shield=True):
                await asyncio.wait(running)
    return [task.result() for task in tasks]


class Tasks:
    """A group of tasks. The owner is told of each one's end, and decides what a failure means."""

    def __init__(self, name: str, on_end: Callable[[], None]) -> None:
        self.error: BaseException | None = None
        """The error of the first task that failed."""
        self._name = name
        self._on_end = on_end
        self._running: set[asyncio.Task[None]] = set()

    def __bool__(self) -> bool:
        return bool(self._running)

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work, name=self._name)
        self._running.add(task)
        task.add_done_callback(self._note_end)

    def _note_end(self, task: "asyncio.Task[None]") -> None:
        self._running.discard(task)
        error = RuntimeError("a task was cancelled") if task.cancelled() else task.exception()
        if self.error is None:
            self.error = error
        self._on_end()

    @staticmethod
    async def cancel_all(*groups: "Tasks") -> None:
        """Cancel the groups' tasks and wait for their end, even if the caller is cancelled."""
        tasks = [task for group in groups for task in group._running]
        for task in tasks:
            task.cancel()
        while any(groups):
            with suppress(asyncio.CancelledError):
                await asyncio.wait(tasks)


def ignore_outcome(task: "asyncio.Future[Any]") -> None:
    """A done callback that keeps asyncio from logging an exception that nobody retrieved."""
    if not task.cancelled():
        task.exception()
