"""Permission denials. They reach a client only as its `last_error`, tied to no request."""

import re
from collections.abc import Iterable
from time import monotonic

from natsoc._errors import Unavailable

_DENIAL = re.compile(r'permissions violation for (\w+) to "(.*)"')


class Denied(Unavailable):
    """An `Unavailable` that waiting will not cure."""


class Denials:
    """Remembers denied subjects for `memory` seconds. `earlier` is an old error, to be ignored."""

    def __init__(self, earlier: Exception | None, memory: float) -> None:
        self._noted = earlier
        self._memory = memory
        self._recent: dict[str, tuple[str, float]] = {}
        """By subject, the operation that was denied and when."""

    def note(self, error: Exception | None) -> None:
        if error is self._noted:
            return
        self._noted = error
        if denial := _DENIAL.search(str(error)):
            operation, subject = denial.groups()
            self._forget()
            self._recent[subject] = (operation, monotonic())

    def explain(self, subjects: Iterable[str]) -> str:
        """Words to end a sentence with if one of `subjects` was denied, or else none."""
        self._forget()
        if not self._recent:
            return ""
        for subject in subjects:
            if denial := self._recent.get(subject.lower()):  # nats-py lowers the server's words
                operation, _ = denial
                return f"; permission was denied for a {operation} to {subject}"
        return ""

    def _forget(self) -> None:
        oldest = monotonic() - self._memory
        self._recent = {
            subject: (operation, time)
            for subject, (operation, time) in self._recent.items()
            if time >= oldest
        }
