"""Listing what is parked, and having the worker drop some of it, from any process."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime

from natsoc._errors import Unavailable
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._format.times import to_datetime
from natsoc._format.tokens import Position
from natsoc._log.session import Session
from natsoc._projections import live

_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True, kw_only=True)
class Parked:
    """An aggregate that has `count` parked events, and has had some `since` the given time.

    `position`, `error` and `attempts` are those of the first parked event, which holds back the
    others.
    """

    store: str
    aggregate_id: str
    position: Position
    error: str
    attempts: int
    since: datetime
    count: int
    tenant: str | None = None


def list_parked(session: Session, stored: StoredCheckpoint | None) -> list[Parked]:
    """The checkpoint's parked aggregates, in stream order."""
    return [
        Parked(
            store=each.store,
            aggregate_id=each.id,
            position=session.position(each.sequences[0]),
            error=each.error,
            attempts=each.attempts,
            since=to_datetime(each.since),
            count=len(each.sequences),
            tenant=each.tenant,
        )
        for each in sorted(stored.parked if stored else (), key=lambda each: each.sequences[0])
    ]


async def skip_parked(
    session: Session,
    name: str,
    sequence: int,
    is_parked: Callable[[], Awaitable[bool]],
    drop_here: Callable[[int], bool] = lambda _: False,
) -> None:
    """Have the worker drop a parked event, and return once the checkpoint shows that it has.

    The request is repeated, since a worker that has taken it may be replaced before it stores the
    change. `drop_here` tries a worker in this process first.
    """
    deadline = session.deadline()
    is_taken = False
    while await is_parked():
        if deadline.passed:
            why = "has not yet, as its handler or checkpoint is slow; it may still do so"
            raise Unavailable(
                f"the worker of projection {name} was asked to skip sequence {sequence}, and {why}"
                if is_taken
                else f"no worker of projection {name} answers; start one, and skip it again"
            )
        patience = min(session.connection.max_silence, deadline.remaining)
        if drop_here(sequence) or await live.ask_to_skip(session, name, sequence, patience):
            is_taken = True
        await asyncio.sleep(_POLL_SECONDS)
