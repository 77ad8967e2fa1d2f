"""The figures that a term gives to the gauges: its lag, its oldest event's age, what is parked."""

import asyncio
from contextlib import suppress
from time import time_ns

from natsoc._errors import NatsocError
from natsoc._format.record import stored_time
from natsoc._projections.source import CommitSource
from natsoc._projections.term import Term
from natsoc._telemetry import Backlog
from natsoc._time import Deadline

_UPDATE_SECONDS = 1.0


async def show_backlog(term: Term, source: CommitSource) -> None:
    """Keep the figures current until cancelled. The gauges may read them in another thread."""
    session = term.session
    schedule = term.schedule
    head = term.head
    oldest = None

    def read() -> Backlog:
        lag = max(head, source.tail.head) - max(term.state.reached, 0)
        item = oldest  # The event loop may replace `oldest` while this runs.
        age = time_ns() - stored_time(item.record) if item and not schedule.is_idle else 0
        return Backlog(max(lag, 0), max(age, 0) / 1e9, schedule.parking.count)

    hide = session.telemetry.show_backlog(term.state.name, read)
    try:
        while True:
            await asyncio.sleep(_UPDATE_SECONDS)
            oldest = schedule.oldest
            if oldest:  # A source that is far behind hears of no new head, so ask for it.
                with suppress(NatsocError):
                    head, _ = await session.head(
                        ">", Deadline.after(session.connection.max_silence)
                    )
    finally:
        hide()
