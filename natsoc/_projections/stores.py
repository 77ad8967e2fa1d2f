"""Whose a checkpoint is, and what happens when a deployment changes a projection's stores.

A checkpoint names the stores that it has been moved for.

- A projection that shares none of them is a namesake. It takes no lease, and satisfies no `wait`.
- A store that is dropped keeps its `Place`, so that it can be added again, as when two versions
  take turns, and go on from there.
- An added store's events behind the checkpoint are handled first. That is meant for a rolling
  deployment, so they must be under a day old: the model gets them later than it would have.

Stores catch up in *legs*. Those that are furthest behind go on until they reach the next ones, and
so all go in stream order. Meanwhile only their places move, and the checkpoint's position does not.
"""

from collections.abc import Mapping
from time import time_ns
from typing import Any, NamedTuple

from natsoc._domain.codec import Codec
from natsoc._errors import InvalidInput, NatsocError
from natsoc._format.checkpoints import Ahead, Place, StoredCheckpoint
from natsoc._format.commits import commit_start
from natsoc._format.record import Record, original_time
from natsoc._format.tokens import Position
from natsoc._log.session import Session
from natsoc._projections.definition import Definition
from natsoc._telemetry import logger
from natsoc._time import Deadline

_DAY = 24 * 3600 * 10**9


def refusal(definition: Definition[Any], stored: StoredCheckpoint) -> InvalidInput | None:
    """Why this checkpoint is not for this projection to work, or to wait for."""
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
    """`stored`, as a worker with these stores takes it over. It raises if that would be wrong."""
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
        first = await _first_unhandled(definition, session, place, _end(stored), session.deadline())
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
    """Those of its stores for which the checkpoint's position does not vouch."""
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
    """For a `sequence` that the checkpoint has reached: raise if one of the stores has not."""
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


def _end(place: Place | StoredCheckpoint) -> int:
    """The last sequence that is finished."""
    return place.ahead.sequence if place.ahead else place.sequence


async def _first_unhandled(
    definition: Definition[Any], session: Session, place: Place, up_to: int, deadline: Deadline
) -> Record | None:
    if place.sequence >= up_to:
        return None
    filter = definition.codecs[place.store].layout.every
    first = await session.next_match(filter, place.sequence, deadline, 0)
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
    after_it: tuple[Place, ...] = ()
    """The checkpoint's `behind` once these stores have got there."""

    def behind(self, position: int, ahead: Ahead | None) -> tuple[Place, ...]:
        if self.until is not None and position >= self.until:
            return self.after_it
        others = [place for place in self.after_it if place.store not in self.codecs]
        return (*others, *(Place(store, position, ahead) for store in self.codecs))


def next_leg(definition: Definition[Any], session: Session, stored: StoredCheckpoint) -> Leg:
    places = sorted(lagging(definition, stored), key=lambda place: place.sequence)
    if not places:
        return Leg(definition.codecs, stored)
    last = places[0]
    moving = [p.store for p in places if (p.sequence, p.ahead) == (last.sequence, last.ahead)]
    goal = next((place for place in places if place.store not in moving), None)
    after_it = [place for place in stored.behind if place.store not in moving]
    if goal:
        after_it += [Place(store, goal.sequence, goal.ahead) for store in moving]
    position = str(session.position(last.sequence))
    return Leg(
        {store: definition.codecs[store] for store in moving},
        stored._replace(position=position, time=0, ahead=last.ahead),
        _end(goal or stored),
        tuple(after_it),
    )
