"""The log's pure decisions, each against a plain model."""

from itertools import permutations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from natsoc import Guard, InvalidInput
from natsoc._format import keys, subjects
from natsoc._format.commits import new_commit_id
from natsoc._format.headers import from_lines
from natsoc._log.write import commit
from natsoc._log.write.batch import Batch
from natsoc._log.write.sharing import Footprint
from natsoc._time import Deadline
from natsoc._wire import fitness
from natsoc._wire.stream import Stream

TOKENS = ["a", "ab", "+"]
SUBJECTS = st.lists(st.sampled_from(TOKENS), min_size=1, max_size=3).map(".".join)
FILTERS = st.builds(
    lambda head, last: ".".join([*head, last]),
    st.lists(st.sampled_from([*TOKENS, "*"]), max_size=2),
    st.sampled_from([*TOKENS, "*", ">"]),
)
GUARDS = st.lists(FILTERS | SUBJECTS, unique=True, max_size=5).map(
    lambda filters: [Guard(filter, n) for n, filter in enumerate(filters)]
)
UNIVERSE = [".".join(t) for n in range(1, 5) for t in product([*TOKENS, "other"], repeat=n)]
STREAM = Stream.planned("S", [">"])
CLUSTERED = Stream(
    {"config": fitness.new_config("S", [">"], 1, {}), "cluster": {"name": "C", "leader": "a"}},
    read_only=False,
)


def model_matches(filter, subject):
    wanted, _, wanted_rest = filter.partition(".")
    token, _, rest = subject.partition(".")
    if not filter or not subject or wanted == ">":
        return bool(subject) == bool(filter)
    return wanted in ("*", token) and model_matches(wanted_rest, rest)


def matched_by(filter):
    return {subject for subject in UNIVERSE if model_matches(filter, subject)}


def build(written, guards, key=None, stream=STREAM):
    entries = [(subject, b"", "") for subject in written]
    expected = {guard.filter: guard.sequence for guard in guards}
    return commit.build(stream, entries, expected, keys.make_key(key, ">"), ">", 2**20)


def as_sent(built):
    built.deadline = Deadline.after(1)
    batch = Batch([built], [built])
    batch.fix_messages(2**20)
    return [(subject, data, from_lines(lines)) for subject, data, lines in batch.frames]


@settings(max_examples=60)
@given(FILTERS, FILTERS)
def test_filters_match_cover_and_overlap_as_their_sets_of_subjects_do(first, second):
    left, right = matched_by(first), matched_by(second)
    assert {s for s in UNIVERSE if subjects.matches(first, s)} == left
    assert set(filter(subjects.matcher([first, second]), UNIVERSE)) == left | right
    assert subjects.covers(first, second) == (left >= right)
    assert subjects.overlap(first, second) == bool(left & right)


@given(st.text("ab.*> \t\r\n\x00é", max_size=8))
def test_only_well_formed_subjects_and_filters_are_accepted(text):
    def accepts(check):
        try:
            return check(text) == text
        except InvalidInput:
            return False

    *head, last = tokens = text.split(".")
    plain = [token for token in tokens if token and set(token) <= set("abé")]
    assert accepts(subjects.check_subject) == (plain == tokens)
    assert accepts(subjects.check_filter) == (
        all(token in [*plain, "*"] for token in head) and last in [*plain, "*", ">"]
    )


def is_early(filter, sent, n):
    """Whether a wildcard guard on message `n` would be let go before a write that it covers."""
    covered = [model_matches(filter, s) and s != "_natsoc.S.guard" for s in sent]
    return filter not in [">", *sent] and any(covered[n + 1 :])


