"""What one client process asked and was told, as JSON lines that survive its SIGKILL."""

import asyncio
import json
import os
from itertools import islice
from pathlib import Path
from time import monotonic

_BEAT = 0.05


class Journal:
    """Every line has the time, `at`, and `lag`: how long this process has been kept from running.

    The monotonic clock is the same in all processes of a machine.
    """

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        self._lag = 0.0
        self._due = monotonic() + _BEAT

    def write(self, type: str, **fields) -> None:
        now = monotonic()
        lag = self._lag + max(0.0, now - self._due)
        line = {"type": type, "at": round(now, 6), "lag": round(lag, 4), **fields}
        os.write(self._file, json.dumps(line, separators=(",", ":")).encode() + b"\n")

    def close(self) -> None:
        os.close(self._file)

    async def keep_time(self) -> None:
        """The beats show a call that hangs, even in a process that is killed later."""
        while True:
            for _ in range(10):
                await asyncio.sleep(max(0.0, self._due - monotonic()))
                now = monotonic()
                self._lag += max(0.0, now - self._due)
                self._due = now + _BEAT
            self.write("beat")


def read_lines(path: Path) -> list[dict]:
    """A line that a kill cut short is left out: nothing was done on the strength of it."""
    with path.open("rb") as file:
        lines = (line for line in file if line.endswith(b"\n"))
        found = []
        # Lines that are parsed together share their keys, which halves the memory of a history.
        while some := b",".join(islice(lines, 10_000)):
            found += json.loads(b"[" + some + b"]")
        return found
