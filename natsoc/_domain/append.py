"""Appending given events at an expected version."""

from dataclasses import dataclass, field
from typing import Any

from natsoc._domain.attempt import Aggregate
from natsoc._domain.codec import Codec, Draft
from natsoc._domain.command import Command
from natsoc._domain.expect import check_version
from natsoc._domain.history.events import AggregateHistory, open_history
from natsoc._domain.history.isolation import Isolated
from natsoc._domain.history.key_index import KeyIndex
from natsoc._domain.history.states import Rehydrated
from natsoc._domain.history.tip import Tip
from natsoc._errors import NatsocError, Unavailable
from natsoc._format.commits import commit_end, read_stamp
from natsoc._format.events import stored_version
from natsoc._format.keys import stored_key_id
from natsoc._format.tokens import Position
from natsoc._time import AFTER_REQUEST


@dataclass(frozen=True, slots=True, kw_only=True)
class Appended:
    """The `version` and `position` after the write; for a `duplicate`, after the first write."""

    version: int
    position: Position | None
    duplicate: bool


_NO_STATE = Isolated(None)


@dataclass(slots=True)
class Append(Command[Appended]):
    """A command whose events are given. It reads only where the history ends."""

    codec: Codec[Any]
    id: str
    drafts: list[Draft]
    _history: AggregateHistory | None = None
    _tip: Tip = field(default_factory=Tip)
    backoff = AFTER_REQUEST  # It tries until the timeout, and an attempt is cheap.

    async def decide(self) -> None:
        attempt = self.attempt
        attempt.session.stream.check_guard_filter(self.scope)
        # For a new aggregate the guard alone can check the version, which saves a round trip.
        is_new = self.expect == 0 and self.drafts and attempt.earlier is None
        aggregate = self._at(Tip()) if is_new else await self._load()
        check_version(self.codec.store, self.id, self.scope, self.expect, self._tip.version)
        aggregate.drafts, attempt.events = self.drafts, len(self.drafts)

    async def reload(self, old: Aggregate) -> Aggregate:
        return await self._load()

    async def _load(self) -> Aggregate:
        attempt, self._history = self.attempt, None
        history = await open_history(attempt.session, self.scope, attempt.deadline)
        tip = await history.tip()
        self._history, attempt.deadline = history, history.deadline
        return self._at(tip)

    def _at(self, tip: Tip) -> Aggregate:
        self._tip, stored = tip, Rehydrated(tip, _NO_STATE, KeyIndex(False))
        aggregate = Aggregate(self.codec, None, self.id, self.scope, stored, _NO_STATE)
        self.attempt.aggregates[self.scope] = aggregate
        return aggregate

    def result(self, end: int) -> Appended:
        sequence, version = end or self._tip.sequence, self._tip.version + len(self.drafts)
        position = self.attempt.session.position(sequence) if sequence else None
        return Appended(version=version, position=position, duplicate=False)

    async def find_duplicate(self) -> int:
        """Under the same version it is the next commit; else only the duplicate window knows."""
        session, key, history = self.attempt.session, self.attempt.key, self._history
        if key is None or history is None:
            return 0
        if isinstance(self.expect, int):
            for _, record in (await history.between(self.expect, self.expect + 1)).records:
                if stored_key_id(record, read_stamp(record)) == key.id:
                    await session.check_not_torn(record, history.deadline)
                    return commit_end(record)
        subject = self.drafts[-1].subject if self.drafts else None
        return await session.find_key(key, subject, history.deadline)

    async def duplicate(self, end: int) -> Appended:
        session = self.attempt.session
        session.note_write(end)
        deadline = self._history.deadline if self._history else self.attempt.deadline
        record = await session.record_at(end, deadline, end)
        version = (stored_version(record) if record else None) or 0  # 0: it has been erased since
        return Appended(version=version, position=session.position(end), duplicate=True)

    def exhausted(self, moved: Aggregate, version: int) -> NatsocError:
        if isinstance(self.expect, int):
            return Command.exhausted(self, moved, version)
        return Unavailable(
            f"{self.describe_attempts(moved)}, so nothing was stored; try later, or raise the "
            "log's timeout"
        )
