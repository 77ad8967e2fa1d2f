"""The clients' domain: accounts whose events say which call wrote them, and on what grounds."""

from typing import NamedTuple
from zlib import crc32

from natsoc import Event, EventStore, Log, Repository, Snapshots

SUBJECTS = [
    *("account.>", "cell.>", "pair.>"),
    *("points.>", "ticket.>", "person.>", "tab.>"),
    *("wallet.>", "member.>", "name.>"),
]


class Stamped(Event):
    op: str
    call: str
    part: int
    of: int
    saw: dict[str, int]
    """The version of each aggregate that the decision rested on."""


class Moved(Stamped):
    amount: int


class Account(NamedTuple):
    count: int = 0
    digest: int = 0
    balance: int = 0


class Overdrawn(Exception):
    def __init__(self, group: str, state: Account, saw: dict[str, int] | None = None) -> None:
        self.group = group
        self.state = state
        self.saw = saw or {}


def chain(digest: int, call: str, part: int) -> int:
    return crc32(f"{call}/{part}".encode(), digest)


def evolve(state: Account, event: Moved) -> Account:
    digest = chain(state.digest, event.call, event.part)
    return Account(state.count + 1, digest, state.balance + event.amount)


class Bank:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.store = EventStore(log, "account", Moved)
        self.accounts = Repository(self.store, initial=Account, evolve=evolve, cache=200)
        self.snapshotted = Repository(
            self.store,
            initial=Account,
            evolve=evolve,
            cache=0,
            snapshots=Snapshots(Account, every=50),
        )
