"""Links, ids, layouts and stored events."""

from contextlib import suppress
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from natsoc import DecodeError, Event, EventStore, InvalidInput, Log, Recorded
from natsoc._format import ids, subjects
from natsoc._format.events import stored_version
from natsoc._format.links import MAX_BYTES, HistoryLinks, Run
from tests.fuzz.support import (
    bounded,
    damaged,
    damaged_text,
    fuzz,
    numbers,
    one_of_these,
    record,
    replies,
)


class Paid(Event, revision=2):
    cents: int

    @classmethod
    def upcast(cls, data, revision):
        return data


STORE = EventStore(Log("S"), "order", Paid)


def links_after(commits):
    """The header on the last of some commits of one to three events, and where that ends."""
    links = HistoryLinks()
    run = Run(0, 0, 0)
    for n in range(commits):
        links = links.then(run) if n else links
        length = 1 + n % 3
        run = Run(run.sequence + length + n * n % 50, run.version + length, length)
    return links.header(run.length), run


HISTORIES = [links_after(commits) for commits in (1, 2, 5, 22, 45, 500)]


@fuzz
@given(st.sampled_from(HISTORIES), st.data())
def test_links_are_none_or_lead_strictly_backwards_and_can_be_extended(history, data):
    text, run = history
    header = data.draw(damaged(st.just(text)))
    sequence = data.draw(st.just(run.sequence) | numbers.filter(lambda n: 0 < n < 2**63))
    version = data.draw(st.just(run.version) | st.integers(1, 10**18 - 1))
    with bounded(len(header)):
        parsed = HistoryLinks.parse(header, sequence, version)
    if (header, sequence, version) == (text.encode(), run.sequence, run.version):
        assert parsed[1] == run
    if parsed:
        links, own = parsed
        for earlier, later in pairwise([Run(0, 0, 0), *links.runs, own]):
            assert 0 < later.length <= 1000
            assert earlier.sequence + later.length <= later.sequence
            assert earlier.version + later.length <= later.version
        with bounded(len(header)):
            extended = links.then(own)
        following = extended.header(1).encode()
        assert len(following) <= MAX_BYTES
        assert HistoryLinks.parse(following, sequence + 1, version + 1)[0].runs == extended.runs


@fuzz
@given(damaged_text(one_of_these("a.b@c.org", "Zoë 1", "%41")) | st.text() | st.integers())
def test_an_id_is_refused_or_is_one_token_that_reads_back(id):
    with bounded(len(str(id))), suppress(InvalidInput):
        prefix, token, rest = STORE.filter(id).split(".")
        assert (prefix, rest) == ("order", ">") and subjects.is_token(token)
        assert ids.unescape(token) == str(id)


@fuzz
@given(damaged(one_of_these("a%2Eb", "%C3%AB", "plain")))
def test_any_foreign_token_gives_an_id(token):
    with bounded(len(token)):
        assert isinstance(ids.unescape(token.decode(errors="replace")).encode(), bytes)


@fuzz
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "Natsoc-Version": damaged(st.just("12")),
            "Natsoc-Revision": damaged(one_of_these("1", "2")),
            "Natsoc-Metadata": replies({"user": {"id": 1}}),
        },
    ),
    replies({"cents": 1}),
)
def test_a_stored_event_is_read_or_is_a_decode_error_that_says_where(fields, data):
    message = record(fields, data=data)
    try:
        with bounded(len(data) + sum(map(len, fields.values()))):
            version = stored_version(message)
            event = STORE._codec.decode(message)
            metadata = Recorded(message, event, "order", "1", version).metadata
    except DecodeError as error:
        assert (error.subject, error.sequence) == (message.subject, message.sequence)
    else:
        assert version is None or 0 < version < 2**63
        assert isinstance(event, Paid) and isinstance(metadata, dict)


@fuzz
@given(damaged_text(one_of_these("{store}.{id}.{type}", "a.{id}", "a.{type}.{id}.{cents}")))
def test_a_layout_is_refused_or_puts_events_under_their_aggregates_filter(layout):
    with bounded(len(layout)), suppress(InvalidInput):
        store = EventStore(Log("S"), "order", Paid, layout=layout)
        subject = store._codec.encode("a.b", Paid(cents=1), "").subject
        assert subjects.matches(store.filter("a.b"), subject)
        assert not subjects.matches(store.filter("a"), subject)
        assert store._codec.layout.id_in(subject) == "a.b"
