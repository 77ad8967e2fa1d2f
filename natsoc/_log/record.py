"""Messages: as given to the log, and as read from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from natsoc._log.position import Origin, Position
from natsoc._log.subjects import MARKERS
from natsoc._wire import headers as wire

COMMIT = "Natsoc-Commit"
KEY = "Natsoc-Key"
ID = "Natsoc-Id"
TIME = "Natsoc-Time"
PERMANENT = "permanent"

_COMMIT, _KEY, _ID, _TIME = map(wire.needle, (COMMIT, KEY, ID, TIME))
_SOURCE = wire.needle("Nats-Stream-Source")


@dataclass(frozen=True, slots=True)
class Message:
    """A message for `Log.ingest`."""

    subject: str
    data: bytes
    headers: Mapping[str, str] | None = None


class Stamp(NamedTuple):
    """A message's place in its commit. Markers count up to 0, and other messages from 1."""

    commit: str
    place: int
    size: int


class Record:
    """A stored message: `subject`, `data`, `sequence`, and the properties below."""

    __slots__ = ("_block", "_origin", "_time", "data", "sequence", "subject")

    def __init__(
        self,
        _origin: Origin,
        subject: str,
        data: bytes,
        sequence: int,
        _block: bytes,
        _time: bytes | int,
        /,
    ) -> None:
        self._origin = _origin
        self.subject = subject
        self.data = data
        self.sequence = sequence
        self._block = _block
        self._time = _time

    @property
    def position(self) -> Position:
        return Position(self._origin, self.sequence)

    @property
    def time(self) -> datetime:
        """When it was first stored, by the server's clock, in UTC. `ingest` keeps this."""
        return wire.to_datetime(original_time(self))

    @property
    def headers(self) -> dict[str, str]:
        """The application's headers, as they were written."""
        stored = self.stored_headers
        return {name: value for name, value in stored.items() if not wire.is_reserved(name)}

    @property
    def stored_headers(self) -> dict[str, str]:
        """Every header, the server's `Nats-*` and natsoc's `Natsoc-*` included."""
        return wire.parse(self._block)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Record):
            return NotImplemented
        return self.position == other.position and stored_time(self) == stored_time(other)

    def __hash__(self) -> int:
        return hash(self.position)

    def __repr__(self) -> str:
        return f"<Record {self.sequence} {self.subject} {self.data!r:.60}>"


def block_of(record: Record) -> bytes:
    return record._block


def header(record: Record, needle: bytes) -> bytes | None:
    return wire.find(record._block, needle)


def is_marker(record: Record) -> bool:
    """Under any stream's name: a mirror holds its origin's markers."""
    return record.subject.startswith(MARKERS)


def stamp_of(record: Record) -> Stamp | None:
    """`None` for a foreign message, or a damaged header: either is a commit by itself."""
    value = wire.find(record._block, _COMMIT)
    if value is None or len(value) > 80:
        return None
    try:
        commit, place, size = value.split(b" ")
        stamp = Stamp(commit.decode("ascii"), int(place), int(size))
    except ValueError:
        return None
    return stamp if -1000 < stamp.place <= stamp.size <= 1000 and stamp.size > 0 else None


def key_of(record: Record, stamp: Stamp | None) -> str | None:
    """The id of the key that it was written under. A generated key's id is its commit's."""
    if value := wire.find(record._block, _KEY):
        return value.partition(b" ")[0].decode(errors="replace")
    return stamp.commit if stamp else None


def commit_end(record: Record) -> int:
    stamp = stamp_of(record)
    return record.sequence + (stamp.size - stamp.place if stamp else 0)


def same_commit(first: Record, second: Record) -> bool:
    earlier, later = stamp_of(first), stamp_of(second)
    return bool(
        earlier and later and earlier.commit == later.commit and earlier.place < later.place
    )


def id_of(record: Record) -> str:
    """An id that no other message has, and that `ingest` keeps."""
    if kept := wire.find(record._block, _ID):
        return kept.decode(errors="replace")
    if stamp := stamp_of(record):
        return message_id(stamp.commit, stamp.place)
    return f"{stored_time(record):x}-{record.sequence}"


def message_id(commit: str, place: int) -> str:
    return f"{commit}-{place}"


def stored_time(record: Record) -> int:
    """The server's timestamp in nanoseconds, which tells a message from one stored in its place."""
    time = record._time
    return time if isinstance(time, int) else wire.parse_time(time.decode()) or 0


def original_time(record: Record) -> int:
    kept = wire.find(record._block, _TIME)
    time = wire.parse_time(kept.decode(errors="replace")) if kept else None
    return stored_time(record) if time is None else time


def was_ingested(record: Record) -> bool:
    return _TIME in record._block


def was_sourced(record: Record) -> bool:
    """The server copied it from another stream, under a new sequence and perhaps by a filter."""
    return _SOURCE in record._block
