"""An operator who runs `natsoc purge` now and then, whatever faults there are.

A purge that fails or is killed is repeated with the same file, as docs/stored-data.md says.
"""

import asyncio
import json
import re
import sys
from asyncio.subprocess import PIPE
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from random import Random
from time import monotonic

from tests.faults.harness import PATIENCE, Stuck, World
from tests.faults.journal import read_lines
from tests.faults.settings import STREAM
from tests.promises.support import ROOT, importing_from

_KILL_AT = {
    "reading": f"$JS.API.DIRECT.GET.{STREAM}",
    "recording": f"PUB _natsoc.{STREAM}.gaps",
    "deleting": f"$JS.API.STREAM.MSG.DELETE.{STREAM}",
}
"""The steps at which a purge can be killed, each with a request that it sends there."""
_FILE_IS_FINISHED = re.compile(r"exists, and lacks [\d,]+ aggregates?;")
"""The answer to a repeat if an earlier run had deleted all that its file has."""
_LONGEST = 300
"""Seconds for one run, and as many again for each 100,000 commits: it reads the stream twice."""
_GROWTH = 0.1
"""The share by which the stream grows between two purges, at least."""
_FEWEST_RUNS = 5
"""So many get their chance however long they take, since one can outlast the harness's patience."""


class Purger:
    def __init__(self, world: World) -> None:
        self._world = world
        self._random = Random(f"{world.settings.seed} purges")
        self._files = 0
        self._has_projection_started = False

    async def purge_until(self, is_over: Callable[[], bool], calm: int) -> None:
        """The clients make `calm` commits before each new purge, and fewer before a repeat.

        The pauses grow with the stream, or reading it would take up most of a long run.
        """
        await self._wait_for_the_projection()
        events = 0
        while True:
            pause = max(calm, int(self._world.commits * _GROWTH))
            await self._wait_for_commits(pause // 4 if events is None else pause, unless=is_over)
            if is_over():
                return
            kill_at = self._random.choice(list(_KILL_AT)) if self._random.random() < 0.4 else None
            events = await self._run("0s", kill_at)

    async def complete_one(self) -> None:
        """With the faults over, go on until a run has deleted some events and ended well.

        A repeat keeps its time, or a projection that stays behind the writers could always bar it.
        """
        await self._wait_for_the_projection()
        deadline = monotonic() + PATIENCE
        events = 0
        runs = 0
        while not events:
            runs += 1
            if runs > _FEWEST_RUNS and monotonic() > deadline:
                raise Stuck(f"{PATIENCE} s passed without a complete purge")
            await self._world.progress(20)
            if events is not None:
                before = datetime.now(UTC).isoformat()
            events = await self._run(before, kill_at=None)

    async def _wait_for_commits(self, commits: int, unless: Callable[[], bool]) -> None:
        world = self._world
        target = world.commits + commits
        await world.until(
            f"{commits} more commits",
            lambda: unless() or world.commits >= target,
            lambda: world.commits,
        )

    async def _wait_for_the_projection(self) -> None:
        """One that first starts after a purge's record is right to leave those events out."""

        def has_started() -> bool:
            journals = map(read_lines, self._world.folder.glob("client-*.jsonl"))
            return any(line["type"] == "tallied" for lines in journals for line in lines)

        # Reading the journals of a long run would hold up the proxies, which run in this process.
        if not self._has_projection_started:
            await self._world.until("the tabs' projection starting", has_started)
            self._has_projection_started = True

    async def _run(self, before: str, kill_at: str | None) -> int | None:
        """Returns how many events it has deleted, or `None` if it has to be repeated."""
        world = self._world
        file = world.folder / f"purge-{self._files}.jsonl"
        requests = [p.wait_for_request(_KILL_AT[kill_at]) for p in world.purge_proxies if kill_at]
        longest = _LONGEST * (1 + world.commits // 100_000)
        start = monotonic()
        process = await asyncio.create_subprocess_exec(
            *self._command(before, file), env=importing_from(ROOT), stdout=PIPE, stderr=PIPE
        )
        output = asyncio.create_task(process.communicate())
        try:
            done, _ = await asyncio.wait(
                [output, *requests], timeout=longest, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            for request in requests:
                request.cancel()
            if not output.done():
                with suppress(ProcessLookupError):
                    process.kill()
            stdout, stderr = await output
            status = process.returncode
            error = stderr.decode().strip()
            events = json.loads(stdout)["events"] if status == 0 else 0
            is_finished = status == 0 or bool(_FILE_IS_FINISHED.search(error))
            end = {"status": status, "error": error, "events": events, "is_finished": is_finished}
            world.journal.write("purge", file=file.name, start=start, kill_at=kill_at, **end)
        if not done:
            raise Stuck(f"a purge had not ended after {longest} s")
        if not is_finished:
            return None
        if file.exists():
            self._files += 1
        return events

    def _command(self, before: str, file: Path) -> list[str]:
        settings = self._world.settings
        program = [str(Path(sys.executable).with_name("natsoc"))]
        if settings.plant:
            program = [sys.executable, "-P", "-m", "tests.faults.plants", settings.plant]
        servers = ",".join(proxy.url for proxy in self._world.purge_proxies)
        return [
            *program,
            *("purge", STREAM, "--before", before, "--to", str(file), "--json"),
            *("--server", servers, "--no-context"),
            *("--timeout", f"{settings.timeout:g}s", "--wait", "0.2s"),
        ]
