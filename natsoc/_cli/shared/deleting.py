"""What `purge` and `repair` share: recording some sequences, and only then deleting them."""

from collections.abc import Mapping
from itertools import islice

from natsoc._cli.shared.terminal import progress
from natsoc._errors import Rejected, Unavailable, Unsupported
from natsoc._format.gaps import GAPS, Ranges, new_record
from natsoc._log.session import Era, Session, Stream

_AT_ONCE = 32
"""Deletions in flight. The server takes requests in turn, so a service waits behind this many."""
_STORED_BYTES = 512
"""What a marker takes in the stream beside its payload, at most."""
_SPARE_BYTES = 64 * 1024
_SPARE_MESSAGES = 100


def check_can_record(stream: Stream) -> None:
    if stream.is_mirror or stream.is_sealed:
        kind = "a mirror" if stream.is_mirror else "sealed"
        raise Unsupported(f"stream {stream.name} is {kind}, so nothing can be deleted from it")
    stream.marker(GAPS)  # This raises if the stream has no subject for markers.


def denied(stream: Stream, setting: str) -> Unsupported:
    return Unsupported(
        f"stream {stream.name} has {setting} on, which cannot be turned off; copy it to one "
        'without that, as "A bad event" in docs/stored-data.md shows'
    )


class Deletion:
    """Records sequences as deleted on purpose, and deletes messages.

    The sequences are valid only in the `era` in which the command read them, so each step checks
    that the stream is still in that era.
    """

    def __init__(
        self, session: Session, era: Era, head: int, to_record: Mapping[str, Ranges]
    ) -> None:
        self._session = session
        self._era = era
        self._markers = list(new_record(session.position(head), to_record, session.max_message))

    @property
    def has_new_record(self) -> bool:
        return bool(self._markers)

    async def check_room(self) -> None:
        """Raise if the markers do not fit. A full stream refuses them, or drops old events."""
        if not self._markers:
            return
        stream = await self._session.look_again(self._session.deadline())
        size = stream.bytes + sum(len(each) + _STORED_BYTES for each in self._markers)
        count = stream.messages + len(self._markers)
        for setting, limit, needed, spare in (
            ("max_bytes", stream.max_bytes, size, _SPARE_BYTES),
            ("max_msgs", stream.max_messages, count, _SPARE_MESSAGES),
        ):
            if 0 < limit < needed:
                edit = stream.cures.edit(f"--{setting.replace('_', '-')}={needed + spare}")
                raise Unsupported(
                    f"stream {stream.name} is too full to record what is to be deleted, and needs "
                    f"a {setting} of {needed + spare} for now; set it with: {edit}"
                )

    async def record(self) -> int:
        """Write the markers. Returns the last one's sequence, or 0 if there are none."""
        session = self._session
        sequence = 0
        with progress("Recording", len(self._markers)) as reach:
            for count, marker in enumerate(self._markers, 1):
                await self.check_same_history()
                try:
                    sequence = await session.write_gap_marker(marker, session.deadline())
                except Rejected as error:
                    error.add_note("nothing is deleted until it is recorded, so make room for that")
                    raise
                reach(count)
        return sequence

    async def delete(self, ranges: Ranges) -> None:
        """Delete in stream order, so that the server goes through each of its files once."""
        sequences = ranges.sequences()
        done = 0
        with progress("Deleting", ranges.count) as reach:
            while some := list(islice(sequences, _AT_ONCE)):
                await self.check_same_history()
                await self._session.delete(some, self._session.deadline())
                done += len(some)
                reach(done)

    async def check_same_history(self) -> None:
        """Raise if the era has changed. After a restore, a sequence can name another event."""
        session = self._session
        if not session.is_ready():
            await session.ready(session.deadline())
        if session.era is not self._era:
            raise Unavailable(
                f"stream {session.stream.name} was restored, moved or scaled meanwhile"
            )
