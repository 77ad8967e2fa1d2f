"""Wallets: a store in which all tenants use the same ids and keys, and a projection of it."""

from functools import reduce

from natsoc import (
    EventStore,
    KvCheckpoint,
    Position,
    Projection,
    Recorded,
    Repository,
    Snapshots,
    UnitOfWork,
    atomically,
    context,
    current_tenant,
)
from tests.faults.bank import Account, Moved, Overdrawn, evolve
from tests.faults.journal import Journal
from tests.faults.office import LEASE, Office


class Wallets:
    def __init__(self, office: Office, journal: Journal) -> None:
        self._office = office
        self._journal = journal
        self.store = EventStore(office.log, "wallet", Moved, per_tenant=True)
        self.repository = Repository(
            self.store,
            initial=Account,
            evolve=evolve,
            cache=200,
            snapshots=Snapshots(Account, every=20),
        )
        self.projection = Projection(
            "audit", [self.store], self._audit, checkpoint=KvCheckpoint(lease=LEASE), concurrency=16
        )

    async def _audit(self, event: Recorded[Moved], _: None) -> None:
        self._office.steps += 1
        self._journal.write(
            "audited",
            sequence=event.position.sequence,
            group=_group(event.tenant, event.aggregate_id),
            ran_in=current_tenant(),
        )

    async def adjust(self, stamp: dict, key, tenant, id, amount) -> dict:
        group = _group(tenant, id)

        def decide(state: Account) -> Moved:
            if state.balance + amount < 0:
                raise Overdrawn(group, state)
            return Moved(**stamp, part=1, of=1, saw={group: state.count}, amount=amount)

        with context(tenant=tenant):
            result = await self.repository.execute(id, decide, key=key)
        return {
            "position": result.position,
            "duplicate": result.duplicate,
            "version": result.version,
            "view": {"group": group, **result.state._asdict()},
        }

    async def lend(self, stamp: dict, key, tenant, id, to_tenant, to_id, amount) -> dict:
        """To a wallet of any tenant. The key is the lender's tenant's."""

        async def work(unit: UnitOfWork) -> None:
            saw = {_group(tenant, id): (await unit.load(self.repository, id)).state.count}
            with context(tenant=to_tenant):
                borrower = await unit.load(self.repository, to_id)
                saw[_group(to_tenant, to_id)] = borrower.state.count
                credit = Moved(**stamp, part=2, of=2, saw=saw, amount=amount)
                await unit.execute(self.repository, to_id, lambda _: credit)
            debit = Moved(**stamp, part=1, of=2, saw=saw, amount=-amount)
            await unit.execute(self.repository, id, lambda _: debit)

        with context(tenant=tenant):
            result = await atomically(self._office.log, work, key=key)
        return {"position": result.position, "duplicate": result.duplicate}

    async def load(self, tenant: str, id: str, at_least: Position | None) -> dict:
        with context(tenant=tenant):
            loaded = await self.repository.load(id, at_least=at_least)
        return _view(tenant, id, loaded.state, loaded.version)

    async def read(self, tenant: str, id: str, at_least: Position | None) -> dict:
        with context(tenant=tenant):
            history = await self.store.read(id, at_least=at_least)
        state = reduce(evolve, (event.data for event in history.events), Account())
        return _view(tenant, id, state, history.version)


def _group(tenant: str, id: str) -> str:
    return f"wallet.{tenant}.{id}"


def _view(tenant: str, id: str, state: Account, version: int) -> dict:
    return {"view": {"group": _group(tenant, id), **state._asdict(), "version": version}}
