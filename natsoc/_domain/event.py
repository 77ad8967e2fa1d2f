"""Events: as an application declares them, and as it gets them back."""

from collections.abc import Iterable, Mapping, Sequence, Set
from datetime import datetime
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, model_validator

from natsoc._checks import check_count
from natsoc._domain.keywords import check_keywords, own_inits, read_leniently
from natsoc._errors import InvalidInput
from natsoc._format.commits import event_id
from natsoc._format.correlation import stored_causation, stored_correlation
from natsoc._format.events import stored_metadata
from natsoc._format.headers import plain
from natsoc._format.record import Record
from natsoc._format.subjects import is_token
from natsoc._format.tenants import SEPARATOR, full_id, quoted
from natsoc._format.tokens import Position


class Event(BaseModel):
    """The base class of events. An event is stored as its plain JSON, under its class's name.

    A subclass takes these class arguments:

    - `name` stores the event under another name than the class's.
    - `aliases` are the names that it was stored under before.
    - `revision` is 1 at first. Raise it whenever `upcast` is needed to read older data.
    - `dropped` lists the stored fields that the class no longer reads.

    The constructor refuses an unknown keyword. A write refuses an event that JSON would change: one
    with a `SecretStr`, an excluded field, an infinite float, a tuple in an `Any` field, or a
    validator that changes its value each time. A time keeps its `ZoneInfo`. A `Decimal` keeps every
    digit, even if another writer stored it as a JSON number.
    """

    model_config = ConfigDict(frozen=True)

    __event_name__: ClassVar[str] = "Event"
    __event_revision__: ClassVar[int] = 1
    __event_aliases__: ClassVar[tuple[str, ...]] = ()
    __event_dropped__: ClassVar[tuple[str, ...]] = ()
    __event_states_revision__: ClassVar[bool] = False
    __event_keywords__: ClassVar[set[str]] = set()

    # A type checker that saw this `__init__` would accept any arguments for an event.
    if not TYPE_CHECKING:

        def __init__(self, /, **keywords: Any) -> None:
            __tracebackhide__ = True
            cls = type(self)
            if not cls.__event_keywords__.issuperset(keywords):
                check_keywords(cls, cls.__event_keywords__, keywords, partial(_unchecked, cls))
            if cls.__pydantic_custom_init__:
                super().__init__(**keywords)
            else:  # As `BaseModel` does, without the cost of another call.
                cls.__pydantic_validator__.validate_python(keywords, self_instance=self)

        # With this mark, pydantic does not call `__init__` when it reads stored data.
        __init__.__pydantic_base_init__ = True

    def __init_subclass__(
        cls,
        *,
        name: str | None = None,
        revision: int | None = None,
        aliases: Sequence[str] = (),
        dropped: Sequence[str] = (),
        **options: Any,
    ) -> None:
        super().__init_subclass__(**options)
        cls.__event_keywords__ = set()
        if own_inits(cls):
            _adapt_to_own_init(cls)
        if "[" in cls.__name__:  # pydantic's subclass for Changed[int] is the same event.
            return
        cls.__event_name__ = cls.__name__ if name is None else name
        cls.__event_revision__ = (
            1 if revision is None else check_count("revision", revision, least=1)
        )
        cls.__event_states_revision__ = revision is not None
        cls.__event_aliases__ = _names("aliases", aliases)
        cls.__event_dropped__ += _names("dropped", dropped)
        for text in (cls.__event_name__, *cls.__event_aliases__):
            if not isinstance(text, str) or not all(map(is_token, text.split("."))):
                raise InvalidInput(
                    f"event name {text!r} is malformed; use no wildcards or white space, and dots "
                    "only between words"
                )
        cls.__event_name__ = plain(cls.__event_name__)

    @classmethod
    def upcast(cls, data: dict[str, Any], revision: int) -> dict[str, Any]:
        """Override this to turn `data` that was stored at an older `revision` into today's form.

        It is called once for an event, however many revisions lie between. An event from another
        writer counts as revision 1, so its data may already be in today's form.
        """
        return data


def _unchecked(cls: type[Event], /, *arguments: Any, **keywords: Any) -> Event:
    """Build an event without checking its keywords."""
    event = object.__new__(cls)
    super(Event, event).__init__(*arguments, **keywords)
    return event


