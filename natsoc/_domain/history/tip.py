"""The links of a history: following them, and making them anew after a scan.

An event's links name the sequences of the aggregate's earlier events, so that these can be fetched
without a scan. They are kept as *runs* of events with consecutive sequences. Older runs are left
out, and are found through the links of an event that is named. docs/format.md has the format.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from natsoc._format.commits import event_id, read_stamp, same_commit
from natsoc._format.events import stored_version
from natsoc._format.headers import needle
from natsoc._format.links import LARGE, LINKS, STEPS, HistoryLinks, Run
from natsoc._format.record import Record, find_header, stored_size, was_sourced
from natsoc._format.removals import is_removal
from natsoc._log.session import Tip

Numbered = tuple[int, Record]
"""An event's version, and its record."""

_LINKS = needle(LINKS)
_STEPS = needle(STEPS)
_LARGE = needle(LARGE)
_LONGEST_RUN = 1000
_RELINKED_RUNS = 128


class BadLinks(Exception):
    """The links do not lead to the history, so it must be scanned."""


class Linked(NamedTuple):
    """The links on one event, which must account for the versions above `floor`."""

    links: HistoryLinks
    own: Run
    floor: int

    def tip(self, record: Record) -> Tip:
        return tip_at(record, self.own.version, self.links.then(self.own))


def tip_at(record: Record, version: int, links: HistoryLinks) -> Tip:
    return Tip(version, record.sequence, event_id(record), links, is_removed=is_removal(record))


def read_links(record: Record, floor: int = 0) -> Linked | None:
    version = stored_version(record)
    # A sourced message keeps its links, which in this stream lead to other messages.
    if version is None or was_sourced(record):
        return None
    parsed = HistoryLinks.parse(find_header(record, _LINKS), record.sequence, version)
    if not parsed:
        parsed = HistoryLinks.parse_steps(find_header(record, _STEPS), record.sequence, version)
    if not parsed:
        return None
    links, own = parsed
    if links.large:
        large = find_header(record, _LARGE) or b""
        if large.isdigit() and len(large) < 19:
            links = replace(links, large=max(1, int(large)))
    return Linked(links, own, floor)


def plan_fetches(
    linked: list[Linked],
    after: int,
    until: int,
    found: Collection[int],
    gaps: list[tuple[int, int]],
) -> Iterator[tuple[int, int]]:
    """Yield the sequence and version of each event to fetch next.

    Where the links skip versions, the event just above the gap has links of its own that name them.
    That event's version and the gap's floor are added to `gaps`, for the next round. The version is
    always lower than that of the event whose links were read, so links cannot make a cycle.
    """
    for links, own, floor in linked:
        for run in chain(*links.levels, [own]):
            version = run.version
            if version <= floor:
                continue
            below = version - run.length
            if below > floor and max(floor, after) < min(below, until):
                if run is own:
                    raise BadLinks
                gaps.append((version, floor))
                if not after < version <= until and version not in found:
                    yield run.sequence, version
            if below + 1 == version:  # Most runs have one event.
                if after < version <= until and version not in found:
                    yield run.sequence, version
            else:
                versions = range(max(below, floor, after) + 1, min(version, until) + 1)
                offset = run.sequence - version
                yield from ((offset + each, each) for each in versions if each not in found)
            floor = version


def _are_foreign(*records: Record) -> bool:
    """Whether another program wrote all of these records."""
    return not any(map(read_stamp, records))


def _continues_run(run: Run, last: Record, record: Record) -> bool:
    """Whether `record` belongs to `run`, which so far ends with `last`."""
    if last.sequence + 1 != record.sequence or run.length >= _LONGEST_RUN:
        return False
    return same_commit(last, record) or _are_foreign(last, record)


def relink(start: Tip, records: list[Numbered]) -> Tip:
    """The tip after a scan from `start`, with links that lead to all the scanned records."""
    if not records:
        return start
    runs: list[Run] = []
    version = start.version
    ascending = True
    last = None
    for number, record in records:
        if number != version + 1:
            ascending = False
        version = number
        length = 1
        if last and _continues_run(runs[-1], last, record):
            length += runs.pop().length
        runs.append(Run(record.sequence, number, length))
        last = record
    newest = records[-1][1]
    links = start.links.with_sizes([stored_size(record) for _, record in records])
    if not ascending:  # Links cannot describe a version that repeats, so later loads scan too.
        return tip_at(newest, version, links.without_runs())

    def is_linked(run: Run) -> bool:
        return read_links(records[run.version - start.version - 1][1]) is not None

    # The runs up to `end` can be reached through the links of the last of them. But if the newest
    # event has links, those have just failed, and no event's links are trusted.
    end = 0
    if not read_links(newest):
        end = next((n + 1 for n in reversed(range(len(runs))) if is_linked(runs[n])), 0)
    if end > _RELINKED_RUNS:
        links = links.without_runs().then(runs[end - 1])
    else:
        for run in runs[:end]:
            links = links.then(run, linked=is_linked(run))
    return tip_at(newest, version, links.listing(runs[end:]))
