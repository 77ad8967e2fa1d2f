"""Turning a store's events into messages, and stored messages back into events.

`encode` makes a `Draft` of an event, and refuses an event that would not read back as it is. A read
calls `unseal` once for many records, to decrypt their personal values, and then `decode` for each
record.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import iscoroutinefunction
from typing import Any, Generic, cast

from natsoc._domain.annotations import union_members
from natsoc._domain.event import E, Event, check_revision
from natsoc._domain.personal.erasures import Erasures
from natsoc._domain.personal.fields import MarkedFields
from natsoc._domain.personal.marks import Erased
from natsoc._domain.personal.sealing import NO_SECRETS, Keys, Sealing, Secrets, Unreadable
from natsoc._domain.personal.split import Split
from natsoc._domain.removal import Removed
from natsoc._domain.tenancy import Tenancy
from natsoc._domain.values.faults import Changed
from natsoc._domain.values.payload import Payload
from natsoc._domain.values.zones import with_zones
from natsoc._errors import REPAIR_EVENT, DecodeError, InvalidInput
from natsoc._format import headers, zones
from natsoc._format.events import (
    ENCRYPTED,
    REVISION,
    TYPE,
    stored_revision,
    undecodable,
)
from natsoc._format.layout import Layout
from natsoc._format.record import Record, find_header_in_any_case
from natsoc._format.removals import Removal
from natsoc._format.zones import Zones
from natsoc._log.session import Session
from natsoc._time import Deadline

_HEADER_ALLOWANCE = 800
"""Bytes allowed for the headers that a draft gets only when it is committed."""


@dataclass(slots=True)
class Draft:
    """An event that is ready to be stored, but for its version and its encrypted fields."""

    subject: str
    data: bytes
    lines: str
    """Its headers, as the lines that are sent."""
    event: Any
    """The event as a later load will read it. No caller has this object."""
    size: int
    """About how many bytes it will take, with its headers."""
    split: Split | None
    """The event's personal values, if it has any. `data` then has their replacements."""
    zones: Zones | None
    is_removal: bool = False
    """Whether it is a `Removed`, or an `Erased` after that. No state is folded from it."""


