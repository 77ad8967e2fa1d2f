"""Running projections and timers for the length of a block, as in a service's lifespan."""

import asyncio
from collections.abc import AsyncIterator, Hashable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from types import MappingProxyType

import anyio

from natsoc._errors import HistoryLost, InvalidInput
from natsoc._format.checkpoints import describe_error
from natsoc._projections.runnable import Runnable
from natsoc._tasks import wake
from natsoc._telemetry import logger

GRACE_SECONDS = 5.0
"""How long the events in hand get to finish when the block ends."""
CANCEL_SECONDS = 5.0
"""How long a cancelled handler then gets to end, and its run to hand over the lease."""


class Workers:
    """The projections and timers of a `running` block. It tells which of them have failed."""

    def __init__(self) -> None:
        self._failed: dict[Runnable, Exception] = {}
        self._tasks: dict[Runnable, asyncio.Task[None]] = {}
        self._starting: set[Runnable] = set()
        self._refusal: Exception | None = None
        """The first error that kept a projection from starting."""
        self._waiters: set[asyncio.Future[None]] = set()

    @property
    def failed(self) -> Mapping[Runnable, Exception]:
        """The projections and timers that have ended with an exception, each with that exception.

        One whose history is lost is listed too, until it has been reset.
        """
        return MappingProxyType(self._failed)

    async def wait(self) -> None:
        """Wait for the first failure, and raise it. Return if all have been stopped without one."""
        while not self._failed and not all(task.done() for task in self._tasks.values()):
            await self._next_change()
        for error in self._failed.values():
            raise error

    async def _start(self, projections: Sequence[Runnable]) -> None:
        self._starting.update(projections)
        for each in projections:
            task = asyncio.create_task(self._run(each), name=f"natsoc {each.name}")
            task.add_done_callback(lambda _, each=each: self._note_start(each))  # type: ignore[misc]
            self._tasks[each] = task
        while self._starting and self._refusal is None:
            await self._next_change()
        if self._refusal is not None:
            raise self._refusal

    async def _run(self, projection: Runnable) -> None:
        try:
            await projection._run(
                partial(self._note_start, projection), partial(self._note_loss, projection)
            )
        except Exception as error:
            if projection not in self._starting:
                self._failed[projection] = error
                shown = projection._ended_by
                why = "" if shown is None else describe_error(shown)
                logger.error("%s has ended: %s", projection._definition.title, why, exc_info=shown)
            elif self._refusal is None:
                self._refusal = error

    def _note_start(self, projection: Runnable) -> None:
        self._starting.discard(projection)
        self._note_change()

    def _note_loss(self, projection: Runnable, error: HistoryLost | None) -> None:
        if error is None:
            self._failed.pop(projection, None)
        else:
            self._failed[projection] = error
        self._note_change()

    def _note_change(self) -> None:
        for waiter in self._waiters:
            wake(waiter)

    async def _next_change(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.add(waiter)
        try:
            await waiter
        finally:
            self._waiters.discard(waiter)

    async def _stop(self) -> None:
        tasks = {each: task for each, task in self._tasks.items() if not task.done()}
        if not tasks:
            return
        stops = [asyncio.create_task(each.stop()) for each in tasks]
        try:
            await asyncio.wait(tasks.values(), timeout=GRACE_SECONDS)
        finally:
            for task in (*stops, *tasks.values()):
                task.cancel()
        await asyncio.wait([*stops, *tasks.values()], timeout=CANCEL_SECONDS)
        for each, task in tasks.items():
            if not task.done():
                title = each._definition.title
                logger.error("%s is left running, since its handler ignores cancellation", title)


@asynccontextmanager
async def running(*projections: Runnable) -> AsyncIterator[Workers]:
    """Run projections and timers until the block ends. Their logs must be connected.

    The block is entered once each of them works, stands by, or has found its history lost. If one
    cannot start, the others are stopped and its error is raised. One that fails later takes down
    neither the others nor the block: its error is logged, and is listed in `Workers.failed`. One
    whose history is lost runs again when it has been reset.

    When the block ends, the events in hand get five seconds to finish, and are then cancelled. The
    block is in no task group or cancel scope, so an error in it comes out unwrapped.
    """
    _check(projections)
    workers = Workers()
    try:
        await workers._start(projections)
        yield workers
    finally:
        with anyio.CancelScope(shield=True):
            await workers._stop()


def _check(projections: Sequence[Runnable]) -> None:
    addresses: set[Hashable] = set()
    for each in projections:
        if not isinstance(each, Runnable):
            hint = "; write running(*projections)" if isinstance(each, list | tuple | set) else ""
            raise InvalidInput(
                f"running takes projections and timers, not {type(each).__name__}{hint}"
            )
        if each._runner:
            raise InvalidInput(f"projection {each.name} is already running; run each object once")
        address = each._bind()[0].store.address
        if address in addresses:
            raise InvalidInput(
                f"two projections named {each.name} have one checkpoint, so one of them would "
                "handle nothing; give each its own name"
            )
        addresses.add(address)
