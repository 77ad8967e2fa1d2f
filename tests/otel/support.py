import asyncio
from contextlib import asynccontextmanager

from natsoc import Event, EventStore, Repository


class Placed(Event):
    pass


def orders_on(log):
    store = EventStore(log, "order", Placed)
    return store, Repository(store, initial=int, evolve=lambda count, _: count + 1)


def place(_):
    return [Placed()]


@asynccontextmanager
async def running(view):
    task = asyncio.create_task(view.run())
    try:
        yield view
    finally:
        task.cancel()
        await asyncio.wait([task])


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)
