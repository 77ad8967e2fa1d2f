"""Noticing a store that was added to a projection whose checkpoint has passed its history."""

from collections.abc import Sequence
from typing import Any

from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._format.tokens import Position
from natsoc._log.session import Session
from natsoc._projections.definition import Definition
from natsoc._telemetry import logger


async def note_stores(
    definition: Definition[Any], session: Session, stored: StoredCheckpoint
) -> StoredCheckpoint:
    """`stored`, with the stores that this worker reads, and those of them that came too late."""
    start = definition.start.sequence if isinstance(definition.start, Position) else 0
    passed = stored.ahead.sequence if stored.ahead else Position.parse(stored.position).sequence
    late = [store for store in stored.late_stores if store in definition.codecs]
    for store, codec in definition.codecs.items():
        if stored.stores and store not in stored.stores and passed > start:
            first = await session.next_match(codec.layout.every, start, session.deadline(), 0)
            if first and first.sequence <= passed:
                late.append(store)
    if late and definition.start == "now":  # It wants no history, so one warning will do.
        logger.warning("%s", describe_late(definition.name, late))
        late = []
    return stored._replace(stores=tuple(definition.codecs), late_stores=tuple(late))


def describe_late(name: str, stores: Sequence[str]) -> str:
    return (
        f"projection {name} has not handled the earlier events of {' and '.join(stores)}, which "
        "it began to read when its checkpoint had passed them; reset it, or run it under a new name"
    )
