"""Whose a checkpoint is, and what happens when a deployment changes a projection's stores.

A checkpoint names the stores whose events it covers.

- A projection that shares none of those stores only happens to have the same name. It may not take
  the lease, and the checkpoint satisfies no `wait` of its.
- A store that is dropped keeps its `Place` in the checkpoint. If it is added again, as when two
  versions take turns, it goes on from there.
- When a store is added, its events behind the checkpoint are handled first. The model gets them out
  of order, which is meant only for a rolling deployment, so they must be under a day old.

Added stores catch up in *legs*, one leg a term. The stores that are furthest behind go on until
they reach the next ones, so that all of them go in stream order. Meanwhile only their places move,
and the checkpoint's position does not.
"""

from collections.abc import Mapping
from time import time_ns
from typing import Any, NamedTuple

from natsoc._domain.codec import Codec
from natsoc._errors import InvalidInput, NatsocError
from natsoc._format.checkpoints import Ahead, Place, StoredCheckpoint
from natsoc._format.commits import commit_start
from natsoc._format.record import Locator, Record, original_time
from natsoc._format.tokens import Position
from natsoc._log.session import Session
from natsoc._projections.definition import Definition
from natsoc._telemetry import logger
from natsoc._time import Deadline

_DAY = 24 * 3600 * 10**9


def refusal(definition: Definition[Any], stored: StoredCheckpoint) -> InvalidInput | None:
    """Why this projection may neither work nor wait on this checkpoint; `None` if it may."""
    if stored.state == "superseded":
        return InvalidInput(stored.error_text)
    if stored.stores and definition.codecs.keys().isdisjoint(stored.stores):
        return InvalidInput(
            f"{definition.title} belongs to store {' and '.join(stored.stores)}, so it cannot be "
            f"on {' and '.join(definition.codecs)} too; give this one another name, or reset it if "
            "the other is gone for good"
        )
    return None


async def with_own_stores(
    definition: Definition[Any], session: Session, stored: StoredCheckpoint, *, warns: bool = True
) -> StoredCheckpoint:
    """Return `stored` as a worker with the stores of `definition` takes it over.

    Raises `InvalidInput` if a store was added whose earlier events can no longer be handled.
    """
    places = {place.store: place for place in stored.behind}
    for store in stored.stores:
        if store not in definition.codecs:
            event = stored.last_event.id if stored.last_event else None
            places.setdefault(store, Place(store, stored.sequence, stored.ahead, event))
    for place in lagging(definition, stored):
        store = place.store
        if store in stored.stores and store not in stored.late_stores:
            continue  # It was accepted before, and is catching up.
        places.pop(store, None)
        end = end_of(stored).sequence
        first = await _first_unhandled(definition, session, place, end, session.deadline())
        if first is None:
            continue
        why = _why_too_late(stored, store, first)
        if why is None:
            after = max(place.sequence, commit_start(first) - 1)
            places[store] = Place(store, after, place.ahead)
        elif definition.start != "now":
            raise InvalidInput(
                f"{definition.title} has not handled the earlier events of store {store}, and "
                f'{why}; reset it, run it under a new name, or give it start="now" to do without '
                "them"
            )
        elif warns:
            logger.warning("%s does without the earlier events of %s", definition.title, store)
    return stored._replace(
        stores=tuple(definition.codecs),
        filters=definition.filters,
        late_stores=(),
        behind=tuple(places.values()),
        began=_began(definition, stored),
    )


def lagging(definition: Definition[Any], stored: StoredCheckpoint) -> list[Place]:
    """The places of the projection's stores that may be behind the checkpoint's position."""
    places = {place.store: place for place in stored.behind}
    for store in definition.codecs:
        is_added = stored.stores and store not in stored.stores
        if is_added or store in stored.late_stores:
            places.setdefault(store, Place(store, _began(definition, stored)))
    return [place for store, place in places.items() if store in definition.codecs]


async def check_handled(
    definition: Definition[Any],
    session: Session,
    stored: StoredCheckpoint,
    sequence: int,
    deadline: Deadline,
) -> None:
    """For a `sequence` that the checkpoint has reached: raise if an added store has not."""
    for place in lagging(definition, stored):
        if first := await _first_unhandled(definition, session, place, sequence, deadline):
            raise NatsocError(
                f"store {place.store} was added, and its event at sequence {first.sequence} is "
                "not handled"
            )


def _began(definition: Definition[Any], stored: StoredCheckpoint) -> int:
    if stored.began is not None:
        return stored.began
    return definition.start.sequence if isinstance(definition.start, Position) else 0


def end_of(place: Place | StoredCheckpoint) -> Locator:
    """The furthest message that is finished. It is beyond the position if some are `ahead`."""
    if place.ahead:
        return Locator(place.ahead.sequence, place.ahead.time)
    return Locator(place.sequence, place.time if isinstance(place, StoredCheckpoint) else 0)


async def _first_unhandled(
    definition: Definition[Any], session: Session, place: Place, up_to: int, deadline: Deadline
) -> Record | None:
    if place.sequence >= up_to:
        return None
    filter = definition.codecs[place.store].layout.every
    first = await session.reader.next_match(filter, place.sequence, deadline, 0)
    return first if first and first.sequence <= up_to else None


def _why_too_late(stored: StoredCheckpoint, store: str, first: Record) -> str | None:
    if store in stored.late_stores:
        return "has handled later ones"
    if stored.began is None:  # That release forgets the place of a store that it does not read.
        return "an earlier natsoc, which wrote its checkpoint last, may have lost track of them"
    if time_ns() - original_time(first) > _DAY:
        return "some are over a day old"
    return None


class Leg(NamedTuple):
    """What one term reads. Mostly that is all the stores, from the checkpoint on, without end."""

    codecs: Mapping[str, Codec[Any]]
    start: StoredCheckpoint
    until: int | None = None
    """The sequence at which a leg of stores that are catching up ends."""
    after_it: tuple[Place, ...] = ()
    """The checkpoint's `behind` once this leg's stores have reached `until`."""

    def behind(self, position: int, ahead: Ahead | None) -> tuple[Place, ...]:
        """The checkpoint's `behind` when this leg's stores are at `position`."""
        if self.until is not None and position >= self.until:
            return self.after_it
        others = [place for place in self.after_it if place.store not in self.codecs]
        return (*others, *(Place(store, position, ahead) for store in self.codecs))


def next_leg(definition: Definition[Any], session: Session, stored: StoredCheckpoint) -> Leg:
    places = sorted(lagging(definition, stored), key=lambda place: place.sequence)
    if not places:
        return Leg(definition.codecs, stored)
    last = places[0]
    moving = [
        place.store
        for place in places
        if place.sequence == last.sequence and place.ahead == last.ahead
    ]
    goal = next((place for place in places if place.store not in moving), None)
    after_it = [place for place in stored.behind if place.store not in moving]
    if goal:
        after_it += [Place(store, goal.sequence, goal.ahead) for store in moving]
    position = str(session.position(last.sequence))
    return Leg(
        {store: definition.codecs[store] for store in moving},
        stored._replace(position=position, time=0, ahead=last.ahead),
        end_of(goal or stored).sequence,
        tuple(after_it),
    )
