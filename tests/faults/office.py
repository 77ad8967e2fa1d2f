"""The bank's back office: mail with parking, a saga, a timer, and notes that can be erased.

Every client runs all its workers, so one works each and the others stand by.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from time import monotonic
from typing import Annotated, NamedTuple
from zlib import crc32

from natsoc import (
    Behind,
    EventStore,
    KvCheckpoint,
    Log,
    LogCheckpoint,
    Position,
    Projection,
    Recorded,
    Repository,
    Timer,
    Unavailable,
    UnitOfWork,
)
from natsoc.privacy import Erased, Keyring, Personal
from tests.faults.bank import Bank, Moved, Stamped
from tests.faults.journal import Journal

LEASE = 2
_PARK_AFTER = 2
_ONE_FAILS_IN = 100
_LATENESS = 60
"""Seconds for which a client waits for the last deadlines. The checker names those left."""


class Awarded(Stamped):
    by: str
    source: int
    """The sequence of the event that the saga answered, or 0 from the timer."""


class Set(Stamped):
    due: datetime | None


class Expired(Stamped):
    by: str
    now: datetime


class Noted(Stamped):
    owner: str
    secret: Annotated[str, Personal("", owner="owner")]


class Ticket(NamedTuple):
    count: int = 0
    due: datetime | None = None


def evolve_ticket(ticket: Ticket, event: Set | Expired) -> Ticket:
    return Ticket(ticket.count + 1, event.due if isinstance(event, Set) else None)


def evolve_notes(notes: str, event: Noted | Erased) -> str:
    """A letter for each event: an `E`, or a note that is `r`eadable, `e`rased or `w`rong."""
    if isinstance(event, Erased):
        return notes + "E"
    return notes + {f"secret of {event.call}": "r", "": "e"}.get(event.secret, "w")


class Office(Bank):
    def __init__(self, log: Log, journal: Journal, new_id: Callable[[], str]) -> None:
        super().__init__(log)
        self.tabs = self.wallets = self.members = None
        self.steps = 0
        """It grows while a backlog shrinks: with each call of a worker's function, above all."""
        self._journal, self._new_id, self._failures = journal, new_id, Counter()
        self.keyring = Keyring(log, [bytes(range(32))])
        people = EventStore(log, "person", Noted | Erased, keyring=self.keyring)
        self.people = Repository(people, initial=str, evolve=evolve_notes)
        tickets = EventStore(log, "ticket", Set | Expired)
        self.tickets = Repository(tickets, initial=Ticket, evolve=evolve_ticket)
        points = EventStore(log, "points", Awarded)
        self.points = Repository(points, initial=int, evolve=lambda count, _: count + 1)
        self.mails = Projection(
            "mails",
            [self.store],
            self._send,
            checkpoint=KvCheckpoint(lease=LEASE),
            concurrency=16,
            park_after=_PARK_AFTER,
        )
        steps = LogCheckpoint(log, lease=LEASE)
        self.workers = {
            "mails": self.mails,
            "saga": Projection("saga", [self.store], self._award, checkpoint=steps, concurrency=16),
            "timer": Timer(
                "timer", self.tickets, due=lambda t: t.due, work=self._expire, lease=LEASE
            ),
        }

    def open_unreleased_parts(self) -> None:
        """A released natsoc lacks what these modules import."""
        from tests.faults.members import Members
        from tests.faults.tabs import Tabs
        from tests.faults.wallets import Wallets

        self.tabs = Tabs(self, self._journal)
        self.wallets = Wallets(self, self._journal)
        self.members = Members(self.log)
        self.workers["tabs"] = self.tabs.projection
        self.workers["tenants"] = self.wallets.projection

    async def _send(self, event: Recorded[Moved], _: None) -> None:
        """Some mails are slow, and some fail in each process until they have been parked."""
        self.steps += 1
        began, sequence = monotonic(), event.position.sequence
        dice = crc32(event.event_id.encode())
        if dice % _ONE_FAILS_IN == 0 and self._failures[sequence] < _PARK_AFTER:
            self._failures[sequence] += 1
            raise ConnectionError("the mail is refused")
        if dice % 7 == 0:
            await asyncio.sleep(dice % 50 / 1000)
        retried = self._failures.pop(sequence, 0) == _PARK_AFTER
        self._journal.write("mailed", sequence=sequence, began=began, retried=retried)

    async def _award(self, event: Recorded[Moved], unit: UnitOfWork) -> None:
        self.steps += 1
        if event.data.part == 1 and event.data.amount > 0:
            id, stamp = event.aggregate_id, self._own_stamp("saga", of=1)
            saw = {f"points.{id}": (await unit.load(self.points, id)).state}
            awarded = Awarded(**stamp, part=1, saw=saw, source=event.position.sequence)
            await unit.execute(self.points, id, lambda _: awarded)

    async def _expire(self, unit: UnitOfWork, id: str, now: datetime) -> None:
        """It also writes to an aggregate that the saga does, perhaps from another process."""
        self.steps += 1
        stamp = self._own_stamp("timer", of=2)
        saw = {
            f"ticket.{id}": (await unit.load(self.tickets, id)).state.count,
            f"points.{id}": (await unit.load(self.points, id)).state,
        }
        await unit.execute(self.tickets, id, lambda _: Expired(**stamp, part=1, saw=saw, now=now))
        await unit.execute(self.points, id, lambda _: Awarded(**stamp, part=2, saw=saw, source=0))

    def _own_stamp(self, by: str, of: int) -> dict:
        return {"op": (id := self._new_id()), "call": id, "by": by, "of": of}

    async def set_ticket(self, stamp: dict, key, id, seconds) -> dict:
        """Sets a deadline, moves it either way, or with no `seconds` clears it."""
        due = None if seconds is None else datetime.now(UTC) + timedelta(seconds=seconds)

        def decide(ticket: Ticket) -> Set:
            return Set(**stamp, part=1, of=1, saw={f"ticket.{id}": ticket.count}, due=due)

        return _told(await self.tickets.execute(id, decide, key=key))

    async def note(self, stamp: dict, key, id, owner) -> dict:
        def decide(notes: str) -> Noted:
            saw, secret = {f"person.{id}": len(notes)}, f"secret of {stamp['call']}"
            return Noted(**stamp, part=1, of=1, saw=saw, owner=owner, secret=secret)

        return _told(await self.people.execute(id, decide, key=key))

    async def erase(self, owner: str) -> dict:
        return {"position": await self.keyring.erase(owner)}

    async def read_notes(self, id: str, until: int | None) -> dict:
        """A version from before an `Erased` is hidden only by the loss of its key."""
        return {"notes": (await self.people.load(id, until=until)).state}

    async def wait_for_mails(self, position: Position | None, timeout: float) -> dict:
        await self.mails.wait(position, timeout=timeout)
        return {}

    async def drain(self, name: str) -> None:
        """Once all writers have stopped, wait for that worker to have nothing left to do."""
        while True:
            with suppress(Unavailable, Behind):
                await self.workers[name].caught_up()
                return await self._wait_for_deadlines() if name == "timer" else None
            await asyncio.sleep(0.1)

    async def _wait_for_deadlines(self) -> None:
        give_up = monotonic() + _LATENESS
        async for id in self.tickets.store.ids():
            self.steps += 1
            while (await self.tickets.load(id)).state.due and monotonic() < give_up:
                await asyncio.sleep(0.1)


def _told(result) -> dict:
    return {"position": result.position, "duplicate": result.duplicate, "version": result.version}
