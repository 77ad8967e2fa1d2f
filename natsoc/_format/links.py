"""Linked history: each commit records where the aggregate's earlier events are.

A *run* is events of an aggregate at consecutive sequences, and its last event carries the links.
They list the latest runs, and of older ones every 21st, every 441st and so on, whose own links fill
the gaps. The header so stays small, and a few rounds of fetches find thousands of commits.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

LINKS = "Natsoc-Links"
STEPS = "Natsoc-Steps"
"""In its place, for links into the event's own batch, and for long ones."""
LARGE = "Natsoc-Large"
LINK_HEADERS = (LINKS, STEPS, LARGE)
MAX_BYTES, MAX_STEPS_BYTES = 490, 32_000
SMALL_SCALE = 13
"""An event of 2**SMALL_SCALE bytes or more is large."""
_MAX_TEXT = MAX_BYTES - 7
_FAN = 20
_HEADER = re.compile(rb"([0-9a-f]{1,3}) ([0-9a-f]{1,2})(?: ([0-9a-f:,;]+))?")
_STEPS = re.compile(rb"([0-9a-f]{1,16}) ([0-9a-f]{1,16}) (.+)")
_SMALLEST, _LARGEST = 10, 26
_SMALLEST_BYTES = 2**_SMALLEST


@dataclass(slots=True, unsafe_hash=True)
class Run:
    sequence: int
    """Of its last event, like `version`."""
    version: int
    length: int


_START = Run(0, 0, 0)


@dataclass(slots=True)
class HistoryLinks:
    """It is shared between tips, and so never changed."""

    levels: tuple[tuple[Run, ...], ...] = ((),)
    """Oldest and sparsest first."""
    text: str = ""
    scale: int = _SMALLEST
    """No event has more than 2**scale bytes, which lets a reader bound what it asks for at once."""
    large: int = 0
    """How many events are large, at most."""

    @property
    def runs(self) -> list[Run]:
        return [run for level in self.levels for run in level]

    @property
    def is_long(self) -> bool:
        return len(self.text) > _MAX_TEXT

    def header(self, length: int) -> str:
        """For the last of `length` new events."""
        return f"{length:x} {self.scale:x} {self.text}".rstrip()

    def with_sizes(self, sizes: Sequence[int]) -> "HistoryLinks":
        """Counting in more events, of these sizes."""
        scale = max(sizes).bit_length()
        if scale <= self.scale and scale <= SMALL_SCALE:
            return self
        large = self.large + sum(size >= 2**SMALL_SCALE for size in sizes)
        return replace(self, scale=min(max(scale, self.scale), _LARGEST), large=large)

    def without_runs(self) -> "HistoryLinks":
        return HistoryLinks(scale=self.scale, large=self.large)

    def then(self, run: Run, *, linked: bool = True) -> "HistoryLinks":
        """The links of the commit after `run`. Only a `linked` run can stand for older ones."""
        levels = self.levels
        text = self.text
        last = levels[-1]
        if len(last) < _FAN or not linked:
            previous = (last or self.runs or [_START])[-1]
            text = f"{text}{',' if last else ''}{_encode_run(run, previous)}"
            levels = (*levels[:-1], (*last, run))
        else:
            kept = len(levels)
            while kept and len(levels[kept - 1]) >= _FAN:
                kept -= 1
            upper = (*levels[: kept - 1], (*levels[kept - 1], run)) if kept else ((run,),)
            levels = (*upper, *[()] * (len(levels) - kept))
            text = _encode(levels)
        while len(text) > _MAX_TEXT:  # The oldest run that is left leads on to those dropped.
            levels = (levels[0][1:], *levels[1:]) if levels[0] else levels[1:]
            text = _encode(levels)
        return HistoryLinks(levels, text, self.scale, self.large)

    def listing(self, runs: Sequence[Run]) -> "HistoryLinks":
        """With runs that have no links of their own, so that each must be named."""
        levels = (*self.levels[:-1], (*self.levels[-1], *runs))
        if len(runs) > MAX_STEPS_BYTES // 2 or len(text := _encode(levels)) > MAX_STEPS_BYTES - 50:
            return self.without_runs()
        return replace(self, levels=levels, text=text)

    def moved(self, before: int, by: int) -> "HistoryLinks":
        """With each run after the sequence `before` so many sequences later."""
        levels = tuple(
            tuple(
                Run(r.sequence + by, r.version, r.length) if r.sequence > before else r
                for r in level
            )
            for level in self.levels
        )
        return HistoryLinks(levels, _encode(levels), self.scale, self.large)

    @classmethod
    def parse_steps(
        cls, header: bytes | None, sequence: int, version: int
    ) -> "tuple[HistoryLinks, Run] | None":
        """Like `parse`, for the header `STEPS`."""
        if not header or not (match := _STEPS.fullmatch(header)):
            return None
        before, assumed = int(match[1], 16), int(match[2], 16)
        parsed = cls.parse(match[3], assumed, version, MAX_STEPS_BYTES)
        if not parsed or not before < assumed <= sequence:
            return None
        return parsed[0].moved(before, sequence - assumed), replace(parsed[1], sequence=sequence)

    @classmethod
    def parse(
        cls, header: bytes | None, sequence: int, version: int, most: int = MAX_BYTES
    ) -> tuple[Self, Run] | None:
        """The links on the event at `sequence`, and its own run. `None` if they cannot be right."""
        match = _HEADER.fullmatch(header) if header and len(header) <= most else None
        if not match:
            return None
        own, text = Run(sequence, version, int(match[1], 16)), (match[3] or b"").decode()
        levels, at, count = [], 0, 0
        try:
            for level in text.split(";"):
                runs = []
                for item in level.split(",") if level else ():
                    length = span = 1
                    if ":" in item:
                        item, length_text, *skipped = item.split(":")
                        length = int(length_text, 16)
                        if len(skipped) > 1 or not 0 < length <= 1000:
                            return None
                        span = length + int(skipped[0], 16) if skipped else length
                    step = int(item, 16)
                    if step < span:
                        return None
                    at += step
                    count += span
                    runs.append(Run(at, count, length))
                levels.append(tuple(runs))
        except ValueError:
            return None
        if not 0 < own.length <= min(version - count, 1000) or version - count > sequence - at:
            return None
        scale = min(max(int(match[2], 16), _SMALLEST), _LARGEST)
        return cls(tuple(levels), text, scale, version if scale > SMALL_SCALE else 0), own


