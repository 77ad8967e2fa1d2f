import copy
import pickle

import pytest

import natsoc

ERRORS = [
    natsoc.Conflict("text", filter="order.1.>", expected=1, actual=2, aggregate_id="1"),
    natsoc.OutcomeUnknown("text", key="k"),
    natsoc.Unavailable("text"),
    natsoc.InvalidInput("text"),
    natsoc.Rejected("text", code=10077),
    natsoc.Unsupported("text"),
    natsoc.DecodeError("text", subject="order.1", sequence=1),
    natsoc.HistoryLost("text"),
    natsoc.Behind("text", retry_after=0.5),
]
each = pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)


@each
def test_an_error_is_caught_as_a_natsoc_error_and_as_no_other_kind(error):
    assert isinstance(error, natsoc.NatsocError)
    assert [other for other in ERRORS if isinstance(error, type(other))] == [error]


@each
def test_an_error_crosses_a_process_boundary_whole(error):
    for twin in (pickle.loads(pickle.dumps(error)), copy.copy(error)):
        assert (type(twin), str(twin), vars(twin)) == (type(error), "text", vars(error))
