"""Whatever arrives from the network: header blocks, times, acks and replies."""

import asyncio
from base64 import b64encode
from contextlib import suppress

from hypothesis import example, given
from hypothesis import strategies as st
from nats.aio.client import Client

from natsoc import InvalidInput, NatsocError
from natsoc._format import headers, times
from natsoc._log.write.commit import measure
from natsoc._time import Deadline
from natsoc._wire import acks
from natsoc._wire.acks import Verdict
from natsoc._wire.api import Api
from natsoc._wire.budget import Budget
from natsoc._wire.connection import Connection
from natsoc._wire.consumer import Consumer
from natsoc._wire.dial import redact
from natsoc._wire.status import reply_status
from natsoc._wire.stream_api import StreamApi, at_sequence
from tests.fuzz.support import ORIGIN, bounded, damaged, damaged_text, fuzz, one_of_these, replies

TIME = "2026-01-02T03:04:05.123456789Z"
DIRECT = (
    f"NATS/1.0\r\nTrace: 1\r\nNats-Stream: S\r\nNats-Subject: a.b\r\nNats-Sequence: 7\r\n"
    f"Nats-Time-Stamp: {TIME}\r\nNats-Num-Pending: 0\r\nNats-Last-Sequence: 0\r\n\r\n"
)
blocks = damaged(
    one_of_these("NATS/1.0\r\nA: b\r\nA: c\r\nB:\r\n\r\n", "NATS/1.0 503\r\n\r\n", DIRECT)
)
time_texts = one_of_these(TIME, "0001-01-01T00:00:00+00:00", "9999-12-31T23:59:59.9-00:00")

ACKS = [
    {"stream": "S", "seq": 7},
    {"stream": "S", "seq": 7, "duplicate": True},
    {"stream": "S", "seq": 7, "batch": "ab", "count": 2},
    *(
        {"error": {"code": status, "err_code": code, "description": text}, "stream": "S", "seq": 0}
        for status, code, text in [
            (400, 10071, "wrong last sequence: 7"),
            (400, 10164, "wrong last sequence"),
            (503, 10077, "maximum bytes exceeded"),
        ]
    ),
]
MESSAGE = {"subject": "a", "seq": 7, "time": TIME, "data": "eA==", "hdrs": "TkFUUy8xLjANCg0K"}
ANSWERS = [
    {"message": MESSAGE},
    {"error": {"code": 404, "err_code": 10037, "description": "no message found"}},
    {"error": {"code": 400, "err_code": 10003, "description": "bad request"}},
]


@fuzz
@given(blocks | st.binary())
def test_any_header_block_can_be_read(block):
    with bounded(len(block)):
        parsed = headers.parse(block)
        found = headers.find(block, headers.needle("A"))
        assert 0 <= reply_status(block) <= 999
    assert all(isinstance(text, str) for pair in parsed.items() for text in pair)
    assert found is None or (b"\r\n" not in found and "A" in parsed)


@fuzz
@given(st.dictionaries(damaged_text(st.just("Name")), damaged_text(st.just("a b")), max_size=2))
def test_headers_are_refused_or_read_back_exactly(given):
    with suppress(InvalidInput):
        block = headers.render(headers.application_headers(given))
        assert headers.parse(block) == given
        assert (
            measure("a", b"", headers.to_lines(given), 2**20)
            == len(block) + acks.BATCH_HEADER_BYTES
        )
        assert reply_status(block) == 0
        for name, value in given.items():
            assert headers.find(block, headers.needle(name)) == value.encode()


@fuzz
@given(damaged_text(time_texts))
@example("0001-01-01T00:00:00+01:00")
@example("9999-12-31T23:59:60Z")
def test_a_time_is_none_or_survives_formatting(text):
    with bounded(len(text)):
        time = times.parse_time(text)
    assert time is None or times.parse_time(times.format_time(time)) == time


@fuzz
@given(replies(*ACKS), st.none() | blocks)
def test_a_reply_to_a_write_is_none_or_a_sound_ack(data, block):
    with bounded(len(data) + len(block or b"")):
        ack = acks.read_ack("S", data, block)
    if ack:
        assert type(ack.sequence) is int and 0 <= ack.sequence < 2**63
        assert isinstance(ack.code, int) and isinstance(ack.reason, str)
    if ack and ack.verdict is Verdict.STORED:
        assert ack.sequence > 0 and b'"S"' in data and b'"error":' not in data


class Echo(Connection):
    """Gives every request one reply, as any subscriber to its subject can."""

    closed = True  # so that nothing is asked twice

    def __init__(self, data=b"", block=None):
        super().__init__(Client(), timeout=1, budget=Budget())
        self.reply = data, block

    def submit(self, exchange):
        exchange.done = asyncio.Future()
        exchange.request = exchange.frames[-1]
        exchange.take(*self.reply)
        exchange.done.set_result(None)
        return exchange.done


def reads(*reply):
    return StreamApi(Api(Echo(*reply), None), "S", ORIGIN)


def check_fields(record):
    subject = record.subject
    data = record.data
    sequence = record.sequence
    block = record._block
    time = record._time
    assert (type(subject), type(data), type(sequence), type(block)) == (str, bytes, int, bytes)
    assert 0 <= sequence < 2**63 and isinstance(time, bytes | int)


def leader_says(data):
    async def ask():
        return (await reads(data).ask_leader([at_sequence(7)], Deadline.after(0)))[0]

    return asyncio.run(ask())


def after_delivery(reply):
    async def deliver():
        consumer = Consumer(reads(), ">")
        consumer._receive(b"a", reply, b"", None)
        return consumer

    return asyncio.run(deliver())


def test_the_echo_reaches_the_parser():
    data = b'{"message":{"subject":"a","seq":7,"time":"t","data":"%b"}}' % b64encode(b"x")
    record = leader_says(data)
    assert (record.subject, record.data, record.sequence) == ("a", b"x", 7)


@fuzz
@given(replies(*ANSWERS))
def test_a_reply_of_the_api_is_a_message_or_none_or_one_of_our_errors(data):
    with bounded(len(data)), suppress(NatsocError):
        if message := leader_says(data):
            check_fields(message)


@fuzz
@given(blocks)
@example(DIRECT.encode())
def test_a_reply_to_a_direct_get_is_a_message_or_is_dropped(block):
    async def read():
        source = reads(b"x", block)
        page = source.read_page(source.start_page(">", 1, 1, Deadline.after(1)))
        return [*page, *(await source.fetch([7], 1, Deadline.after(1))).values()]

    with bounded(len(block)):
        messages = asyncio.run(read())
    assert block != DIRECT.encode() or len(messages) == 2
    for message in messages:
        check_fields(message)


@fuzz
@given(damaged(one_of_these("1.7.1.1700000000000000000.0")), st.booleans())
def test_a_delivery_never_raises_in_the_clients_read_loop(numbers, with_domain):
    reply = b"$JS.ACK.%bS.name.%b" % (b"hub.account." * with_domain, numbers)
    if len(reply.split(b".")) >= 9:  # The connection drops any other.
        consumer = after_delivery(reply)
        assert consumer.broken or len(consumer._records) == 1
        for message in consumer._records:
            check_fields(message)


@fuzz
@given(st.text(), st.text(), one_of_these("", "nats://", "tls://user:", "user:"))
def test_no_password_survives_in_a_redacted_url(before, after, start):
    shown = redact(f"{start}{before}SECRET!{after}@host:4222")
    assert "SECRET" not in shown and shown.endswith("@host:4222")
