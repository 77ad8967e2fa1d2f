"""Several messages, stored together or not at all."""

from collections.abc import Mapping
from time import monotonic
from types import TracebackType
from typing import Self

from natsoc._errors import InvalidInput
from natsoc._format.commits import read_stamp
from natsoc._format.keys import STREAM_SCOPE, Key
from natsoc._format.record import Outgoing
from natsoc._format.subjects import check_filter, matches
from natsoc._format.tokens import Position
from natsoc._log.guard import Guard, stale_guard
from natsoc._log.session import Session
from natsoc._log.write.commit import check_message
from natsoc._reruns import check_write
from natsoc._time import Deadline


class Transaction:
    """Guards and messages that are stored together or not at all. `Log.transaction` makes one.

    It sends no message until its `async with` block ends without an exception. The block's end
    raises `Conflict` if a guard has failed.
    """

    def __init__(self, _session: Session, _key: Key | None, /) -> None:
        self._session = _session
        self._key = _key
        self._messages: list[Outgoing] = []
        self._guards: dict[str, int] = {}
        self._phase = "new"
        self._checked = _session.stream
        self._waited = 0.0
        """How long entering the block waited for a look. That counts against the timeout."""
        self._end = 0
        self._duplicate = False
        self._stored: list[tuple[str, int]] = []

    def expect(self, guard: Guard) -> None:
        """Commit only if `guard` holds. It need not match a subject that is written."""
        self._check_open()
        if not isinstance(guard, Guard):
            raise InvalidInput(f"expect takes a Guard, not {type(guard).__name__}")
        self._session.stream.check_guard_filter(guard.filter)
        if self._guards.setdefault(guard.filter, guard.sequence) != guard.sequence:
            earlier = Guard(guard.filter, self._guards[guard.filter])
            raise InvalidInput(f"{earlier} and {guard} cannot both hold; give one guard a filter")

    def publish(
        self, subject: str, data: bytes, *, headers: Mapping[str, str] | None = None
    ) -> None:
        """Add a message. It is stored when the block ends, after those that were added before."""
        self._check_open()
        self._messages.append(check_message(self._session.stream, subject, data, headers))

    @property
    def position(self) -> Position | None:
        """After the block: the position of its last message, or `None` if it had none."""
        self._check_committed()
        return self._session.position(self._end) if self._end else None

    @property
    def duplicate(self) -> bool:
        """After the block: whether nothing was stored, since an earlier call had the same key."""
        self._check_committed()
        return self._duplicate

    def guard(self, filter: str) -> Guard:
        """After the block: the guard for the next write, for a filter that it wrote or guarded."""
        self._check_committed()
        check_filter(filter)
        for subject, sequence in reversed(self._stored):
            if matches(filter, subject):
                return Guard(filter, sequence)
        if filter not in self._guards:
            raise InvalidInput(
                f"this transaction neither wrote nor guarded {filter}; read it with log.guard()"
            )
        return Guard(filter, self._guards[filter])

    async def __aenter__(self) -> Self:
        if self._phase != "new":
            raise InvalidInput("a transaction can be entered once; start another")
        self._phase = "open"
        session = self._session
        if not session.is_ready():  # The block's subjects are checked against the look.
            began = monotonic()
            await session.ready(session.deadline())
            self._waited = monotonic() - began
        self._checked = session.stream
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._phase = "closed"
        if kind is None:
            deadline = self._session.deadline().later(-self._waited)
            if not self._session.is_ready():
                await self._session.ready(deadline)
            if self._session.stream is not self._checked:
                self._check_again()
            if self._messages:
                await self._commit(deadline)
            else:
                await self._check(deadline)
            if self._duplicate:
                await self._read_first_write(deadline)
            self._phase = "committed"

    def _check_again(self) -> None:
        """Check against a newer look. Another stream may have taken over a subject."""
        stream = self._session.stream
        for subject, _, _ in self._messages:
            stream.check_subject(subject)
        for filter in self._guards:
            stream.check_guard_filter(filter)

    async def _commit(self, deadline: Deadline) -> None:
        check_write("transaction", self._session, self._key)
        commit = await self._session.write(
            self._messages, self._guards, self._key, STREAM_SCOPE, deadline
        )
        self._end = commit.end
        self._duplicate = commit.is_duplicate
        first = commit.end - commit.length + 1
        self._stored = [(frame[0], sequence) for sequence, frame in enumerate(commit.frames, first)]

    async def _check(self, deadline: Deadline) -> None:
        """With no message to carry them, the guards are checked by reading."""
        failed = await self._session.failed_guards(self._guards, deadline)
        if self._key:
            await self._session.refusals.prepare(self._key, deadline.began, deadline, self._guards)
            self._end = await self._session.repeats.find(self._key, None, deadline)
            self._duplicate = self._end > 0
        if self._duplicate:
            await self._session.repeats.check_fingerprint(self._key, self._end, deadline)
        elif failed:
            filter, actual = next(iter(failed.items()))
            raise stale_guard(filter, self._guards[filter], actual)

    async def _read_first_write(self, deadline: Deadline) -> None:
        """Learn where the first call's messages are, since their subjects may be others."""
        self._stored = []
        last = await self._session.reader.record_at(self._end, deadline, self._end)
        stamp = read_stamp(last) if last else None
        if stamp:
            scan = self._session.scan(">", max(0, self._end - stamp.size), self._end, last)
            while records := await scan.page(deadline):
                self._stored += [(record.subject, record.sequence) for record in records]

    def _check_open(self) -> None:
        if self._phase != "open":
            raise InvalidInput("use a transaction only inside its `async with` block")

    def _check_committed(self) -> None:
        if self._phase != "committed":
            raise InvalidInput("the transaction has not committed; ask after its block has ended")
