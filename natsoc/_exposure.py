"""Keeping personal data out of the errors that natsoc stores, logs and traces.

An application's exception can quote any value that its code has seen: a database's errors list
their parameters. So once code has used a store with a keyring, only the exception's type and
place are kept.
"""

import sys
from collections.abc import Mapping
from contextvars import ContextVar
from copy import copy
from traceback import walk_tb
from typing import Self

from natsoc._errors import NatsocError

_ORIGINAL = "_natsoc_original"
_LIBRARIES = sys.stdlib_module_names | {"natsoc", "pydantic", "sqlalchemy", "asyncpg", "aiosqlite"}


class Withheld(NatsocError):
    """Stands for an exception whose text may be personal. It names that one's type and place."""

    def __init__(self, original: Exception) -> None:
        super().__init__(f"{type(original).__name__}{_where_raised(original)}")
        vars(self)[_ORIGINAL] = original
        places = [f"{module}:{line}" for module, line in _places(original)]
        self.add_note(f"its text may be personal; it passed through {', '.join(places)}")

    def __reduce__(self) -> tuple[type[NatsocError], tuple[str]]:
        return NatsocError, (str(self),)


def withhold(error: Exception) -> Exception:
    """What may be kept of it. natsoc's own errors quote no marked value, but their causes can."""
    places = _places(error)
    if not isinstance(error, NatsocError) or (places and not places[-1][0].startswith("natsoc.")):
        return Withheld(error)
    vars(alone := copy(error))[_ORIGINAL] = error
    return alone


def as_raised(error: Exception) -> Exception:
    """For the application's own code, and for decisions that go by the type."""
    original: Exception = vars(error).get(_ORIGINAL, error)
    return original


def _where_raised(error: Exception) -> str:
    """The innermost line that it passed through, or the one that called a library there."""
    frames = list(walk_tb(error.__traceback__))
    own = [each for each in frames if _package_of(each[0].f_globals) not in _LIBRARIES]
    for frame, line in (own or frames)[-1:]:
        return f" at {frame.f_code.co_filename}:{line}"
    return ""


def _package_of(namespace: Mapping[str, object]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _places(error: Exception) -> list[tuple[str, int]]:
    frames = walk_tb(error.__traceback__)
    return [(str(frame.f_globals.get("__name__")), line) for frame, line in frames]


class Exposure:
    """A block of code, which notes whether it, or a task that it starts, uses personal data."""

    __slots__ = ("_is_exposed", "_outer", "_token")

    def __init__(self, is_exposed: bool = False, *, stands_alone: bool = False) -> None:
        """Unless it `stands_alone`, it is also exposed by the blocks round it, and exposes them."""
        self._is_exposed = is_exposed
        self._outer = None if stands_alone else _current.get()

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def safe(self, error: Exception) -> Exception:
        """The error, or what may be kept of it."""
        return withhold(error) if any(each._is_exposed for each in self._nest()) else error

    def _nest(self) -> "list[Exposure]":
        return [self, *self._outer._nest()] if self._outer else [self]


_current: ContextVar[Exposure | None] = ContextVar("natsoc exposure", default=None)


def note_exposure() -> None:
    """The running code is about to have personal data."""
    if (current := _current.get()) and not current._is_exposed:
        for each in current._nest():
            each._is_exposed = True


def keepable(error: Exception) -> Exception:
    """`safe`, by the block that the running code is in."""
    return current.safe(error) if (current := _current.get()) else error
