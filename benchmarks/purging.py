"""`natsoc purge --to FILE`, and a rebuild afterwards, each in a process of its own.

Every fifth aggregate is removed. Each has 20 events, spread evenly over the stream, so that no two
that are purged lie side by side. The baseline is the same job at a tenth of the size, or a loop
that has the server purge each aggregate, and neither keeps nor records anything.
"""

import asyncio
import io
import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, redirect_stdout
from statistics import median, quantiles
from time import perf_counter
from typing import NamedTuple

import anyio
import nats

from benchmarks.memory import peak_bytes
from benchmarks.orders import PAYLOAD, Added, Order, evolve, next_line
from benchmarks.race import BASELINE, NATSOC, Result, check
from benchmarks.setting import HISTORY, Setting, new_store, run_to_the_head
from natsoc import EventStore, Log, Message, Projection, Removed, Repository
from natsoc._cli.app import run
from natsoc.testing import Cluster

_ONE_IN = 5
_BY_HAND = 500
"""So many aggregates are enough to time the baseline."""


class _Cost(NamedTuple):
    seconds: float
    peak_bytes: float


async def purging(setting: Setting) -> AsyncIterator[Result]:
    small = setting.sizes.purged
    large = 10 * small
    costs: dict[tuple[str, int], _Cost] = {}
    for count in (small, large):
        async with _ledger(setting.url, count) as store:
            for job in ("purge", "rebuild"):
                costs[job, count] = await _in_a_process(setting, job, setting.url, store, count)
            by_hand = await _by_hand(setting.url, store.name, min(count, _BY_HAND))
        each = {NATSOC: [costs["purge", count].seconds / count], BASELINE: [by_hand]}
        yield Result(f"Purging {_size(count)}, aggregates", each)

    for job, title in (("purge", "A purge"), ("rebuild", "A rebuild after it")):
        of = {f"natsoc at {count:,}": (count, costs[job, count]) for count in (large, small)}
        times = {name: [cost.seconds / count] for name, (count, cost) in of.items()}
        peaks = {name: [cost.peak_bytes] for name, (_, cost) in of.items()}
        yield Result(f"{title}, for each of {large:,} purged aggregates", times, "µs", at_most=1.3)
        yield Result(f"Peak memory of that, at {large:,}", peaks, "MiB", at_most=10)


async def purging_beside_commands(setting: Setting) -> AsyncIterator[Result]:
    count = setting.sizes.purged
    async with Cluster(3) as cluster:
        for url, replicas, where in (
            (setting.url, 1, "one node"),
            (cluster.url, 3, "three replicas"),
        ):
            async with _ledger(url, count, replicas) as store:
                pause = asyncio.create_task(asyncio.sleep(5 * setting.sizes.seconds))
                alone = await _latencies(store, pause)
                purge = asyncio.create_task(_in_a_process(setting, "purge", url, store, count))
                beside = await _latencies(store, purge)
            for title, figure in (("median", median), ("99th percentile", _slow)):
                costs = {NATSOC: [figure(beside)], "with no purge": [figure(alone)]}
                work = f"A command during a purge of {count:,}, {where}, {title}"
                yield Result(work, costs, "ms", at_most=float("inf"))


def _size(count: int) -> str:
    return f"{count:,} aggregates among {count * _ONE_IN * HISTORY:,} events"


def _slow(latencies: list[float]) -> float:
    return quantiles(latencies, n=100, method="inclusive")[-1]


@asynccontextmanager
async def _ledger(url: str, removed: int, replicas: int = 1) -> AsyncIterator[EventStore[Added]]:
    """It is written as docs/format.md says, since commands would take ten times as long."""
    async with new_store(url, replicas, timeout=120) as store, await nats.connect(url) as nc:
        name = store.name
        ids = range(removed * _ONE_IN)
        subjects = (f"{name}.{id}.Added" for _ in range(HISTORY) for id in ids)
        await store.log.ingest(Message(subject, PAYLOAD) for subject in subjects)
        js = nc.jetstream()
        for id in ids[::_ONE_IN]:
            headers = {
                "Natsoc-Version": str(HISTORY + 1),
                "Natsoc-Removed": f"{name}.{id}.> {name}.*.> {name}",
            }
            await js.publish(f"{name}.{id}.Removed", b"{}", 120, headers=headers)
        yield store


async def _by_hand(url: str, stream: str, count: int) -> float:
    """Seconds for each of some more aggregates."""
    async with await nats.connect(url) as nc:
        js = nc.jetstream(timeout=120)
        before = (await js.stream_info(stream)).state.messages
        began = perf_counter()
        for n in range(count):
            await js.purge_stream(stream, subject=f"{stream}.{n * _ONE_IN + 1}.>")
        elapsed = perf_counter() - began
        check(before - (await js.stream_info(stream)).state.messages, count * HISTORY)
    return elapsed / count


async def _latencies(store: EventStore[Added], until: "asyncio.Task[object]") -> list[float]:
    """Of one writer's commands. One that fails ends the benchmark."""
    orders = Repository(store, initial=Order, evolve=evolve)
    await orders.execute("busy", next_line)
    latencies: list[float] = []
    while not until.done() or len(latencies) < 2:
        began = perf_counter()
        await orders.execute("busy", next_line)
        latencies.append(perf_counter() - began)
        await asyncio.sleep(0.005)
    until.result()
    return latencies


async def _in_a_process(
    setting: Setting, job: str, url: str, store: EventStore[Added], count: int
) -> _Cost:
    file = setting.folder / f"{store.name}.jsonl"
    command = [sys.executable, "-m", __name__, job, url, store.name, str(count), str(file)]
    output = (await anyio.run_process(command, stderr=None)).stdout
    file.unlink(missing_ok=True)
    return _Cost(*map(float, output.split()))


def _purge(url: str, stream: str, count: int, file: str) -> None:
    with redirect_stdout(io.StringIO()) as output:
        server = ["--server", url, "--no-context"]
        check(run(["purge", stream, "--before", "0s", "--to", file, "--json", *server]), 0)
    check(json.loads(output.getvalue())["events"], count * HISTORY)


async def _rebuild(url: str, stream: str, count: int) -> None:
    handled = 0

    async def handle(*_: object) -> None:
        nonlocal handled
        handled += 1

    async with Log(stream).connect(url) as log:
        store: EventStore[Added | Removed] = EventStore(log, stream, Added | Removed)
        await run_to_the_head(Projection("count", [store], handle))
    check(handled, count * (_ONE_IN - 1) * HISTORY + count)


if __name__ == "__main__":
    _, _job, _url, _stream, _count, _file = sys.argv
    _began = perf_counter()
    if _job == "purge":
        _purge(_url, _stream, int(_count), _file)
    else:
        asyncio.run(_rebuild(_url, _stream, int(_count)))
    print(perf_counter() - _began, peak_bytes())
