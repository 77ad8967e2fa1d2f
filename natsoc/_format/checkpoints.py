"""A projection's checkpoint, as a value in a bucket and as a row in SQL."""

from base64 import urlsafe_b64encode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, Field

from natsoc._errors import Unsupported
from natsoc._exposure import Withheld
from natsoc._format.tenants import full_id
from natsoc._format.tokens import Position

PARKED_PREFIX = "parked:"
"""Stands before a row's position while anything is parked. A reader that knows nothing of parking
then cannot parse the position, and stops."""

NO_ID = "." * 11
"""In place of a `short_id` that is not known."""


def short_id(event_id: str) -> str:
    """A digest of an event's id. A checkpoint can list 20,000, and must fit into one message."""
    return urlsafe_b64encode(sha256(event_id.encode()).digest()).decode()[: len(NO_ID)]


class LastEvent(NamedTuple):
    """The newest finished event, by which a checkpoint finds its place in a copy of the stream."""

    sequence: int
    id: str


BEGINNING = LastEvent(0, "")


@dataclass(frozen=True, slots=True)
class Ahead:
    """Every event up to `sequence` is finished, but for those in `unfinished`."""

    sequence: int
    time: int
    unfinished: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ParkedEvents:
    """The parked events of one aggregate. `error` and `attempts` are those of the first event."""

    store: str
    id: str
    sequences: Annotated[tuple[int, ...], Field(min_length=1)]
    error: str
    attempts: int
    since: int  # in nanoseconds, like every time here
    crashes: int = 0
    """How many of the first event's latest attempts, in a row, ended with the worker's death."""
    tenant: str | None = None

    @property
    def full_id(self) -> str:
        return full_id(self.tenant, self.id)

    @property
    def aggregate(self) -> tuple[str, str]:
        return self.store, self.full_id


@dataclass(frozen=True, slots=True)
class Stuck:
    """The message that a projection is failing on.

    For a timer, `sequence` is 0 and `subject` is the aggregate's filter.
    """

    sequence: int
    subject: str
    since: int


class Attempts(NamedTuple):
    """How often an event that is not parked has failed."""

    sequence: int
    made: int
    counted: int
    """How many of the attempts failed by the event's own fault, and so count towards parking it."""


@dataclass(frozen=True, slots=True)
class Place:
    """How far the events of one store are handled, where that is short of the checkpoint."""

    store: str
    sequence: int
    ahead: Ahead | None = None
    event: str | None = None
    """For a store that was dropped: the id that the checkpoint's `last_event` had at that time."""


@dataclass(frozen=True, slots=True)
class LastStep:
    """A saga's newest commit in the log that it writes to, with its key's id."""

    position: Position
    key: str


