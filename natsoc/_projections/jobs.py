"""The schedule's units of work, and how the events of one track are divided among them."""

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
    concurrency: int
    batch_size: int
    park_after: int | None
    one_round: bool
    """Effects that cannot be rolled back are recorded after each round, to repeat the fewest."""
    look_ahead: int
    """The most unfinished events to hold in memory."""
    parking: ParkingLimits


@dataclass(slots=True, eq=False)
class Item:
    """An event that has been read, and is not finished."""

    record: Record
    aggregate: AggregateKey
    before: Locator
    """The end of the commit before its own. It also tells the events of one commit."""
    secrets: Secrets | None = None
    passed: bool = False
    """It must not reach the handler again: it was skipped, or done and cannot be rolled back."""
    parks: Reason | None = None
    """Set if it is parked when its job finishes, in place of being handled."""
    cut: bool = False
    """A call of the handler begins here; and a job, if this is the first event of a commit."""
    failures: int = 0


class ParkingFull(NatsocError):
    """An event has to be parked behind others of its aggregate, and there is no room."""


class Failure(NamedTuple):
    error: Exception
    record: Record
    items: Sequence[Item]
    """What may be skipped or parked: nothing, if the fault lies with the checkpoint's store."""


@dataclass(slots=True, eq=False)
class Track:
    """Events that are handled in order: one aggregate's, or with no concurrency all of them."""

    key: AggregateKey | None
    items: deque[Item] = field(default_factory=deque)
    unreported: Failure | None = None
    """It is dealt with when the commits before it are stored."""
    stuck: Stuck | None = None
    attempt: int = 0  # of `stuck`
    counted: int = 0  # of those attempts
    has_parks: bool = False
    """Whether any of its items may have `parks` set."""


@dataclass(slots=True, eq=False)
class Job:
    """Work under one write of the checkpoint. It may end after any round."""

    track: Track
    rounds: list[list[Item]]
    """Each is one or more whole commits. With concurrency, a job is a single event."""
    retries: ParkedEvents | None = None
    """If set, the job is the first of these, and whoever runs it reads that into `rounds`."""
    began: float = 0
    failure: Failure | None = None
    """If set, there is nothing to run, and only this to settle."""
    done: int = 0
    """How many rounds are through."""
    in_hand: Sequence[Item] = ()
    """The events that are being decoded or handled."""
    given: list[Item] = field(default_factory=list)
    """Those that the handler has been called with."""

    def items_done(self) -> list[Item]:
        return list(chain.from_iterable(self.rounds[: self.done]))


def plan(track: Track, parking: Parking, rules: Rules, one_commit: bool) -> list[list[Item]]:
    """The rounds of the track's next job. None, if it begins with an event that has to be parked
    behind others, and there is no room."""
    rounds: list[list[Item]] = []
    calls_for = 0  # so many events of the last round go to the handler
    for commit in commits_of(track, rules):
        if rounds and (commit[0].cut or one_commit):
            break
        wanted = len(commit)
        if parking.count or track.has_parks:
            track.has_parks = True
            if (after := hold_back(commit, parking, rules.parking)) is None:
                break
            wanted -= after.count - parking.count
            parking = after
        if rounds and (calls_for + wanted <= rules.batch_size or not calls_for or not wanted):
            rounds[-1] += commit
            calls_for += wanted
        elif rounds and rules.one_round:
            break
        else:
            rounds.append(commit)
            calls_for = wanted
    return rounds


def no_room(track: Track) -> Failure:
    """For a track of which `plan` has made nothing."""
    record = next(item.record for item in track.items if item.parks)
    error = ParkingFull(
        f"sequence {record.sequence} has to be parked, but no more can be; mend or skip what is "
        "parked"
    )
    return Failure(error, record, ())


def commits_of(track: Track, rules: Rules) -> Iterator[list[Item]]:
    if rules.concurrency > 1:
        return iter([[track.items[0]]])
    return map(list, map(itemgetter(1), groupby(track.items, attrgetter("before"))))


def hold_back(commit: list[Item], parking: Parking, limits: ParkingLimits) -> Parking | None:
    """Mark the events that go behind parked ones. Returns what is parked then, if it fits."""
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
    """Those that are to reach the handler."""
    return [item for item in items if not (item.passed or item.parks)]


def calls_of(items: Iterable[Item], size: int) -> list[list[Item]]:
    """What the handler gets of a round, call by call."""
    calls: list[list[Item]] = []
    is_open = False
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
    first, middle, last = suspects[0], suspects[len(suspects) // 2], suspects[-1]
    first.cut = middle.cut = True
    later = (item for item in track.items if item.record.sequence > last.record.sequence)
    if following := next(later, None):
        following.cut = True


def first_of_commit(track: Track, item: Item) -> Item:
    return next(each for each in track.items if each.before == item.before)
