"""Appending given events at an expected version."""

from dataclasses import dataclass
from typing import Any

from natsoc._domain.aggregate import Aggregate
from natsoc._domain.codec import Draft
from natsoc._domain.command import Command
from natsoc._domain.expect import check_version
from natsoc._domain.history.events import open_history
from natsoc._domain.history.tips import Tips
from natsoc._format.commits import commit_end, read_stamp
from natsoc._format.keys import stored_key_id
from natsoc._format.tokens import Position
from natsoc._time import AFTER_REQUEST


@dataclass(frozen=True, slots=True, kw_only=True)
class Appended:
    """The `version` and `position` after the write; for a `duplicate`, after the first write."""

    version: int
    position: Position | None
    duplicate: bool


@dataclass(slots=True)
class Append(Command[Appended]):
    """A command whose events are given."""

    tips: Tips[Any]
    id: str
    drafts: list[Draft]
    backoff = AFTER_REQUEST  # It tries until the timeout, and an attempt is cheap.

    async def prepare(self) -> None:
        attempt, filter = self.attempt, self.filter
        attempt.session.stream.check_guard_filter(filter)
        if attempt.key and self.drafts:  # `find_duplicate` sends to this subject.
            attempt.session.stream.check_subject(self.drafts[-1].subject)
        chain = attempt.chain(filter)
        is_new = self.expect == 0 and self.drafts and attempt.earlier is None and not chain.newest
        if is_new and not self.tips.codec.sealing:  # A new key needs the true history.
            new = self.tips.empty()  # The write checks this, which saves a round trip.
            attempt.aggregates[filter] = Aggregate.at(self.tips, self.id, chain, new, is_fresh=True)
        aggregate = attempt.aggregates.get(filter) or await attempt.load(
            self.tips, self.id, filter, self.expect
        )
        store, version = self.tips.codec.store, aggregate.version
        check_version(store, self.id, filter, self.expect, version)
        aggregate.drafts, attempt.event_count = self.drafts, len(self.drafts)

    def result(self, end: int) -> Appended:
        aggregate = self.attempt.aggregates[self.filter]
        end, version = end or aggregate.stored.tip.sequence, aggregate.version + len(self.drafts)
        position = self.attempt.session.position(end) if end else None
        return Appended(version=version, position=position, duplicate=False)

    async def find_duplicate(self) -> int:
        """Under the same version it is the next commit; else only the duplicate window knows."""
        session, key, deadline = self.attempt.session, self.attempt.key, self.attempt.deadline
        if key is None or not (aggregate := self.attempt.aggregates.get(self.filter)):
            return 0
        if aggregate.first_write:  # It came just before, in the same chain.
            return aggregate.first_write.end
        if isinstance(self.expect, int) and self.expect < aggregate.stored.tip.version:
            history = await open_history(session, self.filter, deadline)
            for _, record in (await history.between(self.expect, self.expect + 1)).records:
                if stored_key_id(record, read_stamp(record)) == key.id:
                    await session.check_not_torn(record, history.deadline)
                    self.attempt.deadline = history.deadline
                    return commit_end(record)
            deadline = history.deadline
        subject = self.drafts[-1].subject if self.drafts else None
        return await session.find_key(key, subject, deadline)

    async def duplicate(self, end: int) -> Appended:
        first, position = await self.attempt.read_commit(end), self.attempt.session.position(end)
        return Appended(version=first.version, position=position, duplicate=True)
