"""The kernel's decisions, under any order of commands, acks, rivals, reads and withdrawals.

The lanes are natsoc's, and it forms and seals the batches. The stream is a list, which checks their
headers. A state is the list of an aggregate's payloads.
"""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from natsoc._format.headers import from_lines
from natsoc._format.keys import make_key
from natsoc._format.subjects import matches
from natsoc._log.read.era import Era
from natsoc._log.write.commit import build, new_check
from natsoc._log.write.forming import Claims, Limits
from natsoc._log.write.key_index import KeyIndex
from natsoc._log.write.lane import NO_EVENTS, Lane, Step, Tip, View
from natsoc._time import Deadline
from natsoc._wire.acks import EXPECTED_SEQUENCE, MESSAGE_ID
from natsoc._wire.stream import Stream

STREAM = Stream.planned("S", [">"])
SUBJECTS = {"a.>": "a.x", "b.>": "b.x", "c.>": "c.x", "literal": "literal"}
FILTERS = st.sampled_from(list(SUBJECTS))
USES = st.dictionaries(FILTERS, st.integers(0, 2), min_size=1, max_size=3)
KEYS = st.sampled_from([None, None, None, "k", "l"])


@dataclass
class Call:
    steps: list[Step]
    saw: dict[str, list[bytes]]
    key: str | None


