"""One event class, to JSON and back."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from natsoc._domain.event import E
from natsoc._domain.values import digits, schema
from natsoc._domain.values.faults import Changed, describe_fault
from natsoc._domain.values.losses import find_losses
from natsoc._errors import InvalidInput
from natsoc._telemetry import Warnings


@dataclass(slots=True, kw_only=True)
class _Known:
    """What each event needs of its class. A model's own attributes are slow to look up."""

    dump: Callable[..., bytes]
    load: Callable[[bytes], Any]
    has_decimals: bool
    has_floats: bool
    doubtful_fields: tuple[str, ...]
    unjudged_defaults: list[schema.FactoryDefault]


class Payload(Generic[E]):
    """The class's schema is looked at on first use, when its forward references are defined."""

    def __init__(self, cls: type[E], warnings: Warnings, *, quotes_values: bool = True) -> None:
        self.cls = cls
        self.name = cls.__event_name__
        self.revision = cls.__event_revision__
        self._known: _Known | None = None
        self._quotes_values = quotes_values
        self._warn = warnings.once

    def write(self, event: E) -> tuple[bytes, E]:
        """Its JSON, and the event that a read of that will give."""
        try:
            data = self.to_json(event)
            known = self._known or self._look_at_class()
            # A serializer may have written a `Decimal` as a number.
            again: E = self.read(data, self.revision) if known.has_decimals else known.load(data)
            unequal = again.__dict__ != event.__dict__
            if unequal or event.__pydantic_extra__ or event.__pydantic_private__:
                _refuse_changes(event, again)
                self._name_losses(event, again, self.cls.__name__)
            else:
                for field in known.doubtful_fields:
                    where = f"{self.cls.__name__}.{field}"
                    self._name_losses(vars(event)[field], vars(again)[field], where)
        except Exception as error:
            why, cause = self.explain(error)
            raise InvalidInput(
                f"{self.cls.__name__} would not read back as it is: {why}"
            ) from cause
        return data, again

    def to_json(self, event: E) -> bytes:
        known = self._known or self._look_at_class()
        return known.dump(event, by_alias=True, round_trip=True, warnings="error")

    def explain(self, error: Exception) -> tuple[str, Exception | None]:
        """What natsoc's error may say of a failure, and may name as its cause."""
        return (
            (str(error), error) if self._quotes_values else (describe_fault(error, self.cls), None)
        )

    def read(self, data: bytes, revision: int) -> E:
        known = self._known or self._look_at_class()
        parsed = None
        if known.has_decimals and digits.has_long_number(data, among_floats=known.has_floats):
            parsed = digits.parse_with_digits(data)
        if revision < self.revision:
            current = self.cls.upcast(parsed or from_json(data), revision)
            data, parsed = to_json(current), parsed and current
        event: E = self._with_digits(data, parsed) if parsed else known.load(data)
        for default in known.unjudged_defaults:
            if _was_filled_in(default, event, data):
                self._judge(known, default)
        return event

    def _judge(self, known: _Known, default: schema.FactoryDefault) -> None:
        known.unjudged_defaults = [each for each in known.unjudged_defaults if each is not default]
        if default.varies():
            self._warn(
                f"a stored {self.cls.__name__} lacks the field {default.field}, whose "
                "default_factory gives it another value at each read; raise the event's "
                "revision, and give old events a fixed value in upcast"
            )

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
        for field in rounded:
            self._warn(
                f"{self.cls.__name__}.{field} was stored as a JSON number, and is read with fewer "
                "digits; turn it into a string in upcast"
            )
        return event

    def _name_losses(self, before: Any, after: Any, field: str) -> None:
        for loss in find_losses(before, after, field):
            self._warn(
                f"{loss}: evolve and every reader get it that way; declare a type that keeps it, "
                "or store what is lost in a field of its own"
            )

    def _look_at_class(self) -> _Known:
        cls = self.cls
        types = schema.types_in(cls)
        self._known = _Known(
            dump=cls.__pydantic_serializer__.to_json,
            load=cls.__pydantic_validator__.validate_json,
            has_decimals="decimal" in types,
            has_floats="float" in types,
            doubtful_fields=schema.doubtful_fields(cls),
            unjudged_defaults=list(schema.factory_defaults(cls)),
        )
        return self._known


def _refuse_changes(event: E, again: E) -> None:
    changed = []
    for name in [*type(event).model_fields, *(event.__pydantic_extra__ or ())]:
        before, after = getattr(event, name), getattr(again, name, None)
        if after != before and not _same_instants(before, after):
            changed.append(name)
    if changed and again != event:
        raise Changed(f"JSON changes {', '.join(changed)}")


def _same_instants(before: Any, after: Any) -> bool:
    """Whether two unequal values differ only by the zones of their times."""
    losses = list(find_losses(before, after, ""))
    return bool(losses) and all(loss.keeps_value for loss in losses)


def _was_filled_in(default: schema.FactoryDefault, event: E, data: bytes) -> bool:
    if not default.keys:
        return default.field not in event.__pydantic_fields_set__
    try:
        whole = event.__pydantic_serializer__.to_json(event, by_alias=True, warnings=False)
    except ValueError:  # An event that cannot be written can still be read.
        return False
    return sum(map(whole.count, default.keys)) > sum(map(data.count, default.keys))
