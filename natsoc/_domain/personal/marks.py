"""The mark on a personal field, and finding where an event class has it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import GetCoreSchemaHandler, ValidationError
from pydantic_core import CoreSchema, SchemaValidator, core_schema

from natsoc._domain.event import Event
from natsoc._domain.values.schema import Node, model_node, nodes, own_fields
from natsoc._errors import InvalidInput

_HOW = "mark a whole field of the event itself, as in `name: Annotated[str | None, Personal(None)]`"


class Personal:
    """Marks a field that is stored only encrypted, and reads as `replacement` once it is erased.

    `owner` names the field that holds the person's id. By default that is the aggregate's id.
    """

    __slots__ = ("_owner", "_replacement")

    def __init__(self, replacement: object, *, owner: str | None = None) -> None:
        if not isinstance(owner, str | None):
            raise InvalidInput(f"owner is the name of a field, not {type(owner).__name__}")
        self._replacement = replacement
        self._owner = owner

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        """Leaves a trace in the schema, where a mark can be found however deep it lies."""
        return core_schema.no_info_after_validator_function(_Trace().keep, handler(source))


class _Trace:
    def keep(self, value: object) -> object:
        return value


class Erased(Event):
    """The marked fields of `owner`, in this aggregate's earlier events, have been erased."""

    owner: str


class Mark(NamedTuple):
    field: str
    member: str
    """Its name in the JSON."""
    replacement: object
    owner: str | None


@dataclass(frozen=True, slots=True)
class _Field:
    cls: type[Event]
    name: str

    def refuse(self, problem: str) -> InvalidInput:
        return InvalidInput(f"{self.cls.__name__}.{self.name} {problem}")


def find_marks(cls: type[Event]) -> tuple[Mark, ...]:
    """Raises for a mark that could not be honoured, which would leave its data in the clear."""
    everywhere, marks = list(nodes(cls.__pydantic_core_schema__)), []
    traces = set(_traces(everywhere))
    for name, info in cls.model_fields.items():
        found = [each for each in info.metadata if isinstance(each, Personal)]
        if isinstance(info.default, Personal):
            raise _Field(cls, name).refuse(f"has Personal as its default; {_HOW}")
        if traces and len(set(_traces(nodes(own_fields(cls)[name])))) > len(found[:1]):
            raise _Field(cls, name).refuse(f"has Personal inside its type, or twice; {_HOW}")
        if found:
            marks.append(_check(_Field(cls, name), found[0]))
    own = model_node(cls) if marks or traces else {}
    uses = sum(node.get("schema_ref", "") == own.get("ref") for node in everywhere)
    if len(traces) > len(marks) or (marks and uses > 1):
        raise InvalidInput(f"{cls.__name__} has Personal inside a nested type; {_HOW}")
    if marks and cls.__pydantic_decorators__.model_serializers:
        raise InvalidInput(
            f"{cls.__name__} has a model_serializer, which could write a Personal field anywhere; "
            "use field_serializer"
        )
    if marked_owners := [m.owner for m in marks if any(m.owner == each.field for each in marks)]:
        raise _Field(cls, str(marked_owners[0])).refuse(
            "is Personal, so it cannot be an owner, whose id stays readable; give people random ids"
        )
    return tuple(marks)


def _traces(among: Any) -> Iterator[_Trace]:
    for node in among:
        function = node.get("function")
        method = function.get("function") if isinstance(function, dict) else None
        if isinstance(trace := getattr(method, "__self__", None), _Trace):
            yield trace


def _check(field: _Field, mark: Personal) -> Mark:
    fields = field.cls.model_fields
    node = own_fields(field.cls)[field.name]
    if mark._owner is not None and mark._owner not in fields:
        raise field.refuse(f"has the owner {mark._owner!r}, but there is no field of that name")
    if node.get("serialization_exclude") or node.get("serialization_exclude_if"):
        raise field.refuse("is Personal, so it must always be stored; take its exclude away")
    member = node.get("serialization_alias") or field.name
    return Mark(field.name, member, _validate(field, node, mark._replacement), mark._owner)


def _validate(field: _Field, node: Node, replacement: object) -> object:
    """By the field alone. Each write tries the replacement in its whole event too."""
    schema, whole = node["schema"], field.cls.__pydantic_core_schema__
    if whole["type"] == "definitions":
        schema = core_schema.definitions_schema(schema, whole["definitions"])
    validator = SchemaValidator(schema, model_node(field.cls).get("config"))
    try:
        return validator.validate_python(replacement)
    except ValidationError as error:
        why = error.errors()[0]["msg"]
        raise field.refuse(
            f"does not accept its replacement {replacement!r:.60} ({why}); give Personal a value "
            "that it does, or let the field be None"
        ) from None
    except Exception:  # A validator that needs the other fields has none here.
        return replacement