@settings(max_examples=300)
@given(
    st.lists(SUBJECTS, min_size=1, max_size=4),
    GUARDS,
    st.sampled_from([None, "key"]),
    st.sampled_from([STREAM, CLUSTERED]),
)
def test_every_guard_is_placed_where_the_server_honours_it(written, guards, key, stream):
    built = build(written, guards, key, stream)
    frames = as_sent(built)
    sent = [subject for subject, _, _ in frames]
    markers, trailers = sent[: built.length - len(written)], sent[built.length :]
    assert sent == [*markers, *written, *trailers] and (stream is CLUSTERED or not trailers)
    assert all(marker.startswith("_natsoc.S.") for marker in markers + trailers)

    placed = []
    for n, (subject, _, headers) in enumerate(frames):
        if "Nats-Expected-Last-Sequence" in headers:
            assert n == 0
            placed.append(Guard.stream(int(headers["Nats-Expected-Last-Sequence"])))
        if "Nats-Expected-Last-Subject-Sequence" in headers:
            filter = headers.get("Nats-Expected-Last-Subject-Sequence-Subject", subject)
            assert filter not in [">", *sent[:n]]
            assert stream is STREAM or not is_early(filter, sent, n)
            placed.append(Guard(filter, int(headers["Nats-Expected-Last-Subject-Sequence"])))
    for_key = [Guard(marker, 0) for marker in markers if ".key." in marker]
    assert len(for_key) == bool(key)
    assert sorted(placed, key=repr) == sorted([*guards, *for_key], key=repr)


@settings(max_examples=60)
@given(st.lists(SUBJECTS, min_size=1, max_size=4), GUARDS)
def test_no_marker_is_spent_that_could_be_spared(written, guards):
    def fits(markers):
        sent = [None] * markers + written
        return any(
            all(
                g.filter not in sent[:n] and (g.filter != ">" or n == 0)
                for g, n in zip(guards, at, strict=True)
            )
            for at in permutations(range(len(sent)), len(guards))
        )

    markers = build(written, guards).length - len(written)
    assert markers == 0 or not fits(markers - 1)


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=8), st.permutations(range(6)), st.booleans()
)
def test_the_guard_of_an_aggregate_that_is_written_is_never_early(written, loaded, keyed):
    """Also on one node, which may be given replicas while its services run."""
    guards = [Guard(f"order.{id}.>", 0) for id in loaded]
    built = build([f"order.{id}.paid" for id in written], guards, "key" if keyed else None)
    sent = [subject for subject, _, _ in as_sent(built)]
    for n, (_, _, headers) in enumerate(as_sent(built)):
        assert not is_early(
            headers.get("Nats-Expected-Last-Subject-Sequence-Subject", ">"), sent, n
        )


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.lists(SUBJECTS, min_size=1, max_size=2),
            GUARDS.map(lambda guards: guards[:2]),
            st.sampled_from([None, "one", "two"]),
        ),
        min_size=2,
        max_size=5,
    )
)
def test_commits_share_a_batch_just_if_none_could_change_the_outcome_of_another(calls):
    def disturbs(first, second):
        same_key = first.key is not None and first.key == second.key
        disagree = any(second.guards.get(filter, at) != at for filter, at in first.guards.items())
        is_moved = any(
            model_matches(filter, frame[0]) for filter in first.guards for frame in second.frames
        )
        return same_key or disagree or is_moved

    first, *others = [build(*call) for call in calls]
    group, footprint = [first], Footprint(first)
    for other in others:
        independent = not any(disturbs(other, one) or disturbs(one, other) for one in group)
        assert footprint.admits(Footprint(other)) == independent
        if independent:
            group.append(other)
            footprint.add(Footprint(other))


@given(st.text(min_size=1), st.text(min_size=1), SUBJECTS, SUBJECTS)
def test_keys_are_the_same_only_with_the_same_text_and_scope(first, second, here, there):
    same = keys.make_key(first, here).id == keys.make_key(second, there).id
    assert same == ((first, here) == (second, there))


@given(SUBJECTS, SUBJECTS)
def test_a_generated_key_names_its_commit_only_in_its_own_scope(here, there):
    commit_id = new_commit_id()
    key = keys.make_key(keys.generated_key(commit_id, here), there)
    assert key.generated == (key.id == commit_id) == (here == there)


@pytest.mark.parametrize(
    ("supported", "versions"),
    [
        (True, "2.12.14 2.12.100 2.14.4 2.14.10 2.15.0 2.15.1-RC.1 2.100.0 3.0.0"),
        (False, "1.99.99 2.9.25 2.11.99 2.12.2 2.12.13 2.12.14-RC.1 2.14.0 2.14.3 2.14.4-dev odd"),
    ],
)
def test_only_releases_with_sound_guards_are_supported(supported, versions):
    assert [v for v in versions.split() if fitness.is_supported(v) != supported] == []
