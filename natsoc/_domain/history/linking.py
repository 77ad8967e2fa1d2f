"""From the links on stored events to the sequences to fetch, and from a scan back to links."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from natsoc._domain.history.tip import Tip
from natsoc._format.commits import event_id, same_commit
from natsoc._format.events import stored_version
from natsoc._format.headers import needle
from natsoc._format.links import LINKS, HistoryLinks, Run
from natsoc._format.record import Record, find_header, stored_size, was_sourced

Numbered = tuple[int, Record]
"""An event's version, and its record."""

_LINKS = needle(LINKS)
_RELINKED_RUNS = 128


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
