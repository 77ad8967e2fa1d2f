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
    """Replaces an exception whose text may be personal. It names only the type and the place."""

    def __init__(self, original: Exception) -> None:
        super().__init__(f"{type(original).__name__}{_where_raised(original)}")
        vars(self)[_ORIGINAL] = original
        places = [f"{module}:{line}" for module, line in _places(original)]
        self.add_note(f"its text may be personal; it passed through {', '.join(places)}")

    def __reduce__(self) -> tuple[type[NatsocError], tuple[str]]:
        return NatsocError, (str(self),)


def withhold(error: Exception) -> Exception:
    """A version of `error` that is safe to keep.

    An error that natsoc itself raised quotes no marked value, but its cause can, so it is copied
    without that. Any other becomes a `Withheld`.
    """
    places = _places(error)
    is_raised_elsewhere = bool(places) and not places[-1][0].startswith("natsoc.")
    if not isinstance(error, NatsocError) or is_raised_elsewhere:
        return Withheld(error)
    without_cause = copy(error)
    vars(without_cause)[_ORIGINAL] = error
    return without_cause


def as_raised(error: Exception) -> Exception:
    """The error that `withhold` was given: for the application, and for decisions by its type."""
    original: Exception = vars(error).get(_ORIGINAL, error)
    return original


def _where_raised(error: Exception) -> str:
    """The innermost line of the application in the traceback, or else the innermost of all."""
    frames = list(walk_tb(error.__traceback__))
    if not frames:
        return ""
    own = [
        (frame, line) for frame, line in frames if _package_of(frame.f_globals) not in _LIBRARIES
    ]
    frame, line = (own or frames)[-1]
    return f" at {frame.f_code.co_filename}:{line}"


def _package_of(namespace: Mapping[str, object]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _places(error: Exception) -> list[tuple[str, int]]:
    frames = walk_tb(error.__traceback__)
    return [(str(frame.f_globals.get("__name__")), line) for frame, line in frames]


class Exposure:
    """A `with` block that notes whether its code, or a task that it starts, uses personal data."""

    __slots__ = ("_is_exposed", "_outer", "_token")

    def __init__(self, is_exposed: bool = False, *, stands_alone: bool = False) -> None:
        """Unless the block `stands_alone`, it shares its exposure with the blocks round it."""
        self._is_exposed = is_exposed
        self._outer = None if stands_alone else _current.get()

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def safe(self, error: Exception) -> Exception:
        """The error itself, or what `withhold` leaves of it if personal data was used."""
        return (
            withhold(error)
            if any(each._is_exposed for each in self._with_outer_blocks())
            else error
        )

    def _with_outer_blocks(self) -> "list[Exposure]":
        return [self, *self._outer._with_outer_blocks()] if self._outer else [self]


_current: ContextVar[Exposure | None] = ContextVar("natsoc exposure", default=None)


def note_exposure() -> None:
    """Note that the running code is about to have personal data."""
    current = _current.get()
    if current and not current._is_exposed:
        for each in current._with_outer_blocks():
            each._is_exposed = True


def keepable(error: Exception) -> Exception:
    """`Exposure.safe` for the block that the running code is in, if there is one."""
    current = _current.get()
    return current.safe(error) if current else error
