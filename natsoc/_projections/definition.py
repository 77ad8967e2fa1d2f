"""A projection's arguments."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal

from natsoc._domain.codec import Codec
from natsoc._domain.event import Recorded
from natsoc._errors import InvalidInput
from natsoc._format.buckets import StoredCheckpoint
from natsoc._format.record import Record, stored_time
from natsoc._format.tokens import Position
from natsoc._log.session import Session
from natsoc._projections.sink import T

Start = Literal["beginning", "now"] | Position
Answer = Literal["retry", "skip", "stop"]
OnError = Callable[[Exception, Record, int], Awaitable[Answer | None]]


@dataclass(frozen=True, slots=True)
class Definition(Generic[T]):
    name: str
    codecs: Sequence[Codec[Any]]
    handle: Callable[[Recorded[Any], T], Awaitable[object]]
    start: Start
    on_error: OnError | None
    clear: Callable[[T], Awaitable[object]] | None
    allow_gaps: bool

    def __post_init__(self) -> None:
        if not isinstance(self.start, Position) and self.start not in ("beginning", "now"):
            raise InvalidInput(
                f'start must be "beginning", "now" or a Position, not {self.start!r:.60}'
            )
        _check_function("handle", self.handle, "event", "target")
        if self.on_error is not None:
            _check_function("on_error", self.on_error, "error", "record", "attempt")
        if self.clear is not None:
            _check_function("clear", self.clear, "target")

    async def run_clear(self, target: T) -> None:
        if self.clear:
            if not inspect.isawaitable(clearing := self.clear(target)):
                raise InvalidInput("clear must be an async function; write `async def`")
            await clearing

    async def first_checkpoint(self, session: Session) -> StoredCheckpoint:
        record, start = None, self.start if isinstance(self.start, Position) else None
        sequence = session.stream.check_position(start)
        if self.start == "now":
            sequence, record = await session.head(">", session.deadline())
        time = stored_time(record) if record else 0
        return StoredCheckpoint(str(session.position(sequence)), time)


def _check_function(name: str, function: Callable[..., object], *parameters: str) -> None:
    """Left to the run, such a mistake would be a failure that is retried for ever."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*parameters)
    except ValueError:
        return  # Some built-in functions have no signature.
    except TypeError as error:
        wanted = ", ".join(parameters)
        raise InvalidInput(f"{name} must be an async function of ({wanted}): {error}") from None
