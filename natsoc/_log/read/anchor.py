"""Noticing that a stream was restored from a backup, or created anew, under a reader."""

from typing import NamedTuple, Self

from natsoc._errors import HistoryLost
from natsoc._format.record import Record, stored_time
from natsoc._format.tokens import Position
from natsoc._log.read.reader import Reader, check_quorum
from natsoc._log.stream import origin_in
from natsoc._time import Deadline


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
        reads, stream = reader.reads, reader.stream
        (record,) = await reads.ask_leader([{"seq": self.sequence}], deadline)
        if record is None:
            info = await reads.info(deadline)
            same = stream.origin.owns(Position(origin_in(info["config"]), 0))
            if same and info["state"]["last_seq"] >= self.sequence:
                return  # It aged out or was deleted, after it had been read.
            check_quorum(stream.name, info)
        elif self.time in (0, stored_time(record)):
            return
        raise Replaced(
            f"stream {stream.name} no longer has the message that was read at sequence "
            f"{self.sequence}: it was restored from a backup, or created anew; rebuild what was "
            "derived from it"
        )
