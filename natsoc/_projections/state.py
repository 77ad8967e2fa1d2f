"""The one owner of what this process knows of a projection, during one connection of its log."""

import asyncio
from dataclasses import dataclass, field
from typing import Any, Literal

from natsoc._errors import HistoryLost, NatsocError, Unavailable
from natsoc._format.buckets import StoredCheckpoint
from natsoc._format.tokens import Position
from natsoc._log.session import Replaced, Session
from natsoc._projections.sink import CheckpointStore

State = Literal["stopped", "standby", "working", "failing", "lost"]


@dataclass(slots=True)
class Run:
    """Each run has its own, since a cancelled one can still be ending when the next begins."""

    working: bool = False
    stopping: bool = False
    failure: Exception | None = None
    """What it is failing on, and will try again."""

    @property
    def state(self) -> State:
        return "failing" if self.failure is not None else "working" if self.working else "standby"


@dataclass(slots=True)
class ProjectionState:
    name: str
    session: Session
    store: CheckpointStore[Any]
    step_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while a handler or `clear` runs. Whoever holds it may cancel the worker without harm."""
    run: Run = field(default_factory=Run)  # the present one
    fatal: Exception | None = None
    """What ended this process's last run, until the checkpoint moves on."""
    checkpoint: StoredCheckpoint | None = None
    shown: int = -1
    """The sequence up to which the read model shows this stream, by `checkpoint`."""

    def note_checkpoint(self, new: StoredCheckpoint | None) -> None:
        old, self.checkpoint, self.shown = self.checkpoint, new, -1
        if new and (not old or (new.epoch, new.position) != (old.epoch, old.position)):
            self.fatal = None
        if new and new.state not in ("replaced", "clearing"):
            position = Position.parse(new.position)
            if self.session.stream.origin.owns(position) and not isinstance(self.fatal, Replaced):
                self.shown = position.sequence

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

    def check_connected(self) -> None:
        """For the loops that could go on without ever asking NATS anything."""
        if self.session.closed:
            raise Unavailable(
                f"projection {self.name} has ended, as the connection of its log is closed; stop "
                "it before leaving `log.connect`, and run it again after connecting"
            )