class Codec(Generic[E]):
    """Knows one store's event classes, and the name, subject and headers of each event."""

    def __init__(
        self,
        store: str,
        layout: Layout,
        events: object,
        type_header: str | None,
        ignore: Iterable[str],
        own_headers: Callable[[E], Mapping[str, str]] | None,
        keys: Callable[[Session], Keys] | None,
    ) -> None:
        if isinstance(ignore, str) or not isinstance(ignore, Iterable):
            raise InvalidInput(f"ignore is a list of names; write ignore=[{ignore!r}]")
        ignored = list(ignore)
        if not all(isinstance(name, str) for name in ignored):
            raise InvalidInput('ignore takes stored names, such as ignore=["Viewed"], not classes')
        if type_header is not None:
            (type_header,) = headers.application_headers({type_header: ""})
        if own_headers is not None and (
            not callable(own_headers) or iscoroutinefunction(own_headers)
        ):
            raise InvalidInput("headers must be a plain function from an event to a mapping")
        self.store = store
        self.layout = layout
        self.tenancy = Tenancy(store, layout)
        self._own_headers = own_headers
        self._tenant_line = layout.tenant_filter.line if layout.tenant_filter else ""
        """The header line of a `per_tenant` store. It is made once, since every event needs it."""
        self._type_header = type_header or (None if layout.has_type else TYPE)
        self._type_needle = headers.needle(self._type_header) if self._type_header else None
        self._payloads: dict[type[Event], Payload[Any]] = {}
        # By stored name or alias. An ignored name has `None`.
        self.by_name: dict[str, Payload[Any] | None] = dict.fromkeys(ignored)
        self.marked = MarkedFields(
            store, layout, self.by_name, self.name_of, has_keyring=keys is not None
        )
        self.sealing: Sealing | None = None
        if keys:
            erasures = Erasures(layout, self.erasure_in)
            self.sealing = Sealing(store, layout, keys, erasures, self.marked.keyless.marks)
        self.removed: type[Removed] | None = None
        """`Removed` or its subclass, if the store lists one."""
        for cls in union_members(events):
            self._add(cls)
        if keys and Erased not in self._payloads:
            raise InvalidInput(
                f"store {store} has a keyring, so its events must include natsoc.privacy.Erased; "
                "add `| Erased`, and let evolve return the state for it"
            )

    def _add(self, cls: Any) -> None:
        if not isinstance(cls, type) or not issubclass(cls, Event):
            raise InvalidInput(
                f"events must be an Event class or a union such as Placed | Paid, not {cls!r:.80}"
            )
        check_revision(cls)
        payload = self._payloads.setdefault(cls, Payload(cls, quotes_values=not self.sealing))
        for name in (cls.__event_name__, *cls.__event_aliases__):
            other = self.by_name.setdefault(name, payload)
            if other is not payload:
                uses = f"{_full_name(cls)}, and {_full_name(other.cls) if other else 'ignore'}"
                cure = "take it out of ignore"
                if other and Removed in (cls, other.cls):
                    cure = "list a subclass in place of natsoc's: class Closed(natsoc.Removed): ..."
                elif other:
                    cure = f'store one under another: class {cls.__name__}(Event, name="...")'
                raise InvalidInput(
                    f"store {self.store} has two uses for the event name {name}: {uses}; {cure}"
                )
        self.layout.check_name(cls.__event_name__)
        if issubclass(cls, Removed):
            self._add_removed(cls)
        if not _is_own_event(cls):
            for attribute in self.layout.attributes.values():
                if attribute not in cls.model_fields and not hasattr(cls, attribute):
                    raise InvalidInput(
                        f"{cls.__name__} has no attribute {attribute} for the layout"
                    )
        # A class with forward references that are not defined yet is checked at its first use.
        if cls.__pydantic_complete__ or cls.model_rebuild(raise_errors=False):
            self.marked.marks_of(cls)

    def _add_removed(self, cls: type[Removed]) -> None:
        if self.removed not in (None, cls) or cls.model_fields or "." in cls.__event_name__:
            raise InvalidInput(
                f"store {self.store} can list natsoc.Removed, or else one subclass of it with no "
                "fields and no dots in its name; give remove metadata= for anything more"
            )
        self.removed = cls

    @property
    def classes(self) -> dict[str, type[Event] | None]:
        """The event class for each stored name; `None` for a name that is ignored."""
        return {name: payload.cls if payload else None for name, payload in self.by_name.items()}

    async def check_found(
        self, session: Session, id: str, head: Record | None, deadline: Deadline
    ) -> None:
        """Raise if the aggregate may have events under subjects that its filter does not match.

        `head` is the newest event that the filter does match.
        """
        if head is None:
            await self.check_new(session, id, deadline)
        elif self.tenancy.is_in_doubt(session, head):
            await self.tenancy.check(session, deadline)

    async def check_new(self, session: Session, id: str, deadline: Deadline) -> None:
        """Raise if an aggregate only seems to have no events.

        That happens if the store's `per_tenant` was changed, or if another writer escapes ids
        differently.
        """
        await self.tenancy.check(session, deadline)
        filter = self.layout.raw_filter(id)
        if filter and not await session.absences.is_empty(filter, deadline):
            raise unescaped_id(filter)

    def encode(self, id: str, event: E, given: str, *, removes: bool = False) -> Draft:
        """`given` has the header lines that come from the call, such as its metadata."""
        cls = type(event)
        if cls is self.removed and not removes:
            raise InvalidInput(
                f"{cls.__name__} cannot be stored like other events; call store.remove or "
                "unit.remove"
            )
        payload = self._payloads.get(cls)
        if payload is None:
            known = " | ".join(sorted(member.__name__ for member in self._payloads))
            raise InvalidInput(f"{cls.__name__} is not an event of store {self.store}: {known}")
        data, as_read, named_zones = payload.write(event)
        shown: Any = event
        size = len(data) + _HEADER_ALLOWANCE
        personal = None
        if cls not in self.marked.unmarked:
            personal = self.marked.split(payload, id, as_read, data, bool(named_zones))
        if personal:
            data = personal.data
            shown = personal.shown
            size += personal.size
        name = payload.name
        fields = {}
        if self._own_headers:
            fields = self._check_own_headers(self._own_headers(shown), name)
        if self._type_header:
            fields[self._type_header] = name
        if personal:
            fields |= personal.headers
        elif named_zones:
            fields[zones.ZONES] = zones.header_value(named_zones)
        if personal and personal.secrets:
            fields[REVISION] = f"{payload.revision}{ENCRYPTED}"
        elif payload.revision > 1:
            fields[REVISION] = str(payload.revision)
        lines = headers.to_lines(fields) + given if fields else given
        lines += self._tenant_line
        if removes:
            lines += Removal(self.layout.filter(id), self.layout.every, self.store).line
        if lines:
            size += len(lines.encode())
        subject = self.layout.subject(id, name, None if removes or cls is Erased else shown)
        return Draft(subject, data, lines, as_read, size, personal, named_zones, removes)

    def new_removal(self) -> E:
        if self.removed is None:
            raise InvalidInput(
                f"the events of store {self.store} must include natsoc.Removed before an aggregate "
                "can be removed; add `| Removed`, and deploy that to every process first"
            )
        return cast("E", self.removed())

    def read_again(self, draft: Draft) -> Draft:
        """Copy a draft with a new event object, which no other repository's `evolve` has had."""
        cls = type(draft.event)
        data = draft.split.whole if draft.split else draft.data
        event = self._payloads[cls].read(data, cls.__event_revision__)
        if draft.zones:
            event = with_zones(event, draft.zones)
        return replace(draft, event=event)

    def _check_own_headers(self, given: Mapping[str, str], name: str) -> dict[str, str]:
        fields = headers.application_headers(given)
        for header, value in fields.items():
            if header.lower() == (self._type_header or "").lower() and value != name:
                raise InvalidInput(
                    f"headers gives {header} as {value!r:.80}, but that is the type_header, and "
                    f"the event's name is {name}; leave it out"
                )
        return fields

    def name_of(self, record: Record) -> str | None:
        """The event's stored name, from its type header or else its subject."""
        if self._type_needle:
            named = find_header_in_any_case(record, self._type_needle)
            if named:
                return named.decode(errors="replace")
        return self.layout.type_in(record.subject, self.by_name)

    async def unseal(
        self,
        session: Session,
        records: Sequence[Record],
        deadline: Deadline,
        *,
        to_head: bool = False,
    ) -> Mapping[int, Secrets]:
        """Decrypt the records' personal values for `decode`, by sequence. See `Sealing.unseal`."""
        if not self.sealing:
            return NO_SECRETS
        return await self.sealing.unseal(session, records, deadline, to_head=to_head)

    def erasure_in(self, record: Record) -> Erased | None:
        """The `Erased` event in a record, or `None` if the record has another event.

        A damaged `Erased` also gives `None`. It raises later, when it is read as an event.
        """
        try:
            event = self.decode(record) if self.name_of(record) == Erased.__event_name__ else None
        except DecodeError:
            return None
        return event if isinstance(event, Erased) else None

    def decode(self, record: Record, secrets: Secrets | None = None) -> E | None:
        """The event in a record, or `None` if its name is ignored. Raises `DecodeError`."""
        name = self.name_of(record)
        if name is None:
            raise undecodable(record, "nothing names its type; check layout and type_header")
        payload = self.by_name.get(name)
        if payload is None:
            if name in self.by_name:
                return None
            raise undecodable(record, f"its name {name!r:.80} is unknown; {self.cure_for(name)}")
        revision = stored_revision(record, secrets is not None)
        if revision > payload.revision:
            known = f"{payload.cls.__name__} is at {payload.revision}"
            raise undecodable(
                record, f"it has revision {revision} and {known}; deploy the newer code"
            )
        if isinstance(secrets, Unreadable):
            raise undecodable(record, str(secrets))
        data = record.data or b"{}"
        try:
            if secrets:
                return cast("E", self.marked.read(payload, record, revision, secrets))
            event: E = payload.read(data, revision)
            if payload.may_have_times:
                named_zones = zones.stored_zones(record)
                if named_zones:
                    event = with_zones(event, named_zones)
        except Changed as error:
            raise undecodable(record, str(error)) from error
        except Exception as error:
            fault, cause = payload.explain(error)
            why = f"it is no {payload.cls.__name__} ({fault}); add an upcast, or {REPAIR_EVENT}"
            raise undecodable(record, why) from cause
        return event

    def cure_for(self, unknown_name: str) -> str:
        cure = f"add its class to store {self.store}, or its name to aliases or ignore"
        if "." in unknown_name and not self._type_header:
            return f"{cure}; or if its last tokens mean nothing, end the layout in .>"
        return cure


def unescaped_id(subject: str) -> DecodeError:
    return DecodeError(
        f"another writer has events at {subject!r:.300}, with an id that natsoc escapes otherwise, "
        "so no call can reach them; export the stream, escape those ids as docs/format.md says, "
        "and import it",
        subject=subject,
        sequence=0,
    )


def _is_own_event(cls: type[Event]) -> bool:
    """natsoc's own events have none of a layout's attributes."""
    return cls is Erased or issubclass(cls, Removed)


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
