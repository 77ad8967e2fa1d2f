"""The writes whose outcome was reported as unknown. A repeat under the key can send one again."""

from collections import OrderedDict

from natsoc._format.keys import Key
from natsoc._format.record import Frame
from natsoc._log.write.batch import Batch
from natsoc._log.write.commit import Commit

_MOST_BYTES = 32 * 2**20
_ENTRY_BYTES = 1000


class Unsettled:
    """It keeps the latest."""

    def __init__(self) -> None:
        self._by_id: OrderedDict[str, tuple[Commit, Batch]] = OrderedDict()
        self._size = 0

    def add(self, commit: Commit, batch: Batch) -> None:
        if not commit.scope:
            return
        self.forget(commit.message_id)
        self._by_id[commit.message_id] = commit, batch
        self._size += commit.size + _ENTRY_BYTES
        while self._size > _MOST_BYTES:
            self.forget(next(iter(self._by_id)))

    def forget(self, id: str) -> None:
        if entry := self._by_id.pop(id, None):
            self._size -= entry[0].size + _ENTRY_BYTES

    def clear(self) -> None:
        self._by_id.clear()
        self._size = 0

    def sent_after(self, key: Key) -> int:
        """For a generated key: a sequence below its commit, which is 0 if none is known."""
        entry = self._by_id.get(key.id)
        return entry[1].before if entry and entry[0].key is None else 0

    def to_resend(self, key: Key) -> Commit | None:
        """The commit under the key as it was sent, behind those that it was decided on.

        The other commits of its batch are left out: nobody has asked for them again.
        """
        if key.id not in self._by_id:
            return None
        commit, batch = self._by_id[key.id]
        if not commit.moves_a_guard:  # Nothing would stop a second copy for good.
            return None
        start = len(batch.frames)
        frames: list[Frame] = []
        guards: dict[str, int] = {}
        for each in reversed(batch.commits):
            start -= len(each.frames)
            if each is commit or any(map(each.moves, guards)):
                frames[:0] = batch.frames[start : start + len(each.frames)]
                guards |= each.guards
        trailers = len(commit.frames) - commit.length
        length = len(frames) - trailers
        resent = Commit(commit.id, key.id, guards, frames, length, {}, key, commit.scope)
        resent.size = commit.size
        resent.largest = commit.largest
        resent.shares = False
        return resent
