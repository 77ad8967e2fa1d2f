"""The schedule's decisions, under generated finishing orders, failures, parking and restarts.

The world here is a list of effects and a stored checkpoint. What must hold is said in those terms.
"""

import math
from itertools import count

from hypothesis import given, settings
from hypothesis import strategies as st

from natsoc._format.checkpoints import ParkedEvents, StoredCheckpoint
from natsoc._format.record import Locator, Record
from natsoc._format.tokens import Origin, Position
from natsoc._projections.jobs import Failure, Item, Rules, calls_of
from natsoc._projections.parking import Parking, ParkingLimits, Reason
from natsoc._projections.retries import ParkedRetries
from natsoc._projections.schedule import Ruling, Schedule

ORIGIN = Origin.of("S", None)
ROOMY = ParkingLimits(10**6)


def ignore(_):
    pass


def record(sequence, data=b""):
    return Record(ORIGIN, "s", data, sequence, b"", sequence)


def checkpoint(sequence=0, **fields):
    return StoredCheckpoint(str(Position(ORIGIN, sequence)), **fields)


class World:
    def __init__(self, commits, rules, transactional, random):
        self.rules = rules
        self.transactional = transactional
        self.random = random
        numbers = count(1)
        self.commits = [[(next(numbers), id) for id in commit] for commit in commits]
        self.owner = {n: id for commit in self.commits for n, id in commit if id}
        self.ends = {0, *(commit[-1][0] for commit in self.commits)}
        self.poison = {n for n in self.owner if random.random() < 0.2}
        self.effects = []
        self.skipped = set()
        self.has_crashed = False
        self.stored = checkpoint()
        self.now = 0.0
        self.is_healed = False
        self.schedule = None
        self.start()

    def start(self):
        self.skipped |= set(self.schedule.dropped if self.schedule else ())
        self.schedule = Schedule(self.rules, self.stored, ignore)
        self.jobs = []
        position = Position.parse(self.stored.position).sequence
        self.unread = [commit for commit in self.commits if commit[-1][0] > position]
        self.in_this_run = []

    def chance(self, probability):
        return not self.is_healed and self.random.random() < probability

    # What can happen next.

    def read(self):
        if self.unread and not self.schedule.is_full:
            commit = self.unread.pop(0)
            before = commit[0][0] - 1
            items = [
                Item(record(n), ("store", id), Locator(before, before)) for n, id in commit if id
            ]
            self.schedule.add(items, Locator(commit[-1][0], commit[-1][0]))

    def take(self):
        if job := self.schedule.take(self.now, 0):
            if job.retries:
                parked = job.retries
                job.rounds = [[Item(record(parked.sequences[0]), ("store", parked.id), Locator(0))]]
            self.jobs.append(job)
        assert len(self.jobs) <= self.rules.concurrency
        in_hand = [{i.aggregate for items in job.rounds for i in items} for job in self.jobs]
        assert sum(map(len, in_hand)) == len(set().union(*in_hand)), "an aggregate runs twice"

    def end_a_job(self):
        if self.jobs:
            job = self.jobs.pop(self.random.randrange(len(self.jobs)))
            if failure := job.failure or self.attempt(job):
                self.schedule.count(job, failure, 0)
                ruling = Ruling(skip=self.chance(0.1), counts=True, pause=1)
                outcome = self.schedule.settle(job, failure, self.now, 0, ruling)
                if outcome == "skipped":
                    self.skipped |= {item.record.sequence for item in failure.items}

    def save(self):
        if not (self.jobs and self.transactional):  # whose transaction locks the checkpoint
            self.store(self.schedule.progress(0))

    def drop(self):
        if parked := [n for each in self.stored.parked for n in each.sequences]:
            self.schedule.drop(self.random.choice(parked), self.now)

    def wait(self):
        self.now += self.random.choice([0.5, 2, 100])

    def crash(self):
        self.has_crashed = True
        self.start()

    def hand_over(self):
        while self.jobs:
            self.end_a_job()
        # Without concurrency, as much of a failing commit as was done is done again.
        self.has_crashed |= self.rules.concurrency == 1 and self.schedule.oldest is not None
        self.save()
        self.start()

    # What the runner does with a job.

    def attempt(self, job):
        given = []
        schedule = self.schedule
        for items in job.rounds:
            for call in calls_of(items, self.rules.batch_size):
                assert len(call) <= self.rules.batch_size
                if self.chance(0.1) or any(item.record.sequence in self.poison for item in call):
                    return schedule.blame(job, ValueError(), call)
                given += call
                if not self.transactional:
                    for item in call:
                        self.take_effect(item.record.sequence)
                        item.passed = True
            job.done += 1
            if self.chance(0.3):
                break
        if self.rules.concurrency == 1:
            if self.chance(0.1):  # The checkpoint cannot be written.
                self.has_crashed |= bool(job.retries)  # It is read anew, and handled again.
                if self.transactional and given:
                    return schedule.blame(job, ValueError(), given, by_commit=True)
                return Failure(ValueError(), job.rounds[0][-1].record, ())
            if self.transactional:
                for item in given:
                    self.take_effect(item.record.sequence)
            self.store(schedule.progress(0, job))
        schedule.finish(job, self.now, 0)
        return None

    # What must hold.

    def is_settled(self, sequence):
        return sequence in self.effects or sequence in self.skipped | set(self.schedule.dropped)

    def take_effect(self, sequence):
        id = self.owner[sequence]
        in_full_order = self.rules.concurrency == 1 and self.rules.park_after is None
        earlier = [n for n, other in self.owner.items() if other == id or in_full_order]
        assert all(self.is_settled(n) for n in earlier if n < sequence), "out of order"
        assert not [n for n in self.in_this_run if n in earlier and n > sequence], "out of order"
        if self.transactional or not self.has_crashed:
            assert sequence not in self.effects, "repeated"
        self.effects.append(sequence)
        self.in_this_run.append(sequence)

    def store(self, progress):
        (position, time), ahead, parked = progress
        assert position in self.ends and position == time, "inside a commit"
        assert position >= Position.parse(self.stored.position).sequence, "backwards"
        new = checkpoint(position, time=time, ahead=ahead, parked=parked)
        if new == self.stored:
            return
        assert StoredCheckpoint.from_row("p", new.to_row()) == new
        self.stored = StoredCheckpoint.from_bytes("p", new.to_bytes(), 0)
        assert self.stored == new and Parking.of(parked).fits(self.rules.parking)
        assert self.rules.park_after or not parked
        assert self.rules.concurrency > 1 or not ahead
        for n in self.owner:
            assert n > position or self.is_settled(n) or new.is_parked(n), "passed unfinished"
            assert n > new.shown or self.is_settled(n), "a wait would return early"

    def run_to_the_end(self):
        self.is_healed = True
        self.poison = set()
        for _ in range(10 * len(self.owner) + len(self.commits) + 10):
            self.read()
            self.take()
            if not self.jobs:
                due = self.schedule.next_due(self.now)
                if due < math.inf:
                    self.now = due
            self.end_a_job()
        self.save()
        assert all(map(self.is_settled, self.owner)), "lost"
        assert (self.stored.shown, self.stored.parked) == (max(self.ends), ())
        assert self.stored.ahead is None and not self.schedule.failing


