import asyncio
from contextvars import ContextVar
from types import MappingProxyType

import pytest

from natsoc import InvalidInput
from natsoc.testing import given
from tests.domain.support import Account, Deposited, Overdrawn, Withdrawn, deposit, evolve, withdraw

funded = given(Deposited(cents=5), Deposited(cents=5), initial=Account, evolve=evolve)
user = ContextVar("user")


def test_then_passes_on_exactly_the_decided_events_and_returns_the_state():
    assert funded.when(withdraw(10)).then(Withdrawn(cents=10)) == Account(0)
    assert funded.when(lambda _: None).then() == Account(10)
    assert given(initial=Account, evolve=evolve).when(deposit()).then() == Account(0)


@pytest.mark.parametrize(
    "expected",
    [
        [],
        [Deposited(cents=1)],
        [Deposited(cents=2), Deposited(cents=1)],
        [Deposited(cents=1), Withdrawn(cents=2)],
    ],
)
def test_then_fails_on_other_events_and_shows_what_was_decided(expected):
    with pytest.raises(AssertionError, match=r"but got  \[Deposited\(cents=1\), Deposited"):
        funded.when(deposit(1, 2)).then(*expected)


def test_then_lets_a_refusal_out():
    with pytest.raises(Overdrawn):
        funded.when(withdraw(11)).then()


def test_then_raises_returns_the_refusal():
    assert isinstance(funded.when(withdraw(11)).then_raises(Overdrawn), Overdrawn)
    funded.when(lambda _: 1 / 0).then_raises(ArithmeticError, match="by zero")


def test_then_raises_fails_on_events_another_error_or_other_words():
    with pytest.raises(AssertionError, match="expected Overdrawn"):
        funded.when(withdraw(1)).then_raises(Overdrawn)
    with pytest.raises(ZeroDivisionError):
        funded.when(lambda _: 1 / 0).then_raises(Overdrawn)
    with pytest.raises(AssertionError, match="does not match"):
        funded.when(withdraw(11)).then_raises(Overdrawn, match="closed")


async def slowly(account):
    await asyncio.sleep(0)
    return withdraw(user.get())(account)


def test_an_async_decision_works_in_a_sync_test_and_sees_its_context():
    token = user.set(11)
    funded.when(slowly).then_raises(Overdrawn)
    user.reset(token)


async def test_an_async_decision_works_in_an_async_test():
    user.set(3)
    assert funded.when(slowly).then(Withdrawn(cents=3)) == Account(7)


def test_one_given_serves_many_cases_though_they_mutate_its_state():
    def remember(seen, event):
        seen.append(event.cents)
        return seen

    history = given(Deposited(cents=1), initial=list, evolve=remember)
    for _ in range(2):
        when = history.when(lambda seen: Deposited(cents=seen.pop() + 1))
        assert when.then(Deposited(cents=2)) == [1, 2]


def test_a_state_may_hold_a_read_only_mapping():
    def remember(seen, event):
        return MappingProxyType({**seen, event.cents: True})

    history = given(Deposited(cents=1), initial=lambda: MappingProxyType({}), evolve=remember)
    assert history.when(deposit(2)).then(Deposited(cents=2)) == {1: True, 2: True}


def test_events_in_place_of_a_decision_are_refused():
    with pytest.raises(InvalidInput, match="decide must be a function"):
        funded.when([Deposited(cents=1)])
