"""What the fuzzers have found."""

import json

import pytest

from natsoc import NatsocError
from natsoc._wire import acks
from tests.fuzz.test_wire import MESSAGE, after_delivery, leader_says


@pytest.mark.parametrize(
    "answer",
    [
        {"error": False},
        {"message": {}},
        {"message": 1},
        *({"message": MESSAGE | {name: None}} for name in MESSAGE),
        {"message": MESSAGE | {"data": "e"}},
        {"message": MESSAGE | {"seq": 2**64}},
    ],
)
def test_a_misshapen_reply_of_the_api_is_one_of_our_errors(answer):
    with pytest.raises(NatsocError):
        leader_says(json.dumps(answer).encode())


@pytest.mark.parametrize("sequence", [b"true", b"9" * 20, b"9" * 30])
def test_an_ack_with_an_impossible_sequence_is_no_ack(sequence):
    assert acks.read_ack("S", b'{"stream":"S","seq":%b}' % sequence, None) is None


@pytest.mark.parametrize("numbers", [b"1.7.1.1 7.0", b"1.x.1.17.0", b"1.-7.1.17.0"])
def test_a_delivery_with_unreadable_numbers_breaks_only_its_consumer(numbers):
    assert after_delivery(b"$JS.ACK.S.name." + numbers).broken
