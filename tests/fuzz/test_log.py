"""Stamps, keys, tokens and subjects, as another writer or a caller may mangle them."""

from contextlib import suppress
from datetime import UTC

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from natsoc import Guard, InvalidInput, Position
from natsoc._format import headers, keys, subjects
from natsoc._format.commits import commit_end, event_id, read_stamp
from natsoc._format.keys import stored_key_id
from natsoc._log.transfer.chunk import restamp
from natsoc._wire import fitness
from natsoc._wire.stream import Stream
from tests.fuzz.support import ORIGIN, bounded, damaged, damaged_text, fuzz, one_of_these, record

COMMIT = "0123456789abcdef01234567"
GENERATED = keys.generated_key(COMMIT, "a")
POSITIONS = TypeAdapter(Position)

stamps = damaged(st.builds(f"{COMMIT} {{}} {{}}".format, st.integers(-2, 3), st.integers(0, 3)))
stored = st.fixed_dictionaries(
    {},
    optional={
        "Natsoc-Commit": stamps,
        "Natsoc-Key": damaged(one_of_these("ab" * 16, f"{'ab' * 16} permanent")),
        "Natsoc-Id": damaged(st.just(f"{COMMIT}-1")),
        "Natsoc-Time": damaged(one_of_these("2026-01-02T03:04:05.1Z", "0001-01-01T00:00:00Z")),
    },
)
tokens = damaged_text(st.integers(0, 2**63 - 1).map(lambda n: str(Position(ORIGIN, n))))
filters = damaged_text(one_of_these("a.b.c", "a.*.c", "a.>", "*.b.>", ">"))


@fuzz
@given(stamps)
def test_a_stamp_is_none_or_lies_within_one_batch(value):
    message = record({"Natsoc-Commit": value})
    with bounded(len(value)):
        stamp = read_stamp(message)
    assert stamp is None or (stamp.place <= stamp.size and 0 < stamp.size <= 1000)
    assert 0 <= commit_end(message) - message.sequence < 2000


@fuzz
@given(stored)
def test_every_record_can_be_shown(fields):
    message = record(fields)
    with bounded(sum(map(len, fields.values()))):
        assert message.time.tzinfo is UTC
        assert event_id(message).encode()
        assert isinstance(stored_key_id(message, read_stamp(message)), str | None)
        assert message.headers.items() <= message.stored_headers.items()


@fuzz
@given(stored)
def test_any_record_is_refused_by_ingest_or_keeps_its_id_and_time_as_a_whole_commit(fields):
    stream = Stream.planned("S", ["order.>"])
    message = record(fields)
    with suppress(InvalidInput):
        *_, (_, _, written) = restamp(stream, [message])
        copy = record({name: value.encode() for name, value in written.items()}, sequence=9)
        assert headers.parse(headers.render(written)) == written
        assert read_stamp(copy)[1:] == (1, 1)
        assert (event_id(copy), copy.time) == (event_id(message), message.time)


@fuzz
@given(damaged_text(st.just(GENERATED)) | st.text(), one_of_these("a", "b"))
def test_any_text_is_a_key_whose_id_is_safe_in_a_subject(text, scope):
    with bounded(len(text)), suppress(InvalidInput):
        key = keys.make_key(text, scope)
        assert key.id.isascii() and key.id.isalnum() and len(key.id) <= 32
        assert key.generated == (text == keys.generated_key(key.id, scope))


@fuzz
@given(tokens | st.text())
def test_a_token_is_refused_or_is_the_one_spelling_of_its_position(token):
    try:
        with bounded(len(token)):
            position = Position.parse(token)
    except InvalidInput as error:
        assert len(str(error).encode()) < 400
        with pytest.raises(ValidationError):
            POSITIONS.validate_python(token)
    else:
        assert str(position) == token
        assert POSITIONS.validate_json(f'"{token}"') == position
        assert Guard.stream(position.sequence)


@fuzz
@given(filters, damaged_text(one_of_these("a.b.c", "a.b", "a")))
def test_the_ways_to_match_a_subject_agree(filter, subject):
    with bounded(len(filter) + len(subject)), suppress(InvalidInput):
        subjects.check_filter(filter)
        subjects.check_subject(subject)
        assert len(subject.encode().split()) == len(filter.encode().split()) == 1
        expected = bool(subjects.matcher([filter])(subject))
        assert subjects.matches(filter, subject) == expected
        assert subjects.covers(filter, subject) == subjects.overlap(filter, subject) == expected


@fuzz
@given(damaged_text(one_of_these("2.14.4", "2.15.0-RC.1", "v2.12.14")))
def test_any_release_name_is_supported_or_not(version):
    with bounded(len(version)):
        assert fitness.is_supported(version) in (True, False)
