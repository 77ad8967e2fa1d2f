"""Reading one aggregate's records: by its links where they hold, else by a filtered scan.

A filtered read costs the server time that grows with the stream; a fetch by sequence does not.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from natsoc._domain.history.tip import Tip
from natsoc._errors import HistoryLost
from natsoc._format.commits import commit_end, event_id, same_commit
from natsoc._format.events import stored_version
from natsoc._format.headers import needle
from natsoc._format.links import LINKS, HistoryLinks, Run
from natsoc._format.record import Record, find_header, stored_size, was_sourced
from natsoc._format.subjects import matches
from natsoc._log.session import Session
from natsoc._tasks import background_task
from natsoc._time import Deadline

_LINKS = needle(LINKS)
_FETCH_MESSAGES, _FETCH_BYTES = 1000, 8 * 2**20
_ROUNDS = 16
"""Links that find few events in more round trips than this are slower than a scan."""
_RELINKED_RUNS = 128
_PROGRESS = 256
"""A scan gets a new timeout for this many records or KiB, but not for a trickle."""

Numbered = tuple[int, Record]


class Stretch(NamedTuple):
    tip: Tip
    records: list[Numbered]
    """Each with its version."""


class _Node(NamedTuple):
    """An event whose links must account for the versions above `floor`."""

    links: HistoryLinks
    own: Run
    floor: int


class _BadLinks(Exception):
    pass


class HistoryReader:
    """One aggregate's history as of one answer from the leader."""

    def __init__(
        self, session: Session, filter: str, head: Record | None, deadline: Deadline
    ) -> None:
        self._session = session
        self._filter = filter
        self._head = head
        self._deadline = deadline
        self._scanned: Stretch | None = None
        self._whole = head is None or commit_end(head) == head.sequence
        """Whether the head's commit is known not to be torn."""

    @classmethod
    async def open(
        cls, session: Session, filter: str, deadline: Deadline, at_least: int = 0
    ) -> "HistoryReader":
        session.stream.check_guard_filter(filter)
        _, head = await session.head(filter, deadline, at_least)
        return cls(session, filter, head, deadline)

    async def tip(self) -> Tip:
        if self._head and (node := _node(self._head, 0)):
            await self._check_head()
            return _tip(self._head, node)
        return (await self._scan_all()).tip

    async def between(self, after: int, until: int | None = None) -> Stretch:
        """The records with versions above `after`, up to `until`."""
        linked = await self._by_links(after, until)
        # A record with no version can be checked only by its place in an unbroken row.
        whole = after == 0 and until is None
        if linked and (whole or all(stored_version(record) for _, record in linked.records)):
            return linked
        tip, records = await self._scan_all()
        return Stretch(
            tip, [(v, r) for v, r in records if after < v and (until is None or v <= until)]
        )

    async def written(self, version: int, length: int) -> list[Record]:
        """The records of a commit that is about to be reported as stored, so it must be whole."""
        _, numbered = await self.between(version - length, version)
        if numbered:
            await self._session.check_not_torn(numbered[-1][1], self._deadline)
        return [record for _, record in numbered]

    async def since(self, known: Tip) -> Stretch | None:
        """The records after `known`, or `None` if that is no longer part of this history."""
        if known.version == 0:
            return await self.between(0)
        if self._head is None or self._head.sequence <= known.sequence:
            return Stretch(known, []) if self._head and _is_at(self._head, known) else None
        if linked := await self._by_links(known.version - 1, None):
            continues = linked.records and _is_at(linked.records[0][1], known)
            return Stretch(linked.tip, linked.records[1:]) if continues else None
        anchor = await self._session.record_at(known.sequence, self._deadline, 0)
        return await self._scan(known) if anchor and _is_at(anchor, known) else None

    async def _check_head(self) -> None:
        """Only the head needs it: natsoc writes nothing after a torn commit in an aggregate."""
        if self._head and not self._whole:
            await self._session.check_not_torn(self._head, self._deadline)
            self._whole = True

    async def _by_links(self, after: int, until: int | None) -> Stretch | None:
        head = self._head
        if head is None or self._scanned or (top := _node(head, 0)) is None:
            return None
        if self._whole:
            return await self._follow(head, top, after, until)
        async with background_task(self._check_head()) as check:  # in the first fetch's round trip
            stretch = await self._follow(head, top, after, until)
            await check
        return stretch

    async def _follow(
        self, head: Record, top: _Node, after: int, until: int | None
    ) -> Stretch | None:
        until = top.own.version if until is None else min(until, top.own.version)
        found, nodes, rounds = {top.own.version: head}, [top], 0
        size = 2**top.links.scale
        step = max(1, min(_FETCH_MESSAGES, _FETCH_BYTES // size))
        try:
            while nodes:
                if (rounds := rounds + 1) > _ROUNDS + top.own.version // 256:
                    raise _BadLinks
                gaps: list[tuple[int, int]] = []
                wanted = _plan(nodes, after, until, found, gaps)
                some = list(islice(wanted, step))
                while some:
                    await self._fetch(some, size, found)
                    if some := list(islice(wanted, step)):
                        self._deadline.renew()
                nodes = [_node(found[version], floor) or _fail() for version, floor in gaps]
            records = [(version, found[version]) for version in range(after + 1, until + 1)]
        except _BadLinks:
            return None
        sequences = [record.sequence for _, record in records]
        return Stretch(_tip(head, top), records) if sequences == sorted(set(sequences)) else None

    async def _fetch(
        self, wanted: list[tuple[int, int]], size: int, found: dict[int, Record]
    ) -> None:
        """Links are hints: any writer can damage them, and any copy renumber the messages."""
        records = await self._session.fetch(
            [sequence for sequence, _ in wanted], size, self._deadline
        )
        for sequence, version in wanted:
            record = records.get(sequence)
            if not record or not matches(self._filter, record.subject):
                raise _BadLinks
            if stored_version(record) not in (version, None):
                raise _BadLinks
            found[version] = record

    async def _scan_all(self) -> Stretch:
        self._scanned = self._scanned or await self._scan(Tip())
        return self._scanned

    async def _scan(self, start: Tip) -> Stretch:
        head, deadline = self._head, self._deadline
        if head is None:
            return Stretch(start, [])
        await self._check_head()
        records: list[Numbered] = []
        version, previous, progress = start.version, start.sequence, 0
        scan = self._session.scan(self._filter, previous, head.sequence, head)
        while page := await scan.page(deadline):
            for record in page:
                stored = stored_version(record) or version + 1
                if stored > version + 1:
                    await self._confirm_gap(previous, version, record)
                    scan = self._session.scan(self._filter, previous, head.sequence, head)
                    break
                version, previous = stored, record.sequence
                records.append((version, record))
                progress += 1 + (stored_size(record)) // 1024
            if progress >= _PROGRESS and scan.cursor < scan.last:
                deadline.renew()
                progress = 0
        return Stretch(_relink(start, records), records)

    async def _confirm_gap(self, previous: int, version: int, record: Record) -> None:
        following = await self._session.next_match(
            self._filter, previous, self._deadline, record.sequence
        )
        if following is None or following.sequence >= record.sequence:
            raise HistoryLost(
                f"{self._filter} jumps from version {version} to {stored_version(record)} at "
                f"sequence {record.sequence}: events were deleted, purged or have expired; restore "
                "them from a backup"
            )


def _fail() -> _Node:
    raise _BadLinks


def _is_at(record: Record, tip: Tip) -> bool:
    return record.sequence == tip.sequence and event_id(record) == tip.event_id


def _node(record: Record, floor: int) -> _Node | None:
    version = stored_version(record)
    # A sourced message keeps its links, which here lead to other messages, of any size.
    if version is None or was_sourced(record):
        return None
    parsed = HistoryLinks.parse(find_header(record, _LINKS), record.sequence, version)
    return parsed and _Node(*parsed, floor)


def _tip(head: Record, node: _Node) -> Tip:
    return Tip(node.own.version, head.sequence, event_id(head), node.links.then(node.own))


def _plan(
    nodes: list[_Node],
    after: int,
    until: int,
    found: dict[int, Record],
    gaps: list[tuple[int, int]],
) -> Iterator[tuple[int, int]]:
    """The (sequence, version) pairs to fetch next; adds to `gaps` the events to look at after that.

    Each of those has a lower version than the one that named it, so no links can make a cycle.
    """
    for links, own, floor in nodes:
        for run in (*links.runs, own):
            if run.version <= floor:
                continue
            below = max(run.version - run.length, floor)
            first, last = max(below, after) + 1, min(run.version, until)
            if max(floor, after) < min(below, until):
                if run is own:
                    raise _BadLinks
                gaps.append((run.version, floor))
                if not first <= run.version <= last and run.version not in found:
                    yield run.sequence, run.version
            for version in range(first, last + 1):
                if version not in found:
                    yield run.sequence - run.version + version, version
            floor = run.version


def _relink(start: Tip, records: list[Numbered]) -> Tip:
    """The tip after a scan, with links as if natsoc had written every one of those records."""
    if not records:
        return start
    runs: list[tuple[Run, Record]] = []
    version, ascending = start.version, True
    for number, record in records:
        ascending, version = ascending and number == version + 1, number
        run, last = runs[-1] if runs else (None, record)
        joins = (
            run is not None and last.sequence + 1 == record.sequence and same_commit(last, record)
        )
        length = runs.pop()[0].length + 1 if joins else 1
        runs.append((Run(record.sequence, number, length), record))
    largest = max(stored_size(record) for _, record in records)
    links = (
        start.links
        if ascending and len(runs) <= _RELINKED_RUNS
        else HistoryLinks(scale=start.links.scale)
    )
    # Links cannot describe a version that repeats. With none, every later load scans too.
    for run, record in runs[-_RELINKED_RUNS:] if ascending else ():
        links = links.then(run, largest, linked=_node(record, 0) is not None)
    return Tip(version, records[-1][1].sequence, event_id(records[-1][1]), links)
