"""Whether a checkpoint is of the history that the stream has now.

A restore gives sequences out again. A checkpoint from before it is then ahead of writes that the
read model has never seen, and no worker may be running to notice.
"""

import asyncio

from natsoc._errors import NatsocError, Unavailable
from natsoc._log.session import Stream
from natsoc._projections.state import ProjectionState


class Confirmer:
    """Asks the stream whether it still has the message at the checkpoint.

    A confirmation holds until the log next fetches its stream's description. Callers that wait at
    the same time share one request.
    """

    def __init__(self, state: ProjectionState) -> None:
        self._state = state
        self._confirmed_with: Stream | None = None
        self._asking: asyncio.Task[NatsocError | None] | None = None

    def is_confirmed(self) -> bool:
        session = self._state.session
        return session.is_ready() and session.stream is self._confirmed_with

    async def confirm(self, seconds: float) -> NatsocError | None:
        """Return why the checkpoint cannot be relied on, or `None` if it can."""
        session = self._state.session
        if self._asking is None or self._asking.done():
            self._asking = session.connection.start_task(self._ask(), "natsoc confirm")
        asking = self._asking
        await asyncio.wait([asking], timeout=seconds)
        if asking.done() and not asking.cancelled():
            return asking.result()
        return Unavailable(f"stream {session.stream.name} did not confirm the checkpoint in time")

    async def _ask(self) -> NatsocError | None:
        session = self._state.session
        stored = self._state.checkpoint
        sequence = stored.sequence if stored else 0
        if stored and sequence:
            try:
                await session.reader.check_not_replaced(sequence, stored.time, session.deadline())
            except NatsocError as error:
                self._confirmed_with = None
                return error
            self._confirmed_with = session.stream
        return None
