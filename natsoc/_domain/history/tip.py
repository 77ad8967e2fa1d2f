"""The links of a history: following them, and making them anew."""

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

_LINKS, _STEPS, _LARGE = map(needle, (LINKS, STEPS, LARGE))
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
    parsed = parsed or HistoryLinks.parse_steps(
        find_header(record, _STEPS), record.sequence, version
    )
    if not parsed:
        return None
    links, own = parsed
    if links.large and (large := find_header(record, _LARGE) or b"").isdigit() and len(large) < 19:
        links = replace(links, large=max(1, int(large)))
    return Linked(links, own, floor)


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
    return not any(map(read_stamp, records))


def relink(start: Tip, records: list[Numbered]) -> Tip:
    """The tip after a scan, with links that lead to every one of those records."""
    if not records:
        return start
    runs: list[Run] = []
    version, ascending, last = start.version, True, None
    for number, record in records:
        ascending, version = ascending and number == version + 1, number
        joins = last and last.sequence + 1 == record.sequence and runs[-1].length < 1000
        joins, last = (
            joins and last and (same_commit(last, record) or _are_foreign(last, record)),
            record,
        )
        runs.append(Run(record.sequence, number, runs.pop().length + 1 if joins else 1))
    newest = records[-1][1]
    links = start.links.with_sizes([stored_size(record) for _, record in records])
    if not ascending:  # Links cannot describe a version that repeats, so later loads scan too.
        return tip_at(newest, version, links.without_runs())

    def is_linked(run: Run) -> bool:
        return read_links(records[run.version - start.version - 1][1]) is not None

    # If the newest has links, they have just failed, and none can be trusted to stand for others.
    trusted = () if read_links(newest) else range(len(runs) - 1, -1, -1)
    end = next((n + 1 for n in trusted if is_linked(runs[n])), 0)
    if end > _RELINKED_RUNS:
        links = links.without_runs().then(runs[end - 1])
    else:
        for run in runs[:end]:
            links = links.then(run, linked=is_linked(run))
    return tip_at(newest, version, links.listing(runs[end:]))
