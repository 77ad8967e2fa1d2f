"""What this process knows of a projection, during one connection of its log."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from natsoc._errors import HistoryLost, NatsocError, Unavailable
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._format.tokens import Position
from natsoc._log.session import Replaced, Session
from natsoc._projections.definition import Definition
from natsoc._projections.health import Health
from natsoc._projections.sink import CheckpointStore
from natsoc._projections.stores import refusal


class StepLock:
    """Keeps a term from being cancelled in the middle of an effect.

    Handlers and writes of the checkpoint share the lock, by `async with`. Whoever holds it `alone`
    has waited for those to end, and keeps new ones out, and so may cancel the term without harm.
    """

    def __init__(self) -> None:
        self._gate = asyncio.Lock()
        self._sharers = 0
        self._free = asyncio.Event()

    async def __aenter__(self) -> None:
        await self._gate.acquire()
        self._sharers += 1
        self._gate.release()

    async def __aexit__(self, *_: object) -> None:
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
class ProjectionState:
    definition: Definition[Any]
    session: Session
    store: CheckpointStore[Any]
    step_lock: StepLock = field(default_factory=StepLock)
    health: Health = field(default_factory=Health)
    """The health of the present run."""
    fatal: Exception | None = None
    """What ended this process's last run, until the checkpoint moves on."""
    checkpoint: StoredCheckpoint | None = None
    reached: int = -1
    """The sequence of `checkpoint`, or -1 if there is none that counts for this stream."""
    shown: int = -1
    """How far the read model shows the stream: like `reached`, but short of any parked event."""
    coming_digest: str = ""
    """The digest of a run here that is about to take the lease, and may then begin a refresh."""

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def is_fresh(self) -> bool:
        """Whether no derived value is waiting for a refresh."""
        stored = self.checkpoint
        if stored is None or stored.stale_from is not None:
            return False
        return self.coming_digest in ("", stored.digest)

    def note_checkpoint(self, new: StoredCheckpoint | None) -> None:
        old = self.checkpoint
        self.checkpoint = new
        self.reached = -1
        self.shown = -1
        if new and (not old or (new.epoch, new.position) != (old.epoch, old.position)):
            self.fatal = None
        if not new or new.state in ("replaced", "clearing") or refusal(self.definition, new):
            return
        position = Position.parse(new.position)
        if self.session.stream.origin.owns(position) and not isinstance(self.fatal, Replaced):
            self.reached = position.sequence
            self.shown = new.shown

    def note_fatal(self, error: Exception | None) -> None:
        self.fatal = error
        self.note_checkpoint(self.checkpoint)

    def error(self, stored: StoredCheckpoint | None) -> Exception | None:
        """What the projection is failing on: in this process, or in another, as `stored` shows."""
        if self.fatal is not None:
            return self.fatal
        if failing := self.health.failure:
            return failing.error
        if stored is None:
            return None
        if refused := refusal(self.definition, stored):
            return refused
        if not stored.error:
            return None
        return HistoryLost(stored.error_text) if stored.is_lost else NatsocError(stored.error)

    def parked_error(self, up_to: int) -> Exception | None:
        """Why the first parked event is parked, if it is no later than `up_to`."""
        parked = self.checkpoint.parked if self.checkpoint else ()
        first = min(parked, key=lambda each: each.sequences[0], default=None)
        if first is None or first.sequences[0] > up_to:
            return None
        stored = NatsocError(first.error or "it has not been tried yet")
        return self.health.parked_errors.get(first.sequences[0], stored)

    def check_connected(self) -> None:
        """Raise if the log is closed. It is for loops that could go on without ever asking NATS."""
        if self.session.connection.closed:
            raise Unavailable(
                f"projection {self.name} has ended, as the connection of its log is closed; stop "
                "it before leaving `log.connect`, and run it again after connecting"
            )
