"""Inputs as large as the server allows, built to make a careless parser backtrack or recurse."""

from contextlib import suppress

import pytest

from natsoc import Guard, NatsocError, Position, Recorded
from natsoc._format import headers, ids, keys, times
from natsoc._format.commits import read_stamp
from natsoc._format.links import HistoryLinks
from natsoc._wire import acks
from tests.fuzz.support import bounded, record
from tests.fuzz.test_wire import leader_says

SIZE = 65_000
PIECES = [b"9", b"a.", b"*.", b"[", b'{"a":', b"\r\nA: b", b" ", b"%f", b"1;", b"1:1,"]
CONFLICT = b'{"stream":"S","error":{"code":400,"err_code":10071,"description":"%b!"}}'
PARSERS = {
    "block": headers.parse,
    "header": lambda data: headers.check_header("A", data.decode()),
    "time": lambda data: times.parse_time(data.decode()),
    "ack": lambda data: acks.read_ack("S", data, data),
    "conflict": lambda data: acks.read_ack("S", CONFLICT % data, None),
    "api": leader_says,
    "stamp": lambda data: read_stamp(record({"Natsoc-Commit": b"a 1 " + data})),
    "key": lambda data: keys.make_key(data.decode(), "a"),
    "token": lambda data: Position.parse(data.decode()),
    "filter": lambda data: Guard(data[:3400].decode() + " ", 0),
    "links": lambda data: HistoryLinks.parse(b"1 a " + data, 10**9, 10**6),
    "id": lambda data: ids.id_text(ids.unescape(data.decode())),
    "metadata": lambda data: Recorded(record({"Natsoc-Metadata": data}), None, "", "", 1).metadata,
}


@pytest.mark.parametrize("parse", PARSERS.values(), ids=PARSERS)
def test_a_large_input_takes_bounded_time_and_memory(parse):
    for piece in PIECES:
        data = piece * (SIZE // len(piece))
        with bounded(SIZE), suppress(NatsocError):
            parse(data)
