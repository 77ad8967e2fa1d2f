"""Values that each belong to at most one owner. They are kept in three kinds of aggregate.

- Each value is an aggregate, whose guard is what makes the value unique.
- Each owner is an aggregate that lists the owner's values, so that they can be freed even when the
  application no longer knows them.
- The *witness* is one aggregate that stores a check of the secret. Under another secret every value
  would look free, so natsoc refuses one.
"""

from collections.abc import Awaitable
from typing import TypeVar
from uuid import UUID

from natsoc._domain.context import current_tenant
from natsoc._domain.event import Event
from natsoc._domain.repository import Repository
from natsoc._domain.store import EventStore
from natsoc._domain.unit import UnitOfWork
from natsoc._errors import InvalidInput, Taken, Unavailable, Unsupported
from natsoc._format.ids import Id, id_text
from natsoc._format.tenants import own_id
from natsoc._format.unique import WITNESS, Digests, Owner, check_in
from natsoc._log.log import Log
from natsoc._log.session import Era
from natsoc._tasks import run_together, run_with_timeout
from natsoc._time import Deadline

T = TypeVar("T")

MOST_VALUES = 500
"""The most values that one owner can have. Freeing them all has to fit into one commit."""
_SHORTEST_SECRET = 16


class Claimed(Event):
    tenant: str | None
    owner: str


class Released(Event):
    pass


class Gained(Event):
    value: str


class Lost(Event):
    values: tuple[str, ...]


class Began(Event):
    check: str
    in_tenant: bool
    """Whether the first claim was made in a tenant."""


UniqueEvent = Claimed | Released | Gained | Lost


def _owner_after(_: Owner | None, event: UniqueEvent) -> Owner | None:
    return Owner(tenant=event.tenant, id=event.owner) if isinstance(event, Claimed) else None


def _values_after(values: frozenset[str], event: UniqueEvent) -> frozenset[str]:
    if isinstance(event, Gained):
        return values | {event.value}
    return values.difference(event.values) if isinstance(event, Lost) else values


def _first(earlier: Began | None, event: Began) -> Began | None:
    return earlier or event


