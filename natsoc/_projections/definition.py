"""A projection's arguments, checked, and what follows from them."""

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
"""The most unfinished events that a term holds. It also bounds `concurrency` and `batch_size`."""


class Stopped(Exception):
    """Ends the run. The caller of `run` gets this exception's `__cause__`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Definition(Generic[T]):
    """What a projection, a table of states or a timer is. It is the same for every run."""

    name: str
    """The name under which the checkpoint is stored."""
    codecs: Mapping[str, Codec[Any]]  # by the store's name
    kind: str = "projection"
    """The word for it in messages: "projection" or "timer"."""
    start: Start = "beginning"
    on_error: OnError | None = None
    clear: Callable[[T], Awaitable[object]] | None = None
    allow_gaps: bool = False
    drops_torn: bool = False
    """With `allow_gaps`: whether a torn commit is left out, as a repair would leave it out."""
    concurrency: int = 1
    batch_size: int | None = None
    park_after: int | None = None
    digest: Callable[[], str] = str
    """Gives a digest of the code that derives its values, or "" if it derives none."""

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
        """Set each item's `secrets`, by decrypting its personal values with the present keys."""
        for store, codec in self.codecs.items():
            if not codec.sealing:
                continue
            own = [item for item in items if item.aggregate[0] == store]
            if own:
                records = [item.record for item in own]
                secrets = await codec.unseal(session, records, session.deadline())
                for item in own:
                    item.secrets = secrets.get(item.record.sequence)

    async def ask_on_error(self, error: Exception, record: Record, attempt: int) -> OnErrorAnswer:
        """Return "retry" or "skip". Raises `Stopped` if `on_error` answers "stop", or fails."""
        error = as_raised(error)
        if not self.on_error:
            return "retry"
        try:
            answer = await self.on_error(error, record, attempt) or "retry"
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
        """Call `clear`, if there is one.

        An error of `clear` is added to `failures` as well as raised, so that the caller can tell it
        from an error of the checkpoint's store.
        """
        try:
            if self.clear:
                clearing = self.clear(target)
                if not inspect.isawaitable(clearing):
                    raise InvalidInput("clear must be an async function; write `async def`")
                await clearing
        except Exception as error:
            failures.append(error)
            raise

    async def first_checkpoint(self, session: Session) -> StoredCheckpoint:
        """The checkpoint from which a new or a reset projection begins, as `start` says."""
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
        """The newest event of the projection's own stores, or `None` if that is not certain.

        Another store's event would not do: a purge may delete it without waiting for this
        projection.
        """
        heads = await session.reader.heads(self.filters, session.deadline())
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
    """Raise `InvalidInput` unless `function` can be called with these parameters.

    Were such a mistake first met in the run, it would be a failure that is retried for ever.
    """
    try:
        inspect.signature(function, follow_wrapped=False).bind(*parameters)
    except ValueError:
        return  # Some built-in functions have no signature.
    except TypeError as error:
        wanted = ", ".join(parameters)
        raise InvalidInput(f"{name} must be {kind} function of ({wanted}): {error}") from None
