"""A timer, a keyring and a projection that parks, by the public names of `a402c91`.

`store` leaves their data in a stream. `open` goes on from it, and prints what it found.
"""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Annotated

import natsoc
from natsoc import Event, EventStore, KvCheckpoint, Log, Projection, Repository, Timer
from natsoc.privacy import Erased, Keyring, Personal

DUE = datetime(2100, 1, 1, tzinfo=UTC)


class Joined(Event):
    name: Annotated[str, Personal("")]


class Reminded(Event):
    pass


log = Log("CLUB", subjects=["member.>"], timeout=30)
keyring = Keyring(log, [bytes(32)])
members = EventStore(log, "member", Joined | Reminded | Erased, keyring=keyring)
latest = Repository(members, initial=str, evolve=lambda _, event: type(event).__name__)
greeted = []


async def remind(unit, id, now):
    await unit.execute(latest, id, lambda _: Reminded())


timer = Timer("reminders", latest, due=lambda last: DUE if last == "Joined" else None, work=remind)


@asynccontextmanager
async def greeting(fails_on=None):
    async def greet(event, _):
        if event.aggregate_id == fails_on:
            raise ValueError
        greeted.append(event.aggregate_id)

    view = Projection("greetings", [members], greet, checkpoint=KvCheckpoint(), park_after=1)
    run = asyncio.create_task(view.run())
    yield view
    await view.stop()
    await run


async def store():
    for id in ("ann", "bob"):
        await members.append(id, [Joined(name=id.title())], expect=0)
    await keyring.erase("bob")
    await timer.fire_due()
    async with greeting(fails_on="ann") as view:
        while (status := await view.status()).lag or not status.parked:
            await asyncio.sleep(0.01)
    return {}


async def open():
    names = [(await members.read(id)).events[0].data.name for id in ("ann", "bob")]
    async with greeting() as view:
        await view.caught_up(30)
    indexed = (await timer.status()).position.sequence
    fired = await timer.fire_due(now=DUE)
    return {"names": names, "greeted": greeted, "indexed": indexed, "fired": fired}


async def main(url, step):
    async with log.connect(url):
        found = await {"store": store, "open": open}[step]()
    print(json.dumps({"package": natsoc.__file__, **found}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
