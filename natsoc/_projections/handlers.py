"""Calling the application's handler: with each event, or with lists of them."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from inspect import isawaitable, iscoroutinefunction
from typing import Any, Generic

from natsoc._domain.context import NO_CONTEXT, current_context, handling
from natsoc._domain.event import Recorded
from natsoc._domain.removal import in_handler
from natsoc._errors import InvalidInput, NatsocError
from natsoc._format.events import stored_version
from natsoc._projections.definition import Stopped
from natsoc._projections.jobs import Item, Job, calls_of
from natsoc._projections.sink import Handle, T
from natsoc._projections.term import Term


class Handler(ABC, Generic[T]):
    """Gives effect to one term's events."""

    @abstractmethod
    async def handle(self, job: Job, rounds: Iterator[list[Item]], target: T) -> None:
        """Give effect to the events of `rounds`, except those that have `passed` or `parks` set.

        If this raises, the events in `job.in_hand` are blamed.
        """

    def note_done(self, job: Job) -> None:
        """Called once the job's finished rounds have taken effect for good."""
        return


class _Calling(Handler[T]):
    """A handler that decodes events, and calls the application's function."""

    def __init__(self, term: Term, handle: Callable[[Any, T], Awaitable[object]]) -> None:
        self._name = term.definition.name
        self._codecs = term.definition.codecs
        self._call = term.state.store.wrap(_insisting_on_async(handle))
        self._is_final = not term.state.store.transactional
        """Whether a call's effects stay, whatever becomes of its job."""

    def _decode(self, item: Item) -> Recorded[Any] | None:
        """`None` if the event's store ignores its name."""
        record = item.record
        store, id = item.aggregate
        if (codec := self._codecs.get(store)) is None:
            raise NatsocError(
                f"projection {self._name} has a parked event of store {store}, which it no longer "
                "reads; add that store again, or skip the event"
            )
        data = codec.decode(record, item.secrets)
        return None if data is None else Recorded(record, data, store, id, stored_version(record))


class EachEvent(_Calling[T]):
    """Calls the application once for each event."""

    def __init__(self, term: Term, handle: Callable[[Any, T], Awaitable[object]]) -> None:
        super().__init__(term, handle)
        telemetry = term.session.telemetry
        call = self._call

        async def call_in_span(event: Recorded[Any], target: T) -> None:
            with telemetry.handling(self._name, event._record):
                await call(event, target)

        if telemetry.has_traces:
            self._call = call_in_span

    async def handle(self, job: Job, rounds: Iterator[list[Item]], target: T) -> None:
        in_handler.set(True)  # for this job's own task
        try:
            for items in rounds:
                for item in items:
                    if item.passed or item.parks:
                        continue
                    job.in_hand = (item,)
                    if event := self._decode(item):
                        job.given.append(item)
                        current_context.set(handling(event))
                        await self._call(event, target)
                    item.passed = self._is_final
        finally:
            current_context.set(NO_CONTEXT)


class InBatches(_Calling[T]):
    """Calls the application with lists of up to `batch_size` events."""

    def __init__(self, term: Term, handle: Callable[[Any, T], Awaitable[object]]) -> None:
        super().__init__(term, handle)
        self._size = term.schedule.rules.batch_size

    async def handle(self, job: Job, rounds: Iterator[list[Item]], target: T) -> None:
        in_handler.set(True)
        for items in rounds:
            for call in calls_of(items, self._size):
                await self._handle_batch(job, call, target)
                if self._is_final:
                    for item in call:
                        item.passed = True

    async def _handle_batch(self, job: Job, items: list[Item], target: T) -> None:
        events = []
        given = []
        for item in items:
            job.in_hand = (item,)
            if event := self._decode(item):
                events.append(event)
                given.append(item)
        if events:
            job.in_hand = given
            job.given += given
            await self._call(events, target)


def _insisting_on_async(handle: Handle[T]) -> Handle[T]:
    def call(given: Any, target: T) -> Awaitable[object]:
        handling = handle(given, target)
        if not isawaitable(handling):
            # A plain function has had its effects by now, and a retry would repeat them.
            raise Stopped from InvalidInput("handle must be an async function; write `async def`")
        return handling

    return handle if iscoroutinefunction(handle) else call
