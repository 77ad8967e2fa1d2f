"""The one owner of what this process knows of a projection, during one connection of its log."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from natsoc._errors import HistoryLost, NatsocError, Unavailable
from natsoc._format.checkpoints import StoredCheckpoint, Stuck
from natsoc._format.tokens import Position
from natsoc._log.session import Replaced, Session
from natsoc._projections.sink import CheckpointStore

State = Literal["stopped", "standby", "working", "failing", "lost"]


class StepLock:
    """Handlers and writes of the checkpoint share it. Whoever holds it alone waits for those to
    end, keeps out new ones, and so may cancel the worker without harm."""

    def __init__(self) -> None:
        self._gate = asyncio.Lock()
        self._sharers = 0
        self._free = asyncio.Event()

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        async with self._gate:
            self._sharers += 1
        try:
            yield
        finally:
            self._sharers -= 1
            self._free.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._gate:
            while self._sharers:
                self._free.clear()
                await self._free.wait()
            yield


@dataclass(slots=True)
class Run:
    """Each run has its own, since a cancelled one can still be ending when the next begins."""

    working: bool = False
    stopping: bool = False
    failure: Exception | None = None
    """What it is failing on, and will try again."""
    stuck: Stuck | None = None
    """Where, if the failure is over a message."""
    parked_errors: dict[int, Exception] = field(default_factory=dict)  # by sequence

    @property
    def state(self) -> State:
        return "failing" if self.failure is not None else "working" if self.working else "standby"


@dataclass(slots=True)
class ProjectionState:
    name: str
    session: Session
    store: CheckpointStore[Any]
    step_lock: StepLock = field(default_factory=StepLock)
    run: Run = field(default_factory=Run)  # the present one
    fatal: Exception | None = None
    """What ended this process's last run, until the checkpoint moves on."""
    checkpoint: StoredCheckpoint | None = None
    reached: int = -1
    """The sequence of `checkpoint` in this stream."""
    shown: int = -1
    """The sequence up to which the read model shows this stream: short of any parked event."""

    def note_checkpoint(self, new: StoredCheckpoint | None) -> None:
        old, self.checkpoint, self.reached, self.shown = self.checkpoint, new, -1, -1
        if new and (not old or (new.epoch, new.position) != (old.epoch, old.position)):
            self.fatal = None
        if new and new.state not in ("replaced", "clearing"):
            position = Position.parse(new.position)
            if self.session.stream.origin.owns(position) and not isinstance(self.fatal, Replaced):
                self.reached, self.shown = position.sequence, new.shown

    def note_fatal(self, error: Exception | None) -> None:
        self.fatal = error
        self.note_checkpoint(self.checkpoint)

    def error(self, stored: StoredCheckpoint | None) -> Exception | None:
        """What the projection is failing on: in this process, or by `stored` in another."""
        own = self.run.failure if self.fatal is None else self.fatal
        if own is not None or not (stored and stored.error):
            return own
        lost = stored.state in ("lost", "replaced")
        return HistoryLost(stored.error_text) if lost else NatsocError(stored.error)

    def parked_error(self, up_to: int) -> Exception | None:
        """Why the first parked event is parked, if it is no later than `up_to`."""
        parked = self.checkpoint.parked if self.checkpoint else ()
        first = min(parked, key=lambda each: each.sequences[0], default=None)
        if first is None or first.sequences[0] > up_to:
            return None
        stored = NatsocError(first.error or "it has not been tried yet")
        return self.run.parked_errors.get(first.sequences[0], stored)

    def check_connected(self) -> None:
        """For the loops that could go on without ever asking NATS anything."""
        if self.session.closed:
            raise Unavailable(
                f"projection {self.name} has ended, as the connection of its log is closed; stop "
                "it before leaving `log.connect`, and run it again after connecting"
            )
