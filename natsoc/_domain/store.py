"""Typed events, appended and read by aggregate."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from itertools import count
from typing import TYPE_CHECKING, Any, Final, Generic
from uuid import UUID
from weakref import WeakKeyDictionary

from natsoc._domain.codec import Codec, Draft
from natsoc._domain.event import E, as_list
from natsoc._domain.history import HistoryReader, Numbered
from natsoc._domain.ids import Id, id_text
from natsoc._domain.layout import Layout
from natsoc._domain.recorded import Recorded, encode_metadata, stored_version
from natsoc._domain.tip import Tip, conflict
from natsoc._domain.turns import Turns
from natsoc._errors import Conflict, InvalidInput, Unavailable, Unsupported
from natsoc._log.guard import Guard
from natsoc._log.keys import Key, read_key
from natsoc._log.log import Log, session_of
from natsoc._log.position import Position, check_count
from natsoc._log.record import commit_end, key_of, stamp_of
from natsoc._log.replay import check_time, count_until, floor_of
from natsoc._log.session import Session
from natsoc._log.stream import check_name
from natsoc._log.subjects import MARKERS, overlap
from natsoc._log.torn import check_whole
from natsoc._wire.clock import Deadline

if TYPE_CHECKING:
    from typing_extensions import TypeForm


class Expect(Enum):
    ANY = "ANY"
    EXISTS = "EXISTS"

    def __repr__(self) -> str:
        return self.value


ANY: Final = Expect.ANY
"""Append whatever the aggregate's version is."""
EXISTS: Final = Expect.EXISTS
"""Append if the aggregate has any event."""

_logger = logging.getLogger("natsoc")
_claims: WeakKeyDictionary[Log, dict[str, str]] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True, kw_only=True)
class Appended:
    """The `version` and `position` after the write; for a `duplicate`, after the first write."""

    version: int
    position: Position | None
    duplicate: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class History(Generic[E]):
    """`events`, and the aggregate's `version` where the read ended."""

    events: list[Recorded[E]]
    version: int


