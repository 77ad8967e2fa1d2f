import copy
import pickle
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ValidationError

from natsoc import InvalidInput, Position
from natsoc._format.tokens import Origin
from tests.log.support import moved, once, one_and_three, put, read, sequences

SEQUENCES = st.integers(0, 2**63 - 1)
ORIGINS = st.builds(Origin.of, st.text(min_size=1), st.none() | st.text())
SAMPLE = Position(Origin.of("ORDERS", "first"), 42)


@given(ORIGINS, SEQUENCES)
def test_a_token_reads_back_and_is_safe_in_a_url(origin, sequence):
    position = Position(origin, sequence)
    token = str(position)
    parsed = Position.parse(token)
    assert (parsed, parsed.sequence, str(parsed)) == (position, sequence, token)
    assert hash(parsed) == hash(position)
    assert quote(token, safe="") == token and len(token) == len(str(SAMPLE)) < 50


@given(SEQUENCES, SEQUENCES, st.sampled_from([None, "first"]))
def test_tokens_of_one_stream_sort_as_their_positions_do(a, b, incarnation):
    first, second = moved(SAMPLE, a), Position(Origin.of("ORDERS", incarnation), b)
    assert (first < second, first <= second, first == second) == (a < b, a <= b, a == b)
    assert a == b or (str(first) < str(second)) == (a < b)


@given(st.text() | st.text("0123456789abcdefABCDEF-_ \n٣", min_size=33, max_size=35))
def test_text_is_either_exactly_a_token_or_refused(text):
    try:
        assert str(Position.parse(text)) == text
    except InvalidInput as error:
        assert "token" in str(error)


def test_a_damaged_token_is_refused():
    token = str(SAMPLE)
    too_far = f"{token[:9]}{'f' * 16}{token[25:]}"
    for bad in (token[1:], token + "0", token + "\n", f" {token}", too_far, "42", 42, None, b"42"):
        with pytest.raises(InvalidInput):
            Position.parse(bad)


@pytest.mark.parametrize("origin", [Origin.of("STOCK", "first"), Origin.of("ORDERS", "second")])
def test_positions_of_different_streams_are_unequal_and_have_no_order(origin):
    other = Position(origin, SAMPLE.sequence)
    assert other != SAMPLE != 42
    for compare in (other.__lt__, other.__le__, other.__gt__, other.__ge__):
        with pytest.raises(InvalidInput, match="different streams"):
            compare(SAMPLE)
    with pytest.raises(TypeError):
        _ = SAMPLE < 43


def test_a_position_can_be_copied_and_pickled_but_not_changed():
    assert copy.deepcopy(SAMPLE) == pickle.loads(pickle.dumps(SAMPLE)) == SAMPLE
    with pytest.raises(AttributeError):
        SAMPLE.sequence = 43


def test_a_position_is_a_pydantic_field():
    class Reply(BaseModel):
        at: Position | None

    reply = Reply(at=SAMPLE)
    assert reply.model_dump_json() == f'{{"at":"{SAMPLE}"}}'
    assert Reply.model_validate_json(reply.model_dump_json()) == Reply(at=str(SAMPLE)) == reply
    assert Reply.model_validate(reply.model_dump()) == reply
    assert Reply(at=None).model_dump_json() == '{"at":null}'
    for mode in ("validation", "serialization"):
        assert (
            Reply.model_json_schema(mode=mode)["properties"]["at"]["anyOf"][0]["type"] == "string"
        )
    for bad in ("42", 42):
        with pytest.raises(ValidationError):
            Reply(at=bad)
    with pytest.raises(ValidationError):
        Reply.model_validate_json('{"at":"42"}')


@one_and_three
async def test_a_token_works_in_another_log_but_not_in_a_stream_created_anew(site, log):
    first, second = await put(log, "order.1", "order.2")
    token = Position.parse(str(first))
    other = await site.log(site.urls[1])
    assert await other.head() == second > token
    assert await sequences(other.replay(after=token, at_least=token)) == [2]

    await site.api(f"STREAM.DELETE.{site.stream}")
    anew = await site.log()
    await put(anew, "order.1", "order.2")
    for name in ("after", "until", "at_least"):
        with pytest.raises(InvalidInput, match="earlier or later stream"):
            await read(anew.replay(**{name: token}))
    with pytest.raises(InvalidInput, match="earlier or later stream"):
        await site.enter(anew.follow(after=token))


@once
async def test_a_token_outlives_an_update_that_drops_the_streams_metadata(site, log):
    first, _ = await put(log, "order.1", "order.2")
    await site.update(metadata={})
    later = await site.log()
    assert await sequences(later.replay(after=first)) == [2]
    assert await sequences(log.replay(until=await later.head())) == [1, 2]
