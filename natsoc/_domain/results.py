"""What a repository's calls return."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic

from natsoc._domain.event import E
from natsoc._domain.history.isolation import Isolated, S
from natsoc._format.tokens import Position


@dataclass(frozen=True, slots=True, kw_only=True)
class Loaded(Generic[S]):
    """An aggregate's `state` at `version`, and the `position` of its last event, if it has one."""

    state: S
    version: int
    position: Position | None


class _CopiesWhenRead:
    """Most callers never read a result's state, so a mutable one is copied only if they do."""

    __slots__ = ("_isolated",)

    # A type checker that saw `__getattr__` would accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name == "state":
                object.__setattr__(self, name, self._isolated.lend())
            return object.__getattribute__(self, name)


@dataclass(frozen=True, slots=True, kw_only=True)
class Executed(_CopiesWhenRead, Generic[S, E]):
    """The `events` that a command stored, and the `state`, `version` and `position` after them.

    For a `duplicate`, the `events`, `version` and `position` are those of the key's first write.
    """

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
