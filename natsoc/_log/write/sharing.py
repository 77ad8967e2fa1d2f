"""Which transactions may travel in one batch.

The server checks every guard of a batch against the state before it. Commits can therefore share
only if none could have changed the outcome of another: no guard of one matches a subject that
another writes, their keys differ, their guards agree, and none guards the whole stream.
"""

from natsoc._format.commits import MAX_MESSAGES
from natsoc._format.subjects import matches, prefix_filters
from natsoc._log.write.commit import Commit

MAX_BYTES = 2**20


class Footprint:
    """What one commit, or a group of them, writes and guards."""

    __slots__ = ("guarded", "keys", "messages", "moved", "size", "starred", "subjects")

    def __init__(self, commit: Commit) -> None:
        self.keys = {commit.message_id}
        self.messages = commit.length
        self.size = commit.size
        self.subjects = {subject for subject, _, _ in commit.frames}
        self.guarded = dict(commit.guards)
        self.starred = [filter for filter in self.guarded if "*" in filter]
        self.moved = {">", *self.subjects}
        """Every filter without `*` that these writes match. Set operations then do the matching."""
        for subject in self.subjects:
            self.moved.update(prefix_filters(subject))

    def admits(self, other: "Footprint", max_messages: int = MAX_MESSAGES) -> bool:
        return (
            self.messages + other.messages <= max_messages
            and self.size + other.size <= MAX_BYTES
            and self.keys.isdisjoint(other.keys)
            and all(self.guarded.get(filter, at) == at for filter, at in other.guarded.items())
            and not self._is_moved_by(other)
            and not other._is_moved_by(self)
        )

    def add(self, other: "Footprint") -> None:
        self.keys |= other.keys
        self.messages += other.messages
        self.size += other.size
        self.subjects |= other.subjects
        self.guarded |= other.guarded
        self.starred += other.starred
        self.moved |= other.moved

    def _is_moved_by(self, other: "Footprint") -> bool:
        if not other.moved.isdisjoint(self.guarded):
            return True
        return any(matches(f, subject) for f in self.starred for subject in other.subjects)
