"""Reading one aggregate's events: by its links where they hold, or else by a filtered scan.

A filtered read costs the server time that grows with the stream, and a fetch by sequence does not.
So a read asks the leader for the aggregate's newest event, its *head*, whose links name the
sequences of the earlier events. Each fetched event is checked against what the links said. At any
mismatch the read falls back to a scan, which also tells lost events from bad links.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from operator import attrgetter, lt
from typing import NamedTuple

from natsoc._domain.history.tip import (
    BadLinks,
    Linked,
    Numbered,
    plan_fetches,
    read_links,
    relink,
    tip_at,
)
from natsoc._errors import HistoryLost
from natsoc._format.commits import commit_end, count_until
from natsoc._format.events import next_version, stored_version
from natsoc._format.keys import KeyedCommit
from natsoc._format.links import SMALL_SCALE, HistoryLinks
from natsoc._format.record import Record, stored_size
from natsoc._format.removals import is_removal
from natsoc._format.subjects import matches
from natsoc._format.tokens import Position
from natsoc._log.session import NO_EVENTS, Era, Scan, Session, Tip
from natsoc._tasks import background_task
from natsoc._time import Deadline

_FETCH_MESSAGES = 1000
_FETCH_BYTES = 8 * 2**20
_PART = 4000
"""A long history is folded in parts of this many events."""
_ROUNDS = 16
"""Links that find few events in more round trips than this are slower than a scan."""
_PROGRESS = 256
"""A scan gets a new deadline after this many records or KiB, but not for a trickle."""
_sequence = attrgetter("sequence")
_subject = attrgetter("subject")


class Events(NamedTuple):
    tip: Tip  # of the whole history
    records: list[Numbered]


async def open_history(
    session: Session, filter: str, deadline: Deadline, at_least: int = 0
) -> "AggregateHistory":
    if not session.stream.captures(filter):
        await session.check_filter(filter, deadline)
    era = session.era
    newest = era.newest(filter)
    _, head = await session.head(filter, deadline, at_least)
    # An aggregate that has no event left was purged, and counts as new.
    if head and head.sequence < newest and era is session.era:
        await session.look_again(deadline)  # It may have been restored in the last second.
        if era is not session.era:
            return await open_history(session, filter, deadline, at_least)
        raise HistoryLost(
            f"{filter} ends at sequence {head.sequence}, but this log has written or loaded an "
            f"event of it at {newest}: events were deleted; restore them from a backup, or connect "
            "again to go on without them"
        )
    return AggregateHistory(session, filter, head, deadline, session.era)


async def read_whole_commit(
    session: Session, filter: str, commit: KeyedCommit, deadline: Deadline
) -> list[Record]:
    """The records of a commit that is about to be reported as stored, so it must not be torn."""
    history = await open_history(session, filter, deadline)
    _, numbered = await history.between(commit.version - commit.length, commit.version)
    if numbered:
        await session.check_not_torn(numbered[-1][1], history.deadline)
    return [record for _, record in numbered]


@dataclass(slots=True)
class AggregateHistory:
    """One aggregate's history, up to the newest event that the leader named."""

    session: Session
    filter: str
    head: Record | None
    deadline: Deadline  # replaced by a later one while a long read makes progress
    era: Era
    is_purged: bool = False
    """Whether a read has found that the events before `Removed` are gone. Reads give the rest."""
    _scanned: Events | None = None
    _head_checked: bool = False
    _parsed: tuple[Linked | None] | None = None
    """The cached result of `_top`. It is in a tuple because the result can be `None`."""

    @property
    def is_removed(self) -> bool:
        return self.head is not None and is_removal(self.head)

    @property
    def _top(self) -> Linked | None:
        """The links on the head."""
        if self._parsed is None:
            links = read_links(self.head) if self.head else None
            self._parsed = (links,)
        return self._parsed[0]

    async def tip(self) -> Tip:
        linked = self._top
        if self.head and linked:
            await self._check_head()
            return linked.tip(self.head)
        return (await self._scan_all()).tip

    async def between(self, after: int, until: int | None = None) -> Events:
        """The records with versions above `after`, up to `until`."""
        linked = await self._by_links(after, until)
        # A record with no version can be checked only by its place in the whole history.
        whole = after == 0 and until is None
        if linked and (whole or all(stored_version(record) for _, record in linked.records)):
            return linked
        tip, records = await self._scan_all()
        last = math.inf if until is None else until
        return Events(tip, [numbered for numbered in records if after < numbered[0] <= last])

    async def select(
        self, after: int, until: int | datetime | Position | None, last: int | None
    ) -> tuple[int, list[Numbered]]:
        """The version as of `until`, and the records up to there that `EventStore.read` gives."""
        if isinstance(until, Position):
            until = await self._simplify(until)
        if isinstance(until, datetime | Position):
            _, records = await self.between(0)
            if isinstance(until, Position):
                records = [each for each in records if each[1].sequence <= until.sequence]
            else:
                records = records[: count_until([record for _, record in records], until)]
            version = records[-1][0] if records else 0
            if last is not None:
                after = max(after, version - last)
            return version, [numbered for numbered in records if numbered[0] > after]
        if last is not None:
            version = (await self.tip()).version
            if until is not None:
                version = min(version, until)
            after = max(after, version - last)
        tip, records = await self.between(after, until)
        version = tip.version if until is None else min(tip.version, until)
        return version, records

    async def _simplify(self, until: Position) -> int | Position | None:
        """Turn a position into a version, or into no limit, where that means the same.

        With a version, the events after it need not be read.
        """
        if self.head is None or self.head.sequence <= until.sequence:
            return None
        record = await self.session.reader.record_at(until.sequence, self.deadline, 0)
        if not record or not matches(self.filter, record.subject):
            return until
        if version := stored_version(record):
            # The links fail if the history has this version twice.
            linked = await self._by_links(version - 1, version)
            if linked and linked.records == [(version, record)]:
                return version
        return until

    async def since(self, known: Tip) -> Events | None:
        """The records after `known`, or `None` if that is no longer part of this history."""
        if known.version == 0:
            return await self.between(0)
        if self.head is None or self.head.sequence <= known.sequence:
            return Events(known, []) if known.is_at(self.head) else None
        if linked := await self._by_links(known.version - 1, None):
            continues = linked.records and known.is_at(linked.records[0][1])
            return Events(linked.tip, linked.records[1:]) if continues else None
        last_known = await self.session.reader.record_at(known.sequence, self.deadline, 0)
        return await self._scan(known) if known.is_at(last_known) else None

    async def next_part(self, known: Tip) -> Events | None:
        """The first records after `known`, if many more follow and their links hold.

        Holding all of a long history at once makes the garbage collector stall the event loop.
        """
        top = self._top
        if not top or top.own.version - known.version < 2 * _PART:
            return None
        linked = await self._by_links(max(known.version - 1, 0), known.version + _PART)
        if not linked or not all(stored_version(record) for _, record in linked.records):
            return None
        records = linked.records
        version, last = records[-1]
        if known.version and not known.is_at(records.pop(0)[1]):
            return None
        self.deadline = self.session.deadline()
        return Events(tip_at(last, version, top.links.without_runs()), records)

    async def linked_after(self, sequence: int, version: int | None) -> list[Numbered] | None:
        """The next few records after `sequence`, if the links hold. It checks for no tear.

        `version` is the aggregate's at that sequence, if that is known.
        """
        top = self._top
        if self.head is None or top is None:
            return None
        if version is None:
            passed = (run.version for run in top.links.runs if run.sequence <= sequence)
            version = max(passed, default=0)
        count = max(1, min(_FETCH_MESSAGES, _FETCH_BYTES >> top.links.scale))
        linked = await self._follow(self.head, top, version, version + count)
        is_sure = linked and all(stored_version(record) for _, record in linked.records)
        return linked.records if linked and is_sure else None

    async def what_is_left(self) -> Events:
        """Every record that is still stored, even if the history has gaps."""
        linked = self._top
        if self.head is None or linked is None:
            return await self._scan_all()
        await self.session.check_not_torn(self.head, self.deadline)
        scan = self._scan_between(0, self.head)
        records = []
        while page := await scan.page(self.deadline):
            records += [(stored_version(record) or 0, record) for record in page]
            self.deadline = self.session.deadline()
        return Events(linked.tip(self.head), records)

    async def _check_head(self) -> None:
        """Only the head can be torn: natsoc writes nothing after a torn commit in an aggregate."""
        if self.head and not self._head_checked:
            await self.session.check_not_torn(self.head, self.deadline)
            self._head_checked = True

    async def _by_links(self, after: int, until: int | None) -> Events | None:
        head = self.head
        if head is None or self._scanned:
            return None
        top = self._top
        if top is None:
            return None
        if self._head_checked or commit_end(head) == head.sequence:
            return await self._follow(head, top, after, until)
        # The check shares the round trip of the first fetch.
        async with background_task(self._check_head()) as check:
            events = await self._follow(head, top, after, until)
            await check
        return events

    async def _follow(
        self, head: Record, top: Linked, after: int, until: int | None
    ) -> Events | None:
        """The records above `after` and up to `until`, or `None` if the links do not hold.

        Links are never trusted: any writer can damage them, and a copy of the stream can renumber
        the messages.
        """
        until = top.own.version if until is None else min(until, top.own.version)
        found = {top.own.version: head}
        linked = [top]
        for _ in range(_ROUNDS + top.own.version // 256):
            gaps: list[tuple[int, int]] = []
            try:
                await self._fetch(plan_fetches(linked, after, until, found, gaps), top, found)
            except BadLinks:
                return None
            if not gaps:
                records = _in_order(found, after, until)
                if records is None:
                    return None
                # The links have only a bound for the number of large events. With the whole history
                # at hand, they can be counted.
                if top.links.large and len(records) == top.own.version:
                    large = sum(stored_size(record) >= 2**SMALL_SCALE for _, record in records)
                    top = top._replace(links=replace(top.links, large=max(1, large)))
                return Events(top.tip(head), records)
            linked = []
            for version, floor in gaps:
                links = read_links(found[version], floor)
                if links is None:
                    return None
                linked.append(links)
        return None

    async def _fetch(
        self, wanted: Iterator[tuple[int, int]], top: Linked, found: dict[int, Record]
    ) -> None:
        """Add the wanted events to `found`, by version, in requests of a bounded size."""
        # The links bound the size of every event, and the number of those that are not small.
        largest = 2**top.links.scale
        small = 2 ** min(top.links.scale, SMALL_SCALE)
        all_large = top.links.large * largest
        step = max(1, _FETCH_BYTES // largest, (_FETCH_BYTES - all_large) // small)
        step = min(step, _FETCH_MESSAGES)
        some = list(islice(wanted, step))
        while some:
            cost = min(len(some) * largest, len(some) * small + all_large)
            sequences = [sequence for sequence, _ in some]
            records = await self.session.reader.fetch(sequences, cost, self.deadline)
            subjects = set(map(_subject, records.values()))
            if not all(matches(self.filter, subject) for subject in subjects):
                raise BadLinks
            for sequence, version in some:
                record = records.get(sequence)
                if not record or stored_version(record) not in (version, None):
                    raise BadLinks
                found[version] = record
            some = list(islice(wanted, step))
            if some:
                self.deadline = self.session.deadline()

    async def _scan_all(self) -> Events:
        if self._scanned is None:
            self._scanned = await self._scan(NO_EVENTS)
        return self._scanned

    def _scan_between(self, after: int, head: Record) -> Scan:
        return self.session.scan(self.filter, after, head.sequence, head, is_narrow=True)

    async def _scan(self, start: Tip) -> Events:
        """The records after `start`. Raises `HistoryLost` for a gap that no purge explains."""
        head = self.head
        if head is None:
            return Events(start, [])
        await self._check_head()
        records: list[Numbered] = []
        version = start.version
        previous = start.sequence
        progress = 0
        scan = self._scan_between(previous, head)
        while page := await scan.page(self.deadline):
            for record in page:
                following = next_version(record, version)
                if following > version + 1:
                    if await self._is_gap(previous, record):
                        left = await self._after_purge()
                        if left is None:
                            raise _gap_error(self.filter, version, record)
                        return left
                    # The leader has the events that the scan skipped, so it starts again there.
                    scan = self._scan_between(previous, head)
                    break
                version = following
                previous = record.sequence
                records.append((version, record))
                progress += 1 + stored_size(record) // 1024
            if progress >= _PROGRESS and scan.cursor < scan.last:
                self.deadline = self.session.deadline()
                progress = 0
        if previous < head.sequence:
            left = await self._after_purge()
            if left:
                return left
        return Events(relink(start, records), records)

    async def _is_gap(self, previous: int, record: Record) -> bool:
        """Whether the leader too has nothing between `previous` and `record`."""
        sequence = record.sequence
        following = await self.session.reader.next_match(
            self.filter, previous, self.deadline, sequence
        )
        return following is None or following.sequence >= sequence

    async def _after_purge(self) -> Events | None:
        """What a purge has left of a history that lacks events; `None` if it is not removed.

        This asks for the head again, since the aggregate may have been removed and purged during
        the read.
        """
        _, head = await self.session.head(self.filter, self.deadline)
        if head is None or not is_removal(head):
            return None
        self.head = head
        self._parsed = None
        self.is_purged = True
        records: list[Numbered] = []
        scan = self._scan_between(0, head)
        while page := await scan.page(self.deadline):
            records += [(next_version(each, 0), each) for each in page if is_removal(each)]
            self.deadline = self.session.deadline()
        return Events(tip_at(head, next_version(head, 0), HistoryLinks()), records)


def _gap_error(filter: str, version: int, record: Record) -> HistoryLost:
    return HistoryLost(
        f"{filter} jumps from version {version} to {stored_version(record)} at sequence "
        f"{record.sequence}: events were deleted, purged or have expired; restore them from a "
        "backup"
    )


def _in_order(found: dict[int, Record], after: int, until: int) -> list[Numbered] | None:
    """The found records by version, or `None` if their sequences do not rise with them."""
    versions = range(after + 1, until + 1)
    records = list(map(found.__getitem__, versions))
    sequences = list(map(_sequence, records))
    rises = all(map(lt, sequences, sequences[1:]))
    return list(zip(versions, records, strict=True)) if rises else None
