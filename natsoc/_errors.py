"""natsoc's errors, grouped by what the caller does next.

NatsocError
├── Conflict          a guard failed; nothing stored       reload, decide again
│   └── WrongVersion  `expect` does not hold               tell the user
│       └── NoSuchAggregate
├── AggregateRemoved  it is closed for good                tell the user
├── Taken             a unique value is another's          tell the user
├── OutcomeUnknown    may or may not be stored             repeat with key=error.key
├── Unavailable       no answer; nothing stored            try later
├── InvalidInput      bad argument; nothing sent           fix the call
│   └── KeyReused     the key is another request's         use a new key
├── Rejected          the server refused; nothing stored   read the reason
├── Unsupported       the guarantee cannot be given        change the named setting
├── DecodeError       a stored event is unreadable         see docs/stored-data.md
├── HistoryLost       stored history has a hole            see docs/stored-data.md
└── Behind            a read model has not caught up       retry, or accept stale data
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from natsoc._format.unique import Owner

REPAIR_EVENT = 'repair it as "A bad event" in docs/stored-data.md shows'
REPAIR_STREAM = 'stop the writers and run `natsoc repair` ("A torn commit" in docs/stored-data.md)'
RELOCATE_OR_RESET = (
    "if this one is a copy of that, relocate it, which repeats no event; or else reset or rename "
    "it, which repeats every event and its effects (docs/stored-data.md)"
)


class NatsocError(Exception):
    """The base of every error that natsoc raises."""

    stored: int | None = None
    """On an error from `Log.ingest`: how many of its messages are known to be stored."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls __init__ with `args` alone, which lacks the keyword-only fields.
        return type(self).__new__, (type(self),), {**vars(self), "args": self.args}


class Conflict(NatsocError):
    """A guard failed and nothing was stored.

    `expected` and `actual` are versions when `aggregate_id` is set, else stream sequences.
    `expected` is `None` for `EXISTS`, and for the `where` of `Log.guard`.
    `actual` is for diagnosis: on a cluster it can lie inside a commit, so never guard with it.
    """

    def __init__(
        self,
        message: str,
        *,
        filter: str,
        expected: int | None,
        actual: int,
        aggregate_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.filter = filter
        self.expected = expected
        self.actual = actual
        self.aggregate_id = aggregate_id


class WrongVersion(Conflict):
    """An aggregate is not as `expect` says. The same call would fail again."""


class NoSuchAggregate(WrongVersion):
    """`expect=EXISTS` was given for an aggregate that has no event."""


class AggregateRemoved(NatsocError):
    """The aggregate `aggregate_id` of `store` is closed for good. This call stored nothing.

    An earlier call under the same key may have been stored: an aggregate's keys end with it.
    """

    def __init__(self, message: str, *, store: str, aggregate_id: str) -> None:
        super().__init__(message)
        self.store = store
        self.aggregate_id = aggregate_id


class Taken(NatsocError):
    """A unique value is held by `owner`, who may belong to another tenant.

    The error's text names neither the value nor the owner.
    """

    def __init__(self, message: str, *, owner: "Owner") -> None:
        super().__init__(message)
        self.owner = owner


class OutcomeUnknown(NatsocError):
    """The write may or may not be stored, but never in part. Repeat it with `key=error.key`."""

    def __init__(self, message: str, *, key: str) -> None:
        super().__init__(message)
        self.key = key


class Unavailable(NatsocError):
    """There was no answer in time. This call stored nothing, and will store nothing."""


class InvalidInput(NatsocError, ValueError):
    """An argument is malformed or over a limit. Nothing was stored."""


class KeyReused(InvalidInput):
    """The key was first used with another fingerprint. Nothing was stored."""


class Rejected(NatsocError):
    """The server refused, with the JetStream error `code`. Nothing was stored."""

    def __init__(self, message: str, *, code: int) -> None:
        super().__init__(message)
        self.code = code


class Unsupported(NatsocError):
    """The server or the stream cannot give natsoc's guarantees.

    If the server itself refused because of a setting, the error is a `Rejected` too.
    """


class Unfit(Unsupported):
    """The stream's settings were changed under a connected log. Calls fail until they are fixed."""


class Disallowed(Rejected, Unsupported):
    """The server refused because of a setting. Callers catch it as either of its bases."""


class DecodeError(NatsocError):
    """The stored message at `subject` and `sequence` cannot be read as an event."""

    def __init__(self, message: str, *, subject: str, sequence: int) -> None:
        super().__init__(message)
        self.subject = subject
        self.sequence = sequence


class HistoryLost(NatsocError):
    """Messages that were once stored are gone, or have been replaced."""


class Behind(NatsocError):
    """A read model has not reached a position. Try again after `retry_after` seconds.

    If the projection is failing, `__cause__` is the error that it fails on.
    """

    def __init__(self, message: str, *, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after
