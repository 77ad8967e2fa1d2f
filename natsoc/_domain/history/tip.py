"""The end of an aggregate's history: all that the next commit needs to know of it."""

from collections.abc import Sequence
from typing import NamedTuple

from natsoc._domain.codec import Draft
from natsoc._errors import Conflict
from natsoc._format.events import METADATA, VERSION
from natsoc._format.links import LINKS, HistoryLinks, Run
from natsoc._format.record import Outgoing
from natsoc._log.session import Stream

HEADER_ALLOWANCE = 800


class Tip(NamedTuple):
    version: int = 0
    sequence: int = 0
    event_id: str = ""
    links: HistoryLinks = HistoryLinks()

    def entries(self, stream: Stream, drafts: Sequence[Draft]) -> list[Outgoing]:
        entries, checked = [], None
        for version, (subject, data, fields, _) in enumerate(drafts, self.version + 1):
            if subject != checked:
                checked = stream.check_subject(subject)
            entries.append((subject, data, {VERSION: str(version), **fields}))
        entries[-1][2][LINKS] = self.links.header(len(drafts), _largest(drafts))
        return entries

    def after(self, drafts: Sequence[Draft], sequence: int, event_id: str) -> "Tip":
        """Once `drafts` are stored, the last of them at `sequence`."""
        run = Run(sequence, self.version + len(drafts), len(drafts))
        return Tip(run.version, sequence, event_id, self.links.then(run, _largest(drafts)))


def _largest(drafts: Sequence[Draft]) -> int:
    largest = 0
    for _, data, fields, _ in drafts:
        size = len(data) + len(fields[METADATA]) if METADATA in fields else len(data)
        if size > largest:
            largest = size
    return HEADER_ALLOWANCE + largest


def conflict(store: str, id: str, filter: str, expected: int | None, actual: int) -> Conflict:
    wanted = "to exist" if expected is None else f"at version {expected}"
    return Conflict(
        f"{store} {id!r} was expected {wanted} but is at version {actual}, so nothing was stored; "
        "load it and decide again",
        filter=filter,
        expected=expected,
        actual=actual,
        aggregate_id=id,
    )
