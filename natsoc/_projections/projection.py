"""The projection's public face."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, overload

from natsoc._domain.event import Recorded
from natsoc._domain.store import EventStore, check_store
from natsoc._errors import InvalidInput
from natsoc._format.subjects import check_name
from natsoc._format.tokens import Position
from natsoc._projections.definition import Definition, OnError, Start, check_function
from natsoc._projections.handlers import EachEvent, Handler, InBatches
from natsoc._projections.parked import Parked, list_parked, skip_parked
from natsoc._projections.runnable import Runnable
from natsoc._projections.sink import Checkpoint, T
from natsoc._projections.term import Term


class Projection(Runnable, Generic[T]):
    """Feeds the events of `stores`, in stream order, to `await handle(event, target)`.

    `checkpoint` decides what `target` is, and how often an event takes effect:

    - `None`: the model is in memory. Exactly once, and `target` is `None`.
    - `KvCheckpoint()`: at least once, and `target` is `None`.
    - `SqlCheckpoint(engine)`: exactly once, and `target` is a database connection.
    - `LogCheckpoint(log)`: exactly once, and `target` is a unit of work.

    Up to `concurrency` aggregates are handled at once, each in its own order. With `batch_size`,
    the handler gets lists of up to that many events. An event that has failed `park_after` times is
    parked, along with its aggregate's later events, while all other aggregates go on.

    A projection with no stored checkpoint begins at `start`. After a failure it asks `on_error`
    what to do, and by default retries for ever. `clear(target)` empties the read model, for
    `reset`. With `allow_gaps`, a missing message is passed over, and does not stop the projection.
    """

    @overload
    def __init__(
        self: "Projection[None]",
        name: str,
        stores: Sequence[EventStore[Any]],
        handle: Callable[[Recorded[Any], None], Awaitable[object]],
        *,
        checkpoint: None = None,
        start: Start = "beginning",
        on_error: OnError | None = None,
        clear: Callable[[None], Awaitable[object]] | None = None,
        allow_gaps: bool = False,
        concurrency: int = 1,
        batch_size: None = None,
        park_after: int | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self,
        name: str,
        stores: Sequence[EventStore[Any]],
        handle: Callable[[Recorded[Any], T], Awaitable[object]],
        *,
        checkpoint: Checkpoint[T],
        start: Start = "beginning",
        on_error: OnError | None = None,
        clear: Callable[[T], Awaitable[object]] | None = None,
        allow_gaps: bool = False,
        concurrency: int = 1,
        batch_size: None = None,
        park_after: int | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self: "Projection[None]",
        name: str,
        stores: Sequence[EventStore[Any]],
        handle: Callable[[list[Recorded[Any]], None], Awaitable[object]],
        *,
        checkpoint: None = None,
        start: Start = "beginning",
        on_error: OnError | None = None,
        clear: Callable[[None], Awaitable[object]] | None = None,
        allow_gaps: bool = False,
        concurrency: int = 1,
        batch_size: int,
        park_after: int | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self,
        name: str,
        stores: Sequence[EventStore[Any]],
        handle: Callable[[list[Recorded[Any]], T], Awaitable[object]],
        *,
        checkpoint: Checkpoint[T],
        start: Start = "beginning",
        on_error: OnError | None = None,
        clear: Callable[[T], Awaitable[object]] | None = None,
        allow_gaps: bool = False,
        concurrency: int = 1,
        batch_size: int,
        park_after: int | None = None,
    ) -> None: ...

    def __init__(
        self,
        name: str,
        stores: Sequence[EventStore[Any]],
        handle: Callable[[Any, Any], Awaitable[object]],
        *,
        checkpoint: Checkpoint[Any] | None = None,
        start: Start = "beginning",
        on_error: OnError | None = None,
        clear: Callable[[Any], Awaitable[object]] | None = None,
        allow_gaps: bool = False,
        concurrency: int = 1,
        batch_size: int | None = None,
        park_after: int | None = None,
    ) -> None:
        name = check_name("projection", name)
        codecs = []
        if isinstance(stores, Sequence):
            codecs = [check_store(store)._codec for store in stores]
        if not codecs or any(store.log is not stores[0].log for store in stores):
            raise InvalidInput(f"projection {name} needs a list of one or more stores on one log")
        if not isinstance(checkpoint, Checkpoint | None):
            raise InvalidInput(
                "checkpoint must be None, KvCheckpoint(), SqlCheckpoint(engine) or "
                "LogCheckpoint(log)"
            )
        definition = Definition(
            name=name,
            codecs={codec.store: codec for codec in codecs},
            start=start,
            on_error=on_error,
            clear=clear,
            allow_gaps=allow_gaps,
            concurrency=concurrency,
            batch_size=batch_size,
            park_after=park_after,
        )
        check_function("handle", handle, "events" if batch_size else "event", "target")
        if checkpoint:
            has_clear = clear is not None
            checkpoint._check(concurrency=concurrency, batch_size=batch_size, has_clear=has_clear)
        super().__init__(stores[0].log, definition, checkpoint)
        self._handle = handle

    async def parked(self) -> list[Parked]:
        """Return a `Parked` for each aggregate that has parked events, in stream order."""
        session = self._bind()[0].session
        return list_parked(session, await self._read_checkpoint(session.deadline()))

    async def skip(self, position: Position) -> None:
        """Have the worker drop the event at `position` for good, if it is still parked.

        It returns once the event is dropped; called from the projection's own handler, it returns
        at once. It raises `Unavailable` if no worker has dropped the event in time, though a busy
        one still may.
        """
        if position is None:
            raise InvalidInput("skip takes the position of a parked event, not None")
        session = self._bind()[0].session
        sequence = session.stream.check_position(position)

        async def is_parked() -> bool:
            stored = await self._read_checkpoint(session.deadline())
            return stored is not None and stored.is_parked(sequence)

        def drop_here(sequence: int) -> bool:
            return self._runner is not None and self._runner.drop(sequence)

        # The checkpoint may not be written until the handler that calls this has returned.
        if not (self._runner and self._runner.is_calling and drop_here(sequence)):
            await skip_parked(session, self._definition.name, sequence, is_parked, drop_here)

    async def _begin_term(self, term: Term) -> Handler[T]:
        if self._definition.batch_size:
            return InBatches(term, self._handle)
        return EachEvent(term, self._handle)
