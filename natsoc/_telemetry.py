"""The interface through which natsoc reports traces and metrics."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple

from natsoc._format.record import Frame, Record

Counter = Literal["conflicts", "retries", "unknown_outcomes"]
Operation = Literal["execute", "atomically", "load", "commit", "project"]

logger = logging.getLogger("natsoc")
_NOTHING = nullcontext()


class Backlog(NamedTuple):
    """How far a projection is behind, in messages and in time, and what it has parked."""

    lag: int
    lag_time: float
    parked: int


class Warnings:
    """Logs each warning only once, for what can happen on every call."""

    def __init__(self) -> None:
        self._given: set[object] = set()

    def once(self, text: str, about: object = None) -> None:
        """Of several texts `about` one thing, only the first is logged."""
        topic = about or text
        if topic not in self._given:
            self._given.add(topic)
            logger.warning("%s", text)


class Telemetry:
    """Discards all that it is told. The subclasses in `_otel` pass it to OpenTelemetry."""

    has_metrics = False
    has_traces = False

    def span(
        self,
        operation: Operation,
        subject: str = "",
        aggregate_id: str | None = None,
        count: int | None = None,
    ) -> AbstractContextManager[Mapping[str, str] | None]:
        """A span round one operation.

        `subject` names the store or the projection, and `count` is the number of messages. A
        commit's span gives the headers that carry its trace to whoever handles the messages.
        """
        return _NOTHING

    def sending(self, commit: str, messages: Sequence[Frame]) -> None:
        """Tell the open span of a commit its id, and its messages as the caller gave them."""

    def received(self, records: Iterable[Record]) -> None:
        """Tell the open span of a load or a batch which events it passed on."""

    def handling(self, projection: str, record: Record) -> AbstractContextManager[object]:
        """Continue the trace that a stored message carries in its headers."""
        return _NOTHING

    def count(self, counter: Counter) -> None:
        return

    def show_backlog(self, projection: str, read: Callable[[], Backlog]) -> Callable[[], None]:
        """Report a projection's backlog until the returned function is called.

        `read` may be called from any thread.
        """
        return lambda: None
