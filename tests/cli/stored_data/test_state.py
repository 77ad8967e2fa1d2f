"""`natsoc state`."""

import sys

import pytest

APPLICATION = """
from natsoc import EventStore, Log, Removed, Repository
from tests.domain.support import Deposited

class Wallet:
    def __init__(self):
        self.coins = []
        self.note = "Zoë \\x1b[2J"

def evolve(wallet, event):
    wallet.coins.append(event.cents)
    return wallet

store = EventStore(Log({stream!r}), "account", Deposited | Removed)
wallets = Repository(store, initial=Wallet, evolve=evolve)
"""


@pytest.fixture
def state(site, natsoc, tmp_path, monkeypatch):
    module = f"wallets_{site.stream}"
    (tmp_path / f"{module}.py").write_text(APPLICATION.format(stream=site.stream), "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return lambda *words, name="wallets": natsoc("state", *words, "--with", f"{module}:{name}")


async def test_it_shows_the_state_now_and_earlier(bank, state):
    first = await bank.pay("a.b", 1)
    last = await bank.pay("a.b", 2)
    (now,) = (await state("a.b", "--json")).objects
    assert now == {
        "store": "account",
        "tenant": None,
        "id": "a.b",
        "version": 2,
        "position": str(last.position),
        "state": {"coins": [1, 2], "note": "Zoë \x1b[2J"},
    }
    for until in (1, first.position):
        assert (await state("a.b", "--json", "--until", until)).objects[0]["state"]["coins"] == [1]
    shown = (await state("a.b")).ok()
    assert "at version 2" in shown and "Zoë" in shown and "\x1b" not in shown


async def test_it_says_why_there_is_no_state(bank, state, purge):
    assert "has no events" in (await state("a")).failure()
    assert "name a Repository" in (await state("a", name="store")).failure(2)
    await bank.pay("a", 1)
    await bank.remove("a")
    assert "--until" in (await state("a")).failure()
    assert (await state("a", "--until", 2, "--json")).objects[0]["state"]["coins"] == [1]
    (await purge()).ok()
    assert "purged" in (await state("a", "--until", 1)).failure()
