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
"""Replaces `LINKS` if the links point into the event's own batch, or are too long for it."""
LARGE = "Natsoc-Large"
LINK_HEADERS = (LINKS, STEPS, LARGE)
MAX_BYTES = 490
MAX_STEPS_BYTES = 32_000
SMALL_SCALE = 13
"""An event of 2**SMALL_SCALE bytes or more is large."""
_MAX_TEXT = MAX_BYTES - 7
"""The room for the levels, after a header's length and scale."""
_LONGEST_RUN = 1000
_FAN = 20
"""How many runs a level lists. The next run goes to the level above, and stands for them."""
_HEADER = re.compile(rb"([0-9a-f]{1,3}) ([0-9a-f]{1,2})(?: ([0-9a-f:,;]+))?")
_STEPS = re.compile(rb"([0-9a-f]{1,16}) ([0-9a-f]{1,16}) (.+)")
_LEAST_SCALE = 10
_MOST_SCALE = 26
_LEAST_BYTES = 2**_LEAST_SCALE


@dataclass(slots=True, unsafe_hash=True)
class Run:
    """`length` events at consecutive sequences. `sequence` and `version` are the last event's."""

    sequence: int
    version: int
    length: int


_Levels = tuple[tuple[Run, ...], ...]
_START = Run(0, 0, 0)


@dataclass(slots=True)
class HistoryLinks:
    """The runs that a commit lists. One object is shared between tips, and so is never changed."""

    levels: _Levels = ((),)
    """The runs, by level. The first level is the oldest and sparsest."""
    text: str = ""
    """The levels as the header has them."""
    scale: int = _LEAST_SCALE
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
        """The header's value for the last event of a run of `length` events."""
        return f"{length:x} {self.scale:x} {self.text}".rstrip()

    def with_sizes(self, sizes: Sequence[int]) -> "HistoryLinks":
        """These links, with `scale` and `large` raised for new events of the given sizes."""
        scale = max(sizes).bit_length()
        if scale <= self.scale and scale <= SMALL_SCALE:
            return self
        large = self.large + sum(1 for size in sizes if size >= 2**SMALL_SCALE)
        return replace(self, scale=min(max(scale, self.scale), _MOST_SCALE), large=large)

    def without_runs(self) -> "HistoryLinks":
        return HistoryLinks(scale=self.scale, large=self.large)

    def then(self, run: Run, *, linked: bool = True) -> "HistoryLinks":
        """The links of the commit after `run`.

        Only a run that is `linked`, and so has links of its own, can stand for older ones.
        """
        levels = self.levels
        text = self.text
        last = levels[-1]
        if len(last) < _FAN or not linked:
            earlier = last or self.runs
            previous = earlier[-1] if earlier else _START
            separator = "," if last else ""
            text = f"{text}{separator}{_encode_run(run, previous)}"
            levels = (*levels[:-1], (*last, run))
        else:
            levels = _promote(levels, run)
            text = _encode(levels)
        while len(text) > _MAX_TEXT:  # The oldest run that is left leads on to those dropped.
            levels = (levels[0][1:], *levels[1:]) if levels[0] else levels[1:]
            text = _encode(levels)
        return HistoryLinks(levels, text, self.scale, self.large)

    def listing(self, runs: Sequence[Run]) -> "HistoryLinks":
        """These links, with `runs` added. Those have no links of their own, so each is named.

        If they do not fit into a header, the result lists no runs at all.
        """
        if len(runs) > MAX_STEPS_BYTES // 2:
            return self.without_runs()
        levels = (*self.levels[:-1], (*self.levels[-1], *runs))
        text = _encode(levels)
        if len(text) > MAX_STEPS_BYTES - 50:
            return self.without_runs()
        return replace(self, levels=levels, text=text)

    def moved(self, before: int, by: int) -> "HistoryLinks":
        """These links, with `by` added to the sequence of each run that lies after `before`."""
        moved = []
        for level in self.levels:
            runs = [
                Run(run.sequence + by, run.version, run.length) if run.sequence > before else run
                for run in level
            ]
            moved.append(tuple(runs))
        levels = tuple(moved)
        return HistoryLinks(levels, _encode(levels), self.scale, self.large)

    @classmethod
    def parse_steps(
        cls, header: bytes | None, sequence: int, version: int
    ) -> "tuple[HistoryLinks, Run] | None":
        """Like `parse`, for the header `STEPS`."""
        match = _STEPS.fullmatch(header) if header else None
        if not match:
            return None
        before = int(match[1], 16)
        assumed = int(match[2], 16)
        parsed = cls.parse(match[3], assumed, version, MAX_STEPS_BYTES)
        if not parsed or not before < assumed <= sequence:
            return None
        links, own = parsed
        return links.moved(before, sequence - assumed), replace(own, sequence=sequence)

    @classmethod
    def parse(
        cls, header: bytes | None, sequence: int, version: int, most: int = MAX_BYTES
    ) -> tuple[Self, Run] | None:
        """The links on the event at `sequence`, and its own run. `None` if they cannot be right."""
        match = _HEADER.fullmatch(header) if header and len(header) <= most else None
        if not match:
            return None
        own = Run(sequence, version, int(match[1], 16))
        text = (match[3] or b"").decode()
        try:
            levels, last_sequence, last_version = _decode(text)
        except ValueError:
            return None
        versions_left = version - last_version
        if not 0 < own.length <= min(versions_left, _LONGEST_RUN):
            return None
        if versions_left > sequence - last_sequence:
            return None
        scale = min(max(int(match[2], 16), _LEAST_SCALE), _MOST_SCALE)
        large = version if scale > SMALL_SCALE else 0
        return cls(levels, text, scale, large), own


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
        if max(sizes) >= _LEAST_BYTES:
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


def _promote(levels: _Levels, run: Run) -> _Levels:
    """Add `run` to the nearest level that has room, and empty the full levels under that.

    The run's own links name the runs that are dropped.
    """
    kept = len(levels)
    while kept and len(levels[kept - 1]) >= _FAN:
        kept -= 1
    emptied = ((),) * (len(levels) - kept)
    if not kept:
        return ((run,), *emptied)
    return (*levels[: kept - 1], (*levels[kept - 1], run), *emptied)


def _decode(text: str) -> tuple[_Levels, int, int]:
    """The levels, and the sequence and version of their last run. Raises `ValueError`."""
    levels: list[tuple[Run, ...]] = []
    sequence = 0
    version = 0
    for level in text.split(";"):
        if not level:
            levels.append(())
            continue
        runs = []
        for item in level.split(","):
            length = 1
            versions = 1
            if ":" in item:
                item, length_text, *skipped = item.split(":")
                length = int(length_text, 16)
                if len(skipped) > 1 or not 0 < length <= _LONGEST_RUN:
                    raise ValueError("a run is malformed")
                versions = length + int(skipped[0], 16) if skipped else length
            step = int(item, 16)
            if step < versions:
                raise ValueError("a run has more versions than sequences")
            sequence += step
            version += versions
            runs.append(Run(sequence, version, length))
        levels.append(tuple(runs))
    return tuple(levels), sequence, version


def _encode(levels: _Levels) -> str:
    previous = _START
    encoded = []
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
