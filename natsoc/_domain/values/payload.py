"""One event class, to JSON and back.

Every write reads its JSON back, and refuses the event if that gives another value. The class's
schema says in advance which fields can differ in ways that `==` misses, and only those are compared
closely.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Generic

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from natsoc._domain import schema
from natsoc._domain.event import E
from natsoc._domain.values import digits
from natsoc._domain.values.defaults import FactoryDefault, factory_defaults
from natsoc._domain.values.faults import Changed, describe_fault
from natsoc._domain.values.losses import Loss, find_losses
from natsoc._domain.values.zones import name_zones, with_zones
from natsoc._errors import InvalidInput
from natsoc._format.zones import Zones


@dataclass(slots=True, kw_only=True)
class _ClassFacts:
    """What each event needs of its class. A model's own attributes are slow to look up."""

    dump: Callable[..., bytes]
    load: Callable[[bytes], Any]
    has_decimals: bool
    has_floats: bool
    doubtful_fields: tuple[str, ...]
    doubtful_defaults: list[FactoryDefault]


class Payload(Generic[E]):
    """Writes and reads the JSON of one event class.

    It looks at the class's schema only on first use, when any forward references are defined.
    """

    def __init__(self, cls: type[E], *, quotes_values: bool = True) -> None:
        self.cls = cls
        self.name = cls.__event_name__
        self.revision = cls.__event_revision__
        self.may_have_times = True
        self.runs_own_code = True
        """Whether the class has code of its own, such as a validator or a serializer."""
        self._known: _ClassFacts | None = None
        self._quotes_values = quotes_values

    def write(self, event: E) -> tuple[bytes, E, Zones | None]:
        """The event's JSON, the event that a read will give, and any zones to store beside it."""
        zones = None
        try:
            data = self.to_json(event)
            known = self._known or self._look_at_class()
            # A serializer may have written a `Decimal` as a number.
            again: E = self.read(data, self.revision) if known.has_decimals else known.load(data)
            is_doubtful = (
                again.__dict__ != event.__dict__
                or event.__pydantic_extra__
                or event.__pydantic_private__
                or (known.doubtful_fields and _has_losses(event, again, known))
            )
            if is_doubtful:
                zones = name_zones(event, again)
                if zones:
                    again = with_zones(again, zones)
                _refuse_changes(event, again)
                _refuse_losses(find_losses(event, again, self.cls.__name__))
        except Exception as error:
            why, cause = self.explain(error)
            raise InvalidInput(
                f"{self.cls.__name__} would not read back as it is: {why}"
            ) from cause
        return data, again, zones

    def to_json(self, event: E) -> bytes:
        known = self._known or self._look_at_class()
        return known.dump(event, by_alias=True, round_trip=True, warnings="error")

    def explain(self, error: Exception) -> tuple[str, Exception | None]:
        """What natsoc's error may say of a failure, and may name as its cause."""
        if self._quotes_values:
            return str(error), error
        return describe_fault(error, self.cls), None

    def read(
        self, data: bytes, revision: int, change: Callable[[dict[str, Any]], None] | None = None
    ) -> E:
        """Read stored JSON. `change` may edit the members after `upcast`, before validation."""
        known = self._known or self._look_at_class()
        parsed = None
        if known.has_decimals and digits.has_long_number(data, among_floats=known.has_floats):
            parsed = digits.parse_with_digits(data)
        if revision < self.revision or change:
            current = parsed or from_json(data)
            if revision < self.revision:
                current = self.cls.upcast(current, revision)
            if change:
                change(current)
            data = to_json(current)
            if parsed:
                parsed = current
        event: E = self._with_digits(data, parsed) if parsed else known.load(data)
        for default in known.doubtful_defaults:
            others = default.filled_in(event, data)
            if others is not None:
                self._refuse_if_varying(known, default, others)
        return event

    def read_plainly(self, data: bytes) -> E:
        """Read as pydantic alone would, for a trial whose result is thrown away."""
        event: E = self.cls.__pydantic_validator__.validate_json(data)
        return event

    def _refuse_if_varying(
        self, known: _ClassFacts, default: FactoryDefault, others: dict[str, Any]
    ) -> None:
        """A default that proves steady is not looked at again."""
        if default.varies(others):
            raise Changed(
                f"it lacks the field {default.field}, whose default_factory gives another value at "
                "each read; raise the event's revision, and give old events a fixed value in upcast"
            )
        known.doubtful_defaults = [each for each in known.doubtful_defaults if each is not default]

    def _with_digits(self, data: bytes, parsed: Any) -> E:
        validator = self.cls.__pydantic_validator__
        try:
            event: E = validator.validate_json(data)
        except ValidationError:
            with suppress(ValidationError):  # Rounding may be what broke a rule.
                event = validator.validate_python(parsed)
                return event
            raise
        try:
            rounded = digits.restore_digits(event, parsed)
        except ValidationError as error:
            rounded = [str(each["loc"][0]) if each["loc"] else "*" for each in error.errors()]
        if rounded and digits.loses_value(parsed):
            raise Changed(
                f"{', '.join(rounded)} was stored as a JSON number, and would be read with fewer "
                "digits; raise the event's revision, and turn it into a string in upcast"
            )
        return event

    def _look_at_class(self) -> _ClassFacts:
        cls = self.cls
        types = schema.types_in(cls)
        self.runs_own_code = schema.runs_own_code(cls)
        self.may_have_times = self.runs_own_code or not types.isdisjoint({"datetime", "time"})
        self._known = _ClassFacts(
            dump=cls.__pydantic_serializer__.to_json,
            load=cls.__pydantic_validator__.validate_json,
            has_decimals="decimal" in types,
            has_floats="float" in types,
            doubtful_fields=schema.doubtful_fields(cls),
            doubtful_defaults=list(factory_defaults(cls)),
        )
        return self._known


def _refuse_changes(event: E, again: E) -> None:
    changed = []
    for name in [*type(event).model_fields, *(event.__pydantic_extra__ or ())]:
        before = getattr(event, name)
        after = getattr(again, name, None)
        if after != before and not _same_instants(before, after):
            changed.append(name)
    if changed and again != event:
        raise Changed(f"JSON changes {', '.join(changed)}")


def _same_instants(before: Any, after: Any) -> bool:
    """Whether two unequal values differ only by the zones of their times."""
    losses = list(find_losses(before, after, ""))
    return bool(losses) and all(loss.keeps_value for loss in losses)


def _has_losses(event: E, again: E, known: _ClassFacts) -> bool:
    before = vars(event)
    after = vars(again)
    for name in known.doubtful_fields:
        value = before[name]
        is_in_utc = type(value) is datetime and value.tzinfo is UTC
        if not is_in_utc and any(find_losses(value, after[name], name)):
            return True
    return False


def _refuse_losses(losses: Iterable[Loss]) -> None:
    for loss in losses:
        if not loss.is_harmless:
            raise Changed(
                f"{loss}; declare a type that keeps it, such as ZoneInfo for a zone, or store what "
                "is lost in a field of its own"
            )
