from datetime import UTC, datetime, timedelta

import pytest

from natsoc import Event, InvalidInput
from natsoc.testing import recorded


class Paid(Event):
    cents: int


def test_it_has_what_it_was_given():
    time = datetime(2030, 1, 2, 3, 4, 5, 6, UTC)
    event = recorded(Paid(cents=5), aggregate_id=42, version=3, metadata={"by": "Zoë"}, time=time)
    assert (event.data, event.aggregate_id, event.version) == (Paid(cents=5), "42", 3)
    assert (event.metadata, event.time, event.headers) == ({"by": "Zoë"}, time, {})
    assert (event.subject, event.position.sequence) == ("test.42.Paid", 3)


def test_each_has_its_own_id_and_was_stored_just_now():
    first, second = recorded(Paid(cents=5)), recorded(Paid(cents=5))
    assert (first.aggregate_id, first.version, first.metadata) == ("1", 1, {})
    assert first.event_id != second.event_id
    assert abs(datetime.now(UTC) - first.time) < timedelta(minutes=1)


@pytest.mark.parametrize(
    "wrong",
    [
        {"event": Paid},
        {"aggregate_id": ""},
        {"version": 0},
        {"metadata": {"a": object()}},
        {"time": datetime(2030, 1, 1)},
    ],
)
def test_what_a_store_would_not_hold_is_refused(wrong):
    with pytest.raises(InvalidInput):
        recorded(**{"event": Paid(cents=1)} | wrong)
