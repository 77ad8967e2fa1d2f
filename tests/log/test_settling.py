"""`next_action` as a pure function. test_outcomes.py has the same situations on real servers."""

from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from natsoc._log.write.settle import Known, Lookup, Receipt, StaleGuard, next_action
from natsoc._wire.acks import (
    NO_RESPONDERS,
    NOT_SENT,
    READ_FIRST,
    SILENCE,
    WRONG_SEQUENCE,
    Ack,
    Verdict,
)

FILTER, EXPECTED = "order.1.>", 5
REFUSAL = Ack(Verdict.REFUSED, 0, 10077, "maximum messages exceeded")
ACKS = st.sampled_from(
    [
        *(SILENCE, NOT_SENT, NO_RESPONDERS, READ_FIRST, REFUSAL),
        *(Ack(Verdict.STALE, actual, WRONG_SEQUENCE) for actual in (0, EXPECTED + 1)),
        *(Ack(Verdict.DUPLICATE, at) for at in (0, 3)),
        Ack(Verdict.BUSY, 0, 10164),
        Ack(Verdict.CUT, 0, 10023),
    ]
)
BEGINNINGS = st.builds(
    Known,
    guards=st.sampled_from([{}, {FILTER: EXPECTED}, {FILTER: EXPECTED, "marker": 0}]),
    key_marker=st.just("marker"),
    **dict.fromkeys(
        ("keyed", "search_key", "replicated", "moves_a_guard", "within_window"), st.booleans()
    ),
    **{
        name: st.just(value)
        for name, value in Known._field_defaults.items()
        if name != "within_window"
    },
)
thorough = settings(max_examples=1000)


def settle_finding_nothing(known, acks, failed):
    """Take in `acks`, and answer the lookups of the last with "not there". Returns the step."""
    for ack in acks:
        known = known.after_ack(ack)
    while isinstance(step := next_action(known), Lookup):
        assert step not in known.asked, "it would ask for ever"
        known = known._replace(asked=known.asked | {step})
        if step in (Lookup.GUARDS, Lookup.GUARDS_AGAIN):
            known = known._replace(
                failed_guards={f: n for f, n in failed.items() if f in known.guards}
            )
        if step is Lookup.KEY_OWNER:
            known = known._replace(found=Receipt(known.key_at, duplicate=True))
    return known, step


FAILED = st.dictionaries(st.sampled_from([FILTER, "marker"]), st.sampled_from([1, EXPECTED + 1]))


@thorough
@given(BEGINNINGS, st.lists(ACKS, min_size=1, max_size=4), FAILED)
def test_after_a_silence_only_a_guard_that_has_moved_for_good_fails_a_write(known, acks, failed):
    known, step = settle_finding_nothing(known, [SILENCE, *acks], failed)
    assert step != "reject"
    if isinstance(step, StaleGuard):
        assert step == (FILTER, EXPECTED + 1)
        assert {Lookup.UNDER_GUARDS, Lookup.STREAM_END} <= known.asked
        assert {Lookup.WINDOW, Lookup.SCAN} & known.asked


@thorough
@given(BEGINNINGS, st.lists(ACKS, min_size=1, max_size=4), st.sampled_from(Lookup))
def test_a_lookup_that_fails_is_never_taken_for_an_answer(known, acks, lookup):
    for ack in acks:
        known = known._replace(within_window=True).after_ack(ack)
    step = next_action(known.after_lookup_error(lookup))
    assert step == "resend" or (step == "reject" and acks[-1] is REFUSAL and SILENCE not in acks)


@given(BEGINNINGS)
def test_a_plain_conflict_without_a_key_costs_no_lookup(known):
    known = known._replace(guards={FILTER: EXPECTED}, keyed=False, search_key=False)
    stale = Ack(Verdict.STALE, EXPECTED + 1, WRONG_SEQUENCE)
    assert next_action(known.after_ack(stale)) == StaleGuard(FILTER, EXPECTED + 1)


@dataclass
class World:
    """The rules by which a stream takes one commit, and the attempts that are still under way."""

    guarded: bool
    replicated: bool
    head: int = EXPECTED
    copies: int = 0
    stored_at: int = 0
    under_way: int = 0
    window_open: bool = True

    def receive(self):
        stale = self.guarded and self.head != EXPECTED
        # A cluster looks at the message id first, and a single node at the guard.
        if self.copies and self.window_open and (self.replicated or not stale):
            return Ack(Verdict.DUPLICATE, self.stored_at)
        if stale:
            return Ack(Verdict.STALE, self.head, WRONG_SEQUENCE)
        self.head = self.stored_at = self.head + 1
        self.copies += 1
        return Ack(Verdict.STORED, self.head)

    def send(self, fate):
        self.under_way += fate == "late"
        ack = self.receive() if fate in ("answered", "ack lost") else SILENCE
        return {"answered": ack, "busy": NO_RESPONDERS, "refused": REFUSAL}.get(fate, SILENCE)

    def meanwhile(self, event):
        self.head += event == "a rival writes"
        if event in ("attempts arrive", "the window closes"):  # The writer leaves them time.
            for _ in range(self.under_way):
                self.receive()
            self.under_way = 0
        self.window_open &= event != "the window closes"

    def look_up(self, lookup, known):
        found = Receipt(self.stored_at, duplicate=False) if self.copies else None
        match lookup:
            case Lookup.GUARDS | Lookup.GUARDS_AGAIN:
                return known._replace(
                    failed_guards={FILTER: self.head} if self.head != EXPECTED else {}
                )
            case Lookup.UNDER_GUARDS if known.failed_guards:
                return known._replace(found=found, displaced=not found)
            case Lookup.WINDOW:
                return known._replace(key_at=self.stored_at if self.window_open else 0)
            case Lookup.KEY_OWNER | Lookup.SCAN:
                return known._replace(found=found)
        return known


FATES = st.sampled_from(["answered", "ack lost", "late", "lost", "busy", "refused"])
EVENTS = st.sampled_from([None, "a rival writes", "attempts arrive", "the window closes", "fails"])


@thorough
@given(st.builds(World, st.booleans(), st.booleans()), st.booleans(), st.data())
def test_a_commit_is_stored_at_most_once_and_its_outcome_is_true(world, keyed, data):
    guards = {FILTER: EXPECTED} if world.guarded else {}
    known, step = Known(guards, None, keyed, keyed, world.replicated, world.guarded), "resend"
    for turn in range(60):
        # At last the network heals, and then every commit must be settled.
        event, fate = data.draw(st.tuples(EVENTS, FATES)) if turn < 10 else (None, "answered")
        world.meanwhile(event)
        known = known._replace(within_window=world.window_open)
        if isinstance(step, Lookup):
            known = known._replace(asked=known.asked | {step})
            known = (
                known.after_lookup_error(step) if event == "fails" else world.look_up(step, known)
            )
        elif not known.may_resend:
            known = known.after_ack(known.ack)
        elif (ack := world.send(fate)).verdict is Verdict.STORED:
            known = known._replace(found=Receipt(ack.sequence, duplicate=False))
        else:
            known = known.after_ack(ack)
        if (step := next_action(known)) != "resend" and not isinstance(step, Lookup):
            break
    else:  # Only a commit that is absent, and that nothing would keep from a second copy.
        assert not (world.copies or world.guarded or world.window_open)
        return
    world.meanwhile("attempts arrive")
    assert world.copies == isinstance(step, Receipt)
    assert not world.copies or step == (world.stored_at, False)
