"""Many commits in one atomic batch, for `ingest` and `natsoc import`."""

from collections.abc import Sequence

from natsoc._checks import MAX_SEQUENCE
from natsoc._format.commits import MAX_MESSAGES, new_commit_id
from natsoc._format.record import Outgoing
from natsoc._log.write.commit import Commit, measure, seal
from natsoc._log.write.placement import place_on_own_writes
from natsoc._wire.acks import MESSAGE_ID, guard_headers

_MAX_BYTES = 2**20
_ID_BYTES = len(f"{MESSAGE_ID}: {new_commit_id()}\r\n")


class Chunk:
    def __init__(self, max_message: int) -> None:
        self.messages: list[Outgoing] = []
        self._limit = max_message - _ID_BYTES
        self._size = 0

    def try_add(self, commit: list[Outgoing]) -> bool:
        """Add the stamped messages of one commit, if there is room for them all."""
        size = self._size
        for message in commit:
            size += measure(message, self._limit)
        if self.messages and (len(self.messages) + len(commit) > MAX_MESSAGES or size > _MAX_BYTES):
            return False
        self.messages += commit
        self._size = size
        return True

    def check_room_for_guard(self, message: Outgoing) -> None:
        subject, data, headers = message
        measure((subject, data, headers | guard_headers(subject, MAX_SEQUENCE, "")), self._limit)

    def to_commit(self, guards: Sequence[tuple[str, int] | None] = ()) -> Commit:
        """`guards` has, for each message, the filter and sequence that guard it, if any do."""
        subjects = [subject for subject, _, _ in self.messages] if guards else []
        carried = place_on_own_writes(subjects, [guard and guard[0] for guard in guards])
        return seal(new_commit_id(), self.messages.copy(), dict(filter(None, guards)), carried)
