"""Messages: as given to the log, and as read from it."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from natsoc._format import headers as blocks
from natsoc._format import times
from natsoc._format.tokens import Origin, Position

Outgoing = tuple[str, bytes, dict[str, str]]
"""A message that is about to be stored: subject, payload, headers."""

Frame = tuple[str, bytes, str]
"""A message as it is sent: subject, payload, and the headers as lines."""

TIME = "Natsoc-Time"

_TIME = blocks.needle(TIME)
_SOURCE = blocks.needle("Nats-Stream-Source")


@dataclass(frozen=True, slots=True)
class Message:
    """A message for `Log.ingest`."""

    subject: str
    data: bytes
    headers: Mapping[str, str] | None = None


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
        """The message's place in the stream."""
        return Position(self._origin, self.sequence)

    @property
    def time(self) -> datetime:
        """When the message was first stored, by the server's clock, in UTC. `ingest` keeps this."""
        return times.to_datetime(original_time(self))

    @property
    def headers(self) -> dict[str, str]:
        """The application's headers, as they were written."""
        stored = self.stored_headers
        return {name: value for name, value in stored.items() if not blocks.is_reserved(name)}

    @property
    def stored_headers(self) -> dict[str, str]:
        """Every header, the server's `Nats-*` and natsoc's `Natsoc-*` included."""
        return blocks.parse(self._block)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Record):
            return NotImplemented
        return self.position == other.position and stored_time(self) == stored_time(other)

    def __hash__(self) -> int:
        return hash(self.position)

    def __repr__(self) -> str:
        return f"<Record {self.sequence} {self.subject} {self.data!r:.60}>"


def blank_record(origin: Origin, sequence: int) -> Record:
    """Stands for a message that cannot be read."""
    return Record(origin, "", b"", sequence, b"", 0)


def with_headers(record: Record, changes: Mapping[str, str]) -> Record:
    block = blocks.render({**record.stored_headers, **changes})
    return Record(record._origin, record.subject, record.data, record.sequence, block, record._time)


def to_frames(messages: Iterable[Outgoing]) -> list[Frame]:
    return [(subject, data, blocks.to_lines(headers)) for subject, data, headers in messages]


def find_header(record: Record, needle: bytes) -> bytes | None:
    """As `headers.find` does, without the cost of another call."""
    _, found, rest = record._block.partition(needle)
    return rest.partition(b"\r\n")[0].strip() if found else None


def find_header_in_any_case(record: Record, needle: bytes) -> bytes | None:
    """Like `find_header`, but the name may have any letter case. An exact match wins."""
    block = record._block
    if needle not in block:
        start = block.lower().find(needle.lower())
        if start >= 0:
            needle = block[start : start + len(needle)]
    return blocks.find(block, needle)


def header_searcher(name: str, value: bytes) -> Callable[[bytes], "re.Match[bytes] | None"]:
    """A quick search of a block, for a header that is read from every event.

    It matches if the header is there. The group is the header's first value, if that is written as
    natsoc writes it and fits the pattern `value`. With no group, use `find_header`.
    """
    return re.compile(rb"%b(?: (%b)\r\n)?" % (re.escape(blocks.needle(name)), value)).search


def stored_size(record: Record) -> int:
    return len(record.data) + len(record._block)


def check_headers(record: Record) -> None:
    """Raise a `ValueError` if the server has stored headers that natsoc would not write."""
    record._block.decode()
    for name, value in record.stored_headers.items():
        blocks.check_header(name, value)


def stored_time(record: Record) -> int:
    """The server's timestamp in nanoseconds, which tells a message from one stored in its place."""
    return _nanoseconds(record._time)


def _nanoseconds(time: bytes | int) -> int:
    if isinstance(time, int):
        return time
    return times.parse_time(time.decode()) or 0


class Locator(NamedTuple):
    """Where a message is and when it was stored, without the message."""

    sequence: int
    timestamp: bytes | int = 0
    """The time as the server sent it, since few are ever parsed. 0 if it is unknown."""

    @property
    def time(self) -> int:
        return _nanoseconds(self.timestamp)


def locator_of(record: Record) -> Locator:
    # This costs half as much as calling the class.
    return tuple.__new__(Locator, (record.sequence, record._time))


def original_time(record: Record) -> int:
    """When the message was first stored, in nanoseconds. For a copy, that is the source's time."""
    kept = blocks.find(record._block, _TIME)
    time = times.parse_time(kept.decode(errors="replace")) if kept else None
    return stored_time(record) if time is None else time


def was_ingested(record: Record) -> bool:
    return _TIME in record._block


def was_sourced(record: Record) -> bool:
    """Whether the server copied it from another stream, which renumbers and may filter."""
    return _SOURCE in record._block
