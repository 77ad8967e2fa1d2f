"""Refusing stray writes from code that may run again, since each run would store them anew.

Such code is a `decide`, or the `work` of a unit, which includes sagas and timers. The tasks that it
starts count as part of it, until it has ended.
"""

from contextvars import ContextVar
from typing import Any, Self

from natsoc._errors import InvalidInput


class Rerunnable:
    """A `with` block round one run of a `decide`, or of a unit's `work`."""

    __slots__ = ("_outer", "_token", "session", "unit")

    def __init__(self, session: object, unit: Any = None) -> None:
        """`unit` is the attempt of a unit of work."""
        self.session = session
        self.unit = unit

    def __enter__(self) -> Self:
        self._outer = _current.get()
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        # Tasks that the code started keep this object in their context, and may write from now on.
        self.session = None
        self.unit = None
        _current.reset(self._token)


_current: ContextVar[Rerunnable | None] = ContextVar("natsoc rerunnable", default=None)


def check_write(call: str, session: object, key: object) -> None:
    """Refuse a write from inside a `Rerunnable`.

    A keyed write to another log is allowed: a repeat of it is harmless, and no unit could make it.
    """
    run = _current.get()
    while run:
        if run.session is session:
            raise InvalidInput(
                f"{call} was called inside a decide or a unit's work, which may run again, so "
                "nothing was stored; return the events, use unit.execute, or write afterwards"
            )
        if run.session is not None and key is None:
            raise InvalidInput(
                f"{call} on another log was called inside a decide or a unit's work, which may run "
                "again, so nothing was stored; give it a key, or write afterwards"
            )
        run = run._outer


def running_unit(session: object) -> Any:
    """The attempt of the unit on this session whose `work` is calling, if there is one."""
    run = _current.get()
    while run and not (run.unit and run.session is session):
        run = run._outer
    return run.unit if run else None
