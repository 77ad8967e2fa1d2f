"""What a store and its keyring know of each other."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from natsoc._domain.event import Event
from natsoc._domain.personal.fields import MarkedFields
from natsoc._domain.personal.sealing import Keys, Sealing
from natsoc._domain.tenancy import Tenancy
from natsoc._format.record import Record
from natsoc._format.tokens import Position
from natsoc._log.log import Log
from natsoc._log.session import Session, Step

ReadHistory = Callable[[], Awaitable[list[Record]]]
"""Reads the aggregate's stored events."""

ChooseEvent = Callable[[Step, ReadHistory], Awaitable[Event | None]]
"""Gives the event to append after that step, or `None`. It runs again after a conflict."""


class NamedStore(Protocol):
    """An `EventStore`, which this folder must not import."""

    @property
    def name(self) -> str: ...


@dataclass(frozen=True, slots=True)
class ErasableStore:
    """The parts of one store that an erasure uses."""

    store: NamedStore
    fields: MarkedFields
    sealing: Sealing
    tenancy: Tenancy
    append_chosen: Callable[[Session, str, ChooseEvent], Awaitable[Position | None]]
    """Runs the command loop on the aggregate with that id, and gives the position after it."""


class KeyHolder(ABC):
    """What a store uses of a `Keyring`, which the core cannot import without `cryptography`."""

    _log: Log
    _stores: dict[str, ErasableStore]

    @abstractmethod
    def _keys(self, session: Session) -> Keys: ...
