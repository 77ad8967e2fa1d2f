"""Noticing that a stream was restored from a backup, or deleted and made anew.

Either way it gives sequences out again, so a guard can pass on another history than the one that
it was read from. A new stream ends a log. After a restore it goes on.

A restore gives a stream a new `created` time or a new Raft group, and either begins a new `Era`,
which empties every cache. But a scale-up or an edit can change those too, and neither 2.14 nor
files that are put back need change them. So the messages are what proves a restore: the stream is
shorter than it was, or has another message in the place of the newest that the log knows.
"""

from collections.abc import Callable
from time import monotonic

from natsoc._errors import HistoryLost, Unavailable
from natsoc._format.commits import COMMIT
from natsoc._format.headers import from_lines
from natsoc._format.record import Record
from natsoc._format.times import parse_time
from natsoc._log.read.era import Era
from natsoc._telemetry import logger
from natsoc._time import Deadline
from natsoc._wire.acks import MESSAGE_ID
from natsoc._wire.look import Look
from natsoc._wire.stream import Stream
from natsoc._wire.stream_api import StreamApi, at_sequence, short_of

_BEHIND_SECONDS = 3.0
"""A leader can be behind for a moment: a new one, or a deposed one whose lease has yet to end."""

_SeenMessage = tuple[int, Record | str]
"""A message's sequence, with its record or else the header lines that it was sent with."""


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
        self._witness: _SeenMessage = 0, ""
        """The newest message that a cache can rest on. A stream that has it has all earlier ones.
        """
        self._is_replaced = False
        self._short_since: float | None = None
        self._whole_as_of = stream.created
        """The `created` time of the stream that is known not to be half restored."""
        if _has_older_messages(stream):
            self._whole_as_of = ""
            self.expire()

    def note_sequence(self, sequence: int) -> None:
        """Make later reads include `sequence`, so that a deposed leader cannot hide it."""
        if sequence > self.floor:
            self.floor = sequence
            if sequence > self.reached:
                self.reached = sequence

    def note_message(self, sequence: int, message: Record | str) -> None:
        """Note a message that the leader has returned, or has stored."""
        if sequence > self._witness[0]:
            self._witness = sequence, message
            self.note_sequence(sequence)

    async def _describe(self, deadline: Deadline) -> Stream:
        if self._is_replaced:
            raise self._replaced()
        earlier = self.stream
        reached = self.reached
        witness = self._witness
        is_new_link = self._is_on_old_link
        now = await super()._describe(deadline)
        if not await self._is_whole(now, deadline):
            raise Unavailable(f"stream {now.name} is being restored; try later")
        if is_anew(now, earlier, self.reached):
            self._is_replaced = True
            raise self._replaced()
        is_renewed = _marks(now) != _marks(earlier)
        is_restored = self._is_shorter(now, reached, is_renewed)
        if not is_restored and (is_renewed or is_new_link or _could_hide_a_restore(now, earlier)):
            is_restored = await self._has_another_message(witness, deadline)
        if is_renewed or is_restored:
            self.era = Era()
        if is_restored:
            self._go_on_from(now)
        now.continue_from(earlier)
        return now

    async def _is_whole(self, now: Stream, deadline: Deadline) -> bool:
        """Whether no restore is half done. On 2.15, only direct gets fail during one."""
        if now.created == self._whole_as_of or not now.allows_direct:
            return True
        if await self._api.answers_direct_gets(deadline):
            self._whole_as_of = now.created
        return now.created == self._whole_as_of

    def _is_shorter(self, now: Stream, reached: int, is_renewed: bool) -> bool:
        """Whether the stream ends before `reached`, which was known before `now` was asked for."""
        if now.last_sequence >= reached:
            self._short_since = None
            return False
        self._short_since = self._short_since or monotonic()
        has_lasted = monotonic() - self._short_since > _BEHIND_SECONDS
        if now.leadership.group and not is_renewed and not has_lasted:
            raise short_of(now.name, now.last_sequence, reached)
        return True

    async def _has_another_message(self, witness: _SeenMessage, deadline: Deadline) -> bool:
        """Whether the stream has a different message at the sequence of `witness`."""
        sequence, message = witness
        if not sequence:
            return False
        (found,) = await self._api.ask_leader([at_sequence(sequence)], deadline)
        if found and isinstance(message, str):
            sent = from_lines(message)
            name = COMMIT if COMMIT in sent else MESSAGE_ID  # A lone marker is of no commit.
            return found.stored_headers.get(name) != sent[name]
        return bool(found and found != message)

    def _go_on_from(self, now: Stream) -> None:
        logger.warning(
            "stream %s has lost its newest messages, as after a restore from a backup; going on "
            "from what it has now",
            now.name,
        )
        self.floor = 0
        self.reached = now.last_sequence
        self._witness = (0, "")
        self._short_since = None
        self.on_restore()

    def _replaced(self) -> Replaced:
        return Replaced(
            f"stream {self.stream.name} was deleted and created anew; connect again, and rebuild "
            "what was derived from it"
        )


def _marks(stream: Stream) -> tuple[str, str]:
    """The two things that a restore makes anew."""
    return stream.created, stream.leadership.group


def _could_hide_a_restore(now: Stream, earlier: Stream) -> bool:
    """Whether there may have been a restore, although the stream's `_marks` are the same.

    A server's files can be put back only while no server leads.
    """
    if now.leadership.group:
        return now.leadership.term != earlier.leadership.term
    return not now.dates_restores


def _has_older_messages(stream: Stream) -> bool:
    """Whether its first message is older than the stream itself, as after a restore."""
    first = parse_time(stream.first_time)
    created = parse_time(stream.created)
    return bool(stream.messages and first and created and first < created)


def is_anew(now: Stream, earlier: Stream, reached: int) -> bool:
    """Whether the stream was deleted and created anew, rather than restored.

    `earlier` is its former description, and `reached` a sequence that it had reached then.
    """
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
