"""A service with accounts, people and unique names, which has tenants unless it is told not to."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import sqlalchemy as sa

from natsoc import (
    Event,
    EventStore,
    Removed,
    Repository,
    Snapshots,
    Timer,
    Unique,
    atomically,
    context,
)
from natsoc.privacy import Erased, Keyring, Personal
from natsoc.sql import SqlCheckpoint, StateTable
from tests.domain.support import Deposited, deposit

SUBJECTS = ["account.>", "person.>", "name.>", "other.>"]
MASTER_KEY = bytes(range(32))
SECRET = bytes(range(32, 64))
START = datetime(2030, 1, 1, tzinfo=UTC)
ODD_NAMES = ["a", "a.b", "a.b.c", "ab", "*", ">", "a b", "a%2Eb", "A", "a/b", "Zoë", "a\r\nb: c"]


class Named(Event):
    name: Annotated[str, Personal("")]


class Mentioned(Event):
    friend: str
    name: Annotated[str, Personal("", owner="friend")]


def add(balance, event):
    return balance + event.cents


def names_after(names, event):
    return names if isinstance(event, Erased) else (*names, event.name)


def due_if_odd(balance):
    return START + timedelta(seconds=balance) if balance % 2 else None


class Service:
    def __init__(self, log, per_tenant=True, **options):
        self.log = log
        self.per_tenant = per_tenant
        self.keyring = Keyring(log, [MASTER_KEY])
        self.store = EventStore(
            log, "account", Deposited | Removed, per_tenant=per_tenant, **options
        )
        self.accounts = Repository(
            self.store, initial=int, evolve=add, snapshots=Snapshots(int, every=2)
        )
        events = Named | Mentioned | Erased
        people = EventStore(log, "person", events, per_tenant=per_tenant, keyring=self.keyring)
        self.people = Repository(people, initial=tuple, evolve=names_after)
        self.names = Unique(log, "name", secret=SECRET, per_tenant=per_tenant)

    async def pay(self, tenant, id, *amounts, **options):
        with context(tenant=tenant):
            return await self.accounts.execute(id, deposit(*amounts), **options)

    async def balance(self, tenant, id):
        with context(tenant=tenant):
            return (await self.accounts.load(id)).state

    async def name(self, tenant, id, name):
        with context(tenant=tenant):
            return await self.people.execute(id, lambda _: Named(name=name))

    async def names_of(self, tenant, id):
        with context(tenant=tenant):
            return (await self.people.load(id)).state

    def timer(self, work, **options):
        """An odd balance is due."""
        return Timer("odd", self.accounts, due=due_if_odd, work=work, **options)

    async def table(self, engine, schema, key_types=(sa.Text, sa.Text)):
        names = ["tenant", "id"] if self.per_tenant else ["id"]
        key = [sa.Column(*each, primary_key=True) for each in zip(names, key_types, strict=False)]
        table = sa.Table(
            "balances", sa.MetaData(schema=schema), *key, sa.Column("cents", sa.Integer)
        )
        async with engine.begin() as db:
            await db.run_sync(table.create)
        return table

    def filling(self, engine, table, row=lambda cents, _: {"cents": cents}, **options):
        checkpoint = SqlCheckpoint(engine, schema=table.schema)
        return StateTable("balances", self.accounts, table, row, checkpoint=checkpoint, **options)


async def rows_of(engine, table):
    async with engine.connect() as db:
        return sorted(map(tuple, await db.execute(table.select())))


async def listed(items):
    return sorted([each async for each in items])


def claim(unique, value, owner, **options):
    log = unique._store.log
    return atomically(log, lambda unit: unique.claim(unit, value, owner=owner), **options)


def release(unique, value, owner):
    return atomically(unique._store.log, lambda unit: unique.release(unit, value, owner=owner))
