"""The peak memory of long jobs, each in a process of its own.

The figure is the peak resident size, and the baseline is the same job at a tenth of the size. The
stuck projection has `concurrency=64` and `KvCheckpoint`, and its first event's handler returns only
when all other aggregates are done.
"""

import asyncio
import re
import resource
import sys
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import anyio

from benchmarks.orders import PAYLOAD, Added
from benchmarks.race import Contender, Result, check, race
from benchmarks.setting import HISTORY, Setting, new_store, run_to_the_head
from natsoc import EventStore, KvCheckpoint, Log, Message, Projection, Recorded

JOBS = {"replay": "`replay`", "ingest": "`ingest`", "project": "a projection"}


async def memory(setting: Setting) -> AsyncIterator[Result]:
    for job, name in JOBS.items():
        yield await _compare(setting, job, name)


async def stuck(setting: Setting) -> AsyncIterator[Result]:
    yield await _compare(setting, "stuck", "a projection with one aggregate stuck")


async def _compare(setting: Setting, job: str, name: str) -> Result:
    async def measure(events: int) -> float:
        stream = (await setting.filled(events)).log.stream
        command = [sys.executable, "-m", __name__, job, setting.url, stream, str(events)]
        return float((await anyio.run_process(command, stderr=None)).stdout)

    sizes = setting.sizes
    contenders: dict[str, Contender] = {
        f"natsoc at {events:,}": partial(measure, events) for events in (sizes.large, sizes.small)
    }
    costs = await race(contenders, 1, warm_up=False)
    return Result(f"Peak memory of {name} at {sizes.large:,}", costs, "MiB", at_most=1.2)


async def _run(job: str, url: str, stream: str, events: int) -> None:
    count = 0

    async def handle(event: Recorded[Added], _: None) -> None:
        nonlocal count
        count += 1

    async def handle_but_one(event: Recorded[Added], _: None) -> None:
        if event.aggregate_id == "0":
            await others_are_done.wait()
        await handle(event, None)
        if count == events - HISTORY:
            others_are_done.set()

    others_are_done = asyncio.Event()
    if job == "ingest":
        async with new_store(url) as store:
            subjects = (f"{store.name}.{n % 1000}.Added" for n in range(events))
            await store.log.ingest(Message(subject, PAYLOAD) for subject in subjects)
            return check((await store.log.head()).sequence, events)
    async with Log(stream).connect(url) as log:
        if job == "replay":
            async for _ in log.replay():
                count += 1
        elif job == "project":
            await run_to_the_head(Projection("count", [EventStore(log, stream, Added)], handle))
        else:
            stores, checkpoint = [EventStore(log, stream, Added)], KvCheckpoint()
            await run_to_the_head(
                Projection("stuck", stores, handle_but_one, checkpoint=checkpoint, concurrency=64)
            )
    check(count, events)


def peak_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would include the parent's peak
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    asyncio.run(_run(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4])))
    print(peak_bytes())