class EventStore(Generic[E]):
    """The aggregates of one kind on a log. `events` is an `Event` class or a union of them.

    `layout` and `type_header` adopt an existing stream. Stored events whose names are in `ignore`
    are passed over, but still count as versions.
    """

    def __init__(
        self,
        log: Log,
        name: str,
        events: TypeForm[E],
        *,
        layout: str = "{store}.{id}.{type}",
        type_header: str | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        if not isinstance(log, Log):
            raise InvalidInput(f"an EventStore is built on a Log, not on {type(log).__name__}")
        self._log = log
        name = check_name("store", name)
        self._layout = Layout(layout, name, log.stream)
        self._codec: Codec[E] = Codec(name, self._layout, events, type_header, ignore)
        self._turns = Turns()
        self._commands = Turns()  # apart, so that a `decide` can append
        _claim(log, name, self._layout.every)

    @property
    def log(self) -> Log:
        return self._log

    @property
    def name(self) -> str:
        return self._codec.store

    def filter(self, id: Id) -> str:
        """The filter that guards every write to an aggregate."""
        return self._layout.filter(id_text(id))

    async def ids(self) -> AsyncIterator[str]:
        """The id of every aggregate, once each, in no set order."""
        session, layout = session_of(self._log), self._layout
        session.stream.check_guard_filter(layout.every)
        seen: set[str] = set()
        offset = 0
        while True:
            query = {"subjects_filter": layout.every, "offset": offset}
            info = await session.reader.reads.info(session.deadline(), query, cost=16 * 2**20)
            subjects = info["state"].get("subjects") or {}
            for subject in subjects:
                if subject.startswith(MARKERS) or (id := layout.id_in(subject)) in seen:
                    continue
                if layout.can_reach(subject):
                    seen.add(id)
                    yield id
                else:
                    _logger.warning("no id leads to %r, whose id is not escaped as ours", subject)
            offset += len(subjects)
            if not subjects or offset >= info.get("total", 0):
                return

    async def read(
        self,
        id: Id,
        *,
        after: int = 0,
        until: int | datetime | None = None,
        last: int | None = None,
        at_least: Position | None = None,
    ) -> History[E]:
        """The events above version `after` up to the version or time `until`, or the `last` n."""
        id, codec = id_text(id), self._codec
        version, records = await read_records(self, id, after, until, last, at_least)
        events = [
            Recorded(record, event, codec.store, id, number)
            for number, record in records
            if (event := codec.decode(record)) is not None
        ]
        return History(events=events, version=version)

    async def append(
        self,
        id: Id,
        events: Iterable[E],
        *,
        expect: int | Expect,
        key: str | UUID | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Appended:
        """Store all of `events` or none, if the aggregate is at version `expect` (0: it is new)."""
        session, id, text = session_of(self._log), id_text(id), encode_metadata(metadata)
        if events is None:
            raise InvalidInput("expected a list of events, not None")
        drafts = [self._codec.encode(id, event, text) for event in as_list(events)]
        filter, deadline = self._layout.filter(id), session.deadline()
        append = _Append(session, self.name, id, filter, drafts, read_key(key, filter), deadline)
        if not isinstance(expect, Expect):
            return await append.run(check_count("expect (a version, EXISTS or ANY)", expect))
        if key is not None and not session.stream.duplicate_window:
            # The write is guarded, but a repeat reads a new guard, and so would be stored too.
            raise Unsupported(
                f"stream {self._log.stream} has duplicate_window 0, so it cannot recognise the key "
                f"of an append with {expect!r}; expect a version, or set it with: "
                f"nats stream edit {self._log.stream} --dupe-window 2m"
            )
        await self._turns.take(filter, deadline)
        try:
            return await append.run(expect)
        finally:
            self._turns.give_up(filter)


@dataclass(slots=True)
class _Append:
    session: Session
    store: str
    id: str
    filter: str
    drafts: Sequence[Draft]
    key: Key | None
    deadline: Deadline

    async def run(self, expect: int | Expect) -> Appended:
        session, deadline = self.session, self.deadline
        session.stream.check_guard_filter(self.filter)
        if expect == 0 and self.drafts and (appended := await self._write(Tip())):
            return appended
        for attempt in count():
            history = await HistoryReader.open(session, self.filter, deadline)
            tip = await history.tip()
            holds = meets(tip.version, expect)
            if not (holds and self.drafts):
                if first := await self._first_write(history, expect):
                    return first
                if not holds:
                    raise conflict(self.store, self.id, self.filter, expected(expect), tip.version)
                return Appended(
                    version=tip.version, position=position_of(session, tip), duplicate=False
                )
            if appended := await self._write(tip):
                return appended
            if isinstance(expect, Expect):
                await deadline.back_off(attempt)
            if deadline.remaining <= deadline.margin:
                break
        raise Unavailable(f"other writers kept {self.filter} too busy for this append; try later")

    async def _write(self, tip: Tip) -> Appended | None:
        session, guard = self.session, Guard(self.filter, tip.sequence)
        entries = tip.entries(session.stream, self.drafts)
        try:
            _, (sequence, duplicate) = await session.write(
                entries, [guard], self.key, self.filter, self.deadline, recognise=False
            )
        except Conflict:
            return None
        if duplicate:
            return await self._duplicate_at(sequence)
        version = tip.version + len(entries)
        return Appended(version=version, position=session.position(sequence), duplicate=False)

    async def _first_write(self, history: HistoryReader, expect: int | Expect) -> Appended | None:
        """Under the same version it is the next commit; else only the duplicate window knows."""
        if self.key is None:
            return None
        if isinstance(expect, int):
            for _, record in (await history.between(expect, expect + 1)).records:
                if key_of(record, stamp_of(record)) == self.key.id:
                    await check_whole(self.session.reader, record, self.deadline)
                    self.session.note_write(commit_end(record))
                    return await self._duplicate_at(commit_end(record))
        subject = self.drafts[-1].subject if self.drafts else None
        sequence = await self.session.recall(self.key, self.filter, subject, self.deadline)
        return await self._duplicate_at(sequence) if sequence else None

    async def _duplicate_at(self, sequence: int) -> Appended:
        record = await self.session.reader.ask({"seq": sequence}, self.deadline, sequence)
        version = (stored_version(record) if record else None) or 0  # 0: it has been erased since
        return Appended(version=version, position=self.session.position(sequence), duplicate=True)


def codec_of(store: EventStore[E]) -> Codec[E]:
    if not isinstance(store, EventStore):
        raise InvalidInput(f"expected an EventStore, not {type(store).__name__}")
    return store._codec


def commands_of(store: EventStore[E]) -> Turns:
    return store._commands


def meets(version: int, expect: int | Expect | None) -> bool:
    return (
        expect is None or expect is ANY or (version > 0 if expect is EXISTS else version == expect)
    )


def expected(expect: int | Expect | None) -> int | None:
    return expect if isinstance(expect, int) else None


def position_of(session: Session, tip: Tip) -> Position | None:
    return session.position(tip.sequence) if tip.sequence else None


async def read_records(
    store: EventStore[E],
    id: str,
    after: int,
    until: int | datetime | None,
    last: int | None,
    at_least: Position | None,
) -> tuple[int, list[Numbered]]:
    """The version as of `until`, and the chosen records up to there."""
    session = session_of(store.log)
    check_count("after", after)
    last = None if last is None else check_count("last", last)
    if until is not None:
        check_time("until", until) if isinstance(until, datetime) else check_count("until", until)
    with session.telemetry.span("load", store.name, id):
        filter, floor = store.filter(id), floor_of(session, at_least)
        history = await HistoryReader.open(session, filter, session.deadline(), floor)
        if isinstance(until, datetime):
            _, records = await history.between(0)
            records = records[: count_until([record for _, record in records], until)]
            version = records[-1][0] if records else 0
            floor = after if last is None else max(after, version - last)
            return version, [numbered for numbered in records if numbered[0] > floor]
        if last is not None:
            version = (await history.tip()).version
            after = max(after, (version if until is None else min(version, until)) - last)
        tip, records = await history.between(after, until)
        return (tip.version if until is None else min(tip.version, until)), records


def _claim(log: Log, name: str, filter: str) -> None:
    """Two stores over one subject would each guard it with a filter of its own."""
    claims = _claims.setdefault(log, {})
    for theirs, other in claims.items():
        if overlap(filter, theirs) or other == name:
            raise InvalidInput(
                f"store {name} ({filter}) overlaps store {other} ({theirs}) on log {log.stream}; "
                "share one EventStore, or give each its own name and subjects"
            )
    claims[filter] = name
