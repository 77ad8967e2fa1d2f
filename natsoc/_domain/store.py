"""Typed events, appended and read by aggregate."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Generic
from uuid import UUID
from weakref import WeakSet

from natsoc._checks import check_count, check_time
from natsoc._domain.append import Append, Appended, Remove, append_chosen
from natsoc._domain.attempt import Attempt
from natsoc._domain.codec import Codec
from natsoc._domain.context import event_headers
from natsoc._domain.event import E, Recorded, as_list
from natsoc._domain.expect import Expect
from natsoc._domain.feed import EventFeed, Unsealer
from natsoc._domain.history.events import open_history
from natsoc._domain.history.pages import LinkedPages
from natsoc._domain.history.snapshots import SnapshotStore
from natsoc._domain.history.tip import Numbered
from natsoc._domain.history.tips import KeyedTips, Tips
from natsoc._domain.listing import list_ids
from natsoc._domain.personal.holder import ErasableStore, KeyHolder
from natsoc._domain.removal import purged
from natsoc._errors import InvalidInput, OutcomeUnknown
from natsoc._format.ids import Id
from natsoc._format.keys import make_key
from natsoc._format.layout import DEFAULT, DEFAULT_PER_TENANT, Layout
from natsoc._format.subjects import check_name
from natsoc._format.tenants import own_id, quoted, tenant_of
from natsoc._format.tokens import Position
from natsoc._log.log import Log
from natsoc._reruns import check_write, running_unit
from natsoc._time import Deadline

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from natsoc._domain.personal.keys.keyring import Keyring


@dataclass(frozen=True, slots=True, kw_only=True)
class History(Generic[E]):
    """`events`, and the aggregate's `version` where the read ended."""

    events: list[Recorded[E]]
    version: int


