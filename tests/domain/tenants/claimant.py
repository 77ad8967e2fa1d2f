"""A process whose users each hold one of three values, or none, and keep changing that."""

import asyncio
import json
import random
import sys
from collections import Counter

from natsoc import Event, EventStore, Log, Repository, Taken, Unique, atomically, context
from tests.domain.tenants.support import SECRET


class Chose(Event):
    value: int | None


async def main(url, stream, number):
    log = Log(stream, timeout=60)
    store = EventStore(log, "account", Chose, per_tenant=True)
    users = Repository(store, initial=lambda: None, evolve=lambda _, event: event.value)
    values = Unique(log, "name", secret=SECRET)
    counts = Counter(stored=0, taken=0)

    async def change(user, new, forgets_which):
        async def work(unit):
            old = (await unit.load(users, user)).state
            if forgets_which or old is not None:
                await values.release(unit, None if forgets_which else old, owner=user)
            if new is not None:
                await values.claim(unit, new, owner=user)
            await unit.execute(users, user, lambda _: Chose(value=new))

        try:
            await atomically(log, work)
            counts["stored"] += 1
        except Taken:
            counts["taken"] += 1

    async def keep_changing(choose):
        """Every process acts for the same users, and makes its first claim for the same value."""
        for new in [0, *(choose([0, 1, 2, None]) for _ in range(30))]:
            with context(tenant=choose(["acme", "zeta"])):
                await change(choose("abc"), new, choose([True, False]))

    async with log.connect(url):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.readline)
        await asyncio.gather(
            *(keep_changing(random.Random(f"{number} {n}").choice) for n in range(4))
        )
    print(json.dumps(counts))


asyncio.run(main(*sys.argv[1:]))
