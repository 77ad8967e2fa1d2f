"""Appending given events at an expected version."""

from dataclasses import dataclass
from typing import Any

from natsoc._domain.codec import Draft
from natsoc._domain.command import Command
from natsoc._domain.expect import check_version
from natsoc._domain.history.events import open_history
from natsoc._domain.history.tips import Tips
from natsoc._format.commits import commit_end, read_stamp
from natsoc._format.keys import stored_key_id
from natsoc._format.tokens import Position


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
    filter: str
    drafts: list[Draft]
    is_append = True

    async def prepare(self) -> None:
        attempt = self.attempt
        attempt.session.stream.check_guard_filter(self.filter)
        if attempt.key and self.drafts:  # `find_duplicate` sends to this subject.
            attempt.session.stream.check_subject(self.drafts[-1].subject)
        step = attempt.steps.get(self.filter) or attempt.take(self.tips, self.id, self.filter)
        step = step or await attempt.load(self.tips, self.id, self.filter, self.expect)
        check_version(self.tips.codec.store, self.id, self.filter, self.expect, step.version)
        if self.drafts:
            attempt.add_events(step, self.drafts)

    def result(self, end: int) -> Appended:
        step = self.attempt.steps[self.filter]
        sequence = end or step.base_sequence
        position = self.attempt.session.position(sequence) if sequence else None
        return Appended(version=step.version, position=position, duplicate=False)

    async def find_duplicate(self) -> int:
        """Under the same version it is the next commit; else only the duplicate window knows."""
        session = self.attempt.session
        key = self.attempt.key
        deadline = self.attempt.deadline
        step = self.attempt.steps.get(self.filter)
        if key is None or step is None:
            return 0
        if first := self.attempt.first_write:  # It came just before, in the same chain.
            return first.end
        if isinstance(self.expect, int) and self.expect < step.version:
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
        first = await self.attempt.read_commit(end)
        position = self.attempt.session.position(end)
        return Appended(version=first.version, position=position, duplicate=True)
