"""Reading a whole stream behind a progress bar: message by message, or commit by commit."""

from collections.abc import Awaitable, Callable
from enum import Enum, auto
from itertools import islice

from natsoc._cli.shared.terminal import progress
from natsoc._errors import Unavailable
from natsoc._format.commits import commit_end, stands_alone
from natsoc._format.gaps import Ranges
from natsoc._format.record import Record
from natsoc._log.read.commits import Grouper, is_torn, is_whole
from natsoc._log.session import Gaps, Session

OnPage = Callable[[list[Record]], Awaitable[None]]

_AT_ONCE = 64


async def scan(
    session: Session,
    action: str,
    take: Callable[[Record], object],
    on_page: OnPage | None = None,
    until: int | None = None,
) -> None:
    """Give `take` every message, markers included, up to the sequence `until` or else the head.

    `action` labels the progress bar. `on_page` gets each page before `take` gets its messages.
    """
    if until is None:
        until, _ = await session.head(">", session.deadline())
    pages = session.scan(">", 0, until)
    first = 0
    with progress(action, 100) as reach:
        while records := await pages.page(session.deadline()):
            first = first or records[0].sequence
            if on_page:
                await on_page(records)
            for record in records:
                take(record)
            reach(100 * (pages.cursor - first + 1) // (until - first + 1))


class Condition(Enum):
    """How much of a commit the stream holds."""

    WHOLE = auto()
    """It lacks nothing, or only what was deleted on purpose."""
    DAMAGED = auto()
    """Some of its messages are gone."""
    TORN = auto()
    """The server never stored its end, and later writes have buried it."""
    UNFINISHED = auto()
    """The server never stored its end, and it is the last commit in the stream."""


TakeCommit = Callable[[list[Record], Condition], object]


class Walk:
    """One pass over a stream, which groups its messages into commits and notes what is missing.

    A purge or a repair records the sequences that it will delete, and then deletes them. A message
    whose sequence was recorded when the pass began counts as deleted, even if it is still there.
    """

    def __init__(self, head: int, gaps: Gaps, take: TakeCommit) -> None:
        self.head = head
        self.gaps = gaps
        self.missing = Ranges()
        """The sequences that are gone, and not recorded."""
        self.left_over = Ranges()
        """The sequences that are recorded, and not yet gone."""
        self.torn_left_over: list[Record] = []
        """The left-over messages that a repair has recorded. `confirm_left_over` fills this."""
        self._take = take
        self._grouper = Grouper()
        self._seen = 0

    def add(self, record: Record) -> None:
        sequence = record.sequence
        if sequence != self._seen + 1:
            self._note_gap(sequence - 1)
        self._seen = sequence
        if sequence in self.gaps.passed:
            self.left_over.add(sequence, sequence)
            return
        if not self._grouper.unfinished and stands_alone(record):  # as most do
            self._take([record], Condition.WHOLE)
            return
        for commit in self._grouper.add(record):
            last = commit[-1]
            # Whether `record` has a sequence that the rest of the commit should have had.
            is_displaced = last is not record and sequence <= commit_end(last)
            is_buried = is_displaced and is_torn(last, record, self.head)
            self._take(commit, Condition.TORN if is_buried else self._condition_of(commit))

    def finish(self) -> None:
        self._note_gap(self.head)
        for commit in self._grouper.flush():
            is_unfinished = is_torn(commit[-1], None, self.head)
            self._take(
                commit, Condition.UNFINISHED if is_unfinished else self._condition_of(commit)
            )

    async def confirm_left_over(self, session: Session) -> None:
        """Keep in `left_over` only what the stream's leader still has.

        The pass may have read from a replica that lags, and so have seen deleted messages.
        """
        sequences = self.left_over.sequences()
        self.left_over = Ranges()
        while some := list(islice(sequences, _AT_ONCE)):
            for record in filter(None, await session.reader.records_at(some, session.deadline())):
                self.left_over.add(record.sequence, record.sequence)
                if record.sequence in self.gaps.torn:
                    self.torn_left_over.append(record)

    def _note_gap(self, last: int) -> None:
        """Note that the stream has nothing after the last message seen, up to sequence `last`."""
        for stretch in self.gaps.passed.lacks(self._seen + 1, last):
            self.missing.add(*stretch)

    def _condition_of(self, commit: list[Record]) -> Condition:
        is_sound = is_whole(commit) or self.gaps.completes(commit)
        return Condition.WHOLE if is_sound else Condition.DAMAGED


async def walk(
    session: Session, action: str, take: TakeCommit, on_page: OnPage | None = None
) -> Walk:
    """Give `take` every commit up to the present head, markers included."""
    head, _ = await session.head(">", session.deadline())
    gaps = session.gaps(head)
    await gaps.read()
    walked = Walk(head, gaps, take)

    async def show_page(records: list[Record]) -> None:
        if on_page:
            await on_page(gaps.without(records))

    await scan(session, action, walked.add, show_page, until=head)
    walked.finish()
    if walked.missing:
        newest, _ = await session.head(session.gaps_filter, session.deadline())
        if newest > head:
            raise Unavailable(
                f"stream {session.stream.name} was purged or repaired while it was being read; "
                "run this again"
            )
    return walked
