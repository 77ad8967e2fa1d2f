"""pydantic's own account of a type, as text: its fields, defaults, rules and validators."""

import re
from collections.abc import Callable
from typing import Any

_NOT_BEHAVIOUR = {"metadata", "ref"}
"""Entries of a schema that hold docstrings and memory addresses."""
_VALUES = {"default", "expected", "property_name"}
"""Entries that hold the application's values, or name its attributes."""
_MODULE_OR_ADDRESS = re.compile(r"[\w.<>]*\.|:\d+")


def describe_schema(schema: Any, describe: Callable[[object], str]) -> str:
    """The schema as text. `describe` gives the text of each class, function and value in it."""
    if type(schema) is str:
        return repr(schema)
    if type(schema) in (list, tuple):
        parts = [describe_schema(part, describe) for part in schema]
        return f"[{', '.join(parts)}]"
    if type(schema) is not dict:
        return describe(schema)
    if isinstance(schema.get("type"), str):
        names = sorted(schema.keys() - _NOT_BEHAVIOUR)
        parts = [f"{name}: {_describe_entry(name, schema[name], describe)}" for name in names]
    else:  # The fields of a model, say, whose order its validators can see.
        parts = [describe_schema(entry, describe) for entry in schema.items()]
    return f"{{{', '.join(parts)}}}"


def _describe_entry(name: str, value: Any, describe: Callable[[object], str]) -> str:
    if name in _VALUES:
        return describe(value)
    if name == "schema_ref":
        return _MODULE_OR_ADDRESS.sub("", value)
    if name == "definitions":
        return ", ".join(sorted(describe_schema(each, describe) for each in value))
    return describe_schema(value, describe)
