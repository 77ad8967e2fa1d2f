"""Running an application's `initial` and `evolve`."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from types import NoneType
from typing import Any, Generic, Literal, get_args, get_origin

from natsoc._domain.annotations import union_members
from natsoc._domain.event import E
from natsoc._domain.history.isolation import S
from natsoc._errors import InvalidInput

_AS_TEXT: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _AS_TEXT["annotation_format"] = Format.STRING


class NoState(InvalidInput):
    """`evolve` returned `None` where that is not a state, most likely for want of a `return`."""


class Fold(Generic[S, E]):
    """An application's `initial` and `evolve`. `after` is the one place that calls `evolve`."""

    def __init__(self, initial: Callable[[], S], evolve: Callable[[S, E], S]) -> None:
        self.initial = initial
        self.evolve = evolve

    def after(self, state: S, event: E) -> S:
        state = self.evolve(state, event)
        if state is None and not self._none_is_a_state:
            raise NoState(
                f"evolve returned None for {type(event).__name__}, which is not a state; return "
                "the state, or if None is one, annotate evolve's result with `| None`"
            )
        return state

    @cached_property
    def _none_is_a_state(self) -> bool:
        return any(map(_admits_none, self._state_annotations())) or self.initial() is None

    def _state_annotations(self) -> Iterator[Any]:
        evolve = _signature(self.evolve)
        if evolve is not None:
            for state in list(evolve.parameters.values())[:1]:
                yield _evaluate(state.annotation, self.evolve)
            # `-> None` says that `evolve` returns nothing, and not that `None` is a state.
            if evolve.return_annotation not in (None, "None"):
                yield _evaluate(evolve.return_annotation, self.evolve)
        if not isinstance(self.initial, type):
            initial = _signature(self.initial)
            if initial:
                yield _evaluate(initial.return_annotation, self.initial)


def _signature(function: Callable[..., object]) -> inspect.Signature | None:
    """A signature. Its annotations stay text if one names what only a type checker imports."""
    evaluated: dict[str, Any] = {"eval_str": True}
    for options in (evaluated, _AS_TEXT):
        try:
            return inspect.signature(function, **options)
        except Exception:
            continue
    return None


def _evaluate(annotation: Any, function: Callable[..., object]) -> Any:
    """Evaluate one annotation, which can work even though another of the function's does not."""
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(annotation, getattr(inspect.unwrap(function), "__globals__", {}))
    except Exception:
        return annotation


def _admits_none(annotation: Any) -> bool:
    if isinstance(annotation, str):
        try:
            return _text_admits_none(ast.parse(annotation.strip(), mode="eval").body)
        except SyntaxError:
            return False
    for member in union_members(annotation):
        origin = get_origin(member)
        if member is None or member is NoneType or (origin is Literal and None in get_args(member)):
            return True
        if hasattr(origin, "__value__") and _admits_none(origin):  # A generic alias.
            return True
    return False


def _text_admits_none(node: ast.expr) -> bool:
    """For an annotation as text: `Account | None` does, `dict[str, Account | None]` does not."""
    match node:
        case ast.Constant(value=value):
            return _admits_none(value)
        case ast.BinOp(left=left, right=right):
            return _text_admits_none(left) or _text_admits_none(right)
        case ast.Tuple(elts=members):
            return any(map(_text_admits_none, members))
        case ast.Subscript(value=ast.Name(id=name) | ast.Attribute(attr=name), slice=inner):
            is_frame = name in ("Union", "Annotated", "Literal")
            return name == "Optional" or (is_frame and _text_admits_none(inner))
    return False