class Unique:
    """Values, such as e-mail addresses, that each belong to at most one owner.

    The claims are events under `<name>.>`, which the stream's subjects must cover. Those events
    hold only a value's HMAC under `secret`, never the value. `secret` is 16 or more random bytes,
    and can never be changed.

    Values are compared exactly, so normalise them first. They are unique across all tenants, or
    with `per_tenant` within each tenant. An owner can have up to 500 values.
    """

    def __init__(
        self, log: Log, name: str, *, secret: bytes | str, per_tenant: bool = False
    ) -> None:
        key = _check_secret(secret)
        store: EventStore[UniqueEvent] = EventStore(log, name, UniqueEvent, per_tenant=per_tenant)
        self._store = store
        self._digests = Digests(store.name, key)
        self._values = Repository(store, initial=lambda: None, evolve=_owner_after, copy=False)
        self._owners = Repository(store, initial=frozenset[str], evolve=_values_after, copy=False)
        witnesses = EventStore(log, f"{name}-{WITNESS}", Began, layout=f"{name}.{{id}}")
        self._witness = Repository(witnesses, initial=lambda: None, evolve=_first, copy=False)
        self._witnessed: tuple[Era, Began] | None = None

    async def claim(self, unit: UnitOfWork, value: str | int | UUID, *, owner: Id) -> None:
        """Give `value` to `owner`, of the present tenant, when the unit commits.

        Raises `Taken` if another owner has the value. Claiming it again for the same owner does
        nothing.
        """
        _check_unit(unit)
        id = self._id_of(value)
        claimant = Owner(tenant=current_tenant(), id=owner)
        owner_id = self._digests.of_owner(claimant)
        if await self._witness_for(unit) is None:
            await unit.execute(self._witness, WITNESS, self._begin)
        # Both are loaded first, so that no other task comes between the check and the changes.
        await unit.load(self._values, id)
        held = (await unit.load(self._owners, owner_id)).state

        def take(present: Owner | None) -> Claimed | None:
            if present == claimant:
                return None
            if present is not None:
                raise Taken(f"that {self._store.name} is taken; use another", owner=present)
            if len(held) >= MOST_VALUES:
                raise InvalidInput(
                    f"an owner can have at most {MOST_VALUES} values of {self._store.name}; "
                    "release some, or make what each value names its owner"
                )
            return Claimed(tenant=claimant.tenant, owner=claimant.id)

        if (await unit.execute(self._values, id, take)).events:
            await unit.execute(self._owners, owner_id, lambda _: Gained(value=id))

    async def release(
        self, unit: UnitOfWork, value: str | int | UUID | None = None, *, owner: Id
    ) -> None:
        """Free `value` when the unit commits, if `owner`, of the present tenant, has it.

        With no `value`, free all of that owner's values.
        """
        _check_unit(unit)
        wanted = None if value is None else {self._id_of(value)}
        owner_id = self._digests.of_owner(Owner(tenant=current_tenant(), id=owner))
        began = await self._witness_for(unit)
        held = await unit.load(self._owners, owner_id)
        if began and not held.version:
            self._check_tenant(began)
        chosen = held.state if wanted is None else held.state & wanted
        if not chosen:
            return
        # All are loaded first, so that no failure and no other task comes between the changes.
        await run_together(unit.load(self._values, id) for id in chosen)
        lost = sorted(chosen & (await unit.load(self._owners, owner_id)).state)
        for id in lost:
            await unit.execute(self._values, id, lambda _: Released())
        if lost:
            await unit.execute(self._owners, owner_id, lambda _: Lost(values=tuple(lost)))

    async def owner(self, value: str | int | UUID) -> Owner | None:
        """Return the present owner of `value`, or `None` if the value is free."""
        id = self._id_of(value)
        if self._known_witness():
            return await self._read_owner(id)

        async def read_both() -> Owner | None:
            await self._read_witness()
            return await self._read_owner(id)

        deadline = self._store.log._connected().deadline()
        return await self._ending_by(deadline, read_both())

    async def _read_owner(self, id: str) -> Owner | None:
        newest = (await self._store.read(id, last=1)).events
        return _owner_after(None, newest[0].data) if newest else None

    def _id_of(self, value: str | int | UUID) -> str:
        """The id of the value's aggregate. No error quotes the value, which may be personal."""
        text = str.__str__(value) if isinstance(value, str) else id_text(value, "a unique value")
        if not text:
            raise InvalidInput("a unique value must not be empty")
        return self._digests.of_value(self._store._tenancy.tenant(), text)

    def _check_tenant(self, began: Began) -> None:
        """Raise if the caller seems to have forgotten the tenant, or to have one too many.

        Either mistake looks like a release for an owner who has never claimed a value.
        """
        if began.in_tenant != (current_tenant() is not None):
            tenant = "..." if began.in_tenant else "None"
            raise InvalidInput(
                f"the values of {self._store.name} were claimed "
                f"{'in tenants' if began.in_tenant else 'with no tenant'}, unlike this release, so "
                f"nothing was freed; make it inside `with natsoc.context(tenant={tenant})`"
            )

    def _begin(self, stored: Began | None) -> Began | None:
        if stored:
            self._compare(stored.check)
            return None
        return Began(check=self._digests.check, in_tenant=current_tenant() is not None)

    def _known_witness(self) -> Began | None:
        if self._witnessed and self._witnessed[0] is self._store.log._connected().era:
            return self._witnessed[1]
        return None

    async def _witness_for(self, unit: UnitOfWork) -> Began | None:
        """The witness's event. Reading it counts against the unit's timeout, as a load does."""
        if known := self._known_witness():
            return known
        unit._attempt.check_open()
        with unit._attempt.clock_running():
            return await self._ending_by(unit._attempt.deadline, self._read_witness())

    async def _ending_by(self, deadline: Deadline, reads: Awaitable[T]) -> T:
        """Bound several reads together, since each would have the whole timeout to itself."""
        try:
            return await run_with_timeout(reads, deadline.remaining)
        except TimeoutError:
            why = self._store.log._connected().connection.explain_silence(())
            raise Unavailable(
                f"the values of {self._store.name} were not read in time{why}; try later"
            ) from None

    async def _read_witness(self) -> Began | None:
        """The witness's event, or `None` before the first claim. Raises for another secret."""
        era = self._store.log._connected().era
        # The witness never changes, so a unit need not guard it. With `until`, the load takes no
        # guard.
        if stored := (await self._witness.load(WITNESS, until=1)).state:
            self._compare(stored.check)
            self._witnessed = era, stored
            return stored
        layout = self._store._layout
        # A copy of one tenant's events has no witness, but each id also has the secret's check.
        async for record in self._store.log.replay(layout.every, limit=1):
            self._compare(check_in(own_id(layout.id_in(record.subject))))
        return None

    def _compare(self, stored: str) -> None:
        if stored != self._digests.check:
            raise Unsupported(
                f"the values of {self._store.name} were claimed under another secret, and would "
                "all look free; give Unique the secret that it had, which cannot be changed"
            )


def _check_secret(secret: bytes | str) -> bytes:
    key = secret.encode(errors="surrogatepass") if isinstance(secret, str) else secret
    if not isinstance(key, bytes) or len(key) < _SHORTEST_SECRET:
        raise InvalidInput(
            f"secret must be {_SHORTEST_SECRET} or more random bytes; make it once with "
            "secrets.token_hex(32), and keep it with your other secrets"
        )
    return key


def _check_unit(unit: UnitOfWork) -> None:
    if not isinstance(unit, UnitOfWork):
        raise InvalidInput(
            f"a unique value is claimed and released through the unit of `atomically`, not through "
            f"a {type(unit).__name__}"
        )
