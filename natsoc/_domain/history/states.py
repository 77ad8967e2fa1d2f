"""The state at the head, with the cache and the snapshots that spare most of the work for it."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic

from natsoc._domain.codec import Codec, Draft
from natsoc._domain.event import E
from natsoc._domain.history.events import AggregateHistory, Events, open_history
from natsoc._domain.history.fold import Fold
from natsoc._domain.history.isolation import Isolated, S
from natsoc._domain.history.key_index import KeyIndex, collect_keys
from natsoc._domain.history.snapshots import Rehydrated, SnapshotStore
from natsoc._domain.history.tip import Numbered, Tip
from natsoc._domain.personal.marks import Erased
from natsoc._domain.personal.sealing import Secrets
from natsoc._errors import InvalidInput, Unavailable
from natsoc._exposure import note_exposure
from natsoc._log.session import Era, Session
from natsoc._time import Deadline

_SLICE = 500
"""So many events are folded before other tasks may run."""
_LONG_FOLD = 1000
"""Folding more events than this is progress, and leaves a command its whole time for the write."""


@dataclass(slots=True)
class _Read(Generic[S]):
    """One that is under way. Other loads of that aggregate go on from its result."""

    history: AggregateHistory
    result: "asyncio.Future[Rehydrated[S] | None]"
    is_folding: bool = False
    """Whether all its events are at hand. It then ends in its own time, and is worth the wait."""

    async def wait(self, own: AggregateHistory) -> Rehydrated[S] | None:
        """A waiter gets more time only if the read earns it, and then the same deadline."""
        while not self.result.done():
            before, seconds = self.history.deadline, own.deadline.remaining
            await asyncio.wait([self.result], timeout=None if self.is_folding else seconds)
            if self.history.deadline is not before:
                own.deadline = max(own.deadline, self.history.deadline)
            elif own.deadline.passed and not self.is_folding:
                raise Unavailable(f"{own.filter} was not read in time; try later")
        return self.result.result()


@dataclass(slots=True, eq=False)
class States(Generic[S, E]):
    """One repository's aggregates."""

    codec: Codec[E]
    fold: Fold[S, E]
    cache_size: int = 0
    snapshots: SnapshotStore[S] | None = None
    isolate: type[Isolated[S]] = Isolated
    new_in_a_row: int = 0
    """How many of the latest aggregates that commands had to read were new."""
    _cache: OrderedDict[str, Rehydrated[S]] = field(default_factory=OrderedDict)
    _era: Era | None = None
    _reads: dict[str, _Read[S]] = field(default_factory=dict)  # by id

    @property
    def are_mostly_new(self) -> bool:
        return self.new_in_a_row >= 8

    def empty(self) -> Rehydrated[S]:
        return Rehydrated(Tip(), self.isolate(self.fold.initial()), KeyIndex(not self.snapshots))

    def cached(self, session: Session, id: str) -> Rehydrated[S] | None:
        """Possibly stale: only a guarded write or a look at the head can prove it current."""
        if session.era is not self._era:
            self._era, self._cache, self._reads = session.era, OrderedDict(), {}
        if self.codec.sealing:
            note_exposure()
        return self._cache.get(id)

    async def at_head(
        self, session: Session, id: str, deadline: Deadline, known: Rehydrated[S] | None, floor: int
    ) -> tuple[Rehydrated[S], Deadline]:
        """The present state, folded on from the cache, from `known` or from a snapshot.

        It includes all up to the sequence `floor`. After a long history the deadline is a new one.
        """
        with session.telemetry.span("load", self.codec.store, id):
            now = self.cached(session, id) or known
            if not now and self.snapshots:
                now = await self.snapshots.load(session, id, deadline)
            history = await open_history(session, self.codec.layout.filter(id), deadline, floor)
            if history.era is not self._era:  # The cache was found out of date in that round trip.
                now = self.cached(session, id)
            while reading := self._reads.get(id):
                if now and now.tip.is_at(history.head):
                    break
                if read := await reading.wait(history):
                    if history.head and read.tip.sequence >= history.head.sequence:
                        return read, history.deadline
                    now = read
            if now is None or not now.tip.is_at(history.head):
                now = await self._catch_up(session, id, now, history)
            else:
                session.telemetry.received(())
            if history.era is session.era:
                history.era.note_newest(history.filter, now.tip.sequence)
                self.remember(session, id, now)
                if self.snapshots:
                    await self.save_if_due(session, id, now, history.deadline)
            return now, history.deadline

    async def _catch_up(
        self, session: Session, id: str, now: Rehydrated[S] | None, history: AggregateHistory
    ) -> Rehydrated[S]:
        reads, result = self._reads, None
        reads[id] = reading = _Read(history, asyncio.get_running_loop().create_future())
        try:
            while part := await history.next_part(now.tip if now else Tip()):
                if self._has_erasure(part):
                    break
                secrets = await self._unseal(part, history)
                now = await self._fold_on(now or self.empty(), part, secrets)
            new = await history.since(now.tip) if now else None
            if now is None or new is None or self._has_erasure(new):
                self._cache.pop(id, None)
                now, new = self.empty(), await history.between(0)
            is_long = len(new.records) > _LONG_FOLD
            reading.is_folding = is_long  # Waiting for the keys of a few events is no progress.
            secrets = await self._unseal(new, history)
            reading.is_folding = True
            now = await self._fold_on(now, new, secrets)
            if is_long:
                history.deadline = session.deadline()
            result = now
            return now
        finally:
            del reads[id]
            reading.result.set_result(result)

    def _has_erasure(self, new: Events) -> bool:
        """If so, no state from before them may be folded on: it can hold what was erased."""
        codec = self.codec
        return bool(codec.sealing) and any(codec.erasure_in(record) for _, record in new.records)

    async def _unseal(self, new: Events, history: AggregateHistory) -> Mapping[int, Secrets]:
        session, records = history.session, [record for _, record in new.records]
        session.telemetry.received(records)
        return await self.codec.unseal(session, records, history.deadline, to_head=True)

    async def _fold_on(
        self, now: Rehydrated[S], new: Events, secrets: Mapping[int, Secrets]
    ) -> Rehydrated[S]:
        if not new.records:
            return now
        keys = now.to_write_on().keys
        state = self.isolate(await self._evolve(now.state, new.records, secrets, keys))
        return Rehydrated(self._tip_after(now.tip, new), state, keys, now.saved)

    def _tip_after(self, before: Tip, new: Events) -> Tip:
        if not (sealing := self.codec.sealing):
            return new.tip
        records = (record for _, record in new.records)
        return new.tip._replace(generations=sealing.generations_after(before.generations, records))

    async def replay(
        self,
        session: Session,
        start: Isolated[S],
        records: Sequence[Numbered],
        deadline: Deadline,
        before: float = math.inf,
    ) -> S:
        """For a part of a history that may stop short of its head.

        Records from the sequence `before` on are not folded, but an `Erased` among them counts.
        """
        secrets = await self.codec.unseal(session, [record for _, record in records], deadline)
        earlier = [numbered for numbered in records if numbered[1].sequence < before]
        return await self._evolve(start, earlier, secrets, None)

    async def _evolve(
        self,
        start: Isolated[S],
        records: Sequence[Numbered],
        secrets: Mapping[int, Secrets],
        keys: KeyIndex | None,
    ) -> S:
        state = start.lend()
        decode, evolve = self.codec.decode, self.fold.evolve
        for first in range(0, len(records), _SLICE):
            if first:
                await asyncio.sleep(0)
            for _, record in (some := records[first : first + _SLICE]):
                if (event := decode(record, secrets.get(record.sequence))) is not None:
                    try:
                        if (state := evolve(state, event)) is None:
                            self.fold.check_none(event)
                    except Exception as error:
                        where = f"at sequence {record.sequence} on {record.subject}"
                        error.add_note(f"in evolve, {where}")
                        raise
            if keys:
                collect_keys(keys.latest, some)
                keys.trim()
        return state

    def find(self, tip: Tip, at_hand: Iterable[Rehydrated[S] | None]) -> Rehydrated[S] | None:
        """The state at `tip`, if it is one of these."""
        return next((each for each in at_hand if each and each.tip[:3] == tip[:3]), None)

    def apply_others(self, start: Isolated[S], drafts: Sequence[Draft]) -> Isolated[S] | None:
        """The state after another repository's new events, or `None` if they cannot be folded."""
        try:
            return self.apply(start, [self.codec.read_again(draft) for draft in drafts])
        except InvalidInput:
            return None  # A load will say why, if they are stored.

    def apply(self, start: Isolated[S], drafts: Sequence[Draft]) -> Isolated[S]:
        """The state after new events. One that `evolve` raises on would break every later load."""
        state, sealing = start.lend(), self.codec.sealing
        for draft in drafts:
            if sealing and type(draft.event) is Erased:  # Only a new fold gives the state after it.
                raise InvalidInput("a command cannot decide on Erased; call keyring.erase(owner)")
            try:
                state = self.fold.evolve(state, draft.event)
            except Exception as error:
                what, cause = (type(error).__name__, None) if sealing else (repr(error), error)
                name = type(draft.event).__name__
                raise InvalidInput(f"{name} was not stored, as evolve raises {what}") from cause
            if state is None:
                self.fold.check_none(draft.event)
        return self.isolate(state)

    def remember(self, session: Session, id: str, now: Rehydrated[S]) -> None:
        """Cache a state that is known to be stored."""
        if session.closed or not self.cache_size:
            return
        if (present := self.cached(session, id)) and present.tip.sequence > now.tip.sequence:
            return
        self._cache[id] = now
        self._cache.move_to_end(id)
        if len(self._cache) > self.cache_size:
            self._cache.popitem(last=False)

    async def save_if_due(
        self, session: Session, id: str, now: Rehydrated[S], deadline: Deadline
    ) -> None:
        snapshots = None if session.stream.read_only else self.snapshots
        if snapshots and now.tip.version - now.saved >= snapshots.every:
            if (present := self.cached(session, id)) and present.tip.sequence > now.tip.sequence:
                return
            await snapshots.save(session, id, now, deadline)