@st.composite
def worlds(draw):
    concurrency = draw(st.sampled_from([1, 1, 2, 5]))
    transactional = concurrency == 1 and draw(st.booleans())
    rules = Rules(
        concurrency,
        batch_size=draw(st.sampled_from([1, 3, 8])) if concurrency == 1 else 1,
        park_after=draw(st.sampled_from([None, 1, 1, 2])),
        one_round=not transactional and draw(st.booleans()),
        look_ahead=draw(st.sampled_from([3, 100])),
        parking=draw(st.sampled_from([ROOMY, ParkingLimits(10**6, aggregates=2, events=3)])),
    )
    commit = st.lists(st.sampled_from(["a", "b", "c", "d", None]), min_size=1, max_size=4)
    commits = draw(st.lists(commit, min_size=3, max_size=15))
    return World(commits, rules, transactional, draw(st.randoms(use_true_random=True)))


@settings(max_examples=400)
@given(worlds())
def test_no_event_is_lost_or_out_of_order_and_no_wait_returns_early(world):
    weights = {"read": 8, "take": 12, "end_a_job": 9, "save": 3, "wait": 3, "drop": 0.7}
    weights |= {"hand_over": 0.5, "crash": world.random.choice([0, 0.7])}
    for step in world.random.choices(list(weights), list(weights.values()), k=150):
        getattr(world, step)()
        if world.poison and world.chance(0.02):
            world.poison.pop()
    world.run_to_the_end()