@dataclass(slots=True)
class BatchLinks:
    """The links of one aggregate's commits in a batch, which has no sequences until it is stored.

    They are worked out as if the batch began right after the sequence `before`.
    """

    earlier: HistoryLinks
    before: int
    """The sequence of the aggregate's last event before the batch."""
    # The run of the latest commit:
    sequence: int = 0
    version: int = 0
    length: int = 0
    is_relative: bool = False
    """Whether `earlier` names a run in the batch."""

    def add(self, place: int, version: int, sizes: Sequence[int]) -> str:
        """The header lines for the next commit's last event, at `place` counted from 1."""
        earlier = self.earlier
        sequence = self.before + place
        length = len(sizes)
        if self.length:
            if self.sequence == sequence - length and not earlier.is_long:
                length += self.length
            else:
                earlier = earlier.then(Run(self.sequence, self.version, self.length))
                self.is_relative = True
        if max(sizes) >= _SMALLEST_BYTES:
            earlier = earlier.with_sizes(sizes)
        self.earlier = earlier
        self.sequence = sequence
        self.version = version
        self.length = length

        text = earlier.header(length)
        large = f"{LARGE}: {earlier.large}\r\n" if earlier.large else ""
        if self.is_relative or len(text) > MAX_BYTES:
            return f"{STEPS}: {self.before:x} {sequence:x} {text}\r\n{large}"
        return f"{LINKS}: {text}\r\n{large}"

    def stored_at(self, sequence: int) -> HistoryLinks:
        """The links of the commit after the batch, whose latest event got `sequence`."""
        earlier = self.earlier
        if self.is_relative:
            earlier = earlier.moved(self.before, sequence - self.sequence)
        return earlier.then(Run(sequence, self.version, self.length))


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
    step = run.sequence - previous.sequence
    skipped = run.version - run.length - previous.version
    if skipped:
        return f"{step:x}:{run.length:x}:{skipped:x}"
    return f"{step:x}:{run.length:x}" if run.length > 1 else f"{step:x}"
