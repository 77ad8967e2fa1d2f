"""What a projection remembers, and the contract of the places that can keep it."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from natsoc._errors import InvalidInput, Unsupported
from natsoc._format.tokens import Position
from natsoc._log.session import Session

T = TypeVar("T")


class Row(NamedTuple):
    position: str
    """The token of the last message that is dealt with."""
    time: int = 0
    """That message's timestamp in nanoseconds, or 0 if unknown."""
    epoch: int = 0
    """Grows with each change of `owner`, and each reset."""
    beat: int = 0
    """Grows with each write. A standby takes over when it stands still for a whole lease."""
    owner: str = ""
    state: str = ""
    """Empty, `clearing`, `failing`, `lost` (a gap lies ahead) or `replaced` (another history)."""
    error: str = ""


def damaged(name: str) -> Unsupported:
    return Unsupported(
        f"checkpoint {name} is damaged, or from a later natsoc; upgrade, or delete it and clear "
        "the read model to start again"
    )


def check_row(name: str, row: Row) -> Row:
    try:
        Position.parse(row.position)
    except InvalidInput as error:
        raise damaged(name) from error
    return row


class Deposed(Exception):
    """Somebody else has written the row."""


@dataclass(slots=True)
class Step(Generic[T]):
    target: T
    """The handler's second argument."""
    row: Row
    """What to store when the step ends; afterwards, what was stored."""


class Ledger(ABC, Generic[T]):
    """One projection's row."""

    lease: float
    durable = True

    @abstractmethod
    async def load(self) -> Row | None: ...

    @abstractmethod
    async def swap(self, old: Row | None, new: Row) -> Row:
        """Store `new`, with a higher beat, if `old` is what is stored; else raise `Deposed`."""

    async def seize(self, new: Row) -> Row:
        """Store `new` whatever is there. A ledger whose row may keep moving does it in one go."""
        return await self.swap(await self.load(), new)


class TransactionalLedger(Ledger[T]):
    """One that keeps the row beside the read model, so that a step that fails leaves no effects."""

    @abstractmethod
    def step(self, old: Row | None) -> AbstractAsyncContextManager[Step[T]]:
        """A transaction that starts by locking the row, and ends by storing the step's.

        It raises `Deposed` unless the row is `old`, if that is given.
        """


class Checkpoint(ABC, Generic[T]):
    """Where a durable projection keeps its place: `KvCheckpoint` or `natsoc.sql.SqlCheckpoint`."""

    @abstractmethod
    def _ledger(self, session: Session, name: str) -> Ledger[T]: ...


class MemoryLedger(Ledger[None]):
    lease = 3600.0
    durable = False

    def __init__(self) -> None:
        self.row: Row | None = None

    async def load(self) -> Row | None:
        return self.row

    async def swap(self, old: Row | None, new: Row) -> Row:
        if old is not self.row:
            raise Deposed
        self.row = new
        return new
