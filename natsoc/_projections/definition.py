"""A projection's arguments."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal

from natsoc._checks import check_count
from natsoc._domain.codec import Codec
from natsoc._errors import InvalidInput
from natsoc._exposure import as_raised
from natsoc._format.checkpoints import BEGINNING, LastEvent, StoredCheckpoint
from natsoc._format.commits import event_id, is_marker
from natsoc._format.record import Record, stored_time
from natsoc._format.tokens import Position
from natsoc._log.session import Session
from natsoc._projections.jobs import Item, Rules
from natsoc._projections.parking import ParkingLimits
from natsoc._projections.sink import CheckpointStore, T

Start = Literal["beginning", "now"] | Position
OnErrorAnswer = Literal["retry", "skip", "stop"]
OnError = Callable[[Exception, Record, int], Awaitable[OnErrorAnswer | None]]

LOOK_AHEAD = 10_000
"""Events. It also bounds `concurrency` and `batch_size`, which could never be reached above it."""


class Stopped(Exception):
    """The run ends, over the error that is the cause."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Definition(Generic[T]):
    name: str
    """The checkpoint's."""
    codecs: Mapping[str, Codec[Any]]  # by the store's name
    kind: str = "projection"
    """What messages call it."""
    start: Start = "beginning"
    on_error: OnError | None = None
    clear: Callable[[T], Awaitable[object]] | None = None
    allow_gaps: bool = False
    drops_torn: bool = False
    """With `allow_gaps`: whether it leaves a torn commit out, as a repair will."""
    concurrency: int = 1
    batch_size: int | None = None
    park_after: int | None = None
    digest: Callable[[], str] = str
    """Of its code, if it keeps values that have to follow that."""

    def __post_init__(self) -> None:
        if not isinstance(self.start, Position) and self.start not in ("beginning", "now"):
            raise InvalidInput(
                f'start must be "beginning", "now" or a Position, not {self.start!r:.60}'
            )
        check_size("concurrency", self.concurrency)
        if self.batch_size is not None:
            check_size("batch_size", self.batch_size)
            if self.concurrency > 1:
                raise InvalidInput(
                    "batch_size cannot go with concurrency, since batches are in stream order; "
                    "give one of the two"
                )
        if self.park_after is not None:
            check_count("park_after", self.park_after, least=1)
        if self.on_error is not None:
            check_function("on_error", self.on_error, "error", "record", "attempt")
        if self.clear is not None:
            check_function("clear", self.clear, "target")

    @property
    def title(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def filters(self) -> tuple[str, ...]:
        return tuple(codec.layout.every for codec in self.codecs.values())

    @property
    def clears_first(self) -> bool:
        """Whether a model that has outlived its checkpoint can be built again in full."""
        return self.clear is not None and self.start == "beginning"

    @property
    def could_repeat(self) -> bool:
        """Whether a model that has outlived its checkpoint would get its events a second time."""
        return not self.clears_first and self.start != "now"

    @property
    def is_personal(self) -> bool:
        """Whether one of its stores has a keyring."""
        return any(codec.sealing for codec in self.codecs.values())

    def rules(self, session: Session, store: CheckpointStore[T]) -> Rules:
        # The checkpoint lists unfinished and parked events, and has to fit into one message.
        return Rules(
            self.concurrency,
            self.batch_size or 1,
            self.park_after,
            one_round=store.durable and not (store.transactional or store.idempotent),
            look_ahead=min(LOOK_AHEAD, max(1, session.max_payload // 80)),
            parking=ParkingLimits(size=session.max_payload * 2 // 3),
        )

    async def unseal(self, session: Session, items: Sequence[Item]) -> None:
        """Give them their secrets, with keys that exist now."""
        for store, codec in self.codecs.items():
            if codec.sealing and (own := [item for item in items if item.aggregate[0] == store]):
                records = [item.record for item in own]
                secrets = await codec.unseal(session, records, session.deadline())
                for item in own:
                    item.secrets = secrets.get(item.record.sequence)

    async def ask_on_error(self, error: Exception, record: Record, attempt: int) -> OnErrorAnswer:
        error = as_raised(error)
        try:
            answer = (self.on_error and await self.on_error(error, record, attempt)) or "retry"
            if answer not in ("retry", "skip", "stop"):
                raise InvalidInput(
                    f'on_error must answer "retry", "skip" or "stop", not {answer!r}'
                )
        except Exception as broken:
            raise Stopped from broken
        if answer == "stop":
            raise Stopped from error
        return answer

    async def run_clear(self, target: T, failures: list[Exception]) -> None:
        """What it raises is also added to `failures`, to be told from the checkpoint's errors."""
        try:
            if self.clear:
                if not inspect.isawaitable(clearing := self.clear(target)):
                    raise InvalidInput("clear must be an async function; write `async def`")
                await clearing
        except Exception as error:
            failures.append(error)
            raise

    async def first_checkpoint(self, session: Session) -> StoredCheckpoint:
        start = self.start if isinstance(self.start, Position) else None
        sequence = session.stream.check_position(start)
        head, newest = await session.head(">", session.deadline())
        time = 0
        last_event = None if sequence else BEGINNING
        if self.start == "now":
            sequence = head
            time = stored_time(newest) if newest else 0
            last_event = await self._last_event(session, head)
        return StoredCheckpoint(
            str(session.position(sequence)),
            time,
            stores=tuple(self.codecs),
            filters=self.filters,
            began=sequence,
            digest=self.digest(),
            first_head=head,
            last_event=last_event,
        )

    async def _last_event(self, session: Session, head: int) -> LastEvent | None:
        """The newest of its own stores, since a purge may take another's without waiting."""
        heads = await session.heads(self.filters, session.deadline())
        sequence, record = max(heads, key=lambda each: each[0])
        if record is None:
            return BEGINNING
        is_sure = sequence <= head and not is_marker(record)
        return LastEvent(sequence, event_id(record)) if is_sure else None


def check_size(name: str, value: int) -> int:
    if check_count(name, value, least=1) > LOOK_AHEAD:
        raise InvalidInput(f"{name} can be at most {LOOK_AHEAD:,}, not {value:,}")
    return value


def check_function(
    name: str, function: Callable[..., object], *parameters: str, kind: str = "an async"
) -> None:
    """Left to the run, such a mistake would be a failure that is retried for ever."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*parameters)
    except ValueError:
        return  # Some built-in functions have no signature.
    except TypeError as error:
        wanted = ", ".join(parameters)
        raise InvalidInput(f"{name} must be {kind} function of ({wanted}): {error}") from None
