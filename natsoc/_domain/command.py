"""The one command loop. `append`, `execute` and `atomically` each supply its steps."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from natsoc._domain import submit
from natsoc._domain.aggregate import Aggregate
from natsoc._domain.attempt import Attempt
from natsoc._domain.expect import Expect, wrong_version
from natsoc._domain.retry import Retries
from natsoc._domain.submit import Moved, Overtaken
from natsoc._domain.turns import too_late
from natsoc._errors import InvalidInput, KeyReused
from natsoc._format.keys import stored_digest
from natsoc._time import AFTER_CONFLICT, Backoff

R = TypeVar("R")


@dataclass(slots=True)
class Command(ABC, Generic[R]):
    attempt: Attempt  # the present one
    scope: str
    """Of the key: the aggregate, or for a unit the whole stream."""
    max_attempts: float
    expect: int | Expect | None
    filter: str
    """Of its aggregate. Empty for a unit, which may load any."""
    last_answer_stands: ClassVar[bool] = True
    """Whether the last attempt's refusal or no-op is reported although an aggregate has moved."""
    backoff: ClassVar[Backoff] = AFTER_CONFLICT

    async def run(self) -> R:
        attempt, caller = self.attempt, self.attempt.caller
        if not attempt.session.is_ready():
            await attempt.session.ready(attempt.deadline)
        attempt.era = attempt.session.era
        try:
            if attempt.session.admission.must_wait:
                await attempt.session.admission.wait(attempt.deadline)
            if self.filter and not (turn := attempt.chain(self.filter).turn).try_take(caller):
                await turn.take(caller, self.filter, attempt.deadline)
            return await self._loop()
        finally:
            caller.leave_all()
            for chain in attempt.chains.values():
                chain.release()

    async def _loop(self) -> R:
        """Load, decide, commit; and again, if an aggregate has changed meanwhile."""
        retries = None
        while True:
            attempt, refusal = self.attempt, None
            try:
                await self.prepare()
            except Exception as error:
                refusal = error
            try:
                if attempt.event_count and refusal is None and not attempt.key_found_in:
                    try:
                        end, duplicate = await submit.commit(attempt, self.scope)
                    except InvalidInput as error:  # Too many events, say: a refusal like any other.
                        refusal = error
                    else:
                        return await self._end_as_repeat(end) if duplicate else self.result(end)
                await self.check()
            except (Overtaken, Moved) as error:
                failure = error.with_traceback(None)
            else:
                return await self._end_without_write(refusal)

            attempt.caller.leave_all()
            backoff = None if isinstance(self.expect, int) else self.backoff
            retries = retries or Retries(self.max_attempts, backoff, is_unit=not self.filter)
            if not retries.allow(attempt, failure):
                return await self._end_without_write(
                    await self._last_word(refusal, failure, retries)
                )
            if isinstance(failure, Overtaken):
                self.attempt = await retries.after_overtaking(attempt, failure)
            else:
                self.attempt = await retries.after_move(attempt, failure)

    async def _last_word(
        self, refusal: Exception | None, failure: Overtaken | Moved, retries: Retries
    ) -> Exception | None:
        """The error of a command that may make no more attempts; `None` if its no-op stands."""
        moved = failure.aggregates[0]
        if isinstance(failure, Overtaken) and retries.counted < retries.most:
            raise too_late(moved.filter, self.attempt.deadline)
        version = (await self.restart_with(moved)).version  # Its new events may have the key.
        if isinstance(failure, Moved) and not failure.by_conflict and self.last_answer_stands:
            return refusal
        if isinstance(self.expect, int) and self.expect != version:
            return wrong_version(
                moved.states.codec.store, moved.id, moved.filter, self.expect, version
            )
        return retries.exhausted(moved, version)

    async def _end_without_write(self, error: Exception | None) -> R:
        """As a duplicate, with the error, or with nothing to store: in that order."""
        self.attempt.caller.leave_all()
        if end := await self.find_duplicate():
            self.attempt.session.note_write(end)
            return await self._end_as_repeat(end)
        if error is not None:
            raise error
        return self.result(0)

    async def _end_as_repeat(self, end: int) -> R:
        """The key's first commit ends at `end`. If nothing is left of that, it still wins."""
        session, key, deadline = self.attempt.session, self.attempt.key, self.attempt.deadline
        if key and key.digest:
            first = await session.record_at(end, deadline, end)
            if first is None and key.permanent:
                _, first = await session.head(session.stream.marker(f"key.{key.id}"), deadline)
            if first and stored_digest(first) not in (key.digest, None):
                raise KeyReused(
                    f"key {key.text!r:.80} was first used with another fingerprint, so nothing was "
                    "stored; give a new request a new key"
                )
        return await self.duplicate(end)

    @abstractmethod
    async def prepare(self) -> None:
        """Load and decide, through `self.attempt`: add events to it, or raise a refusal."""

    @abstractmethod
    def result(self, end: int) -> R:
        """`end` is the last sequence of the commit, or 0 if there was nothing to store."""

    @abstractmethod
    async def duplicate(self, end: int) -> R:
        """The result of a repeat, whose key's first commit ends at `end`."""

    async def find_duplicate(self) -> int:
        """Where an earlier commit under the key ends; 0 if there is none."""
        aggregate = self.attempt.key_found_in
        return aggregate.first_write.end if aggregate and aggregate.first_write else 0

    async def check(self) -> None:
        """Raise if an aggregate has changed since it was read. With no write, no guard shows it."""
        if self.attempt.may_be_stale and self.attempt.aggregates:
            await submit.check(self.attempt)

    async def restart_with(self, old: Aggregate) -> Aggregate:
        """Replace the attempt by one that has only read this aggregate again, as it is stored."""
        found_in, self.attempt = self.attempt.key_found_in, self.attempt.next()
        self.attempt.key_found_in = found_in
        return await self.attempt.load_stored(old)