class EventStore(Generic[E]):
    """The aggregates of one kind on a log. `events` is an `Event` class or a union of them.

    With `per_tenant`, each tenant has aggregates of its own, and every call needs a tenant in its
    `context`. The default layout then has `{tenant}` before `{id}`, and any other must too.

    `layout` and `type_header` adopt an existing stream. `guard_filter` and `headers` make writes
    like those of its other writers. Stored events whose names are in `ignore` are passed over, but
    still count as versions. `keyring` encrypts the fields that are marked `Personal`.
    """

    def __init__(
        self,
        log: Log,
        name: str,
        events: TypeForm[E],
        *,
        per_tenant: bool = False,
        layout: str = "{store}.{id}.{type}",
        type_header: str | None = None,
        ignore: Iterable[str] = (),
        guard_filter: str | None = None,
        headers: Callable[[E], Mapping[str, str]] | None = None,
        keyring: Keyring | None = None,
    ) -> None:
        if not isinstance(log, Log):
            raise InvalidInput(f"an EventStore is built on a Log, not on {type(log).__name__}")
        if keyring is not None and not (isinstance(keyring, KeyHolder) and keyring._log is log):
            raise InvalidInput("keyring must be a natsoc.privacy.Keyring on the store's own Log")
        if not isinstance(per_tenant, bool):
            raise InvalidInput(f"per_tenant takes True or False, not {per_tenant!r:.60}")
        self._log = log
        self._keyring = keyring
        name = check_name("store", name)
        if per_tenant and layout == DEFAULT:
            layout = DEFAULT_PER_TENANT
        self._layout = Layout(layout, name, log.stream, guard_filter, per_tenant)
        for attribute in self._layout.ambiguous:
            cure = "give per_tenant=True" if attribute == "tenant" else "make it a part of the id"
            raise InvalidInput(
                f"layout {layout!r} has {{{attribute}}} before {{id}}, but equal ids would share "
                f"one history whatever that is; {cure}, or if they should, give "
                f"guard_filter={self._layout.template_of_filter!r}"
            )
        keys = keyring._keys if keyring else None
        self._codec: Codec[E] = Codec(
            name, self._layout, events, type_header, ignore, headers, keys
        )
        self._tenancy = self._codec.tenancy
        self._snapshots: WeakSet[SnapshotStore[Any]] = WeakSet()
        """Of its repositories."""
        self._tips = Tips(self._codec, self._snapshots)
        self._keyed_tips = KeyedTips(self._codec)
        self._unsealer: Unsealer | None = None
        log._claim(name, self._layout.every)
        if keyring and self._codec.sealing:
            keyring._stores[name] = ErasableStore(
                self,
                self._codec.marked,
                self._codec.sealing,
                self._tenancy,
                partial(append_chosen, self._tips),
            )

    @property
    def log(self) -> Log:
        return self._log

    @property
    def name(self) -> str:
        return self._codec.store

    def filter(self, id: Id) -> str:
        """The filter that guards every write to an aggregate."""
        return self._layout.filter(self._tenancy.identify(id))

    def ids(self) -> AsyncIterator[str]:
        """The id of every aggregate that is not removed, once each, in no set order.

        In a `per_tenant` store, those are the present tenant's.

        It holds them all in memory. Past 100,000 subjects, or about 250 through a leaf node, it has
        to read the messages. So it does to find `Removed` in a layout without `{type}`.
        """
        return self._ids(self._tenancy.tenant())

    async def _ids(self, tenant: str | None) -> AsyncIterator[str]:
        async for id in list_ids(self._codec, self._log._connected(), tenant):
            yield id if tenant is None else own_id(id)

    async def tenants(self) -> AsyncIterator[str]:
        """Every tenant that has an aggregate which is not removed, once each, in no set order.

        It needs no tenant, and costs as much as `ids` would for them all.
        """
        if not self._tenancy.per_tenant:
            raise InvalidInput(f"store {self.name} is not per_tenant, so it has no tenants")
        seen = set()
        async for id in list_ids(self._codec, self._log._connected(), None):
            tenant = tenant_of(id)
            if tenant and tenant not in seen:
                seen.add(tenant)
                yield tenant

    async def read(
        self,
        id: Id,
        *,
        after: int = 0,
        until: int | datetime | Position | None = None,
        last: int | None = None,
        at_least: Position | None = None,
    ) -> History[E]:
        """The events above version `after`, or the `last` n, up to a version, time or position.

        Of an aggregate that was purged it gives `Removed`, and with `until` raises instead.
        """
        return await self._read(self._tenancy.identify(id), after, until, last, at_least)

    async def _read(
        self,
        id: str,
        after: int = 0,
        until: int | datetime | Position | None = None,
        last: int | None = None,
        at_least: Position | None = None,
    ) -> History[E]:
        codec = self._codec
        version, records, deadline = await self._select(id, after, until, last, at_least)
        secrets = await codec.unseal(
            self._log._connected(),
            [record for _, record in records],
            deadline,
            to_head=until is None,
        )
        events = [
            Recorded(record, event, codec.store, id, number)
            for number, record in records
            if (event := codec.decode(record, secrets.get(record.sequence))) is not None
        ]
        return History(events=events, version=version)

    def follow(
        self,
        id: Id | None = None,
        *,
        after: Position | int | None = None,
        after_version: int | None = None,
    ) -> EventFeed[E]:
        """One aggregate's events, or all (of the present tenant): history, then new ones, for ever.

        It starts `after` a position, or for all aggregates also a stream sequence; or for one,
        `after_version`. The feeds of a store share one consumer.
        """
        session = self._log._connected()
        layout = self._layout
        text = None if id is None else self._tenancy.identify(id)
        _check_start(text, after, after_version)
        if text is None:
            filter = layout.filter_of_tenant(self._tenancy.tenant())
            pages = None
        else:
            filter = layout.filter(text)
            pages = partial(LinkedPages, session, filter)
        start = partial(session.follow_part, layout.every, layout.filters_over, filter, pages)
        if self._unsealer is None or self._unsealer.session is not session:
            self._unsealer = Unsealer(self._codec, session)
        return EventFeed(
            start, filter, text, after, after_version or 0, self._codec, self._unsealer
        )

    async def append(
        self,
        id: Id,
        events: Iterable[E],
        *,
        expect: int | Expect,
        key: str | UUID | None = None,
        fingerprint: str | bytes | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Appended:
        """Store all of `events` or none, if the aggregate is at version `expect` (0: it is new).

        A repeat of `key` on this aggregate stores nothing, and raises `KeyReused` if its
        `fingerprint` differs from the first call's. Unlike `Repository.execute`, it cannot check
        that an `evolve` accepts the events.
        """
        session = self._log._connected()
        check_write("append", session, key)
        id = self._tenancy.identify(id)
        headers = event_headers(metadata)
        if events is None:
            raise InvalidInput("expected a list of events, not None")
        drafts = [self._codec.encode(id, event, headers) for event in as_list(events)]
        filter, scope = self._layout.filter_and_scope(id)
        attempt = Attempt(session, make_key(key, scope, fingerprint), session.deadline())
        expect = _check_expect(expect)
        # A write past the index of keys would leave that out of date.
        uses_index = key is not None or self._keyed_tips.is_current(id)
        tips = self._keyed_tips if uses_index else self._tips
        return await Append(attempt, scope, None, expect, tips, id, filter, drafts).run()

    async def remove(
        self, id: Id, *, expect: int | Expect, metadata: Mapping[str, Any] | None = None
    ) -> Appended:
        """Close the aggregate for good by appending `Removed`, if it is at version `expect`.

        Commands and loads then raise `AggregateRemoved`. Its events stay until `natsoc purge`.
        A repeat stores nothing and is a `duplicate`, whatever its `expect`.
        """
        session = self._log._connected()
        check_write("remove", session, key="a repeat is harmless")
        self._codec.new_removal()
        id = self._tenancy.identify(id)
        filter, scope = self._layout.filter_and_scope(id)
        attempt = Attempt(session, None, session.deadline())
        expect = _check_expect(expect)
        headers = event_headers(metadata)
        command = Remove(attempt, scope, None, expect, self._tips, id, filter, [], headers)
        try:
            return await command.run()
        except OutcomeUnknown as error:
            name = f"{self.name} {quoted(id)}"
            text = f"{name} may or may not be removed; repeat it, which needs no key"
            raise OutcomeUnknown(text, key=error.key) from error

    async def _select(
        self,
        id: str,
        after: int,
        until: int | datetime | Position | None,
        last: int | None,
        at_least: Position | None,
    ) -> tuple[int, list[Numbered], Deadline]:
        session = self._log._connected()
        check_count("after", after)
        last = None if last is None else check_count("last", last)
        floor = session.stream.check_position(at_least)
        if isinstance(until, datetime):
            check_time("until", until)
        elif isinstance(until, Position):
            floor = max(floor, session.stream.check_position(until, "until"))
        elif until is not None:
            check_count("until (a version, a datetime or a Position)", until)
        if until is None and (unit := running_unit(session)):
            await unit.load_and_guard(self._tips, id, floor)
        deadline = session.deadline()
        if session.admission.must_wait:
            await session.admission.wait(deadline)
        with session.telemetry.span("load", self.name, id), session.admission:
            history = await open_history(session, self._layout.filter(id), deadline, floor)
            await self._codec.check_found(session, id, history.head, deadline)
            version, records = await history.select(after, until, last)
            if history.is_purged and until is not None:
                raise purged(self.name, id)
            session.telemetry.received(record for _, record in records)
            return version, records, history.deadline


def _check_expect(expect: int | Expect) -> int | Expect:
    if isinstance(expect, Expect):
        return expect
    return check_count("expect (a version, EXISTS or ANY)", expect)


def _check_start(id: str | None, after: Position | int | None, after_version: int | None) -> None:
    if after_version is not None:
        check_count("after_version", after_version)
        if id is None or after is not None:
            raise InvalidInput("after_version needs an aggregate's id, and cannot go with after")
    elif id is not None and type(after) is int and after > 0:
        raise InvalidInput(
            f"after={after} could be a version or a stream sequence; write after_version={after}, "
            "or give a Position"
        )


def check_store(store: EventStore[E]) -> EventStore[E]:
    if not isinstance(store, EventStore):
        hint = "; pass its .store" if hasattr(store, "store") else ""
        raise InvalidInput(f"expected an EventStore, not {type(store).__name__}{hint}")
    return store
