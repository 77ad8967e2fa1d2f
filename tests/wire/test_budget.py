from functools import partial

from hypothesis import given
from hypothesis import strategies as st

from natsoc._wire.budget import LIMIT, Budget

COSTS = st.sampled_from([1, LIMIT // 3, LIMIT // 2, LIMIT, 2 * LIMIT])


@given(st.lists(st.tuples(COSTS, st.booleans(), st.booleans()), max_size=20))
def test_requests_start_in_turn_within_the_limit_and_none_waits_for_ever(requests):
    budget = Budget()
    running = []
    started = []

    def start(n, wanted, cost):
        started.append(n)
        if wanted:
            running.append(cost)
            assert len(running) == 1 or sum(running) <= LIMIT
        return wanted

    for n, (cost, wanted, answer_one) in enumerate(requests):
        budget.spend(cost, 0, partial(start, n, wanted))
        if answer_one and running:
            budget.refund(running.pop(0))
    while running:
        budget.refund(running.pop())
    assert started == list(range(len(requests)))
