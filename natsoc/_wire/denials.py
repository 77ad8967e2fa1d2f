"""Permission denials. They reach a client only as its `last_error`, tied to no request."""

import re
from collections.abc import Iterable
from time import monotonic

from natsoc._errors import Unavailable

_DENIAL = re.compile(r'permissions violation for (\w+) to "(.*)"')


class Denied(Unavailable):
    """An `Unavailable` that waiting will not cure."""


class Denials:
    def __init__(self, earlier: Exception | None, memory: float) -> None:
        self._noted = earlier
        self._memory = memory
        self._recent: dict[str, tuple[str, float]] = {}

    def note(self, error: Exception | None) -> None:
        if error is not self._noted and (denial := _DENIAL.search(str(error))):
            self._forget()
            self._recent[denial[2]] = (denial[1], monotonic())
        self._noted = error

    def explain(self, subjects: Iterable[str]) -> str:
        self._forget()
        for subject in subjects if self._recent else ():
            if denial := self._recent.get(subject.lower()):  # nats-py lowers the server's words
                return f"; permission was denied for a {denial[0]} to {subject}"
        return ""

    def _forget(self) -> None:
        oldest = monotonic() - self._memory
        self._recent = {name: seen for name, seen in self._recent.items() if seen[1] >= oldest}