class StoredCheckpoint(NamedTuple):
    """All that is stored of a projection's progress. docs/format.md describes the stored forms."""

    position: str
    """The token of the last message that is dealt with."""
    time: int = 0
    """That message's timestamp in nanoseconds, or 0 if unknown."""
    epoch: int = 0
    """Grows with each change of `owner`, and each reset."""
    beat: int = 0
    """Grows with each write; in a bucket it is the key's revision."""
    owner: str = ""
    state: str = ""
    """Empty, `clearing`, `failing`, `lost` (a gap ahead), `replaced` (another history) or
    `superseded` (another projection has taken its table over)."""
    error: str = ""
    """The exception's type, a colon and a space, and its text."""
    stuck: Stuck | None = None
    ahead: Ahead | None = None
    parked: tuple[ParkedEvents, ...] = ()
    stores: tuple[str, ...] = ()
    """The names of the stores that the last worker read. Empty if it did not say."""
    late_stores: tuple[str, ...] = ()
    """The stores whose first events an earlier release has passed over."""
    last_step: LastStep | None = None
    began: int | None = None
    """The sequence after which the projection started. `None` if an earlier release wrote last."""
    behind: tuple[Place, ...] = ()
    """The place of each store that was dropped, or that was added and has yet to catch up."""
    attempts: tuple[Attempts, ...] = ()
    crashes: int = 0
    """How many workers in a row have died, or fallen silent, before they had caught up."""
    alone: tuple[int, ...] = ()
    """The sequences in hand while a worker handles nothing else, as it does after a crash. A
    further crash is blamed on them."""
    digest: str = ""
    """The digest of the code that derives a table's rows, or a timer's index."""
    stale_from: str | None = None
    """Aggregates from this id on may still have values that other code derived. Ids are compared in
    the form that `as_text` gives."""
    table: str = ""
    """The table that a `StateTable` fills."""
    filters: tuple[str, ...] = ()
    """The filter of each of `stores`, by which a purge tells whose events the projection needs."""
    is_of_a_copy: bool = False
    """Whether the present refresh follows a relocation, and so must drop what the copy lacks."""
    first_head: int = 0
    """The stream's head at the start or the last reset. Gaps recorded up to there are left out."""
    last_event: LastEvent | None = None
    """The newest finished event, if that is known."""
    event_ids: str = ""
    """The `short_id` of each of the `open_sequences`, joined with no separator."""

    @property
    def sequence(self) -> int:
        return Position.parse(self.position).sequence

    @property
    def is_lost(self) -> bool:
        return self.state in ("lost", "replaced")

    @property
    def error_text(self) -> str:
        return self.error.partition(": ")[2]

    @property
    def parked_count(self) -> int:
        return sum(len(each.sequences) for each in self.parked)

    @property
    def shown(self) -> int:
        """The sequence up to which nothing is left to do: short of any parked event."""
        before_parked = (each.sequences[0] - 1 for each in self.parked)
        return min([self.sequence, *before_parked])

    def open_ids(self) -> dict[int, str]:
        """By sequence, the `short_id` of each parked or unfinished event."""
        sequences = open_sequences(self.ahead, self.parked)
        size = len(NO_ID)
        if len(self.event_ids) != size * len(sequences):
            return dict.fromkeys(sequences, NO_ID)
        ids = (
            self.event_ids[start : start + size] for start in range(0, len(self.event_ids), size)
        )
        return dict(zip(sequences, ids, strict=True))

    def is_parked(self, sequence: int) -> bool:
        return any(sequence in each.sequences for each in self.parked)

    def to_bytes(self) -> bytes:
        document = _Document(format=2 if self.parked else 1, **self._asdict())
        text = document.model_dump_json(exclude={"format"}, exclude_defaults=True)
        return f'{{"format":{document.format},{text[1:]}'.encode()

    @classmethod
    def from_bytes(cls, name: str, value: bytes, beat: int) -> Self:
        with _reading(name):
            fields = dict(_Document.model_validate_json(value))
            Position.parse(fields["position"])
        del fields["format"]
        return cls(beat=beat, **fields)

    def to_row(self) -> dict[str, Any]:
        fields = self._asdict()
        as_of = self.sequence if self.last_event else 0
        details = _RowDetails(as_of=as_of, **fields).model_dump_json(exclude_defaults=True)
        row = {name: fields[name] for name in fields if name not in _Details.model_fields}
        position = PARKED_PREFIX + self.position if self.parked else self.position
        return row | {"position": position, "details": details}

    @classmethod
    def from_row(cls, name: str, row: Mapping[str, Any]) -> Self:
        """A row that the first release wrote last can have `details` of an earlier state."""
        with _reading(name):
            fields = dict(_RowDetails.model_validate_json(row["details"] or "{}"))
            position = str(row["position"]).removeprefix(PARKED_PREFIX)
            if position == row["position"]:
                fields["parked"] = ()
            elif not fields["parked"]:
                raise ValueError("the list of what is parked is missing")
            if row["state"] != "failing":
                fields["stuck"] = None
            if Position.parse(position).sequence != fields.pop("as_of"):
                fields["last_event"] = None
            fields = dict(_Document.model_validate({**row, **fields, "position": position}))
        del fields["format"]
        return cls(beat=row["beat"], **fields)


def open_sequences(ahead: Ahead | None, parked: Iterable[ParkedEvents]) -> list[int]:
    """The sequences of the events that are unfinished or parked, in order."""
    sequences = list(ahead.unfinished) if ahead else []
    for each in parked:
        sequences += each.sequences
    return sorted(sequences)


class _Details(BaseModel):
    """The fields of `StoredCheckpoint` that a row keeps as JSON. Their order is the stored one."""

    stuck: Stuck | None = None
    ahead: Ahead | None = None
    parked: tuple[ParkedEvents, ...] = ()
    stores: tuple[str, ...] = ()
    late_stores: tuple[str, ...] = ()
    last_step: LastStep | None = None
    began: int | None = None
    behind: tuple[Place, ...] = ()
    attempts: tuple[Attempts, ...] = ()
    crashes: int = 0
    alone: tuple[int, ...] = ()
    digest: str = ""
    stale_from: str | None = None
    table: str = ""
    filters: tuple[str, ...] = ()
    is_of_a_copy: bool = False
    first_head: int = 0
    last_event: LastEvent | None = None
    event_ids: str = ""


class _RowDetails(_Details):
    as_of: int = 0
    """The row's sequence when `last_event` was written."""


class _Document(_Details):
    """A checkpoint as a bucket's value."""

    format: Literal[1, 2] = 1
    position: str
    time: int
    epoch: int
    owner: str
    state: Annotated[str, AfterValidator(lambda state: "clearing" if state == "new" else state)]
    error: str


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Unsupported(
            f"checkpoint {name} is damaged, or from a later natsoc; upgrade, or delete it and "
            "clear the read model to start again"
        ) from error


def describe_error(error: BaseException) -> str:
    """An error as text that any database can store."""
    try:
        words = str(error)
    except Exception:
        words = "its __str__ fails"
    # The words of a `Withheld` already name the type.
    text = words if isinstance(error, Withheld) else f"{type(error).__name__}: {words}"[:1000]
    return text.replace("\0", "").encode(errors="replace").decode()
