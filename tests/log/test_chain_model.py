"""Chaining's decisions, under any order of commands, acks, rivals and withdrawals.

The batches are formed and sealed by natsoc. The stream is a list, which checks their headers.
"""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from natsoc._format.keys import make_key
from natsoc._format.subjects import matches
from natsoc._log.write.batch import form_batches
from natsoc._log.write.commit import Commit, build
from natsoc._log.write.pending import ABSENT, OPEN, STORED, Pending
from natsoc._time import Deadline
from natsoc._wire.acks import EXPECTED_SEQUENCE, MESSAGE_ID
from natsoc._wire.stream import Stream

STREAM = Stream.planned("S", [">"])
SUBJECTS = {"a.>": "a.x", "b.>": "b.x", "c.>": "c.x", "literal": "literal"}
FILTERS = st.sampled_from(list(SUBJECTS))
USES = st.dictionaries(FILTERS, st.integers(0, 2), min_size=1, max_size=3)


@dataclass
class Call:
    pending: Pending
    saw: dict[str, list[bytes]]
    events: dict[str, list[bytes]]


class Chaining(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stream, self.ids = [], set()
        self.calls, self.queue, self.flights = {}, [], []
        self.cache = dict.fromkeys(SUBJECTS, (0, []))
        self.order = {filter: [] for filter in SUBJECTS}

    def head(self, filter):
        return max([0, *(n for n, m in enumerate(self.stream, 1) if matches(filter, m[0]))])

    def history(self, filter, until=None):
        return [data for subject, data in self.stream[:until] if matches(filter, subject)]

    @rule(uses=USES, key=st.sampled_from([None, None, None, "k", "l"]), chains=st.integers(0, 9))
    def decide(self, uses, key, chains):
        """One in ten overlooks the pending commits, which the log must not rely on it to see."""
        guards, bases, saw, events, messages = {}, {}, {}, {}, []
        for filter, count in uses.items():
            guards[filter], saw[filter] = self.cache[filter]
            earlier = [c for c in self.calls.values() if c.pending.fate is OPEN]
            if chains and (steps := [call for call in earlier if filter in call.events]):
                base = steps[-1]
                guards[filter], bases[filter] = 1, base.pending
                saw[filter] = base.saw[filter] + base.events[filter]
            if count:
                events[filter] = [f"{len(self.calls)} {filter} {n}".encode() for n in range(count)]
                messages += [(SUBJECTS[filter], data, {}) for data in events[filter]]
        commit = Commit("", "", guards, [])
        if messages:
            commit = build(STREAM, messages, guards, make_key(key, "s"), "s", 2**20)
        data = [message[1] for message in messages]
        writes = {f: len(data) - 1 - data.index(own[-1]) for f, own in events.items()}
        pending = Pending(commit, Deadline.after(1), writes=writes, bases=bases)
        pending.rest_on_bases()
        self.calls[pending] = Call(pending, saw, events)
        self.queue.append(pending)

    @rule(room=st.sampled_from([1, 4, 1000]), most=st.sampled_from([6, 1000]))
    def dispatch(self, room, most):
        busy = {filter for batch, _ in self.flights for filter in batch.expected}
        batches, self.queue = form_batches(self.queue, busy, set(), most, room)
        for batch in batches:
            assert busy.isdisjoint(batch.expected)
            assert len(batch.commits) < 2 or batch.messages <= most
            busy |= set(batch.expected)
            self.flights.append((batch, batch.seal() if batch.commits else None))

    @precondition(lambda self: self.flights)
    @rule(which=st.integers(0, 9))
    def answer(self, which):
        batch, sealed = self.flights.pop(which % len(self.flights))
        if sealed is None:
            self.read(batch)
        else:
            self.write(batch, sealed)
        self.queue[:0] = [pending for pending in batch.members if pending.fate is OPEN]

    def read(self, batch):
        for pending in batch.members:
            filters = pending.unproved or pending.commit.guards
            if all(self.head(filter) == batch.expected[filter] for filter in filters):
                assert all(self.history(f) == self.calls[pending].saw[f] for f in filters)
            pending.fate = ABSENT

    def write(self, batch, sealed):
        failed, written = set(), set()
        for subject, _, headers in sealed.messages:
            if EXPECTED_SEQUENCE in headers:
                filter = headers.get(f"{EXPECTED_SEQUENCE}-Subject", subject)
                assert filter not in written, "a literal guard comes after a write to its subject"
                if self.head(filter) != int(headers[EXPECTED_SEQUENCE]):
                    failed.add(filter)
            written.add(subject)
        ids = [headers[MESSAGE_ID] for _, _, headers in sealed.messages if MESSAGE_ID in headers]
        assert len(set(ids)) == len(ids)
        if not failed and self.ids.isdisjoint(ids):
            self.ids.update(ids)
            self.store(batch, sealed)
        elif sealed.parts:
            batch.blame(failed, self.ids)
        else:
            self.fail(batch.commits[0])

    def store(self, batch, sealed):
        end = len(self.stream)
        self.stream += [(subject, data) for subject, data, _ in sealed.messages]
        for pending in batch.members:
            call, filters = self.calls[pending], pending.unproved or pending.commit.guards
            for filter in (f for f in filters if f in sealed.guards):
                assert self.history(filter, end) == call.saw[filter], "decided on another state"
            if pending.commit.messages:
                pending.fate, pending.end = STORED, (end := end + len(pending.commit.messages))
                for filter, events in call.events.items():
                    self.order[filter].append(list(self.calls).index(pending))
                    self.cache[filter] = end - pending.writes[filter], call.saw[filter] + events
            elif pending.is_proved_by(sealed.guards):
                pending.fate = ABSENT

    def fail(self, pending):
        for each in [pending, *pending.falls_with_it()]:
            each.fate = ABSENT

    @rule(filter=FILTERS)
    def another_process_writes(self, filter):
        self.stream.append((SUBJECTS[filter], b"rival %d" % len(self.stream)))

    @rule(filter=FILTERS)
    def load(self, filter):
        self.cache[filter] = self.head(filter), self.history(filter)

    @precondition(lambda self: self.queue)
    @rule(which=st.integers(0, 99))
    def withdraw(self, which):
        if (pending := self.queue[which % len(self.queue)]).fate is OPEN:
            self.fail(pending)

    @invariant()
    def commits_are_stored_in_the_order_of_their_calls(self):
        assert all(order == sorted(order) for order in self.order.values())

    def teardown(self):
        """Nothing waits for ever."""
        for _ in range(4 * len(self.calls) + 1):
            self.dispatch(1000, 1000)
            while self.flights:
                self.answer(0)
        assert not [pending for pending in self.calls if pending.fate is OPEN]


TestChaining = Chaining.TestCase
TestChaining.settings = settings(max_examples=200, stateful_step_count=40, deadline=None)
