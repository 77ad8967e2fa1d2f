"""One writer, one guarded message at a time.

The baseline is `js.publish` with the same guard and a message id.
"""

import os
from collections.abc import AsyncIterator
from functools import partial
from time import perf_counter

from benchmarks.clients import connect_all
from benchmarks.clients.client import Client
from benchmarks.orders import PAYLOAD
from benchmarks.race import NATSOC, Contender, Result, race
from benchmarks.setting import Setting, new_store
from natsoc import Guard, Log


async def publish(setting: Setting) -> AsyncIterator[Result]:
    # The difference is small, so this takes more and shorter rounds.
    seconds, rounds = setting.sizes.seconds / 4, setting.sizes.rounds * 5
    async with new_store(setting.url) as store, connect_all(setting.url) as clients:
        contenders: dict[str, Contender] = {NATSOC: partial(_natsoc, store.log, seconds)}
        for client in clients:
            if client.publish:
                contenders[client.name] = partial(_by_hand, client, store.name, seconds)
        costs = await race(contenders, rounds)
    yield Result("One writer, guarded `publish`", costs, at_least=1)


async def _natsoc(log: Log, seconds: float) -> float:
    subject, filter = _new_aggregate(log.stream)
    began, sequence, count = perf_counter(), 0, 0
    while (elapsed := perf_counter() - began) < seconds:
        sequence = (await log.publish(subject, PAYLOAD, expect=Guard(filter, sequence))).sequence
        count += 1
    return elapsed / count


async def _by_hand(client: Client, stream: str, seconds: float) -> float:
    assert client.publish
    subject, filter = _new_aggregate(stream)
    began, sequence, count = perf_counter(), 0, 0
    while (elapsed := perf_counter() - began) < seconds:
        headers = {
            "Nats-Expected-Last-Subject-Sequence": str(sequence),
            "Nats-Expected-Last-Subject-Sequence-Subject": filter,
            "Nats-Msg-Id": os.urandom(12).hex(),
        }
        sequence = await client.publish(subject, PAYLOAD, headers)
        count += 1
    return elapsed / count


def _new_aggregate(stream: str) -> tuple[str, str]:
    prefix = f"{stream}.{os.urandom(4).hex()}"
    return f"{prefix}.Added", f"{prefix}.>"
