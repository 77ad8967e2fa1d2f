"""Finding an event class's marks, and refusing those that could not be honoured."""

from dataclasses import dataclass
from typing import NamedTuple, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import SchemaValidator, core_schema, to_jsonable_python

from natsoc._domain.event import Event
from natsoc._domain.personal.nested import HOW, declared, holds_mark
from natsoc._domain.personal.personal import Personal, traces_in
from natsoc._domain.schema import SchemaNode, input_names, model_node, nodes, own_fields
from natsoc._errors import InvalidInput


class Erased(Event):
    """The event that `Keyring.erase` appends to each aggregate with data of `owner`.

    In the aggregate's earlier events, that owner's marked fields read as their replacements.
    """

    owner: str


class Mark(NamedTuple):
    """One field of an event class that is marked `Personal`."""

    field: str
    member: str
    """The name that the field is written under in JSON."""
    inputs: tuple[str, ...]
    """Every name that the field is read from."""
    replacement: object
    stored: object
    """The replacement as plain JSON."""
    owner: str | None
    owner_member: str | None


@dataclass(frozen=True, slots=True)
class _DeclaredField:
    cls: type[Event]
    name: str

    def refuse(self, problem: str) -> InvalidInput:
        return InvalidInput(f"{self.cls.__name__}.{self.name} {problem}")


def find_marks(cls: type[Event]) -> tuple[Mark, ...]:
    """The marks of a class. Raises for one that would leave its data in the clear."""
    everywhere = list(nodes(cls.__pydantic_core_schema__))
    marks = []
    unclaimed = traces_in(everywhere)
    for name, info in cls.model_fields.items():
        field = _DeclaredField(cls, name)
        found = _marks_on(info)
        if Personal in info.metadata:
            raise field.refuse(f"has Personal with no replacement; {HOW}")
        if isinstance(info.default, Personal):
            raise field.refuse(f"has Personal as its default; {HOW}")
        traces = traces_in(nodes(own_fields(cls)[name])) if unclaimed else set()
        if len(traces) > len(found) or len(found) > 1 or holds_mark(info.annotation, set()):
            raise field.refuse(f"has Personal inside its type, or twice; {HOW}")
        if found:
            marks.append(_check(field, found[0]))
            unclaimed -= traces
        elif any(_is_marked_in(base, name) for base in cls.__mro__[1:]):
            raise field.refuse("is Personal in a base class, and has lost that; mark it again")
    own_name = model_node(cls).get("ref", "") if marks else ""
    holds_itself = sum(node.get("schema_ref") == own_name for node in everywhere) > 1
    if unclaimed or holds_itself or _loses_marked_argument(cls):
        raise InvalidInput(f"{cls.__name__} has Personal inside a nested type; {HOW}")
    if marks and (cls.__pydantic_decorators__.model_serializers or _has_serializer(cls)):
        raise InvalidInput(
            f"{cls.__name__} has a model_serializer, which could write a Personal field anywhere; "
            "use field_serializer"
        )
    for mark in marks:
        if any(mark.field == other.owner for other in marks):
            raise _DeclaredField(cls, mark.field).refuse(
                "is Personal, so it cannot be an owner, whose id stays readable; use random ids"
            )
        _refuse_other_ways(cls, mark)
    return tuple(marks)


def _has_serializer(cls: type[Event]) -> bool:
    """Whether the class's schema has a serializer, as `__get_pydantic_core_schema__` can add."""
    for node in nodes(cls.__pydantic_core_schema__):
        if "serialization" in node and node.get("cls", node.get("schema", {}).get("cls")) is cls:
            return True
    return False


def _refuse_other_ways(cls: type[Event], mark: Mark) -> None:
    """Raise if the marked value could also get into a member that is not marked."""
    field = _DeclaredField(cls, mark.field)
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
    """Whether a base class marks the field. A plain mixin has annotations, but no fields."""
    info = base.model_fields.get(name) if issubclass(base, BaseModel) else None
    parts = [info.annotation, *info.metadata] if info else []
    return any(holds_mark(part, set()) for part in (*parts, declared(base, name)))


def _loses_marked_argument(cls: type[Event]) -> bool:
    """Whether a mark is a type argument of a plain mixin, which pydantic does not fill in."""
    bases = [each for base in cls.__mro__ for each in vars(base).get("__orig_bases__", ())]
    return any(
        holds_mark(argument, set())
        for base in bases
        for argument in get_args(base)
        if any(declared(get_origin(base), name) for name in cls.model_fields)
    )


def _marks_on(info: FieldInfo) -> list[Personal]:
    return [each for each in info.metadata if isinstance(each, Personal)]


def _check(field: _DeclaredField, mark: Personal) -> Mark:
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
    owner = mark._owner
    owner_member = None
    if owner:
        owner_member = own_fields(field.cls)[owner].get("serialization_alias") or owner
    return Mark(field.name, member, inputs, replacement, stored, owner, owner_member)


def _validate(field: _DeclaredField, node: SchemaNode, replacement: object) -> object:
    """Validate a replacement against its field alone. Each write tries it in the whole event."""
    schema = node["schema"]
    whole = field.cls.__pydantic_core_schema__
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
