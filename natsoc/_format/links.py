"""Linked history: each commit records where the aggregate's earlier events are.

A *run* is an aggregate's events in one commit, and its last event carries the links. They list the
latest runs, and of older ones every 21st, every 441st and so on, whose own links fill the gaps. The
header so stays small, and a few rounds of fetches find thousands of commits.
"""

import re
from typing import NamedTuple, Self

LINKS = "Natsoc-Links"
MAX_BYTES = 490
_FAN = 20
_HEADER = re.compile(rb"([0-9a-f]{1,3}) ([0-9a-f]{1,2})(?: ([0-9a-f:,;]+))?")
_SMALLEST, _LARGEST = 10, 26


class Run(NamedTuple):
    sequence: int
    """Of its last event, like `version`."""
    version: int
    length: int


_START = Run(0, 0, 0)


class HistoryLinks(NamedTuple):
    levels: tuple[tuple[Run, ...], ...] = ((),)
    """Oldest and sparsest first."""
    text: str = ""
    scale: int = _SMALLEST
    """No event has more than 2**scale bytes, which lets a reader bound what it asks for at once."""

    @property
    def runs(self) -> list[Run]:
        return [run for level in self.levels for run in level]

    def header(self, length: int, largest: int = 0) -> str:
        """For the last of `length` new events, of which none has more than `largest` bytes."""
        scale = min(max(self.scale, largest.bit_length()), _LARGEST)
        return f"{length:x} {scale:x} {self.text}".rstrip()

    def then(self, run: Run, largest: int = 0, *, linked: bool = True) -> "HistoryLinks":
        """The links of the commit after `run`. Only a `linked` run can stand for older ones."""
        levels, scale = self.levels, max(self.scale, largest.bit_length())
        if len(levels[-1]) < _FAN or not linked:
            previous = (levels[-1] or self.runs or [_START])[-1]
            text = f"{self.text}{',' if levels[-1] else ''}{_encode_run(run, previous)}"
            levels = (*levels[:-1], (*levels[-1], run))
        else:
            kept = len(levels)
            while kept and len(levels[kept - 1]) >= _FAN:
                kept -= 1
            upper = (*levels[: kept - 1], (*levels[kept - 1], run)) if kept else ((run,),)
            levels = (*upper, *[()] * (len(levels) - kept))
            text = _encode(levels)
        while len(text) > MAX_BYTES - 7:  # The oldest run that is left leads on to those dropped.
            levels = (levels[0][1:], *levels[1:]) if levels[0] else levels[1:]
            text = _encode(levels)
        return HistoryLinks(levels, text, scale)

    @classmethod
    def parse(cls, header: bytes | None, sequence: int, version: int) -> tuple[Self, Run] | None:
        """The links on the event at `sequence`, and its own run. `None` if they cannot be right."""
        match = _HEADER.fullmatch(header) if header and len(header) <= MAX_BYTES else None
        if not match:
            return None
        own, text = Run(sequence, version, int(match[1], 16)), (match[3] or b"").decode()
        levels, at, count = [], 0, 0
        try:
            for level in text.split(";"):
                runs = []
                for item in level.split(",") if level else ():
                    if ":" in item:
                        step, length, skipped, *rest = (*(int(n, 16) for n in item.split(":")), 0)
                        if len(rest) > 1 or not 0 < length <= 1000:
                            return None
                    else:
                        step, length, skipped = int(item, 16), 1, 0
                    if step < length + skipped:
                        return None
                    at, count = at + step, count + length + skipped
                    runs.append(Run(at, count, length))
                levels.append(tuple(runs))
        except ValueError:
            return None
        if not 0 < own.length <= min(version - count, 1000) or version - count > sequence - at:
            return None
        return cls(tuple(levels), text, min(max(int(match[2], 16), _SMALLEST), _LARGEST)), own


def _encode(levels: tuple[tuple[Run, ...], ...]) -> str:
    previous, encoded = _START, []
    for level in levels:
        items = []
        for run in level:
            items.append(_encode_run(run, previous))
            previous = run
        encoded.append(",".join(items))
    return ";".join(encoded)


def _encode_run(run: Run, previous: Run) -> str:
    step, skipped = run.sequence - previous.sequence, run.version - run.length - previous.version
    if skipped:
        return f"{step:x}:{run.length:x}:{skipped:x}"
    return f"{step:x}:{run.length:x}" if run.length > 1 else f"{step:x}"
