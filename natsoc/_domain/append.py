"""The commands that need no state: `append`, `remove`, and the append of an erasure."""

from dataclasses import dataclass, replace
from typing import Any

from natsoc._domain.attempt import Attempt
from natsoc._domain.codec import Draft
from natsoc._domain.command import Command
from natsoc._domain.context import event_headers
from natsoc._domain.expect import ANY, check_version
from natsoc._domain.history.events import open_history, read_whole_commit
from natsoc._domain.history.states import States
from natsoc._domain.personal.holder import ChooseEvent
from natsoc._domain.removal import removed
from natsoc._format.commits import read_stamp
from natsoc._format.keys import stored_key_id
from natsoc._format.record import Record
from natsoc._format.tokens import Position
from natsoc._log.session import Session


@dataclass(frozen=True, slots=True, kw_only=True)
class Appended:
    """The aggregate's `version`, and the `position`, after an `append` or a `remove`.

    For a `duplicate`, both describe the first write.
    """

    version: int
    position: Position | None
    duplicate: bool


@dataclass(slots=True)
class Append(Command[Appended]):
    """A command whose events are given."""

    tips: States[None, Any]
    id: str
    filter: str
    drafts: list[Draft]
    is_append = True

    async def prepare(self) -> None:
        attempt = self.attempt
        attempt.session.stream.check_guard_filter(self.filter)
        step = attempt.take(self.tips, self.id, self.filter)
        if step is None:
            step = await attempt.load(self.tips, self.id, self.filter, self.expect)
        if step.is_removed:
            raise removed(self.tips.codec.store, self.id)
        check_version(self.tips.codec.store, self.id, self.filter, self.expect, step.version)
        if self.drafts:
            attempt.add_events(step, self.drafts)

    def result(self, end: int) -> Appended:
        step = self.attempt.steps[self.filter]
        sequence = end or step.base_sequence
        position = self.attempt.session.position(sequence) if sequence else None
        return Appended(version=step.version, position=position, duplicate=False)

    async def check(self) -> None:
        """For a repeat, it is enough that the key's first commit is stored and whole.

        That does not hold where aggregates can be removed, since a removal ends their keys.
        """
        attempt = self.attempt
        first = attempt.first_write
        if first and attempt.key and not self.tips.codec.removed:
            last = await attempt.session.reader.record_at(first.end, attempt.deadline, 0)
            if last and stored_key_id(last, read_stamp(last)) == attempt.key.id:
                return
        await Command.check(self)
        if first:
            await read_whole_commit(attempt.session, self.filter, first, attempt.deadline)

    async def duplicate(self, end: int) -> Appended:
        if self.tips.codec.removed and not self.attempt.first_write:  # The server saw the key.
            step = await self.read_again(self.attempt.steps[self.filter])
            if step.is_removed:
                raise removed(self.tips.codec.store, self.id)
        first = self.attempt.first_write or await self.attempt.read_commit(end)
        position = self.attempt.session.position(end)
        return Appended(version=first.version, position=position, duplicate=True)


@dataclass(slots=True)
class Remove(Append):
    """Appends `Removed`, unless the aggregate is removed already."""

    headers: str

    async def prepare(self) -> None:
        attempt = self.attempt
        attempt.session.stream.check_guard_filter(self.filter)
        step = attempt.take(self.tips, self.id, self.filter)
        if step is None:
            step = await attempt.load(self.tips, self.id, self.filter)
        await attempt.remove(step, self.expect, self.headers)

    def result(self, end: int) -> Appended:
        return replace(Append.result(self, end), duplicate=not end)


@dataclass(slots=True)
class _AppendChosen(Append):
    """Appends the one event of natsoc's own that `choose` gives, if any, even after `Removed`."""

    choose: ChooseEvent

    async def prepare(self) -> None:
        attempt = self.attempt
        step = await attempt.load(self.tips, self.id, self.filter)
        event = await self.choose(step, self._read_history)
        self.drafts = []
        if event is not None:
            headers = event_headers(None)
            draft = await attempt.draft_own_event(step, event, headers, removes=step.is_removed)
            self.drafts = [draft]
            attempt.add_events(step, self.drafts)

    async def _read_history(self) -> list[Record]:
        attempt = self.attempt
        history = await open_history(attempt.session, self.filter, attempt.deadline)
        events = await history.what_is_left()
        attempt.deadline = max(attempt.deadline, history.deadline)
        attempt.may_be_stale = True
        return [record for _, record in events.records]


async def append_chosen(
    tips: States[None, Any], session: Session, id: str, choose: ChooseEvent
) -> Position | None:
    filter, scope = tips.codec.layout.filter_and_scope(id)
    attempt = Attempt(session, None, session.deadline())
    command = _AppendChosen(attempt, scope, None, ANY, tips, id, filter, [], choose)
    appended = await command.run()
    return appended.position
