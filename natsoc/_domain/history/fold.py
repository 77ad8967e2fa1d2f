"""Running an application's `initial` and `evolve`: for loads, for new events and for `given`."""

import inspect
from collections.abc import Callable, Iterator
from functools import cached_property
from types import NoneType
from typing import Any, Generic, Literal, get_args, get_origin

from natsoc._domain.annotations import union_members
from natsoc._domain.event import E
from natsoc._domain.history.isolation import S
from natsoc._errors import InvalidInput


class Fold(Generic[S, E]):
    """Whoever calls `evolve` calls `check_none` if it returns `None`."""

    def __init__(self, initial: Callable[[], S], evolve: Callable[[S, E], S]) -> None:
        self.initial = initial
        self.evolve = evolve

    def check_none(self, event: E) -> None:
        if not self.none_is_a_state:
            raise InvalidInput(
                f"evolve returned None for {type(event).__name__}, which is not a state; return "
                "the state, or if None is one, annotate evolve's result with `| None`"
            )

    @cached_property
    def none_is_a_state(self) -> bool:
        return any(map(_admits_none, self._state_annotations())) or self.initial() is None

    def _state_annotations(self) -> Iterator[Any]:
        if (evolve := _signature(self.evolve)) is not None:
            yield from [state.annotation for state in evolve.parameters.values()][:1]
            if evolve.return_annotation not in (None, "None"):  # which says it returns no state
                yield evolve.return_annotation
        if not isinstance(self.initial, type) and (initial := _signature(self.initial)):
            yield initial.return_annotation


def _signature(function: Callable[..., object]) -> inspect.Signature | None:
    """With its annotations as text, if they name something that only a type checker imports."""
    for evaluate in (True, False):
        try:
            return inspect.signature(function, eval_str=evaluate)
        except Exception:
            continue
    return None


def _admits_none(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return "None" in annotation or "Optional" in annotation
    members = list(union_members(annotation))
    values = [value for each in members if get_origin(each) is Literal for value in get_args(each)]
    return any(each is None or each is NoneType for each in (*members, *values))
