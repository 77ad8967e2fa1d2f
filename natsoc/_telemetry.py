"""Where the core reports what it does. This version discards it; `_otel` has the other."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Literal

from natsoc._format.record import Record

Counter = Literal["conflicts", "retries", "unknown_outcomes"]
Operation = Literal["execute", "atomically", "load", "commit", "project"]

_NOTHING = nullcontext()


class Telemetry:
    def span(
        self,
        operation: Operation,
        subject: str = "",
        aggregate_id: str | None = None,
        count: int | None = None,
    ) -> AbstractContextManager[object]:
        """`subject` names the store or projection, and `count` the messages, where there is one."""
        return _NOTHING

    def context(self) -> Mapping[str, str] | None:
        """The headers that carry the present trace to whoever handles a message."""
        return None

    def handling(self, projection: str, record: Record) -> AbstractContextManager[object]:
        """Continue the trace that a stored message carries in its headers."""
        return _NOTHING

    def count(self, counter: Counter) -> None:
        return

    def lag(self, projection: str, messages: int) -> None:
        return


def for_stream(stream: str) -> Telemetry:
    """An application that has set up OpenTelemetry has imported it; others pay no import."""
    if "opentelemetry.trace" in sys.modules or "opentelemetry.metrics" in sys.modules:
        found: Telemetry = import_module("natsoc._otel").for_stream(stream)
        return found
    return Telemetry()
