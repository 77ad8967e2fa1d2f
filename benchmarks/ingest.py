"""Bulk loading.

natsoc keeps strict order, with no gap or repeat. It takes one ack for 1,000 messages, and fills the
next chunk while the server stores. The baseline is `js.publish_async`, which keeps no order on a
retry.
"""

from collections.abc import AsyncIterator
from functools import partial
from time import perf_counter

from benchmarks.clients import connect_all
from benchmarks.clients.client import Client
from benchmarks.orders import PAYLOAD
from benchmarks.race import NATSOC, Contender, Result, check, race
from benchmarks.setting import Setting, new_store
from natsoc import Message


async def ingest(setting: Setting) -> AsyncIterator[Result]:
    async def time(client: Client | None) -> float:
        async with new_store(setting.url) as store:
            messages = [(f"{store.name}.{n % 1000}.Added", PAYLOAD) for n in range(count)]
            began = perf_counter()
            if client and client.ingest:
                await client.ingest(messages)
            else:
                await store.log.ingest(Message(subject, data) for subject, data in messages)
            elapsed = perf_counter() - began
            check((await store.log.head()).sequence, count)
        return elapsed / count

    count = setting.sizes.ingested
    async with connect_all(setting.url) as clients:
        contenders: dict[str, Contender] = {NATSOC: partial(time, None)}
        contenders |= {client.name: partial(time, client) for client in clients if client.ingest}
        costs = await race(contenders, setting.sizes.rounds)
    yield Result(f"`ingest` of {count:,} messages, in strict order", costs, at_least=2)
