"""Asking the stream for the first commit under a key."""

from dataclasses import dataclass
from itertools import count

from natsoc._errors import KeyReused
from natsoc._format.commits import commit_end, read_stamp
from natsoc._format.keys import Key, stored_digest, stored_key_id
from natsoc._format.record import Record
from natsoc._log.read.commits import check_not_torn
from natsoc._log.read.reader import Reader
from natsoc._log.read.scan import Scan
from natsoc._log.write.lookup import ask_window
from natsoc._log.write.unsettled import Unsettled
from natsoc._time import Deadline


@dataclass(slots=True)
class Repeats:
    reader: Reader
    unsettled: Unsettled

    async def find(self, key: Key, subject: str | None, deadline: Deadline) -> int:
        """The sequence at which the key's first commit ends, or 0 if there is none.

        A permanent key is found by its marker. Any other is looked for in the duplicate window, by
        a probe on `subject`, or else on the markers' subject.
        """
        if key.permanent:
            marker = await self._marker(key, deadline)
            return await self._end_of(marker, deadline) if marker else 0
        stream = self.reader.stream
        if stream.read_only or not (subject or stream.has_markers):
            return 0
        subject = subject or stream.marker("guard")
        end = await ask_window(self.reader, key.id, subject, b"", deadline)
        if end:
            self.reader.note_write(end)
        return end

    async def search(self, key: Key, subject: str, deadline: Deadline) -> tuple[int, Deadline]:
        """Like `find`, for a generated key, which has no marker and may have left the window.

        It also returns the deadline to go on with, which after a long search is a new one.
        """
        reader = self.reader
        head = await reader.head(subject, deadline)
        scan = Scan(reader, subject, self.unsettled.sent_after(key), *head)
        for page in count():
            records = await scan.page(deadline)
            if not records:
                break
            if page:
                deadline = reader.deadline()
            for record in records:
                if stored_key_id(record, read_stamp(record)) == key.id:
                    return await self._end_of(record, deadline), deadline
        return 0, deadline

    async def check_fingerprint(self, key: Key | None, end: int, deadline: Deadline) -> None:
        """Raise if the key's first commit, which ends at `end`, had another fingerprint."""
        if key is None or key.digest is None:
            return
        first = await self.reader.record_at(end, deadline, end)
        if first is None and key.permanent:
            first = await self._marker(key, deadline)
        if first and stored_digest(first) not in (key.digest, None):
            raise KeyReused(
                f"key {key.text!r:.80} was first used with another fingerprint, so nothing was "
                "stored; give a new request a new key"
            )

    async def _marker(self, key: Key, deadline: Deadline) -> Record | None:
        _, marker = await self.reader.head(self.reader.stream.marker(f"key.{key.id}"), deadline)
        return marker

    async def _end_of(self, record: Record, deadline: Deadline) -> int:
        """Where `record`'s commit ends. It is checked, and noted as this call's write."""
        await check_not_torn(self.reader, record, deadline)
        end = commit_end(record)
        self.reader.note_write(end)
        return end
