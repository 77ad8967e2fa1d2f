"""Members of all tenants, who contest a few names that are unique across the tenants.

The events of `Unique` have no payload of ours, so their metadata says which call wrote them.
"""

from natsoc import (
    Event,
    EventStore,
    Log,
    Owner,
    Repository,
    Taken,
    Unique,
    UnitOfWork,
    atomically,
    context,
)
from tests.faults.settings import SECRET


class Named(Event):
    names: list[str]
    """All that the member has from here on, going by what `claim` and `release` have answered."""
    saw: dict[str, int]


class Members:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._names = Unique(log, "name", secret=SECRET)
        store = EventStore(log, "member", Named, per_tenant=True)
        self._members = Repository(store, initial=list, evolve=lambda _, event: event.names)

    async def claim(self, stamp: dict, key, tenant, id, name) -> dict:
        async def change(unit: UnitOfWork, names: set[str]) -> set[str]:
            await self._names.claim(unit, name, owner=id)
            return names | {name}

        return await self._rename(stamp, key, tenant, id, change)

    async def release(self, stamp: dict, key, tenant, id, name) -> dict:
        """The name may be another's, who then keeps it."""

        async def change(unit: UnitOfWork, names: set[str]) -> set[str]:
            await self._names.release(unit, name, owner=id)
            return names - {name}

        return await self._rename(stamp, key, tenant, id, change)

    async def swap(self, stamp: dict, key, tenant, id, name) -> dict:
        """Gives up all the member's names for this one, or keeps them if it is taken."""

        async def change(unit: UnitOfWork, _: set[str]) -> set[str]:
            await self._names.release(unit, owner=id)
            await self._names.claim(unit, name, owner=id)
            return {name}

        return await self._rename(stamp, key, tenant, id, change)

    async def _rename(self, stamp: dict, key, tenant: str, id: str, change) -> dict:
        async def work(unit: UnitOfWork) -> None:
            # Loaded first, the member has the commit's first event, where the checker reads `saw`.
            member = await unit.load(self._members, id)
            names = await change(unit, set(member.state))
            named = Named(names=sorted(names), saw={f"member.{tenant}.{id}": member.version})
            await unit.execute(self._members, id, lambda _: named)

        try:
            with context(tenant=tenant):
                result = await atomically(self._log, work, key=key, metadata=stamp)
        except Taken as refusal:
            return {"outcome": "Taken", "owner": _plain(refusal.owner)}
        return {"position": result.position, "duplicate": result.duplicate}

    async def look_up(self, name: str) -> dict:
        return {"owner": _plain(await self._names.owner(name))}


def _plain(owner: Owner | None) -> dict | None:
    return owner and {"tenant": owner.tenant, "id": owner.id}
