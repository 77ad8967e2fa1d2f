import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from natsoc._format.headers import from_lines
from natsoc._wire import acks
from natsoc._wire.acks import Verdict, Write, read_ack

SCALARS = st.none() | st.integers() | st.floats() | st.text(max_size=3)
ERRORS = st.fixed_dictionaries(
    {}, optional=dict.fromkeys(["code", "err_code", "description"], SCALARS)
)
BODIES = st.fixed_dictionaries(
    {"stream": st.sampled_from(["S", "S", "T", None])},
    optional={"seq": SCALARS, "duplicate": st.booleans(), "error": ERRORS | SCALARS},
)


def read(body, **options):
    return read_ack("S", json.dumps(body, **options).encode(), None)


def failure(status, code, description="why"):
    error = {"code": status, "err_code": code, "description": description}
    return read({"error": error, "stream": "S", "seq": 0})


@given(
    st.integers(1, 10**18 - 1),
    st.sampled_from([{}, {"batch": "a1", "count": 3}, {"domain": "hub"}, {"duplicate": True}]),
    st.sampled_from([(",", ":"), (", ", ": ")]),
)
def test_an_ack_gives_its_sequence_however_it_is_written(sequence, more, separators):
    ack = read({"stream": "S", "seq": sequence} | more, separators=separators)
    assert ack.verdict is (Verdict.DUPLICATE if "duplicate" in more else Verdict.STORED)
    assert ack.sequence == sequence
    assert read({"stream": "T", "seq": sequence} | more, separators=separators) is None


@given(BODIES)
def test_only_this_streams_sequence_without_an_error_means_stored(body):
    ack = read(body)
    assert ack is None or body["stream"] == "S"
    if ack and ack.verdict is Verdict.STORED:
        assert ack.sequence == body["seq"] > 0
        assert not body.get("duplicate") and body.get("error") is None


@given(st.binary() | st.just(b"[" * 100_000))
def test_other_bytes_are_no_ack(data):
    assert read_ack("S", data, None) is None


@given(st.integers(0, 10**18 - 1))
def test_a_failed_guard_gives_the_actual_sequence(actual):
    ack = failure(400, 10071, f"wrong last sequence: {actual}")
    assert (ack.verdict, ack.sequence) == (Verdict.STALE, actual)


@pytest.mark.parametrize(
    ("status", "code", "description", "verdict"),
    [
        (400, 10164, "wrong last sequence", Verdict.BUSY),
        (409, 10158, "duplicate message id is in process", Verdict.BUSY),
        (400, 10176, "atomic publish batch is incomplete", Verdict.BUSY),
        (429, 10210, "atomic publish too many inflight", Verdict.BUSY),
        (429, 10167, "too many requests", Verdict.BUSY),
        (400, 10201, "atomic publish batch contains duplicate message id", Verdict.DUPLICATE),
        (400, 10054, "message size exceeds maximum allowed", Verdict.REFUSED),
        (503, 10077, "maximum messages exceeded", Verdict.REFUSED),
        (400, 19999, "a refusal of some later release", Verdict.REFUSED),
        (503, 10077, "write: input/output error", Verdict.SILENT),
        (500, 19999, "a failure of some later release", Verdict.SILENT),
    ],
)
def test_an_error_says_nothing_was_stored_only_if_that_is_certain(
    status, code, description, verdict
):
    ack = failure(status, code, description)
    assert (ack.verdict, ack.code) == (verdict, code)


def test_no_responders_is_worth_another_try():
    assert read_ack("S", b"", b"NATS/1.0 503\r\n\r\n").verdict is Verdict.BUSY


@given(st.integers(2, 30))
def test_each_attempt_is_a_new_batch_that_commits_with_its_last_message(size):
    async def attempt():
        write = Write(frames, 0, 0, stream="S")
        sent = (*write.part(0, size - 1), *write.part(size - 1, size))
        return [from_lines(lines) for _, _, lines in sent]

    frames = [(f"s.{n}", b"", "A: b\r\n") for n in range(size)]
    first, second = asyncio.run(attempt()), asyncio.run(attempt())
    assert [fields["Nats-Batch-Sequence"] for fields in first] == [f"{n + 1}" for n in range(size)]
    assert [fields.get("Nats-Batch-Commit") for fields in first] == [None] * (size - 1) + ["1"]
    assert len({fields["Nats-Batch-Id"] for fields in first + second}) == 2
    assert all(fields["A"] == "b" for fields in first + second)


def test_a_last_attempt_that_was_cut_short_does_not_hide_why_the_others_failed():
    assert acks.explain([acks.SILENCE, acks.SILENCE]) == "no answer"
    assert acks.explain([acks.SILENCE, acks.NO_RESPONDERS]) == acks.NO_RESPONDERS.reason
    for last in (acks.SILENCE, acks.NOT_SENT):
        assert acks.NO_RESPONDERS.reason in acks.explain([acks.NO_RESPONDERS, last, last])
