"""The mark on a personal field, and finding where an event class has it."""

from collections.abc import Iterable
from dataclasses import dataclass
from inspect import get_annotations
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel, GetCoreSchemaHandler, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import CoreSchema, SchemaValidator, core_schema, to_jsonable_python

from natsoc._domain.event import Event
from natsoc._domain.schema import Node, input_names, model_node, nodes, own_fields
from natsoc._errors import InvalidInput

_TRACES = "natsoc_personal"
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

    def __repr__(self) -> str:
        owner = "" if self._owner is None else f", owner={self._owner!r}"
        return f"Personal({self._replacement!r}{owner})"

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        """Leaves a trace in the schema, where a mark can be found however deep it lies."""
        schema: Any = handler(source)
        # pydantic shares or rebuilds these. Others are not wrapped, which would hide them from
        # a constraint that follows the mark.
        if "ref" in schema or schema["type"] in ("definition-ref", "union"):
            schema = core_schema.no_info_after_validator_function(_unchanged, schema)
        traces = (*_traces([schema]), object())
        marked: CoreSchema = schema | {"metadata": {**schema.get("metadata", {}), _TRACES: traces}}
        return marked


def _unchanged(value: object) -> object:
    return value


class Erased(Event):
    """The marked fields of `owner`, in this aggregate's earlier events, have been erased."""

    owner: str


class Mark(NamedTuple):
    field: str
    member: str
    """Its name in the JSON."""
    inputs: tuple[str, ...]
    """Every name that it is read from."""
    replacement: object
    stored: object
    """The replacement as plain JSON."""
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
    unclaimed = _traces(everywhere)
    for name, info in cls.model_fields.items():
        field, found = _Field(cls, name), _marks_on(info)
        if isinstance(info.default, Personal):
            raise field.refuse(f"has Personal as its default; {_HOW}")
        traces = _traces(nodes(own_fields(cls)[name])) if unclaimed else set()
        if len(traces) > len(found) or len(found) > 1 or _holds_mark(info.annotation, set()):
            raise field.refuse(f"has Personal inside its type, or twice; {_HOW}")
        if found:
            marks.append(_check(field, found[0]))
            unclaimed -= traces
        elif any(_is_marked_in(base, name) for base in cls.__mro__[1:]):
            raise field.refuse("is Personal in a base class, and has lost that; mark it again")
    own_name = model_node(cls).get("ref", "") if marks else ""
    holds_itself = sum(node.get("schema_ref") == own_name for node in everywhere) > 1
    if unclaimed or holds_itself:
        raise InvalidInput(f"{cls.__name__} has Personal inside a nested type; {_HOW}")
    if marks and (cls.__pydantic_decorators__.model_serializers or _has_serializer(cls)):
        raise InvalidInput(
            f"{cls.__name__} has a model_serializer, which could write a Personal field anywhere; "
            "use field_serializer"
        )
    for mark in marks:
        if any(mark.field == other.owner for other in marks):
            raise _Field(cls, mark.field).refuse(
                "is Personal, so it cannot be an owner, whose id stays readable; use random ids"
            )
        _refuse_other_ways(cls, mark)
    return tuple(marks)


def _has_serializer(cls: type[Event]) -> bool:
    """Such as `__get_pydantic_core_schema__` can add."""
    for node in nodes(cls.__pydantic_core_schema__):
        if "serialization" in node and node.get("cls", node.get("schema", {}).get("cls")) is cls:
            return True
    return False


def _refuse_other_ways(cls: type[Event], mark: Mark) -> None:
    """By which the marked value would also get into an unmarked member."""
    field = _Field(cls, mark.field)
    names = {mark.field, mark.member, *mark.inputs}
    if cls.model_config.get("extra") == "allow" and (len(names) > 1 or cls.model_computed_fields):
        raise field.refuse(
            'is Personal, and with extra="allow" it could be stored in the clear, under its other '
            "name or as a computed field; allow no extras, or no aliases and computed fields"
        )
    for name, node in own_fields(cls).items():
        theirs = {node.get("serialization_alias") or name, *input_names(cls, name)}
        is_marked = bool(_marks_on(cls.model_fields[name]))
        if not is_marked and not theirs.isdisjoint({mark.member, *mark.inputs}):
            raise field.refuse(f"is Personal, and shares a name with {name}; mark that too")


def _is_marked_in(base: type, name: str) -> bool:
    """A plain mixin has only annotations, which may be text that cannot be evaluated."""
    if info := _fields(base).get(name):
        return bool(_marks_on(info)) or _holds_mark(info.annotation, set())
    annotation = get_annotations(base).get(name)
    if isinstance(annotation, str):
        holder = type(base.__name__, (), {"__annotations__": {name: annotation}})
        holder.__module__ = base.__module__
        try:
            annotation = get_annotations(holder, eval_str=True)[name]
        except Exception:
            return "Personal" in annotation
    return _holds_mark(annotation, set())


def _fields(kind: Any) -> dict[str, FieldInfo]:
    is_model = isinstance(kind, type) and not get_args(kind) and issubclass(kind, BaseModel)
    return kind.model_fields if is_model else {}


def _marks_on(info: FieldInfo | None) -> list[Personal]:
    return [each for each in info.metadata if isinstance(each, Personal)] if info else []


def _holds_mark(annotation: Any, seen: set[int]) -> bool:
    """A plain validator takes the types under it out of the schema, and their traces with them."""
    if isinstance(annotation, Personal):
        return True
    parts = list(get_args(annotation))
    if type(annotation).__name__ in ("TypeAliasType", "NewType") and id(annotation) not in seen:
        seen.add(id(annotation))
        parts += [getattr(annotation, name, None) for name in ("__value__", "__supertype__")]
    if (fields := _fields(annotation)) and id(annotation) not in seen:
        seen.add(id(annotation))
        parts += [part for info in fields.values() for part in (info.annotation, *info.metadata)]
    return any(_holds_mark(part, seen) for part in parts)


def _traces(among: Iterable[Node]) -> set[object]:
    """One for each use of a mark. A schema can hold several copies of its parts."""
    return {trace for node in among for trace in (node.get("metadata") or {}).get(_TRACES, ())}


def _check(field: _Field, mark: Personal) -> Mark:
    fields = field.cls.model_fields
    node = own_fields(field.cls)[field.name]
    if mark._owner is not None and mark._owner not in fields:
        raise field.refuse(f"has the owner {mark._owner!r}, but there is no field of that name")
    if node.get("serialization_exclude") or node.get("serialization_exclude_if"):
        raise field.refuse("is Personal, so it must always be stored; take its exclude away")
    member = node.get("serialization_alias") or field.name
    inputs = tuple(input_names(field.cls, field.name))
    replacement = _validate(field, node, mark._replacement)
    try:
        stored = to_jsonable_python(replacement, by_alias=True)
    except ValueError:  # Only its field's own serializer can write it.
        stored = None
    return Mark(field.name, member, inputs, replacement, stored, mark._owner)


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
