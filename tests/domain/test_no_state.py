"""An `evolve` that forgets a `return`."""

from functools import partial
from typing import Any, Optional, TypeVar

import pytest
from typing_extensions import TypeAliasType

from natsoc import InvalidInput, Repository, atomically
from natsoc.testing import given
from tests.domain.support import Account, Deposited, deposit, deposits

T = TypeVar("T")
Maybe = TypeAliasType("Maybe", T | None, type_params=(T,))
MaybeAccount = Account | None


def returning(annotation, event=Deposited):
    def evolve(account, event):
        if event.cents:
            return account

    evolve.__annotations__ = {"event": event, "return": annotation}
    return evolve


def unannotated(account, event):
    if event.cents:
        return account


@pytest.mark.parametrize(
    "evolve",
    [
        unannotated,
        partial(unannotated),
        *map(returning, [Account, Any, None, "None", dict[str, int | None]]),
        *[
            returning(text, "Undefined")
            for text in ("dict[str, int | None]", "list[Optional[Undefined]]", "NoneLeft")
        ],
    ],
)
async def test_an_evolve_that_returns_no_state_is_refused_with_nothing_stored(site, store, evolve):
    accounts = Repository(store, initial=Account, evolve=evolve)
    text = "evolve returned None for Deposited, which is not a state"
    with pytest.raises(InvalidInput, match=text):
        await accounts.execute("a", deposit(0, 1))
    with pytest.raises(InvalidInput, match=text):
        await atomically(store.log, lambda unit: unit.execute(accounts, "a", deposit(0)))
    assert await site.count() == 0

    await store.append("a", deposits(0), expect=0)
    with pytest.raises(InvalidInput, match=f"(?s){text}.*at sequence 1"):
        await accounts.load("a")
    with pytest.raises(InvalidInput, match=text):
        given(*deposits(0), initial=Account, evolve=evolve)


def takes_none(account: Account | None, event):
    return None


def opened() -> Account | None:
    return Account()


@pytest.mark.parametrize(
    ("initial", "evolve"),
    [
        (lambda: None, unannotated),
        (opened, unannotated),
        (Account, takes_none),
        (Account, returning(Optional[Account])),  # noqa: UP045
        (Account, returning(Maybe[Account])),
        (Account, returning("MaybeAccount")),
        *[
            (Account, returning(text, "Undefined"))
            for text in ("MaybeAccount", "Undefined | None", "t.Optional[X]", "Union[X, None]")
        ],
    ],
)
async def test_none_is_a_state_where_initial_or_an_annotation_says_so(store, initial, evolve):
    accounts = Repository(store, initial=initial, evolve=evolve, cache=0)
    assert (await accounts.execute("a", deposit(0, 0))).state is None
    assert (await accounts.load("a")).state is None
