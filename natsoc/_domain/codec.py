"""A store's events, to messages and back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import iscoroutinefunction
from typing import Any, Generic

from natsoc._domain.annotations import union_members
from natsoc._domain.event import E, Event
from natsoc._domain.personal.marks import Erased, Mark, find_marks
from natsoc._domain.personal.sealing import NO_SECRETS, Keys, Sealing, Secrets, Unreadable
from natsoc._domain.personal.split import Split, join, split
from natsoc._domain.values.payload import Payload
from natsoc._errors import DecodeError, InvalidInput
from natsoc._exposure import note_exposure
from natsoc._format import headers
from natsoc._format.events import ENCRYPTED, REVISION, TYPE, stored_revision, undecodable
from natsoc._format.layout import Layout
from natsoc._format.record import Record, find_header_in_any_case
from natsoc._log.session import Session
from natsoc._telemetry import Warnings
from natsoc._time import Deadline

_HEADER_ALLOWANCE = 800


@dataclass(slots=True)
class Draft:
    """An event that is ready to be stored, but for its version and its encrypted fields."""

    subject: str
    data: bytes
    lines: str
    """Its headers."""
    event: Any
    """As a later load will read it, and shared with no caller."""
    size: int
    """About how many bytes it will take, with its headers."""
    split: Split | None
    """If it has marked fields. `data` then has their replacements."""


class Codec(Generic[E]):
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
        self._own_headers = own_headers
        self._type_header = type_header or (None if layout.has_type else TYPE)
        self._type_needle = headers.needle(self._type_header) if self._type_header else None
        self._warnings = Warnings()
        self._payloads: dict[type[Event], Payload[Any]] = {}
        self.by_name: dict[str, Payload[Any] | None] = dict.fromkeys(ignored)
        self._marks: dict[type, Sequence[Mark]] = {}
        self.sealing = Sealing(store, layout, keys, self.erasure_in) if keys else None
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
        payload = self._payloads.setdefault(
            cls, Payload(cls, self._warnings, quotes_values=not self.sealing)
        )
        for name in (cls.__event_name__, *cls.__event_aliases__):
            if (other := self.by_name.setdefault(name, payload)) is not payload:
                uses = f"{_full_name(cls)}, and {_full_name(other.cls) if other else 'ignore'}"
                cure = "take it out of ignore"
                if other:
                    cure = f'store one under another: class {cls.__name__}(Event, name="...")'
                raise InvalidInput(
                    f"store {self.store} has two uses for the event name {name}: {uses}; {cure}"
                )
        self.layout.check_name(cls.__event_name__)
        for attribute in self.layout.attributes.values() if cls is not Erased else ():
            if attribute not in cls.model_fields and not hasattr(cls, attribute):
                raise InvalidInput(f"{cls.__name__} has no attribute {attribute} for the layout")
        if cls.__pydantic_complete__ or cls.model_rebuild(raise_errors=False):
            self._marks_of(cls)  # Else its first use does, once its forward references are defined.

    def _marks_of(self, cls: type[Event]) -> Sequence[Mark]:
        if (marks := self._marks.get(cls)) is None:
            for mark in (marks := find_marks(cls)):
                field = f"{cls.__name__}.{mark.field} is Personal"
                if not self.sealing:
                    raise InvalidInput(f"{field}, so store {self.store} needs keyring=Keyring(...)")
                if mark.field in self.layout.attributes.values():
                    raise InvalidInput(
                        f"{field}, and a subject is readable; take it out of the layout"
                    )
            self._marks[cls] = marks
        return marks

    def marked_filters(self) -> list[str]:
        """Where the events with marked fields are."""
        marked = [cls for cls in self._payloads if self._marks_of(cls)]
        return [self.layout.filter_of_type(cls.__event_name__) for cls in marked]

    def encode(self, id: str, event: E, given: str) -> Draft:
        """`given` has the lines of the headers that come from the call, and not from the event."""
        cls = type(event)
        if (payload := self._payloads.get(cls)) is None:
            known = " | ".join(sorted(member.__name__ for member in self._payloads))
            raise InvalidInput(f"{cls.__name__} is not an event of store {self.store}: {known}")
        data, again = payload.write(event)
        shown: Any = event
        size = len(data) + _HEADER_ALLOWANCE
        personal = None
        if marks := self._marks[cls] if cls in self._marks else self._marks_of(cls):
            note_exposure()
            data, shown, personal = split(payload, marks, id, again, data)
            size += personal.size
        name = payload.name
        fields = (
            self._check_own_headers(self._own_headers(shown), name) if self._own_headers else {}
        )
        if self._type_header:
            fields[self._type_header] = name
        if personal and personal.secrets:
            fields[REVISION] = f"{payload.revision}{ENCRYPTED}"
        elif payload.revision > 1:
            fields[REVISION] = str(payload.revision)
        lines = headers.to_lines(fields) + given if fields else given
        if lines:
            size += len(lines.encode())
        subject = self.layout.subject(id, name, None if cls is Erased else shown)
        return Draft(subject, data, lines, again, size, personal)

    def read_again(self, draft: Draft) -> Draft:
        """With an event of its own, which no other repository's `evolve` has had."""
        cls, data = type(draft.event), draft.split.whole if draft.split else draft.data
        return replace(draft, event=self._payloads[cls].read(data, cls.__event_revision__))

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
        """The name that it was stored under, if anything gives one."""
        if self._type_needle and (named := find_header_in_any_case(record, self._type_needle)):
            return named.decode(errors="replace")
        name, left_over = self.layout.type_in(record.subject, self.by_name)
        if left_over:
            self._warnings.once(
                f"store {self.store} reads {record.subject!r} as {name}, and passes over "
                f"{left_over!r}; if that is another event, declare or ignore its whole name, and "
                "else add a token to the layout",
                about=name,
            )
        return name

    async def unseal(
        self,
        session: Session,
        records: Sequence[Record],
        deadline: Deadline,
        *,
        to_head: bool = False,
    ) -> Mapping[int, Secrets]:
        """By sequence, what `decode` needs of the keyring. See `Sealing.unseal`."""
        if not self.sealing:
            return NO_SECRETS
        return await self.sealing.unseal(session, records, deadline, to_head=to_head)

    def erasure_in(self, record: Record) -> Erased | None:
        """`None` also for a damaged one, which fails where it is read as an event."""
        try:
            event = self.decode(record) if self.name_of(record) == Erased.__event_name__ else None
        except DecodeError:
            return None
        return event if isinstance(event, Erased) else None

    def decode(self, record: Record, secrets: Secrets | None = None) -> E | None:
        """`None` for an event whose name is ignored."""
        if (name := self.name_of(record)) is None:
            raise undecodable(record, "nothing names its type; check layout and type_header")
        if (payload := self.by_name.get(name)) is None:
            if name in self.by_name:
                return None
            cure = f"add its class to store {self.store}, or its name to aliases or ignore"
            raise undecodable(record, f"its name {name!r:.80} is unknown; {cure}")
        revision = stored_revision(record, secrets is not None)
        if revision > payload.revision:
            known = f"{payload.cls.__name__} is at {payload.revision}"
            raise undecodable(
                record, f"it has revision {revision} and {known}; deploy the newer code"
            )
        if isinstance(secrets, Unreadable):
            raise undecodable(record, str(secrets))
        data, sealed = record.data or b"{}", 0
        try:
            if secrets:
                data, sealed = join(data, secrets)
            event: E = payload.read(data, revision)
        except Exception as error:
            fault, cause = payload.explain(error)
            why = f"it is no {payload.cls.__name__}; repair it, or add an upcast ({fault})"
            raise undecodable(record, why) from cause
        if self.sealing and sealed < len(self._marks_of(payload.cls)):
            self._warn_if_in_the_clear(record)
        return event

    def in_the_clear(self, record: Record) -> list[str]:
        """Of an event that `decode` has read: the marked fields that its payload has values for."""
        payload = self.by_name.get(self.name_of(record) or "")
        if payload is None or not (marks := self._marks_of(payload.cls)):
            return []
        try:
            event = payload.read(
                record.data or b"{}", stored_revision(record, may_be_encrypted=True)
            )
        except Exception:  # An upcast may fail on a replacement. The erased event will say so.
            return []
        return [
            f"{payload.cls.__name__}.{mark.field}"
            for mark in marks
            if mark.field in event.model_fields_set
            and getattr(event, mark.field) != mark.replacement
        ]

    def _warn_if_in_the_clear(self, record: Record) -> None:
        for field in self.in_the_clear(record):
            self._warnings.once(
                f"store {self.store} has events from before {field} was marked Personal, such as "
                f"sequence {record.sequence}, which erase cannot reach; `natsoc check --deep "
                "--with` lists them",
                about=field,
            )


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
