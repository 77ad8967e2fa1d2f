"""The peak memory of long jobs, each in a process of its own."""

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
from benchmarks.setting import Setting, new_store
from natsoc import EventStore, Log, Message, Projection, Recorded

JOBS = {"replay": "`replay`", "ingest": "`ingest`", "project": "a projection"}


async def memory(setting: Setting) -> AsyncIterator[Result]:
    async def measure(job: str, events: int) -> float:
        stream = (await setting.filled(events)).log.stream
        command = [sys.executable, "-m", __name__, job, setting.url, stream, str(events)]
        return float((await anyio.run_process(command, stderr=None)).stdout)

    sizes = setting.sizes
    for job, name in JOBS.items():
        contenders: dict[str, Contender] = {
            f"natsoc at {events:,}": partial(measure, job, events)
            for events in (sizes.large, sizes.small)
        }
        costs = await race(contenders, 1, warm_up=False)
        yield Result(f"Peak memory of {name} at {sizes.large:,}", costs, "MiB", at_most=1.2)


async def _run(job: str, url: str, stream: str, events: int) -> None:
    count = 0

    async def handle(event: Recorded[Added], _: None) -> None:
        nonlocal count
        count += 1

    if job == "ingest":
        async with new_store(url) as store:
            subjects = (f"{store.name}.{n % 1000}.Added" for n in range(events))
            await store.log.ingest(Message(subject, PAYLOAD) for subject in subjects)
            return check((await store.log.head()).sequence, events)
    async with Log(stream).connect(url) as log, anyio.create_task_group() as tasks:
        if job == "replay":
            async for _ in log.replay():
                count += 1
        else:
            view = Projection("count", [EventStore(log, stream, Added)], handle)
            await tasks.start(view.run)
            await view.wait(await log.head(), timeout=600)
            await view.stop()
    check(count, events)


def _peak_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would include the parent's peak
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    asyncio.run(_run(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4])))
    print(_peak_bytes())
