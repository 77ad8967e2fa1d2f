"""Links for imported events, so that their aggregates load as fast as any."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from natsoc._domain.history.tip import read_links
from natsoc._format.events import VERSION
from natsoc._format.headers import from_lines
from natsoc._format.links import BatchLinks, HistoryLinks
from natsoc._format.record import Outgoing, Record

_ALLOWANCE = 1400
"""For the links, and for the server's headers."""


class _HistoryEnd(NamedTuple):
    """Where an aggregate's stored events end. Links take far less memory as text."""

    sequence: int = 0
    version: int = 0
    links: str = HistoryLinks().header(1)
    large: int = 0

    @classmethod
    def of(cls, sequence: int, version: int, links: HistoryLinks) -> "_HistoryEnd":
        return cls(sequence, version, links.header(1), links.large)

    def start_batch(self) -> BatchLinks | None:
        parsed = HistoryLinks.parse(self.links.encode(), self.sequence + 1, self.version + 1)
        # `Natsoc-Links` would pass the import's guard, which can be a guess, for natsoc's own.
        return parsed and BatchLinks(
            replace(parsed[0], large=self.large), self.sequence, is_relative=True
        )


class Relinker:
    """An aggregate whose versions do not count up from 1 gets no more links."""

    def __init__(self) -> None:
        self._ends: dict[str, _HistoryEnd | None] = {}

    def note_stored(self, filter: str, record: Record) -> None:
        linked = read_links(record)
        tip = linked and linked.tip(record)
        self._ends[filter] = _HistoryEnd.of(tip.sequence, tip.version, tip.links) if tip else None

    def link(
        self, messages: Sequence[Outgoing], filters: Sequence[str | None], max_message: int
    ) -> tuple[list[Outgoing], Callable[[int], None]]:
        """One batch's messages with links, and what to call with the sequence before its first."""
        linked: list[Outgoing] = []
        batch: dict[str, BatchLinks | None] = {}
        for place, (message, filter) in enumerate(zip(messages, filters, strict=True), 1):
            subject, data, headers = message
            if filter is not None:
                end = self._ends.get(filter, _HistoryEnd())
                links = batch[filter] if filter in batch else end and end.start_batch()
                version = 1 + (
                    links.version if links and links.length else end.version if end else 0
                )
                size = len(data) + len("".join([*headers, *headers.values()]).encode()) + _ALLOWANCE
                fits = size + 4 * len(headers) + len(filter) < max_message
                if links and headers.get(VERSION) == str(version) and fits:
                    batch[filter] = links
                    lines = links.add(place, version, [size - _ALLOWANCE // 2])
                    if filters[place : place + 1] != [filter]:  # It ends a run.
                        message = subject, data, headers | from_lines(lines)
                else:
                    batch[filter] = None
            linked.append(message)

        def note_stored(start: int) -> None:
            for filter, links in batch.items():
                self._ends[filter] = None
                if links and links.length:
                    sequence = start + links.sequence - links.before
                    self._ends[filter] = _HistoryEnd.of(
                        sequence, links.version, links.stored_at(sequence)
                    )

        return linked, note_stored
