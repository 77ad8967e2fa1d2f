"""The tip of a history, and its links: writing them, following them, and making them anew."""

from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from natsoc._domain.codec import Draft
from natsoc._format.commits import event_id, new_event_id, same_commit
from natsoc._format.events import VERSION, stored_version
from natsoc._format.headers import needle
from natsoc._format.links import LINKS, HistoryLinks, Run
from natsoc._format.record import Outgoing, Record, find_header, stored_size, was_sourced
from natsoc._log.session import Stream

Numbered = tuple[int, Record]
"""An event's version, and its record."""

_LINKS = needle(LINKS)
_RELINKED_RUNS = 128
_size = attrgetter("size")


class Tip(NamedTuple):
    """The end of an aggregate's history: all that the next commit needs to know of it."""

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

    def after(self, drafts: Sequence[Draft], sequence: int, commit: str, place: int) -> "Tip":
        """Once `drafts` are stored, the last of them at `sequence` and at `place` in its commit."""
        run = Run(sequence, self.version + len(drafts), len(drafts))
        links = self.links.then(run, max(map(_size, drafts)))
        return Tip(run.version, sequence, new_event_id(commit, place), links)


class BadLinks(Exception):
    """The links do not lead to the history, so it must be scanned."""


class Linked(NamedTuple):
    """The links on one event, which must account for the versions above `floor`."""

    links: HistoryLinks
    own: Run
    floor: int

    def tip(self, record: Record) -> Tip:
        return Tip(self.own.version, record.sequence, event_id(record), self.links.then(self.own))


def read_links(record: Record, floor: int = 0) -> Linked | None:
    version = stored_version(record)
    # A sourced message keeps its links, which in this stream lead to other messages.
    if version is None or was_sourced(record):
        return None
    parsed = HistoryLinks.parse(find_header(record, _LINKS), record.sequence, version)
    return parsed and Linked(*parsed, floor)


def plan_fetches(
    linked: list[Linked],
    after: int,
    until: int,
    found: Collection[int],
    gaps: list[tuple[int, int]],
) -> Iterator[tuple[int, int]]:
    """The sequence and version of each event to fetch next.

    Where the links skip versions, it adds to `gaps` the version of the event whose own links name
    them, and its floor. That version is a lower one, so no links can make a cycle.
    """
    for links, own, floor in linked:
        for run in (*links.runs, own):
            if run.version <= floor:
                continue
            below = max(run.version - run.length, floor)
            first, last = max(below, after) + 1, min(run.version, until)
            if max(floor, after) < min(below, until):
                if run is own:
                    raise BadLinks
                gaps.append((run.version, floor))
                if not first <= run.version <= last and run.version not in found:
                    yield run.sequence, run.version
            for version in range(first, last + 1):
                if version not in found:
                    yield run.sequence - run.version + version, version
            floor = run.version


def relink(start: Tip, records: list[Numbered]) -> Tip:
    """The tip after a scan, with links as if natsoc had written every one of those records."""
    if not records:
        return start
    runs: list[tuple[Run, Record]] = []
    version, ascending = start.version, True
    for number, record in records:
        ascending, version = ascending and number == version + 1, number
        last = runs[-1][1] if runs else None
        joins = last and last.sequence + 1 == record.sequence and same_commit(last, record)
        length = runs.pop()[0].length + 1 if joins else 1
        runs.append((Run(record.sequence, number, length), record))
    largest = max(stored_size(record) for _, record in records)
    continued = ascending and len(runs) <= _RELINKED_RUNS
    links = start.links if continued else HistoryLinks(scale=start.links.scale)
    # Links cannot describe a version that repeats. With none, every later load scans too.
    for run, record in runs[-_RELINKED_RUNS:] if ascending else ():
        links = links.then(run, largest, linked=read_links(record) is not None)
    return Tip(version, records[-1][1].sequence, event_id(records[-1][1]), links)
