"""Telling the application's code from that of Python and of libraries."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

from natsoc._domain.digest.objects import attributes_of, find

_NEVER = sys.stdlib_module_names | {"natsoc", "pydantic", "pydantic_core"}


class Application:
    """The modules that count as the application's.

    They are the top-level packages of the `roots`, and all modules that no installer put in place,
    such as the files beside a script and the other packages of a source tree.
    """

    def __init__(self, roots: Sequence[object]) -> None:
        owners = [type(root.__self__) for root in roots if isinstance(root, MethodType)]
        found = find([*roots, *owners], _is_code_itself)
        self._packages = {_package(_module_of(each)) for each in found}

    def has_module(self, name: str) -> bool:
        package = _package(name)
        if package in _NEVER:
            return False
        return package in self._packages or not _is_installed(package)

    def defines(self, value: object) -> bool:
        """Whether the application defines this function or class, or the class of this value."""
        return self.has_module(_module_of(value))

    def is_within(self, value: object) -> bool:
        """Whether a value is the application's, or wraps or holds something that is."""
        return any(True for _ in find(value, self.defines))

    def import_module(self, name: str, namespace: Mapping[str, Any]) -> ModuleType | None:
        """Import one of the application's modules that a function imports only when it runs."""
        with suppress(ImportError):
            absolute = resolve_name(name, namespace.get("__package__"))
            if self.has_module(absolute):
                return import_module(absolute)
        return None


def _is_code_itself(value: object) -> bool:
    """Whether a root is a function or class in its own right, and not a wrapper round one.

    A library does not become the application by wrapping `evolve`, or by being an argument of it.
    """
    if not callable(value) or _package(_module_of(value)) in _NEVER:
        return False
    return isinstance(value, type) or "__wrapped__" not in attributes_of(value)


def _module_of(value: Any) -> str:
    if type(value) is FunctionType:  # Its `__module__` may be that of a function that it wraps.
        return str(value.__globals__.get("__name__"))
    cls = value if issubclass(type(value), type) else type(value)
    return str(cls.__module__)


def _package(module: str) -> str:
    return module.partition(".")[0]


@lru_cache(maxsize=1024)
def _is_installed(package: str) -> bool:
    """Installers leave `.dist-info` folders beside packages, wherever they put them."""
    try:
        spec = None if package == "__main__" else find_spec(package)
    except (ImportError, ValueError):  # It was made by hand, or by `exec`.
        return False
    if spec is None:
        return False
    places = spec.submodule_search_locations or [spec.origin or ""]
    return any(any(Path(place).parent.glob("*.dist-info")) for place in places)
