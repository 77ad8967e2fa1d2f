"""The one command loop. `append`, `execute` and `atomically` each subclass `Command`.

Each attempt loads and decides, in `prepare`. If that gives events, they are committed under the
guards of the loaded aggregates. If it gives a refusal or no events, a check makes sure that the
loaded states were current, since no guard shows it. When an aggregate has changed meanwhile,
`Retries` decides whether another attempt follows.

A call that ends with no write first looks for its key: if an earlier call stored it, this one is a
duplicate, whatever it decided.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from time import monotonic
from typing import ClassVar, Generic, TypeVar

from natsoc._domain import submit
from natsoc._domain.attempt import Attempt
from natsoc._domain.expect import Expect, wrong_version
from natsoc._domain.retry import Retries
from natsoc._domain.submit import Moved, Overtaken
from natsoc._errors import Conflict, InvalidInput, NatsocError, Taken
from natsoc._log.session import Step, too_late

R = TypeVar("R")


@dataclass(slots=True)
class Command(ABC, Generic[R]):
    """One call that writes, through all its attempts."""

    attempt: Attempt  # the present one
    scope: str
    """Where the key must be unique: in the aggregate, or for a unit in the whole stream."""
    max_attempts: int | None
    expect: int | Expect | None
    began: float = field(init=False)
    is_append: ClassVar[bool] = False

    async def run(self) -> R:
        """Load, decide, submit; and again, if an aggregate has changed meanwhile."""
        self.began = monotonic()
        session = self.attempt.session
        if not session.is_ready():
            await session.ready(self.attempt.deadline)
        if session.admission.must_wait:
            await session.admission.wait(self.attempt.deadline)
        retries = None
        try:
            while True:
                attempt = self.attempt
                refusal = None
                try:
                    await self.prepare()
                except Exception as error:
                    refusal = error

                is_check = (
                    refusal is not None or not attempt.has_events or bool(attempt.key_found_in)
                )
                try:
                    if not is_check:
                        try:
                            commit = await submit.commit(attempt, self.scope)
                        except InvalidInput as error:  # Too many events, say: also a refusal.
                            refusal = error
                            is_check = True
                        else:
                            if commit.is_duplicate:
                                return await self._end_as_repeat(commit.end)
                            return self.result(commit.end)
                    if attempt.key and not attempt.key_found_in and self.denies_key(refusal):
                        await self._prepare_refusal()
                    await self.check()
                except (Overtaken, Moved) as error:
                    failure = error.with_traceback(None)
                else:
                    return await self._end_without_write(refusal)

                if retries is None:
                    retries = Retries(self.max_attempts, isinstance(self.expect, int))
                if not retries.allow(attempt, failure, is_check):
                    self._leave()
                    refusal = await self._last_word(retries, failure, is_check, refusal)
                    return await self._end_without_write(refusal)
                self.attempt = await retries.next_attempt(attempt, failure)
        finally:
            if self.attempt.caller:
                self._leave()

    def _leave(self) -> None:
        """Give up the call's place in the queues of its aggregates."""
        if caller := self.attempt.caller:
            self.attempt.session.turns.leave(caller)

    async def _prepare_refusal(self) -> None:
        """Before refusing, make sure that no earlier write under the key is still on its way."""
        attempt = self.attempt
        assert attempt.key
        if await attempt.session.refusals.prepare(attempt.key, self.began, attempt.deadline):
            attempt.may_be_stale = True

    async def _last_word(
        self,
        retries: Retries,
        failure: Overtaken | Moved,
        was_check: bool,
        refusal: Exception | None,
    ) -> Exception | None:
        """The error of a command that may make no more attempts; `None` if its no-op stands."""
        lost = failure.steps[0]
        filter = lost.lane.filter
        if isinstance(failure, Overtaken):
            raise too_late(filter, self.attempt.deadline)
        if self.attempt.key and not was_check:
            await self._prepare_refusal()
        version = (await self.read_again(lost)).version  # Its new events may have the key.
        # A single aggregate's state was current when it was read, so the answer stands. A unit's
        # states may never have been current all at once.
        if was_check and not self.attempt.is_unit:
            return refusal
        if isinstance(self.expect, int) and self.expect != version:
            store = lost.view.owner.codec.store
            return wrong_version(store, lost.view.id, filter, self.expect, version)
        return retries.exhausted(lost, version, self.is_append)

    async def _end_without_write(self, error: Exception | None) -> R:
        """End as a duplicate if the key is stored, or else with `error`, or else as a no-op."""
        self._leave()
        if end := await self.find_duplicate():
            self.attempt.session.reader.note_write(end)
            return await self._end_as_repeat(end)
        if error is not None:
            raise error
        return self.result(0)

    async def _end_as_repeat(self, end: int) -> R:
        """The key's first commit ends at `end`. Even if it was purged, this call is a duplicate."""
        self._leave()
        attempt = self.attempt
        await attempt.session.repeats.check_fingerprint(attempt.key, end, attempt.deadline)
        return await self.duplicate(end)

    @abstractmethod
    async def prepare(self) -> None:
        """Load and decide, through `self.attempt`: add events to it, or raise a refusal."""

    @abstractmethod
    def result(self, end: int) -> R:
        """The call's result. `end` is its commit's last sequence, or 0 if it stored nothing."""

    @abstractmethod
    async def duplicate(self, end: int) -> R:
        """The result of a repeat, whose key's first commit ends at `end`."""

    def denies_key(self, error: Exception | None) -> bool:
        """Whether ending with `error` tells the caller that nothing is stored under its key.

        A refusal or a no-op does. A failure such as `Unavailable` does not.
        """
        is_refusal = isinstance(error, Conflict | InvalidInput | Taken)
        return is_refusal or not isinstance(error, NatsocError)

    async def find_duplicate(self) -> int:
        """Where an earlier commit under the key ends; 0 if there is none."""
        first = self.attempt.first_write
        return first.end if first else 0

    async def check(self) -> None:
        """Raise if an aggregate has changed since it was read. With no write, no guard shows it."""
        if self.attempt.may_be_stale and self.attempt.steps:
            await submit.check(self.attempt)

    async def read_again(self, old: Step) -> Step:
        """Replace the attempt by one that has only read this aggregate, as it is stored."""
        earlier = self.attempt
        self.attempt = earlier.next(frozenset())
        if earlier.first_write:
            self.attempt.key_found_in = earlier.key_found_in
            self.attempt.first_use = earlier.first_write
        return await self.attempt.load_stored(old)
