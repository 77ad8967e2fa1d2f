"""The mark on a personal field."""

from collections.abc import Iterable
from typing import Any

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from natsoc._domain.schema import SchemaNode
from natsoc._errors import InvalidInput

_TRACES = "natsoc_personal"


class Personal:
    """Marks a field that is stored only encrypted, and reads as `replacement` once it is erased.

    Use it on a whole field of an event, as in `name: Annotated[str | None, Personal(None)]`. The
    store needs a `keyring`.

    `owner` names the field that holds the person's id. By default, the person's id is the
    aggregate's.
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
        # pydantic shares or rebuilds these kinds of schema, so the trace goes on a wrapper. Other
        # kinds get no wrapper, since it would hide them from a constraint that follows the mark.
        if "ref" in schema or schema["type"] in ("definition-ref", "union"):
            schema = core_schema.no_info_after_validator_function(_unchanged, schema)
        traces = (*traces_in([schema]), object())
        marked: CoreSchema = schema | {"metadata": {**schema.get("metadata", {}), _TRACES: traces}}
        return marked


def _unchanged(value: object) -> object:
    return value


def traces_in(among: Iterable[SchemaNode]) -> set[object]:
    """The traces in these nodes: one for each use of a mark, however often it was copied."""
    return {trace for node in among for trace in (node.get("metadata") or {}).get(_TRACES, ())}
