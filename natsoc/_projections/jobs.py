"""The schedule's units of work, and how events are divided among them.

- An *item* is an event that has been read, and is not finished.
- A *track* is a queue of items that must be handled in order. With concurrency each aggregate has
  its own track; without, one track holds all events. A track runs one job at a time, and a failure
  holds up only its own track.
- A *job* is the items from the front of a track that are handled under one write of the checkpoint.
  With concurrency it is a single event.
- A *round* is a part of a job, made of whole commits. A job may end after any round.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

from natsoc._domain.personal.sealing import Secrets
from natsoc._errors import NatsocError
from natsoc._format.checkpoints import ParkedEvents, Stuck
from natsoc._format.record import Locator, Record
from natsoc._projections.parking import AggregateKey, Parking, ParkingLimits, Reason


class Rules(NamedTuple):
    """The limits within which a schedule works."""

    concurrency: int
    batch_size: int
    park_after: int | None
    one_round: bool
    """Whether a job has only one round, so that a crash repeats the fewest effects. It is set
    where effects can neither be rolled back nor be repeated without harm."""
    look_ahead: int
    """The most unfinished events to hold in memory."""
    parking: ParkingLimits


@dataclass(slots=True, eq=False)
class Item:
    """An event that has been read, and is not finished."""

    record: Record
    aggregate: AggregateKey
    before: Locator
    """The end of the commit before its own. So the events of one commit have equal `before`."""
    secrets: Secrets | None = None
    passed: bool = False
    """Whether it must not reach the handler again: it was skipped, or its effect is final."""
    parks: Reason | None = None
    """If set, the event is not handled, and is parked for this reason when its job finishes."""
    cut: bool = False
    """Whether a new call of the handler begins here. At a commit's start, a new job does too."""
    failures: int = 0


class ParkingFull(NatsocError):
    """An event has to be parked behind others of its aggregate, and there is no room."""


class Failure(NamedTuple):
    error: Exception
    record: Record
    items: Sequence[Item]
    """The events that may be skipped or parked. Empty if no event is at fault."""


@dataclass(slots=True, eq=False)
class Track:
    """A queue of events that are handled in order: one aggregate's, or with no concurrency all."""

    key: AggregateKey | None
    items: deque[Item] = field(default_factory=deque)
    unreported: Failure | None = None
    """A failure in a later commit of the track. It is reported once those before are stored."""
    stuck: Stuck | None = None
    """The event that the track last failed on."""
    attempt: int = 0
    """How many attempts at that event have failed."""
    counted: int = 0
    """How many of those failures count towards parking it."""
    has_parks: bool = False
    """Whether any of its items may have `parks` set."""


@dataclass(slots=True, eq=False)
class Job:
    """Events of one track that are handled under one write of the checkpoint."""

    track: Track
    rounds: list[list[Item]]
    """Each round is one or more whole commits. With concurrency, a job is a single event."""
    retries: ParkedEvents | None = None
    """If set, the job retries the first of these. Whoever runs it reads that into `rounds`."""
    began: float = 0
    failure: Failure | None = None
    """If set, the job has nothing to run, and only this failure to deal with."""
    done: int = 0
    """How many rounds have been handled."""
    in_hand: Sequence[Item] = ()
    """The events that are being decoded or handled."""
    given: list[Item] = field(default_factory=list)
    """The events that the handler has been called with."""

    def items_done(self) -> list[Item]:
        return list(chain.from_iterable(self.rounds[: self.done]))


def plan(track: Track, parking: Parking, rules: Rules, one_commit: bool) -> list[list[Item]]:
    """The rounds of the track's next job.

    The list is empty if the first commit has an event that must be parked, and there is no room.
    """
    rounds: list[list[Item]] = []
    in_last_round = 0  # how many of its events go to the handler
    for commit in commits_of(track, rules):
        if rounds and (commit[0].cut or one_commit):
            break
        wanted = len(commit)
        if parking.count or track.has_parks:
            track.has_parks = True
            after = hold_back(commit, parking, rules.parking)
            if after is None:
                break
            wanted -= after.count - parking.count
            parking = after
        fits = in_last_round + wanted <= rules.batch_size or not in_last_round or not wanted
        if rounds and fits:
            rounds[-1] += commit
            in_last_round += wanted
        elif rounds and rules.one_round:
            break
        else:
            rounds.append(commit)
            in_last_round = wanted
    return rounds


def no_room(track: Track) -> Failure:
    """The failure of a track for which `plan` has given no rounds."""
    record = next(item.record for item in track.items if item.parks)
    error = ParkingFull(
        f"sequence {record.sequence} has to be parked, but no more can be; mend or skip what is "
        "parked"
    )
    return Failure(error, record, ())


def commits_of(track: Track, rules: Rules) -> Iterator[list[Item]]:
    """The track's events, commit by commit. With concurrency, only its first event."""
    if rules.concurrency > 1:
        return iter([[track.items[0]]])
    # This runs for every commit, and `map` is quicker than a generator.
    return map(list, map(itemgetter(1), groupby(track.items, attrgetter("before"))))


def hold_back(commit: list[Item], parking: Parking, limits: ParkingLimits) -> Parking | None:
    """Set `parks` on the events whose aggregates already have parked events.

    Returns what will be parked after this commit, or `None` if that exceeds the limits.
    """
    after = parking
    for item in commit:
        if not (after.count or item.parks):
            continue
        if not (item.parks and item.parks.attempts):
            behind = not item.passed and item.aggregate in after.by_aggregate
            item.parks = Reason() if behind else None
        if item.parks:
            after = after.add(item.aggregate, item.record.sequence, item.parks, 0)
    return after if after is parking or after.fits(limits) else None


def wanted_in(items: Iterable[Item]) -> list[Item]:
    """The items that are to reach the handler."""
    return [item for item in items if not (item.passed or item.parks)]


def calls_of(items: Iterable[Item], size: int) -> list[list[Item]]:
    """Divide a round's wanted items into the lists that the handler is called with."""
    calls: list[list[Item]] = []
    is_open = False  # whether the last call takes further items
    for item in items:
        is_open = is_open and not item.cut and len(calls[-1]) < size
        if item.passed or item.parks:
            continue
        if is_open:
            calls[-1].append(item)
        else:
            calls.append([item])
            is_open = True
    return calls


def halve(track: Track, suspects: Sequence[Item]) -> None:
    """Have the two halves of `suspects` tried apart, from each other and from what follows."""
    suspects[0].cut = True
    suspects[len(suspects) // 2].cut = True
    last = suspects[-1]
    later = (item for item in track.items if item.record.sequence > last.record.sequence)
    if following := next(later, None):
        following.cut = True


def first_of_commit(track: Track, item: Item) -> Item:
    return next(each for each in track.items if each.before == item.before)
