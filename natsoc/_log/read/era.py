"""A stream's history, for as long as there is no sign that it may have been restored."""

import asyncio

from natsoc._cache import Cache

REMEMBERED = 10_000
_REMEMBERED_COMMITS = 1000


class Era:
    """Whatever is cached belongs to one era, and is not used in another.

    Within an era, the newest match of a filter goes back only if messages are deleted.
    """

    __slots__ = ("_earlier", "_latest", "_whole", "being_checked")

    def __init__(self) -> None:
        # Dropping the earlier half at once is cheaper than keeping them all in the order of use.
        self._latest: dict[str, int] = {}
        self._earlier: dict[str, int] = {}
        self._whole: Cache[str, bool] = Cache(_REMEMBERED_COMMITS)
        self.being_checked: dict[str, asyncio.Event] = {}
        """The ids of the commits whose ends are being read. Each event is set at the answer."""

    def note_newest(self, filter: str, sequence: int) -> None:
        if sequence > self._latest.get(filter, 0):
            if len(self._latest) >= REMEMBERED:
                self._earlier = self._latest
                self._latest = {}
            self._latest[filter] = sequence

    def newest(self, filter: str) -> int:
        """A sequence that has matched `filter`; 0 if none is remembered."""
        return self._latest.get(filter) or self._earlier.get(filter, 0)

    def note_whole(self, commit_id: str) -> None:
        self._whole.keep(commit_id, True)

    def is_whole(self, commit_id: str) -> bool:
        """Whether this commit has lately been found not to be torn."""
        return commit_id in self._whole
