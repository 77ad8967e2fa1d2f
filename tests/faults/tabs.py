"""Tabs: the aggregates that get removed, and a projection that has to see them before their purge.

`Removed` has no payload, so its metadata says which call wrote it.
"""

from functools import reduce

from natsoc import (
    ANY,
    EventStore,
    KvCheckpoint,
    Position,
    Projection,
    Recorded,
    Removed,
    Repository,
    Snapshots,
    UnitOfWork,
    atomically,
)
from tests.faults.bank import Account, Moved, evolve
from tests.faults.journal import Journal
from tests.faults.office import LEASE, Office


class Tabs:
    def __init__(self, office: Office, journal: Journal) -> None:
        self._office = office
        self._journal = journal
        self.store = EventStore(office.log, "tab", Moved | Removed)
        self.repository = Repository(
            self.store,
            initial=Account,
            evolve=evolve,
            cache=200,
            snapshots=Snapshots(Account, every=5),
        )
        # A purge cannot see a SQL checkpoint whose worker is away, and could overtake it.
        self.projection = Projection(
            "tabs", [self.store], self._tally, checkpoint=KvCheckpoint(lease=LEASE), concurrency=16
        )

    async def _tally(self, event: Recorded[Moved | Removed], _: None) -> None:
        self._office.steps += 1
        self._journal.write("tallied", sequence=event.position.sequence)

    async def charge(self, stamp: dict, key, tab) -> dict:
        def decide(state: Account) -> Moved:
            return Moved(**stamp, part=1, of=1, saw={f"tab.{tab}": state.count}, amount=1)

        result = await self.repository.execute(tab, decide, key=key)
        return {
            "position": result.position,
            "duplicate": result.duplicate,
            "version": result.version,
            "view": _view(tab, result.state),
        }

    async def pay(self, stamp: dict, key, tab, account, amounts) -> dict:
        """A purge leaves only the start of this commit."""
        accounts = self._office.accounts

        async def work(unit: UnitOfWork) -> None:
            saw = {
                f"account.{account}": (await unit.load(accounts, account)).state.count,
                f"tab.{tab}": (await unit.load(self.repository, tab)).state.count,
            }
            credit = Moved(**stamp, part=1, of=2, saw=saw, amount=amounts[0])
            debit = Moved(**stamp, part=2, of=2, saw=saw, amount=-amounts[0])
            await unit.execute(accounts, account, lambda _: credit)
            await unit.execute(self.repository, tab, lambda _: debit)

        result = await atomically(self._office.log, work, key=key)
        return {"position": result.position, "duplicate": result.duplicate}

    async def close(self, stamp: dict, key, tab, account, amounts) -> dict:
        """A last payment, with the removal. A purge leaves all of this commit but its start."""
        accounts = self._office.accounts

        async def work(unit: UnitOfWork) -> None:
            saw = {
                f"tab.{tab}": (await unit.load(self.repository, tab)).state.count,
                f"account.{account}": (await unit.load(accounts, account)).state.count,
            }
            debit = Moved(**stamp, part=1, of=3, saw=saw, amount=-amounts[0])
            credit = Moved(**stamp, part=3, of=3, saw=saw, amount=amounts[0])
            await unit.execute(self.repository, tab, lambda _: debit)
            await unit.remove(self.repository, tab, metadata={**stamp, "part": 2, "of": 3})
            await unit.execute(accounts, account, lambda _: credit)

        result = await atomically(self._office.log, work, key=key)
        return {"position": result.position, "duplicate": result.duplicate}

    async def remove(self, stamp: dict, key, tab, version) -> dict:
        """It needs no key to be repeated. With no `version`, it takes any."""
        saw = {} if version is None else {f"tab.{tab}": version}
        result = await self.store.remove(
            tab,
            expect=ANY if version is None else version,
            metadata={**stamp, "part": 1, "of": 1, "saw": saw},
        )
        if result.duplicate:  # Its position may be that of another process's write.
            sequence = result.position.sequence
            return {"outcome": "removed already", "sequence": sequence, "version": result.version}
        return {"position": result.position, "duplicate": False, "version": result.version}

    async def load(self, tab: str, at_least: Position | None) -> dict:
        loaded = await self.repository.load(tab, at_least=at_least)
        return {"view": _view(tab, loaded.state) | {"version": loaded.version}}

    async def read(self, tab: str, at_least: Position | None) -> dict:
        history = await self.store.read(tab, at_least=at_least)
        events = [_as_moved(event) for event in history.events]
        if history.version > 1 and [type(event.data) for event in history.events] == [Removed]:
            return {"outcome": "purged", "version": history.version}
        state = reduce(evolve, events, Account())
        return {"view": _view(tab, state) | {"version": history.version}}


def _view(tab: str, state: Account) -> dict:
    return {"group": f"tab.{tab}", **state._asdict()}


def _as_moved(event: Recorded[Moved | Removed]) -> Moved:
    """For the checker, `Removed` is a part of the history like any other."""
    if isinstance(event.data, Removed):
        return Moved(**{"saw": {}, **event.metadata}, amount=0)
    return event.data
