"""One run's hold on the checkpoint: standing by, taking the lease, and handing it over."""

import asyncio
import math
import os
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from natsoc._errors import RELOCATE_OR_RESET, NatsocError
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._format.tokens import Position
from natsoc._leases.lease import Deposed, Lease, Silence
from natsoc._log.session import Replaced
from natsoc._projections import live
from natsoc._projections.state import ProjectionState
from natsoc._projections.stores import refusal, with_own_stores
from natsoc._projections.waiting import Waiters
from natsoc._tasks import wait_at_most, wake
from natsoc._telemetry import logger

_SPENT_LEASES = 60
"""A run that has given way does not offer to take over for this many leases. Two failing runs
would otherwise swap for ever."""
_HOLD_BACK_POLLS = 3
"""For this many polls, a run that has given way leaves a free lease to other standbys."""


class Tenure:
    """Takes the lease for each term of a run, and hands it over at the run's end."""

    def __init__(self, state: ProjectionState, waiters: Waiters) -> None:
        self.owner = os.urandom(8).hex()
        self._state = state
        self._store = state.store
        self._waiters = waiters
        self._hint: asyncio.Future[None] | None = None
        self._unsaved: tuple[int, dict[str, Any]] | None = None
        """The epoch of the last term, and its progress, which its last write may have missed."""
        self._taking: tuple[StoredCheckpoint | None, StoredCheckpoint] | None = None
        """The checkpoint before and after an unanswered write that takes the lease."""
        self._patience = 0.0
        """How long a silence of the next holder to bear, if that is longer than the lease."""
        self._gave_way = -math.inf
        self._has_just_given_way = False
        self._epoch = 0
        """The latest epoch that this run has held, or has stood by for."""
        self._head = 0
        """The stream's head when this run last took the lease."""

    @property
    def is_holder(self) -> bool:
        """Whether this run holds the lease, as far as this process knows."""
        return bool(self._state.checkpoint and self._state.checkpoint.owner == self.owner)

    @property
    def _is_spent(self) -> bool:
        """Whether this run has lately given way to a standby, because it was failing."""
        return monotonic() < self._gave_way + _SPENT_LEASES * self._store.lease

    def look_at_checkpoint(self) -> None:
        wake(self._hint)

    async def take(self, on_wait: Callable[[], None]) -> tuple[StoredCheckpoint, int]:
        """Stand by until the lease is free, and take it. Returns the checkpoint and the head."""
        state = self._state
        session = state.session
        old = await self._stand_by(on_wait)
        if old:
            new = self._take_over(old)
        else:
            self._unsaved = None  # A new checkpoint reuses the epochs.
            new = await self._first_checkpoint()
        # This also keeps a process that reaches its database, but not NATS, from holding the lease.
        stream = await session.look_again(session.deadline())
        new = await with_own_stores(state.definition, session, new)
        self._taking = old, new._replace(epoch=new.epoch + 1, owner=self.owner)
        new = await self._store.swap(*self._taking)
        self._taking = None
        self._unsaved = None
        self._epoch = new.epoch
        self._head = stream.last_sequence
        if old and old.owner not in ("", self.owner):
            logger.warning("projection %s takes over from silent worker %s", state.name, old.owner)
        elif self._store.durable:
            logger.info("projection %s is worked by %s", state.name, self.owner)
        return new, stream.last_sequence

    def note_write(self, stored: StoredCheckpoint) -> None:
        before = self._state.shown
        self._waiters.note_write(stored)
        if self._store.durable and self._state.shown != before:
            live.announce(self._state, "moved")

    def note_end(self, lease: Lease, unsaved: dict[str, Any]) -> None:
        """A term has ended. If the lease is still this run's, its next write stores `unsaved`."""
        self._unsaved = lease.stored.epoch, unsaved
        # If this handler blocked the event loop, the next worker's will too. Were that worker
        # deposed in turn, the two would take turns at one event for ever. So this run bears a
        # longer silence. The bound is for a process that was frozen.
        most = 8 * max(self._patience, self._store.lease)
        self._patience = min(2 * lease.blocked, most)

    async def give_way(self) -> None:
        self._gave_way = monotonic()
        self._has_just_given_way = True
        await self.hand_over()

    async def hand_over(self, *, has_crashed: bool = False, **changes: Any) -> None:
        """Free the lease, if it is this run's, and store `changes` with that.

        A cancelled write can land even after this has read the checkpoint. So it tries again after
        a conflict, and also overwrites a checkpoint that an unanswered write may be about to take.
        """
        while True:
            stored = await self._store.load()
            if stored and stored.owner == self.owner:
                new = self._with_unsaved(stored)
            elif self._taking and stored == self._taking[0]:
                new = self._taking[1]
            else:
                return
            if has_crashed and self._state.definition.park_after:
                new = new._replace(crashes=new.crashes + 1)
            else:
                new = new._replace(alone=())
            with suppress(Deposed):
                self.note_write(await self._store.swap(stored, new._replace(owner="", **changes)))
                if self._store.durable:
                    live.announce(self._state, "free")
                return

    async def wait_for_reset(self) -> None:
        """Wait until a run whose history is lost may try again.

        That is after a reset, after a repair, or once another worker has got past the loss.
        """
        state = self._state
        while True:
            state.check_connected()
            hint = self._new_hint()
            stored = await self._store.load()
            epoch = stored.epoch if stored else 0
            if epoch != self._epoch and not (stored and stored.is_lost):
                return
            if stored and stored.state == "lost" and await self._has_new_gaps():
                return
            await wait_at_most(hint, self._store.poll_seconds)

    def _new_hint(self) -> asyncio.Future[None]:
        """A future that `look_at_checkpoint` completes, to cut the next pause short."""
        self._hint = asyncio.get_running_loop().create_future()
        return self._hint

    async def _has_new_gaps(self) -> bool:
        session = self._state.session
        with suppress(NatsocError):
            newest, _ = await session.head(session.gaps_filter, session.deadline())
            return newest > self._head
        return False

    async def _stand_by(self, on_wait: Callable[[], None]) -> StoredCheckpoint | None:
        """Return the checkpoint once it is free to be taken, or `None` if there is none."""
        state = self._state
        silence = Silence(self._store.lease, monotonic(), self._patience)
        first_seen = None
        has_just_given_way = self._has_just_given_way
        self._has_just_given_way = False
        held_back = 0
        while True:
            hint = self._new_hint()
            stored = await self._store.load()
            state.check_connected()
            state.note_checkpoint(stored)
            self._epoch = stored.epoch if stored else 0
            if stored is None:
                return None
            self._check_is_own(stored)
            if stored.owner == self.owner:
                return stored
            if stored.owner:
                held_back = 0
                has_just_given_way = False
                if silence.has_lasted(stored, monotonic()):
                    return stored
            else:
                lets_others_try = has_just_given_way or (stored.state and self._is_spent)
                if not lets_others_try or held_back >= _HOLD_BACK_POLLS:
                    return stored
                held_back += 1  # A standby that has yet to try gets there first.
            if first_seen is None:  # What would be refused at a takeover is refused now.
                first_seen = stored
                await with_own_stores(state.definition, state.session, stored, warns=False)
            elif stored != first_seen:
                state.coming_digest = ""  # Another worker is alive, and its code counts.
            on_wait()
            if self._store.durable and not self._is_spent:
                live.announce(state, "standby")
            await wait_at_most(hint, self._store.poll_seconds)

    def _check_is_own(self, stored: StoredCheckpoint) -> None:
        """Raise if the checkpoint is another projection's, which must be left as it is."""
        stream = self._state.session.stream
        if not stream.origin.same_name(Position.parse(stored.position)):
            raise Replaced(
                f"the checkpoint of projection {self._state.name} is from another stream than "
                f"{stream.name}; {RELOCATE_OR_RESET}"
            )
        if refused := refusal(self._state.definition, stored):
            raise refused

    async def _first_checkpoint(self) -> StoredCheckpoint:
        definition = self._state.definition
        if definition.could_repeat:
            await self._store.check_never_ran()
        first = await definition.first_checkpoint(self._state.session)
        must_clear = definition.clears_first or not self._store.durable
        return first._replace(state="clearing") if must_clear else first

    def _take_over(self, old: StoredCheckpoint) -> StoredCheckpoint:
        definition = self._state.definition
        new = self._with_unsaved(old)
        if not definition.park_after:
            new = new._replace(crashes=0, alone=())
        elif old.owner == self.owner:
            new = new._replace(alone=())
        elif old.owner:
            new = new._replace(crashes=new.crashes + 1)
        digest = definition.digest()
        if digest != new.digest:
            # This is stored before any value of the new code is. So however two versions take
            # turns, the checkpoint never claims that values are of one code while they are mixed.
            is_stale = digest and new.sequence
            new = new._replace(digest=digest, stale_from="" if is_stale else None)
        return new

    def _with_unsaved(self, stored: StoredCheckpoint) -> StoredCheckpoint:
        if self._unsaved and (stored.owner, stored.epoch) == (self.owner, self._unsaved[0]):
            return stored._replace(**self._unsaved[1])
        return stored
