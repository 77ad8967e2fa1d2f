"""Testing decisions with no server: given these events, when this command, then those events."""

import asyncio
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from inspect import isawaitable
from typing import Generic, TypeVar, cast

from natsoc._domain.attempt import Decide, check_command
from natsoc._domain.event import E, Event, as_list
from natsoc._domain.history.fold import Fold
from natsoc._domain.history.isolation import Isolated
from natsoc._domain.values.payload import Payload
from natsoc._errors import InvalidInput, NatsocError

S = TypeVar("S")
X = TypeVar("X", bound=BaseException)


def given(*events: Event, initial: Callable[[], S], evolve: Callable[[S, E], S]) -> "Given[S, E]":
    """Begin a test of a command, from the state that `events` lead to.

    Each event goes through JSON, as it would in a store.
    """
    for event in events:
        if not isinstance(event, Event):
            raise InvalidInput(f"given takes events one by one, not {type(event).__name__}")
    # Typed as E, the events would narrow it to their own classes; it must be all that evolve takes.
    history = cast("tuple[E, ...]", events)
    fold = Fold(initial, evolve)
    return Given(_state_after(fold, initial(), history), fold)


def _state_after(fold: Fold[S, E], start: S, events: Iterable[E]) -> S:
    state = Isolated(start).lend()
    for event in events:
        if not isinstance(event, Event):
            raise InvalidInput(f"{type(event).__name__} is not an Event")
        _, as_read, _ = Payload(type(event)).write(event)
        state = fold.after(state, as_read)
    return state


class Given(Generic[S, E]):
    """The state that a test starts from. `given` returns it."""

    def __init__(self, _state: S, _fold: Fold[S, E], /) -> None:
        self._state = _state
        self._fold = _fold

    def when(self, decide: Decide[S, E]) -> "When[S, E]":
        """Name the command, sync or async. It runs in `then` or `then_raises`."""
        check_command(decide)
        return When(self._state, self._fold, decide)


class When(Generic[S, E]):
    """A command that is ready to run on a state. `Given.when` returns it."""

    def __init__(self, _state: S, _fold: Fold[S, E], _decide: Decide[S, E], /) -> None:
        self._state = _state
        self._fold = _fold
        self._decide = _decide

    def then(self, *events: E) -> S:
        """Assert that exactly `events` are decided. Returns the state that they lead to."""
        __tracebackhide__ = True
        decided = self._run()
        if decided != list(events):
            raise AssertionError(f"expected {list(events)!r}\nbut got  {decided!r}")
        return _state_after(self._fold, self._state, decided)

    def then_raises(self, kind: type[X], *, match: str | None = None) -> X:
        """Assert that the command raises `kind`, and return the error.

        `match` is a regular expression that must be found in the error's text.
        """
        __tracebackhide__ = True
        try:
            decided = self._run()
            # natsoc's refusal of an event is a ValueError too, and must not pass for the command's.
            if issubclass(kind, NatsocError):
                _state_after(self._fold, self._state, decided)
        except kind as error:
            if match is not None and not re.search(match, str(error)):
                raise AssertionError(f"{error!r} does not match {match!r}") from error
            return error
        raise AssertionError(f"expected {kind.__name__}\nbut got  {decided!r}")

    def _run(self) -> list[E]:
        decision = self._decide(Isolated(self._state).lend())
        if not isawaitable(decision):
            return as_list(decision)

        async def wait() -> list[E]:
            return as_list(await decision)

        # A thread with a loop of its own works in sync and async tests alike.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(copy_context().run, asyncio.run, wait()).result()
