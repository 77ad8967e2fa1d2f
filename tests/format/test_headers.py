from datetime import UTC, timedelta, timezone

from hypothesis import given
from hypothesis import strategies as st

from natsoc import InvalidInput
from natsoc._format import headers, times
from natsoc._log.write.commit import measure
from natsoc._wire.acks import BATCH_HEADER_BYTES
from natsoc._wire.status import reply_status

NAMES = st.text("Aab-_.1", min_size=1, max_size=4)
VALUES = st.text("ab:é日 \t", max_size=8).map(str.strip)
FIELDS = st.dictionaries(NAMES, VALUES, max_size=6)


@given(FIELDS, NAMES)
def test_a_block_reads_back_whole_or_by_name_and_its_size_is_known(fields, absent):
    block = headers.render(fields)
    assert headers.parse(block) == fields
    assert measure("a", b"", headers.to_lines(fields), 2**20) == len(block) + BATCH_HEADER_BYTES
    for name in [*fields, absent]:
        value = headers.find(block, headers.needle(name))
        assert (value if value is None else value.decode()) == fields.get(name)


@given(st.text(max_size=4) | NAMES, st.text(st.characters() | st.sampled_from("\r\n \t\x85")))
def test_a_header_is_refused_or_survives_trimming_and_the_wire(name, value):
    try:
        fields = headers.application_headers({name: value})
    except InvalidInput:
        return
    assert headers.parse(headers.render({name.strip(): value.strip()})) == fields == {name: value}


@given(st.binary() | st.binary().map(b"NATS/1.0 ".__add__), NAMES)
def test_any_bytes_can_be_read_as_a_block(block, name):
    assert all(isinstance(value, str) for value in headers.parse(block).values())
    assert 0 <= reply_status(block) <= 999
    assert b"\r\n" not in (headers.find(block, headers.needle(name)) or b"")


def test_a_repeated_header_keeps_all_its_values():
    assert headers.parse(b"NATS/1.0\r\nA: 1\r\nA:2\r\n\r\n") == {"A": "1, 2"}


def test_a_stored_message_is_never_taken_for_a_status():
    assert reply_status(b"NATS/1.0 404 Message Not Found\r\n\r\n") == 404
    assert reply_status(b"NATS/1.0 503\r\n\r\n") == 503
    assert reply_status(b"NATS/1.0\r\nStatus: 404\r\n\r\n") == 0
    assert reply_status(b"NATS/1.0 404\r\nNats-Sequence: 7\r\n\r\n") == 0
    assert reply_status(None) == 0


@given(st.integers(0, 2**63 - 1))
def test_a_time_keeps_its_nanoseconds(nanoseconds):
    text = times.format_time(nanoseconds)
    as_the_server_writes = text[:-1].rstrip("0").rstrip(".") + "Z"
    assert times.parse_time(text) == times.parse_time(as_the_server_writes) == nanoseconds


@given(st.datetimes(timezones=st.sampled_from([UTC, timezone(timedelta(minutes=-210))])))
def test_a_time_in_any_zone_is_the_same_moment(time):
    nanoseconds = times.parse_time(time.isoformat())
    assert time.year == 9999 or times.to_datetime(nanoseconds) == time


def test_what_is_no_time_reads_as_none():
    for text in (
        "",
        "now",
        "2020-13-01T00:00:00Z",
        "2020-01-01T00:00:00",
        "0001-01-01T00:00:00+23:00",
    ):
        assert times.parse_time(text) is None
