"""Appending given events at an expected version."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from natsoc._domain.codec import Draft
from natsoc._domain.expect import Expect, expected, meets
from natsoc._domain.history.events import HistoryReader
from natsoc._domain.history.tip import Tip, conflict
from natsoc._errors import Conflict, Unavailable
from natsoc._format.commits import commit_end, read_stamp
from natsoc._format.events import stored_version
from natsoc._format.keys import Key, stored_key_id
from natsoc._format.tokens import Position
from natsoc._log.session import Session
from natsoc._time import Deadline


@dataclass(frozen=True, slots=True, kw_only=True)
class Appended:
    """The `version` and `position` after the write; for a `duplicate`, after the first write."""

    version: int
    position: Position | None
    duplicate: bool


@dataclass(slots=True)
class Append:
    session: Session
    store: str
    id: str
    filter: str
    drafts: Sequence[Draft]
    key: Key | None
    deadline: Deadline

    async def run(self, expect: int | Expect) -> Appended:
        session, deadline = self.session, self.deadline
        session.stream.check_guard_filter(self.filter)
        if expect == 0 and self.drafts and (appended := await self._write(Tip())):
            return appended
        for attempt in count():
            history = await HistoryReader.open(session, self.filter, deadline)
            tip = await history.tip()
            holds = meets(tip.version, expect)
            if not (holds and self.drafts):
                if first := await self._first_write(history, expect):
                    return first
                if not holds:
                    raise conflict(self.store, self.id, self.filter, expected(expect), tip.version)
                return Appended(
                    version=tip.version, position=position_of(session, tip), duplicate=False
                )
            if appended := await self._write(tip):
                return appended
            if isinstance(expect, Expect):
                await deadline.back_off(attempt)
            if deadline.remaining <= deadline.margin:
                break
        raise Unavailable(f"other writers kept {self.filter} too busy for this append; try later")

    async def _write(self, tip: Tip) -> Appended | None:
        session, guard = self.session, {self.filter: tip.sequence}
        entries = tip.entries(session.stream, self.drafts)
        try:
            _, (sequence, duplicate) = await session.write(
                entries, guard, self.key, self.filter, self.deadline, recognise=False
            )
        except Conflict:
            return None
        if duplicate:
            return await self._duplicate_at(sequence)
        version = tip.version + len(entries)
        return Appended(version=version, position=session.position(sequence), duplicate=False)

    async def _first_write(self, history: HistoryReader, expect: int | Expect) -> Appended | None:
        """Under the same version it is the next commit; else only the duplicate window knows."""
        if self.key is None:
            return None
        if isinstance(expect, int):
            for _, record in (await history.between(expect, expect + 1)).records:
                if stored_key_id(record, read_stamp(record)) == self.key.id:
                    await self.session.check_not_torn(record, self.deadline)
                    self.session.note_write(commit_end(record))
                    return await self._duplicate_at(commit_end(record))
        subject = self.drafts[-1].subject if self.drafts else None
        sequence = await self.session.find_key(self.key, subject, self.deadline)
        return await self._duplicate_at(sequence) if sequence else None

    async def _duplicate_at(self, sequence: int) -> Appended:
        record = await self.session.record_at(sequence, self.deadline, sequence)
        version = (stored_version(record) if record else None) or 0  # 0: it has been erased since
        return Appended(version=version, position=self.session.position(sequence), duplicate=True)


def position_of(session: Session, tip: Tip) -> Position | None:
    return session.position(tip.sequence) if tip.sequence else None
