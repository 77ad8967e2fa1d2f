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
"""The bytes that a message must have to spare for its links, and for the server's headers."""


class _HistoryEnd(NamedTuple):
    """Where an aggregate's stored events end. The links are kept as text, to save memory."""

    sequence: int = 0
    version: int = 0
    links: str = HistoryLinks().header(1)
    large: int = 0

    @classmethod
    def of(cls, sequence: int, version: int, links: HistoryLinks) -> "_HistoryEnd":
        return cls(sequence, version, links.header(1), links.large)

    def start_batch(self) -> BatchLinks | None:
        parsed = HistoryLinks.parse(self.links.encode(), self.sequence + 1, self.version + 1)
        if parsed is None:
            return None
        earlier = replace(parsed[0], large=self.large)
        # `is_relative` puts the links in `Natsoc-Steps`. With `Natsoc-Links`, the import's guard,
        # which can be a guess, would later be taken for proof of the layout.
        return BatchLinks(earlier, self.sequence, is_relative=True)


class Relinker:
    """Adds links to the events that an import stores.

    An aggregate gets no more links once its versions do not count up from 1, or an event has no
    room for them. Its entry is then `None`.
    """

    def __init__(self) -> None:
        self._ends: dict[str, _HistoryEnd | None] = {}

    def note_stored(self, filter: str, record: Record) -> None:
        """Take an event that the stream already has, so that new links go on from it."""
        linked = read_links(record)
        tip = linked.tip(record) if linked else None
        self._ends[filter] = _HistoryEnd.of(tip.sequence, tip.version, tip.links) if tip else None

    def link(
        self, messages: Sequence[Outgoing], filters: Sequence[str | None], max_message: int
    ) -> tuple[list[Outgoing], Callable[[int], None]]:
        """Add links to one batch. `filters` has each message's aggregate, or `None` for a marker.

        Returns the messages, and a function to call once they are stored, with the sequence before
        the first of them.
        """
        linked = list(messages)
        batch: dict[str, BatchLinks | None] = {}
        for index, (message, filter) in enumerate(zip(messages, filters, strict=True)):
            if filter is None:
                continue
            end = self._ends.get(filter, _HistoryEnd())
            if filter not in batch:
                batch[filter] = end.start_batch() if end else None
            links = batch[filter]
            if end is None or links is None:
                continue
            subject, data, headers = message
            version = 1 + (links.version if links.length else end.version)
            size = len(data) + len("".join([*headers, *headers.values()]).encode()) + _ALLOWANCE
            fits = size + 4 * len(headers) + len(filter) < max_message
            if headers.get(VERSION) != str(version) or not fits:
                batch[filter] = None
                continue
            lines = links.add(index + 1, version, [size - _ALLOWANCE // 2])
            # Of consecutive events of one aggregate, only the last carries the links.
            if index + 1 == len(filters) or filters[index + 1] != filter:
                linked[index] = subject, data, headers | from_lines(lines)

        def note_stored(start: int) -> None:
            for filter, links in batch.items():
                self._ends[filter] = None
                if links and links.length:
                    sequence = start + links.sequence - links.before
                    self._ends[filter] = _HistoryEnd.of(
                        sequence, links.version, links.stored_at(sequence)
                    )

        return linked, note_stored
