"""Noticing that a stream was restored from a backup, or deleted and made anew.

Either way it gives sequences out again, so a guard can pass on another history than the one that
it was read from. After a restore a log goes on, in a new `Era`. A new stream ends it.
"""

from collections.abc import Callable

from natsoc._errors import HistoryLost
from natsoc._format.commits import COMMIT
from natsoc._format.record import Record
from natsoc._format.times import parse_time
from natsoc._log.read.era import Era
from natsoc._telemetry import logger
from natsoc._time import Deadline
from natsoc._wire.look import Look
from natsoc._wire.stream import Stream
from natsoc._wire.stream_api import StreamApi, at_sequence


class Replaced(HistoryLost):
    """The stream no longer has the history that was read from it."""


class Continuity(Look):
    """A log's look, which also checks that the stream still has what the log has seen of it."""

    def __init__(self, api: StreamApi, stream: Stream) -> None:
        super().__init__(api, stream)
        self.era = Era()
        self.on_restore: Callable[[], None] = lambda: None
        self.floor = 0
        """Every read includes this sequence: the newest that this log has written or seen."""
        self.reached = stream.last_sequence
        """A sequence that the stream is known to have reached."""
        self._witness: tuple[int, Record | str] = 0, ""
        """The newest message that a cache can rest on: its sequence, and its record or else the
        `Natsoc-Commit` that it was sent with. While the stream has it, it has all before it."""
        self._is_replaced = False

    def note_sequence(self, sequence: int) -> None:
        """A deposed leader must not hide a message that another leader has shown."""
        if sequence > self.floor:
            self.floor = sequence
            self.reached = max(self.reached, sequence)

    def note_message(self, sequence: int, message: Record | str) -> None:
        """For one that the leader has given, or has stored."""
        self.note_sequence(sequence)
        if sequence > self._witness[0]:
            self._witness = sequence, message

    async def _describe(self, deadline: Deadline) -> Stream:
        if self._is_replaced:
            raise self._replaced()
        earlier, reached, witness = self.stream, self.reached, self._witness
        is_new_link = self._is_on_old_link
        now = await super()._describe(deadline)
        if is_anew(now, earlier, self.reached):
            # A stream that is being restored is empty for a moment, like a copy of its settings.
            self._is_replaced = now.last_sequence > 0 or now.incarnation != earlier.incarnation
            raise self._replaced()
        if await self._is_restored(now, reached, witness, is_new_link, deadline):
            self._begin_era(now)
        now.continue_from(earlier)
        return now

    async def _is_restored(
        self,
        now: Stream,
        reached: int,
        witness: tuple[int, Record | str],
        is_new_link: bool,
        deadline: Deadline,
    ) -> bool:
        """`reached` and `witness` are from before `now` was asked for."""
        earlier, group = self.stream, now.leadership.group
        is_same = (now.created, group) == (earlier.created, earlier.leadership.group)
        if is_same and group:  # A restore makes a new group, so a leader that is behind is deposed.
            return False
        if now.last_sequence < reached:
            return True
        # Files that are put back keep `created`, as a restore does before 2.15. But they need a
        # restart. An edit and a restart can change `created`, so only the messages can tell.
        sequence, message = witness
        if not sequence or (is_same and now.dates_restores and not is_new_link):
            return False
        (found,) = await self._api.ask_leader([at_sequence(sequence)], deadline)
        if found is None:  # It was deleted, either from this history or from another.
            return now.created != earlier.created
        return message not in (found, found.stored_headers.get(COMMIT))

    def _begin_era(self, now: Stream) -> None:
        logger.warning(
            "stream %s has lost its newest messages, as after a restore from a backup; going on "
            "from what it has now",
            now.name,
        )
        self.era = Era()
        self.floor, self.reached, self._witness = 0, now.last_sequence, (0, "")
        self.on_restore()

    def _replaced(self) -> Replaced:
        return Replaced(
            f"stream {self.stream.name} was deleted and created anew; connect again, and rebuild "
            "what was derived from it"
        )


def is_anew(now: Stream, earlier: Stream, reached: int) -> bool:
    """Whether it was created after `earlier`, which got to `reached`. A restore is not that."""
    if now.incarnation and earlier.incarnation and now.incarnation != earlier.incarnation:
        return True
    # Another program's stream has no incarnation, and a copied configuration has the old one.
    # An edit and a restart change `created` too, so the messages must tell.
    if now.created == earlier.created or not reached:
        return False
    if earlier.messages:
        same_first = now.first_time == earlier.first_time
        return now.first_sequence <= earlier.first_sequence and not same_first
    if now.incarnation and earlier.incarnation:
        return not now.last_sequence
    is_younger = (parse_time(now.first_time) or 0) >= (parse_time(now.created) or 0)
    return not now.last_sequence or (reached > earlier.last_sequence and is_younger)
