"""The writes whose outcome was reported as unknown. A repeat under the key can send one again."""

from collections import OrderedDict
from typing import NamedTuple

from natsoc._format.keys import Key
from natsoc._format.record import Frame
from natsoc._log.write.batch import Batch
from natsoc._log.write.commit import Commit

_MOST_BYTES = 32 * 2**20
_ENTRY_BYTES = 1000


class _SentCommit(NamedTuple):
    commit: Commit
    batch: list[Commit]
    before: int
    """A sequence that the stream had reached before it was sent."""


class Unsettled:
    """The latest commits of unknown outcome, up to a bound on their bytes."""

    def __init__(self) -> None:
        self._by_id: OrderedDict[str, _SentCommit] = OrderedDict()
        self._size = 0

    def add(self, commit: Commit, batch: Batch) -> None:
        if not commit.scope:
            return
        self.forget(commit.message_id)
        sent = batch.as_sent()
        copy = sent[batch.commits.index(commit)]
        self._by_id[commit.message_id] = _SentCommit(copy, sent, batch.before)
        self._size += commit.size + _ENTRY_BYTES
        while self._size > _MOST_BYTES:
            self.forget(next(iter(self._by_id)))

    def forget(self, id: str) -> None:
        if entry := self._by_id.pop(id, None):
            self._size -= entry.commit.size + _ENTRY_BYTES

    def clear(self) -> None:
        self._by_id.clear()
        self._size = 0

    def sent_after(self, key: Key) -> int:
        """A sequence below the commit of this generated key; 0 if none is known."""
        entry = self._by_id.get(key.id)
        return entry.before if entry and entry.commit.key is None else 0

    def to_resend(self, key: Key) -> Commit | None:
        """The commit under the key as it was sent, behind those that it was decided on.

        The other commits of its batch are left out: nobody has asked for them again.
        """
        if key.id not in self._by_id:
            return None
        commit, batch, _ = self._by_id[key.id]
        if not commit.moves_a_guard:  # Nothing would stop a second copy for good.
            return None
        frames: list[Frame] = []
        guards: dict[str, int] = {}
        for each in reversed(batch):
            if each is commit or any(map(each.moves, guards)):
                frames[:0] = each.frames
                guards |= each.guards
        resent = commit.with_frames(frames, guards)
        resent.key = key
        return resent
