"""Grouping records into commits, and telling a torn one, as pure functions."""

from hypothesis import given
from hypothesis import strategies as st

from natsoc._log.read.commits import Grouper, is_torn, is_whole
from tests.fuzz.support import record

FOREIGN = None
COMMITS = st.lists(
    st.just(FOREIGN) | st.tuples(st.integers(0, 2), st.integers(1, 4), st.integers(0, 3)),
    max_size=6,
)
"""Each as its number of markers, of messages, and of messages that the server tore off."""


def store(commits):
    """The stored records of each commit, and whether it is torn."""
    stored, sequence = [], 0
    for n, commit in enumerate(commits):
        markers, size, missing = commit or (0, 1, 0)
        missing, records = min(missing, markers + size - 1), []
        for place in range(1 - markers, size + 1 - missing):
            stamp = {"Natsoc-Commit": b"%024x %d %d" % (n, place, size)} if commit else {}
            subject = "order.1.Paid" if place > 0 else "_natsoc.S.guard"
            records.append(record(stamp, subject=subject, sequence=(sequence := sequence + 1)))
        stored.append((records, missing > 0))
    return stored


@given(COMMITS)
def test_records_are_given_back_commit_by_commit_as_soon_as_each_has_ended(commits):
    grouper, groups, stored = Grouper(), [], store(commits)
    for records, torn in stored:
        for each in records:
            groups += grouper.add(each)
        assert grouper.unfinished == (records if torn else [])
    groups += grouper.flush()
    assert [(group, not is_whole(group)) for group in groups] == stored


@given(COMMITS)
def test_every_record_of_a_torn_commit_shows_it_and_no_other_does(commits):
    stored = store(commits)
    stream = {each.sequence: each for records, _ in stored for each in records}
    for (records, torn), commit in zip(stored, commits, strict=True):
        markers, size, _ = commit or (0, 1, 0)
        at_its_end = stream.get(records[0].sequence + markers + size - 1)
        assert {is_torn(each, at_its_end, len(stream)) for each in records} == {torn}


def test_a_commit_whose_end_was_deleted_is_not_whole_but_not_torn_either():
    (((first, _), _),) = store([(0, 2, 0)])
    assert not is_whole([first]) and not is_torn(first, None, head=2)


def test_a_source_may_copy_part_of_a_commit():
    headers = {"Natsoc-Commit": b"%024x 1 2" % 1, "Nats-Stream-Source": b"OTHER 1"}
    assert not is_torn(record(headers, sequence=1), record({}, sequence=2), head=2)
