"""Waiting for a checkpoint to reach a position, in whichever process does the work.

A waiter is released by a write of the checkpoint in this process, or by a read that began after the
wait did. One task does the reading, at intervals and whenever the worker announces a move. Before a
wait succeeds, the stream has to confirm that the checkpoint is of its present history.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from natsoc._errors import NatsocError, Unavailable
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._projections import live
from natsoc._projections.confirming import Confirmer
from natsoc._projections.state import ProjectionState
from natsoc._projections.stores import check_handled
from natsoc._tasks import clean_up, run_with_timeout, wait_at_most, wake
from natsoc._time import Deadline

_POLL_SECONDS = 0.1


class Goal(NamedTuple):
    sequence: int
    is_fresh: bool = False
    """Whether any refresh of derived values has to be over too."""


class Waiters:
    """This process's waiters for one projection. They share one reader of the checkpoint."""

    def __init__(self, state: ProjectionState) -> None:
        self.read_error: Exception | None = None
        self._state = state
        self._confirmer = Confirmer(state)
        self._waiting: dict[asyncio.Future[bool], Goal] = {}
        self._looking_once: set[asyncio.Future[bool]] = set()
        self._poller: asyncio.Task[None] | None = None
        self._hint: asyncio.Future[None] | None = None
        self._listening = False
        self._writes = 0
        state.session.connection.on_close(self.finish_reading)

    def note_write(self, stored: StoredCheckpoint | None) -> None:
        """Take in what this process has just written. Unlike a read, it cannot be out of date."""
        self._writes += 1
        self._state.note_checkpoint(stored)
        self._release(self._waiting)

    async def read(self, seconds: float) -> StoredCheckpoint | None:
        """Read the checkpoint, and release the waiters that it satisfies.

        The answer may be from before a reset, so it counts only for those that were already
        waiting.
        """
        asking = list(self._waiting)
        writes = self._writes
        stored = await run_with_timeout(self._state.store.load(), seconds)
        if writes != self._writes:
            return self._state.checkpoint
        if self._state.store.durable:
            self._state.note_checkpoint(stored)
            self._release(asking)
        return stored

    async def wait(self, goal: Goal, timeout: float) -> bool | NatsocError:
        """Return whether the read model reaches `goal` in time.

        If the checkpoint is there but cannot be believed, return the error that says why.
        """
        session = self._state.session
        deadline = Deadline.after(timeout or session.connection.timeout)
        looks_once = not timeout
        while await self._reaches(goal, deadline, looks_once) or self._shows_here(goal):
            # Even a wait with no time left has to hear from the stream.
            seconds = deadline.remaining
            if looks_once:
                seconds = min(seconds, session.connection.max_silence)
            doubt = await self._find_doubt(goal, max(seconds, session.deadline().margin))
            if doubt is None and self._is_at(goal):
                return True
            if not looks_once:
                await asyncio.sleep(min(_POLL_SECONDS, deadline.remaining))  # It may get cured.
            if looks_once or deadline.passed:
                return doubt or False
        return False

    async def _find_doubt(self, goal: Goal, seconds: float) -> NatsocError | None:
        state = self._state
        deadline = Deadline.after(seconds)
        if not self._confirmer.is_confirmed():
            doubt = await self._confirmer.confirm(seconds)
            if doubt:
                return doubt
        try:
            if stored := state.checkpoint:
                await check_handled(
                    state.definition, state.session, stored, goal.sequence, deadline
                )
        except NatsocError as error:
            return error
        return None

    def _is_at(self, goal: Goal) -> bool:
        return goal.sequence <= self._state.shown and (not goal.is_fresh or self._state.is_fresh)

    def _shows_here(self, goal: Goal) -> bool:
        return self._state.health.is_working and self._is_at(goal)

    async def _reaches(self, goal: Goal, deadline: Deadline, looks_once: bool) -> bool:
        state = self._state
        loop = asyncio.get_running_loop()
        if not state.store.durable and (self._is_at(goal) or looks_once):
            return self._is_at(goal)
        waiter: asyncio.Future[bool] = loop.create_future()
        self._waiting[waiter] = goal
        timer = loop.call_later(deadline.remaining, _give_up, waiter)
        if looks_once:
            self._looking_once.add(waiter)
        if state.store.durable:  # What was seen before may have been reset since.
            wake(self._hint)
            if self._poller is None:
                self._poller = asyncio.create_task(self._poll(), name="natsoc watch")
        try:
            return await waiter
        finally:
            timer.cancel()
            self._looking_once.discard(waiter)
            del self._waiting[waiter]
            if not self._waiting:
                wake(self._hint)

    async def finish_reading(self) -> None:
        """Let a read end that no waiter needs, so that its SQL engine can be disposed of."""
        if self._poller and self._idle:
            await clean_up(asyncio.wait([self._poller]))

    @property
    def _idle(self) -> bool:
        return all(waiter.done() for waiter in self._waiting)

    def _release(self, waiters: Iterable["asyncio.Future[bool]"]) -> None:
        for waiter in waiters:
            if not waiter.done() and self._is_at(self._waiting[waiter]):
                waiter.set_result(True)

    async def _poll(self) -> None:
        try:
            while not self._idle:
                hint = asyncio.get_running_loop().create_future()
                self._hint = hint
                if not self._listening:
                    with suppress(Unavailable):  # Polling does without hints.
                        await live.listen(self._state, lambda: wake(self._hint))
                        self._listening = True
                looking_once = list(self._looking_once)
                try:
                    await self.read(self._state.session.connection.timeout)
                    self.read_error = None
                except Exception as error:
                    self.read_error = error
                for waiter in looking_once:
                    _give_up(waiter)
                if self.read_error and not self._idle:
                    await asyncio.sleep(_POLL_SECONDS)
                elif not self._idle:
                    await wait_at_most(hint, _POLL_SECONDS)
        finally:
            self._poller = None


def _give_up(waiter: "asyncio.Future[bool]") -> None:
    if not waiter.done():
        waiter.set_result(False)
