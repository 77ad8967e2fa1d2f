"""The end of an aggregate's history: all that the next commit needs to know of it."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from natsoc._domain.codec import Draft
from natsoc._format.commits import event_id
from natsoc._format.events import VERSION
from natsoc._format.links import LINKS, HistoryLinks, Run
from natsoc._format.record import Outgoing, Record
from natsoc._log.session import Stream

_size = attrgetter("size")


class Tip(NamedTuple):
    version: int = 0
    sequence: int = 0
    event_id: str = ""
    links: HistoryLinks = HistoryLinks()

    def is_at(self, record: Record | None) -> bool:
        """Whether `record` is the last event. After a restore, another may have its sequence."""
        if record is None:
            return self.sequence == 0
        return record.sequence == self.sequence and event_id(record) == self.event_id

    def next_messages(self, stream: Stream, drafts: Sequence[Draft]) -> list[Outgoing]:
        """New events with their versions, and on the last the links to the earlier ones."""
        messages, checked = [], None
        for version, (subject, data, headers, _, _) in enumerate(drafts, self.version + 1):
            if subject != checked:
                checked = stream.check_subject(subject)
            messages.append((subject, data, {VERSION: str(version), **headers}))
        messages[-1][2][LINKS] = self.links.header(len(drafts), max(map(_size, drafts)))
        return messages

    def after(self, drafts: Sequence[Draft], sequence: int, event_id: str) -> "Tip":
        """Once `drafts` are stored, the last of them at `sequence`."""
        run = Run(sequence, self.version + len(drafts), len(drafts))
        return Tip(run.version, sequence, event_id, self.links.then(run, max(map(_size, drafts))))
