"""What a repository's calls return."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic

from natsoc._domain.event import E
from natsoc._domain.history.isolation import Isolated, S
from natsoc._format.tokens import Position


@dataclass(frozen=True, slots=True, kw_only=True)
class Loaded(Generic[S]):
    """An aggregate's `state` at `version`. `position` is its last event's, if it has one."""

    state: S
    version: int
    position: Position | None


class _CopiesWhenRead:
    """Most callers never read a result's state, so a mutable one is copied only if they do."""

    __slots__ = ("_isolated",)

    if not TYPE_CHECKING:  # which would take any name for an attribute

        def __getattr__(self, name: str) -> object:
            if name == "state":
                object.__setattr__(self, name, self._isolated.lend())
            return object.__getattribute__(self, name)


@dataclass(frozen=True, slots=True, kw_only=True)
class Executed(_CopiesWhenRead, Generic[S, E]):
    """What a command did. For a `duplicate`, all but `state` describe the key's first write."""

    state: S
    events: list[E]
    version: int
    position: Position | None
    duplicate: bool


def executed(
    state: Isolated[S],
    events: list[E],
    version: int,
    position: Position | None,
    duplicate: bool = False,
) -> Executed[S, E]:
    result = Executed(
        state=state.value, events=events, version=version, position=position, duplicate=duplicate
    )
    if not state.is_frozen:
        object.__delattr__(result, "state")
        object.__setattr__(result, "_isolated", state)
    return result
