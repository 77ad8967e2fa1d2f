"""A client process, from the outside."""

import asyncio
import signal
import sys
from asyncio.subprocess import PIPE
from pathlib import Path

from natsoc.testing import FaultProxy
from tests.promises.support import ROOT, importing_from


class ClientProcess:
    """It reaches each node through a proxy of its own. After a kill it can start a new life."""

    def __init__(
        self, folder: Path, number: int, proxies: list[FaultProxy], release: Path | None = None
    ) -> None:
        """`release` is a folder with the natsoc package to run, if not today's."""
        self.number = number
        self.proxies = proxies
        self.commits = 0
        self.steps = 0
        """It grows while the client works for the back office."""
        self.life = -1
        self._folder = folder
        self._environment = importing_from(*filter(None, [release]), ROOT)
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        self.life += 1
        self.quiet = False
        name = f"client-{self.number}.{self.life}"
        (self._folder / f"{name}.jsonl").touch()
        arguments = [self._folder, self.number, self.life, *(p.url for p in self.proxies)]
        with (self._folder / f"{name}.stderr").open("wb") as stderr:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "tests.faults.client", *map(str, arguments)),
                env=self._environment,
                stdin=PIPE,
                stdout=PIPE,
                stderr=stderr,
            )
        self._listener = asyncio.create_task(self._listen(self._process))

    @property
    def ended(self) -> bool:
        return self._listener.done()

    @property
    def crashed(self) -> bool:
        return self.ended and self._process.returncode not in (0, -signal.SIGKILL)

    def tell(self) -> None:
        """Move it on to its next phase."""
        self.quiet = False
        self._process.stdin.write(b"\n")

    def signal(self, number: int) -> None:
        if self._process.returncode is None:
            self._process.send_signal(number)

    async def kill(self) -> None:
        if self._process:
            self.signal(signal.SIGKILL)
            await asyncio.wait([self._listener])
            self._process.stdin.close()

    async def _listen(self, process: asyncio.subprocess.Process) -> None:
        async for line in process.stdout:
            if line.strip() == b"quiet":
                self.quiet = True
            elif line.strip() == b"step":
                self.steps += 1
            elif line.strip():
                self.commits += int(line)
        await process.wait()
