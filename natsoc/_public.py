"""The names of the `natsoc` namespace."""

from natsoc._domain.append import Appended
from natsoc._domain.attempt import Decide
from natsoc._domain.context import context, current_tenant
from natsoc._domain.event import Event, Recorded
from natsoc._domain.expect import ANY, EXISTS, Expect
from natsoc._domain.feed import EventFeed
from natsoc._domain.history.snapshots import Snapshots
from natsoc._domain.removal import Removed
from natsoc._domain.repository import Repository
from natsoc._domain.results import Executed, Loaded
from natsoc._domain.store import EventStore, History
from natsoc._domain.unique import Unique
from natsoc._domain.unit import Committed, UnitOfWork, atomically
from natsoc._errors import (
    AggregateRemoved,
    Behind,
    Conflict,
    DecodeError,
    HistoryLost,
    InvalidInput,
    KeyReused,
    NatsocError,
    NoSuchAggregate,
    OutcomeUnknown,
    Rejected,
    Taken,
    Unavailable,
    Unsupported,
    WrongVersion,
)
from natsoc._format.ids import Id
from natsoc._format.record import Message, Record
from natsoc._format.tokens import Position
from natsoc._format.unique import Owner
from natsoc._log.guard import Guard
from natsoc._log.log import Log
from natsoc._log.read.feed import Feed
from natsoc._log.read.replay import Replay
from natsoc._log.transaction import Transaction
from natsoc._projections.definition import OnError
from natsoc._projections.parked import Parked
from natsoc._projections.projection import Projection
from natsoc._projections.runnable import Runnable, Status
from natsoc._projections.running import Workers, running
from natsoc._projections.sink import Checkpoint, KvCheckpoint
from natsoc._workflows.saga import LogCheckpoint
from natsoc._workflows.timer import Timer

__all__ = [
    "ANY",
    "EXISTS",
    "AggregateRemoved",
    "Appended",
    "Behind",
    "Checkpoint",
    "Committed",
    "Conflict",
    "Decide",
    "DecodeError",
    "Event",
    "EventFeed",
    "EventStore",
    "Executed",
    "Expect",
    "Feed",
    "Guard",
    "History",
    "HistoryLost",
    "Id",
    "InvalidInput",
    "KeyReused",
    "KvCheckpoint",
    "Loaded",
    "Log",
    "LogCheckpoint",
    "Message",
    "NatsocError",
    "NoSuchAggregate",
    "OnError",
    "OutcomeUnknown",
    "Owner",
    "Parked",
    "Position",
    "Projection",
    "Record",
    "Recorded",
    "Rejected",
    "Removed",
    "Replay",
    "Repository",
    "Runnable",
    "Snapshots",
    "Status",
    "Taken",
    "Timer",
    "Transaction",
    "Unavailable",
    "Unique",
    "UnitOfWork",
    "Unsupported",
    "Workers",
    "WrongVersion",
    "atomically",
    "context",
    "current_tenant",
    "running",
]