def _adapt_to_own_init(cls: Any) -> None:
    """Make the check of keywords work for a class that has an `__init__` of its own.

    pydantic reads such a class by calling that `__init__` with every stored member. A read must not
    refuse the unknown ones.
    """
    validator: Any = classmethod(read_leniently)
    cls._read_leniently = model_validator(mode="wrap")(validator)
    if cls.__init__ is not Event.__init__:
        return

    # The class inherits its `__init__` from a base that comes after `Event`. `Event.__init__` would
    # hide that method from pydantic, so the class gets one that calls it.
    @wraps(own_inits(cls)[0])
    def init(self: Event, /, *arguments: Any, **keywords: Any) -> None:
        kind = type(self)
        build = partial(_unchecked, kind, *arguments)
        check_keywords(kind, kind.__event_keywords__, keywords, build)
        super(Event, self).__init__(*arguments, **keywords)

    cls.__init__ = init


def _names(argument: str, names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InvalidInput(f"{argument} is a tuple of names; write {argument}=({names!r},)")
    names = tuple(names)
    if not all(isinstance(name, str) for name in names):
        raise InvalidInput(f"{argument} takes names as text, not {names!r:.80}")
    return names


def check_revision(cls: type[Event]) -> None:
    """Refuse an `upcast` that would never be called, because its class states no revision."""
    has_upcast = next(base for base in cls.__mro__ if "upcast" in vars(base)) is not Event
    if has_upcast and not cls.__event_states_revision__:
        raise InvalidInput(
            f"{cls.__name__} has an upcast but states no revision, so its old events would be read "
            f"as they are; write class {cls.__name__}(..., revision=N), with 1 if none needs it"
        )


E = TypeVar("E", bound=Event)
E_co = TypeVar("E_co", bound=Event, covariant=True)


def as_list(events: Iterable[E] | E | None) -> list[E]:
    """The events that `decide` returned, or that `append` was given, as a new list."""
    if type(events) is list:
        return events.copy()
    if events is None:
        return []
    if isinstance(events, Event):  # A model is iterable too, so this test comes first.
        return [events]
    if not isinstance(events, Iterable) or isinstance(
        events, str | bytes | Mapping | Set | BaseModel
    ):
        found = type(events).__name__
        if hasattr(events, "__name__"):
            found = f"{events.__name__} itself; call it"
        raise InvalidInput(f"expected a list of events, not {found}")
    return list(events)


class Recorded(Generic[E_co]):
    """A stored event, `data`, with where and when it was stored.

    `store`, `tenant` and `aggregate_id` name its aggregate; `tenant` is `None` in a shared store.
    `version` is the aggregate's version after this event. In a projection or a feed, it is `None`
    if the event's writer stored no version.
    """

    __slots__ = ("_data", "_record", "aggregate_id", "store", "tenant", "version")

    def __init__(
        self, _record: Record, _data: E_co, store: str, aggregate_id: str, version: int | None, /
    ) -> None:
        self._record = _record
        self._data = _data
        self.store = store
        self.aggregate_id = aggregate_id
        self.tenant: str | None = None
        if SEPARATOR in aggregate_id:
            self.tenant, self.aggregate_id = aggregate_id.split(SEPARATOR)
        self.version = version

    @property
    def data(self) -> E_co:
        """The event itself."""
        return self._data

    @property
    def event_id(self) -> str:
        """A unique id, which stays the same when the event is copied to another stream."""
        return event_id(self._record)

    @property
    def correlation_id(self) -> str | None:
        """The id of the request that the event belongs to, if its `context` gave one."""
        return stored_correlation(self._record)

    @property
    def causation_id(self) -> str | None:
        """The `event_id` of the event that caused this one, or `None`."""
        return stored_causation(self._record)

    @property
    def position(self) -> Position:
        """The event's place in the log."""
        return self._record.position

    @property
    def time(self) -> datetime:
        """When the event was first stored, by the server's clock, in UTC."""
        return self._record.time

    @property
    def subject(self) -> str:
        """The NATS subject that the event is stored under."""
        return self._record.subject

    @property
    def headers(self) -> dict[str, str]:
        """The message's headers, without those that are reserved for the server or natsoc."""
        return self._record.headers

    @property
    def metadata(self) -> dict[str, Any]:
        """The `metadata` of the call that wrote the event, merged with that of its `context`."""
        return stored_metadata(self._record)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Recorded):
            return NotImplemented
        return self._record == other._record and self._data == other._data

    def __hash__(self) -> int:
        return hash(self._record)

    def __repr__(self) -> str:
        id = quoted(full_id(self.tenant, self.aggregate_id))
        return f"<Recorded {self.store} {id} version {self.version}: {self._data!r}>"
