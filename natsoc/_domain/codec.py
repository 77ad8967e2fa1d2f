"""A store's events, to messages and back."""

from collections.abc import Iterable, Iterator
from types import UnionType
from typing import Annotated, Any, Generic, NamedTuple, Union, get_args, get_origin

from pydantic_core import from_json, to_json

from natsoc._domain.event import E, Event
from natsoc._errors import InvalidInput
from natsoc._format import headers
from natsoc._format.events import METADATA, REVISION, TYPE, stored_revision, undecodable
from natsoc._format.layout import Layout
from natsoc._format.record import Record, find_header

_HEADER_ALLOWANCE = 800


class Draft(NamedTuple):
    """An event that is ready to be stored, but for its version."""

    subject: str
    data: bytes
    headers: dict[str, str]
    event: Any
    """As a later load will read it, and shared with no caller."""
    size: int
    """About how many bytes it will take, with its headers."""


class Codec(Generic[E]):
    def __init__(
        self,
        store: str,
        layout: Layout,
        events: object,
        type_header: str | None,
        ignore: Iterable[str],
    ) -> None:
        if isinstance(ignore, str) or not isinstance(ignore, Iterable):
            raise InvalidInput(f"ignore is a list of names; write ignore=[{ignore!r}]")
        if type_header is not None:
            (type_header,) = headers.application_headers({type_header: ""})
        self.store = store
        self.layout = layout
        self._ignored = frozenset(ignore)
        if not all(isinstance(name, str) for name in self._ignored):
            raise InvalidInput('ignore takes stored names, such as ignore=["Viewed"], not classes')
        self._type_header = type_header or (None if layout.has_type else TYPE)
        self._type_needle = headers.needle(self._type_header) if self._type_header else None
        self._classes = frozenset(_members(events))
        self._by_name: dict[str, Any] = {}
        for cls in self._classes:
            for name in (cls.__event_name__, *cls.__event_aliases__):
                if self._by_name.setdefault(name, cls) is not cls or name in self._ignored:
                    raise InvalidInput(f"store {store} has two uses for the event name {name}")
            for attribute in layout.attributes.values():
                if attribute not in cls.model_fields and not hasattr(cls, attribute):
                    raise InvalidInput(
                        f"{cls.__name__} has no attribute {attribute} for the layout"
                    )

    def encode(self, id: str, event: E, metadata: str | None) -> Draft:
        cls = type(event)
        if cls not in self._classes:
            known = " | ".join(sorted(member.__name__ for member in self._classes))
            raise InvalidInput(f"{cls.__name__} is not an event of store {self.store}: {known}")
        try:
            data = cls.__pydantic_serializer__.to_json(
                event, by_alias=True, round_trip=True, warnings="error"
            )
            again = cls.__pydantic_validator__.validate_json(data)
            if again.__dict__ != event.__dict__ or event.__pydantic_extra__:
                _check_same(event, again)
        except Exception as error:
            raise InvalidInput(f"{cls.__name__} would not read back as it is: {error}") from error
        fields = {}
        if self._type_header:
            fields[self._type_header] = cls.__event_name__
        if cls.__event_revision__ > 1:
            fields[REVISION] = str(cls.__event_revision__)
        if metadata:
            fields[METADATA] = metadata
        size = len(data) + len(metadata or "") + _HEADER_ALLOWANCE
        return Draft(self.layout.subject(id, cls.__event_name__, event), data, fields, again, size)

    def decode(self, record: Record) -> E | None:
        """`None` for an event whose name is ignored."""
        named = find_header(record, self._type_needle) if self._type_needle else None
        name = named.decode(errors="replace") if named else self.layout.type_in(record.subject)
        cls = self._by_name.get(name or "")
        if cls is None:
            if name in self._ignored:
                return None
            if name is None:
                raise undecodable(record, "nothing names its type; check layout and type_header")
            cure = f"add its class to store {self.store}, or its name to aliases or ignore"
            raise undecodable(record, f"its name {name!r:.80} is unknown; {cure}")
        revision, data = stored_revision(record), record.data or b"{}"
        if revision > cls.__event_revision__:
            known = f"{cls.__name__} is at {cls.__event_revision__}"
            raise undecodable(
                record, f"it has revision {revision} and {known}; deploy the newer code"
            )
        try:
            if revision < cls.__event_revision__:
                data = to_json(cls.upcast(from_json(data), revision))
            event: E = cls.__pydantic_validator__.validate_json(data)
        except Exception as error:
            why = f"it is no {cls.__name__}; repair it, or add an upcast ({error})"
            raise undecodable(record, why) from error
        return event


def _check_same(event: Event, again: Event) -> None:
    names = [*type(event).model_fields, *(event.__pydantic_extra__ or ())]
    changed = [name for name in names if getattr(again, name, None) != getattr(event, name)]
    if changed and again != event:
        raise ValueError(f"JSON changes {', '.join(changed)}")


def _members(events: Any) -> Iterator[type[Event]]:
    if get_origin(events) in (Union, UnionType):
        for member in get_args(events):
            yield from _members(member)
    elif get_origin(events) is Annotated:
        yield from _members(get_args(events)[0])
    elif type(events).__name__ == "TypeAliasType":
        yield from _members(events.__value__)
    elif isinstance(events, type) and issubclass(events, Event):
        yield events
    else:
        raise InvalidInput(
            f"events must be an Event class or a union such as Placed | Paid, not {events!r:.80}"
        )