class Chaining(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stream, self.ids, self.numbers = [], set(), iter(range(10**6))
        self.deciding, self.calls, self.queue, self.flights = [], {}, [], []
        self.claims, self.era = Claims(), Era()
        self.order = {filter: [] for filter in SUBJECTS}
        self.views = {
            filter: View(Lane(filter), None, filter, self.era, NO_EVENTS, [], KeyIndex(True))
            for filter in SUBJECTS
        }
        for filter in SUBJECTS:
            self.load(filter)

    def head(self, filter):
        return max([0, *(n for n, m in enumerate(self.stream, 1) if matches(filter, m[0]))])

    def history(self, filter, until=None):
        return [data for subject, data in self.stream[:until] if matches(filter, subject)]

    @rule(uses=USES, key=KEYS, is_slow=st.sampled_from([False, False, True]))
    def decide(self, uses, key, is_slow):
        """A slow call is submitted later, whatever has become of its lanes by then."""
        call = Call([], {}, key)
        for filter, count in uses.items():
            view = self.views[filter]
            lane = view.lane
            base = next(reversed(lane.writes.values()), None)
            saw = call.saw[filter] = base.state if base else view.state
            events = [b"event %d" % next(self.numbers) for _ in range(count)]
            after = saw + events
            step = Step(lane, view, lane.changes, base, lane.tip, (), len(after), after, {}, False)
            step.drafts, step.sizes = events, (10,) * count
            call.steps.append(step)
        self.deciding.append(call)
        if not is_slow:
            self.submit(len(self.deciding) - 1)

    @precondition(lambda self: self.deciding)
    @rule(which=st.integers(0, 99))
    def submit(self, which):
        call = self.deciding.pop(which % len(self.deciding))
        key = make_key(call.key, "s")
        if any(s.is_overtaken or (key and key.id in s.lane.writes) for s in call.steps):
            return
        messages = []
        for step in call.steps:
            messages += [(SUBJECTS[step.lane.filter], data, "") for data in step.drafts]
            step.last_event = len(messages)
        guards = dict.fromkeys(call.saw, 1)
        commit = build(STREAM, messages, guards, key, "s", 2**20) if messages else new_check()
        commit.deadline = Deadline.after(1)
        commit.put_on_lanes(call.steps)
        self.calls[commit] = call
        self.queue.append(commit)

    @rule(
        room=st.sampled_from([1, 4, 1000]),
        most=st.sampled_from([6, 1000]),
        prefers_plain=st.booleans(),
        may_share=st.sampled_from([True, True, False]),
    )
    def flush(self, room, most, prefers_plain, may_share):
        limits = Limits(room, most, prefers_plain, may_share)
        batches, self.queue = self.claims.form_batches(self.queue, limits)
        for batch in batches:
            assert all(lanes_of(batch).isdisjoint(lanes_of(other)) for other in self.flights)
            assert not batch.is_shared or batch.length <= most
            batch.fix_messages(2**20)
            self.flights.append(batch)

    @precondition(lambda self: self.flights)
    @rule(which=st.integers(0, 9))
    def answer(self, which):
        batch = self.flights.pop(which % len(self.flights))
        if batch.commits:
            self.write(batch)
        else:
            self.read(batch)
        self.claims.free(batch)
        self.queue[:0] = [commit for commit in batch.members if commit.is_open]

    def read(self, batch):
        for check in batch.members:
            lanes = [step.lane for step in check.steps]
            if all(self.head(lane.filter) == lane.tip.sequence for lane in lanes):
                assert all(self.history(n.filter) == self.calls[check].saw[n.filter] for n in lanes)
            self.fail(check)

    def write(self, batch):
        failed, written, ids = {}, set(), []
        for subject, _, lines in batch.frames:
            headers = from_lines(lines)
            if EXPECTED_SEQUENCE in headers:
                filter = headers.get(f"{EXPECTED_SEQUENCE}-Subject", subject)
                assert filter not in written, "a literal guard comes after a write to its subject"
                if self.head(filter) != int(headers[EXPECTED_SEQUENCE]):
                    failed[filter] = self.head(filter)
            written.add(subject)
            ids += [headers[MESSAGE_ID]] if MESSAGE_ID in headers else []
        assert len(set(ids)) == len(ids)
        if not failed and self.ids.isdisjoint(ids):
            self.ids.update(ids)
            self.store(batch)
        else:
            for loser in batch.blame(failed, self.ids) if batch.is_shared else batch.commits:
                self.fail(loser)

    def store(self, batch):
        end = len(self.stream)
        self.stream += [(subject, data) for subject, data, _ in batch.frames]
        for commit in batch.members:
            call = self.calls[commit]
            for filter in (s.lane.filter for s in commit.steps if s.lane.filter in batch.guards):
                assert self.history(filter, end) == call.saw[filter], "decided on another state"
            if commit.frames:
                end += commit.length
                commit.store(end, batch.links)
                commit.is_open = False
                for step in (step for step in call.steps if step.drafts):
                    self.order[step.lane.filter].append(list(self.calls).index(commit))
            elif commit.prove(batch.guards):
                commit.is_open = False

    def fail(self, commit):
        if commit.is_open:
            for each in [commit, *commit.take_off_lanes(is_unknown=False, by_conflict=False)]:
                each.is_open = False

    @rule(filter=FILTERS)
    def another_process_writes(self, filter):
        self.stream.append((SUBJECTS[filter], b"rival %d" % len(self.stream)))

    @rule(filter=FILTERS)
    def load(self, filter):
        view, history = self.views[filter], self.history(filter)
        tip = Tip(len(history), self.head(filter))
        view.lane.note_read(tip, self.era, view.lane.tip)
        if view.lane.tip is tip:
            view.tip, view.state = tip, history

    @precondition(lambda self: self.queue)
    @rule(which=st.integers(0, 99))
    def withdraw(self, which):
        self.fail(self.queue[which % len(self.queue)])

    @invariant()
    def commits_are_stored_in_the_order_in_which_they_were_submitted(self):
        assert all(order == sorted(order) for order in self.order.values())

    @invariant()
    def a_view_has_what_was_stored_up_to_its_lanes_tip(self):
        for filter, view in self.views.items():
            assert view.is_at_tip and view.state == self.history(filter, view.tip.sequence)

    def teardown(self):
        """Nothing waits for ever, or is left on a lane."""
        for _ in range(4 * len(self.calls) + 1):
            self.flush(1000, 1000, False, True)
            while self.flights:
                self.answer(0)
        assert not [commit for commit in self.calls if commit.is_open]
        assert not [view for view in self.views.values() if view.lane.is_busy]


def lanes_of(batch):
    return {step.lane for commit in batch.members for step in commit.steps}


TestChaining = Chaining.TestCase
TestChaining.settings = settings(max_examples=200, stateful_step_count=40, deadline=None)
