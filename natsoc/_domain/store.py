"""Typed events, appended and read by aggregate."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic
from uuid import UUID
from weakref import WeakKeyDictionary

from natsoc._checks import check_count, check_time
from natsoc._domain.append import Append, Appended
from natsoc._domain.codec import Codec
from natsoc._domain.event import E, as_list
from natsoc._domain.expect import Expect
from natsoc._domain.history.events import HistoryReader, Numbered
from natsoc._domain.recorded import Recorded
from natsoc._domain.turns import Turns
from natsoc._errors import InvalidInput
from natsoc._format.events import encode_metadata
from natsoc._format.ids import Id, id_text
from natsoc._format.keys import make_key
from natsoc._format.layout import Layout
from natsoc._format.subjects import MARKERS, check_name, overlap
from natsoc._format.tokens import Position
from natsoc._log.log import Log
from natsoc._log.session import count_until

if TYPE_CHECKING:
    from typing_extensions import TypeForm


_logger = logging.getLogger("natsoc")
_claims: WeakKeyDictionary[Log, dict[str, str]] = WeakKeyDictionary()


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
        session, layout = self._log._connected(), self._layout
        session.stream.check_guard_filter(layout.every)
        seen: set[str] = set()
        async for subject in session.subjects(layout.every):
            if subject.startswith(MARKERS) or (id := layout.id_in(subject)) in seen:
                continue
            if layout.can_reach(subject):
                seen.add(id)
                yield id
            else:
                _logger.warning("no id leads to %r, whose id is not escaped as ours", subject)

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
        session, id, text = self._log._connected(), id_text(id), encode_metadata(metadata)
        if events is None:
            raise InvalidInput("expected a list of events, not None")
        drafts = [self._codec.encode(id, event, text) for event in as_list(events)]
        filter, deadline = self._layout.filter(id), session.deadline()
        append = Append(session, self.name, id, filter, drafts, make_key(key, filter), deadline)
        if not isinstance(expect, Expect):
            return await append.run(check_count("expect (a version, EXISTS or ANY)", expect))
        if key is not None and not session.stream.duplicate_window:
            # The write is guarded, but a repeat reads a new guard, and so would be stored too.
            raise session.stream.no_duplicate_window(f"an append with {expect!r}, not a version")
        await self._turns.take(filter, deadline)
        try:
            return await append.run(expect)
        finally:
            self._turns.give_up(filter)


def codec_of(store: EventStore[E]) -> Codec[E]:
    if not isinstance(store, EventStore):
        hint = "; pass its .store" if hasattr(store, "store") else ""
        raise InvalidInput(f"expected an EventStore, not {type(store).__name__}{hint}")
    return store._codec


def commands_of(store: EventStore[E]) -> Turns:
    return store._commands


async def read_records(
    store: EventStore[E],
    id: str,
    after: int,
    until: int | datetime | None,
    last: int | None,
    at_least: Position | None,
) -> tuple[int, list[Numbered]]:
    """The version as of `until`, and the chosen records up to there."""
    session = store.log._connected()
    check_count("after", after)
    last = None if last is None else check_count("last", last)
    if until is not None:
        check_time("until", until) if isinstance(until, datetime) else check_count("until", until)
    with session.telemetry.span("load", store.name, id):
        filter, floor = store.filter(id), session.stream.check_position(at_least)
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
