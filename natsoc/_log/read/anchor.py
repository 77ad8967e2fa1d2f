"""Noticing that a stream was restored from a backup, or created anew, under a reader."""

from typing import NamedTuple, Self

from natsoc._errors import HistoryLost
from natsoc._format.record import Record, stored_time
from natsoc._format.tokens import Position
from natsoc._log.read.reader import Reader
from natsoc._time import Deadline
from natsoc._wire.stream_api import at_sequence


class Replaced(HistoryLost):
    """The stream no longer has the history that was read from it."""


class Anchor(NamedTuple):
    """A message that the stream once had. A restore reuses sequences, but not timestamps."""

    sequence: int
    time: int = 0
    """0 if unknown."""

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(record.sequence, stored_time(record))

    async def check(self, reader: Reader, deadline: Deadline) -> None:
        if self.sequence == 0:
            return
        stream = reader.stream
        (record,) = await reader.api.ask_leader([at_sequence(self.sequence)], deadline)
        if record is None:
            now = await reader.api.describe(deadline)
            if now.origin.owns(Position(stream.origin, 0)) and now.last_sequence >= self.sequence:
                return  # It aged out or was deleted, after it had been read.
            now.check_quorum()
        elif self.time in (0, stored_time(record)):
            return
        raise Replaced(
            f"stream {stream.name} no longer has the message that was read at sequence "
            f"{self.sequence}: it was restored from a backup, or created anew; rebuild what was "
            "derived from it"
        )