def schedule_of(ids, concurrency=1, batch_size=1, data=b""):
    schedule = Schedule(
        Rules(concurrency, batch_size, None, True, 100, ROOMY), checkpoint(), ignore
    )
    for sequence, id in enumerate(ids, 1):
        schedule.add(
            [Item(record(sequence, data), ("store", id), Locator(sequence - 1))], Locator(sequence)
        )
    return schedule


@given(st.integers(1, 100))
def test_a_failing_batch_is_narrowed_to_its_event_in_a_few_calls(poison):
    schedule = schedule_of("a" * 100, batch_size=100)
    calls = 0
    failure = None
    while not failure:
        job = schedule.take(0, 0)
        failure = job.failure
        if not failure:
            (call,) = calls_of(job.rounds[0], 100)
            calls = calls + 1
            if poison in [item.record.sequence for item in call]:
                failure = schedule.blame(job, ValueError(), call)
            else:
                job.done = 1
                schedule.finish(job, 0, 0)
    assert failure.record.sequence == poison and calls <= 15
    assert schedule.progress(0).position.sequence == poison - 1


def test_only_unfinished_events_fill_the_look_ahead_by_their_number_or_size():
    schedule = schedule_of(["stuck"], concurrency=2)
    schedule.take(0, 0)
    for sequence in range(2, 1000):
        schedule.add(
            [Item(record(sequence), ("store", "other"), Locator(sequence - 1))], Locator(sequence)
        )
        job = schedule.take(0, 0)
        job.done = 1
        schedule.finish(job, 0, 0)
    position, ahead, _ = schedule.progress(0)
    assert (position.sequence, ahead.sequence, ahead.unfinished) == (0, 999, (1,))
    assert not schedule.is_full and schedule_of("a" * 100).is_full
    assert schedule_of("a" * 16, concurrency=2, data=bytes(2**20)).is_full


def test_aggregates_that_keep_failing_slowly_let_the_others_have_a_turn():
    schedule = schedule_of("abcdefgh", concurrency=2)
    tried = set()
    for now in range(0, 200, 10):
        for job in [schedule.take(now, 0), schedule.take(now, 0)]:
            failure = schedule.blame(job, ValueError(), job.rounds[0])
            tried.add(failure.record.sequence)
            schedule.count(job, failure, 0)
            schedule.settle(job, failure, now, 0, Ruling(skip=False, counts=True, pause=5))
    assert tried == set(range(1, 9))


def test_the_pauses_of_a_parked_aggregate_grow_to_a_minute():
    key = ("store", "a")
    now = 0
    pauses = []
    retries = ParkedRetries([key], 1)
    for _ in range(8):
        assert retries.take(now, False) == key
        retries.end(key, now, now, failed=True)
        retries.add(key, now, failed=True)
        pauses.append(retries.next_due - now)
        now = retries.next_due
    assert pauses == [1, 2, 4, 8, 16, 32, 60, 60]


def test_retries_that_fail_slowly_leave_half_of_the_time_to_other_events():
    retries = ParkedRetries([("store", id) for id in "abc"], 1)
    first = retries.take(0, True)
    assert retries.take(0, False) is None
    retries.end(first, 0, 10, failed=True)
    assert retries.take(19, True) is None and retries.take(20, True)


@given(st.text(), st.text(min_size=1, max_size=200), st.integers(1, 50))
def test_what_is_parked_takes_no_more_room_than_is_counted(error, id, events):
    parking = Parking()
    for sequence in range(10**10, 10**10 + events):
        parking = parking.add(("store", id), sequence, Reason(error * 100, 10**6, 99), 2**62)
    full = checkpoint(parked=tuple(parking.by_aggregate.values()))
    empty = checkpoint()
    assert not parking.fits(ParkingLimits(len(full.to_bytes()) - len(empty.to_bytes()) - 1))
    assert isinstance(full.parked[0], ParkedEvents) and full.parked_count == events
