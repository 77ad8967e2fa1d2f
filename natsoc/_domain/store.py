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
    """The `events` that `EventStore.read` found, and the `version` at which the read ended."""

    events: list[Recorded[E]]
    version: int


class EventStore(Generic[E]):
    """Appends and reads the events of one kind of aggregate, such as orders.

    `events` is an `Event` class or a union of them. `keyring` encrypts their fields that are marked
    `Personal`.

    With `per_tenant`, each tenant has aggregates of its own, and every call needs a tenant in its
    `context`. The default layout then has `{tenant}` before `{id}`, and any other layout must too.

    The other options are for a stream that other programs write. `layout` is the pattern of its
    subjects, and `type_header` the header that has an event's name. `guard_filter` and `headers`
    make natsoc's writes like those of the other writers. Stored events whose names are in `ignore`
    are skipped, but still count as versions.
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
        if self._layout.ambiguous:
            attribute = self._layout.ambiguous[0]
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
        """The snapshots of every repository on this store, so that a removal can drop them."""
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
        """The log that the store's events are in."""
        return self._log

    @property
    def name(self) -> str:
        """The name that the store was given."""
        return self._codec.store

    def filter(self, id: Id) -> str:
        """The subject filter that matches an aggregate's events, and guards every write to it."""
        return self._layout.filter(self._tenancy.identify(id))

    def ids(self) -> AsyncIterator[str]:
        """Yield the id of every aggregate that is not removed, once each, in no set order.

        A `per_tenant` store lists only the present tenant's aggregates.

        The call holds all the ids in memory. It normally asks the server only for subjects. It has
        to read the messages if there are over 100,000 subjects (about 250 through a leaf node), or
        to find `Removed` in a layout without `{type}`.
        """
        return self._ids(self._tenancy.tenant())

    async def _ids(self, tenant: str | None) -> AsyncIterator[str]:
        async for id in list_ids(self._codec, self._log._connected(), tenant):
            yield id if tenant is None else own_id(id)

    async def tenants(self) -> AsyncIterator[str]:
        """Yield each tenant that has an aggregate which is not removed, once, in no set order.

        The call needs no tenant in its context, and costs as much as `ids` would for all tenants
        together. It raises `InvalidInput` unless the store is `per_tenant`.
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
        """Return an aggregate's events, oldest first.

        `after` leaves out the events up to that version. `until` ends the read at a version, a time
        or a position. `last` keeps only the newest n of the events that remain. With `at_least`,
        the read includes everything up to that position.

        An aggregate that was purged has only its `Removed` event left. Reading it with `until`
        raises `AggregateRemoved`.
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
        events = []
        for number, record in records:
            event = codec.decode(record, secrets.get(record.sequence))
            if event is not None:
                events.append(Recorded(record, event, codec.store, id, number))
        return History(events=events, version=version)

    def follow(
        self,
        id: Id | None = None,
        *,
        after: Position | int | None = None,
        after_version: int | None = None,
    ) -> EventFeed[E]:
        """Return a feed that gives the stored events, and then each new one as it is written.

        With an `id`, the feed has that aggregate's events. Without one, it has those of the whole
        store, or in a `per_tenant` store those of the present tenant.

        It starts `after` a position. A feed of all aggregates also takes a stream sequence there,
        and a feed of one aggregate can start `after_version` instead. The feeds of a store share
        one consumer.
        """
        session = self._log._connected()
        layout = self._layout
        full_id = None if id is None else self._tenancy.identify(id)
        _check_start(full_id, after, after_version)
        if full_id is None:
            filter = layout.filter_of_tenant(self._tenancy.tenant())
            pages = None
        else:
            filter = layout.filter(full_id)
            pages = partial(LinkedPages, session, filter)
        start = partial(session.follow_part, layout.every, layout.filters_over, filter, pages)
        if self._unsealer is None or self._unsealer.session is not session:
            self._unsealer = Unsealer(self._codec, session)
        return EventFeed(
            start, filter, full_id, after, after_version or 0, self._codec, self._unsealer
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
        """Store all of `events` or none, if the aggregate is at version `expect`.

        `expect` is a version (0 for a new aggregate), `EXISTS` or `ANY`. If it does not hold, the
        call raises `WrongVersion`.

        A call that repeats a `key` on this aggregate stores nothing, and its result is a
        `duplicate`. It raises `KeyReused` if its `fingerprint` differs from the first call's.

        Unlike `Repository.execute`, `append` cannot check that an `evolve` accepts the events.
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
        expect = _require_expect(expect)
        # If the aggregate's keys are cached, a write that bypassed them would leave them stale.
        uses_index = key is not None or self._keyed_tips.is_current(id)
        tips = self._keyed_tips if uses_index else self._tips
        return await Append(attempt, scope, None, expect, tips, id, filter, drafts).run()

    async def remove(
        self, id: Id, *, expect: int | Expect, metadata: Mapping[str, Any] | None = None
    ) -> Appended:
        """Close the aggregate for good by appending `Removed`, if it is at version `expect`.

        Commands and loads then raise `AggregateRemoved`. The aggregate's events stay in the stream
        until `natsoc purge`. Removing it again stores nothing and returns a `duplicate`, whatever
        `expect` is.
        """
        session = self._log._connected()
        check_write("remove", session, key="a repeat is harmless")
        self._codec.new_removal()  # This raises unless the store lists `Removed`.
        id = self._tenancy.identify(id)
        filter, scope = self._layout.filter_and_scope(id)
        attempt = Attempt(session, None, session.deadline())
        expect = _require_expect(expect)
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
        """Check the arguments of a read, and fetch its records without decoding them.

        Returns the version at which the read ended, the records, and the deadline for the rest of
        the call.
        """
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
        deadline = session.deadline()
        unit = running_unit(session)
        if unit and until is None:
            await unit.load_and_guard(self._tips, id, floor)
            deadline = max(deadline, unit.deadline)  # A long read has moved the unit's deadline on.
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


def _require_expect(expect: int | Expect) -> int | Expect:
    """Unlike a command, `append` and `remove` do not take `None`."""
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
