"""Reading commits from the source into the schedule, as far ahead as there is room."""

import asyncio

from natsoc._domain.personal.sealing import NO_SECRETS
from natsoc._errors import HistoryLost, Unavailable
from natsoc._format.commits import is_marker
from natsoc._format.record import Record
from natsoc._format.subjects import MARKERS
from natsoc._log.session import Replaced
from natsoc._projections.health import Outage
from natsoc._projections.parking import AggregateKey
from natsoc._projections.source import CommitSource, WholeCommit
from natsoc._projections.term import Term
from natsoc._telemetry import logger
from natsoc._time import AFTER_OUTAGE


class Intake:
    def __init__(self, term: Term) -> None:
        self.source = CommitSource(term.state, term.leg.start)
        self.has_read = False
        """Only a read shows that the checkpoint is of this history."""
        self.gap: HistoryLost | None = None
        """It ends the term once all that came before it is finished."""
        self._term = term
        self._layouts = [(store, codec.layout) for store, codec in term.leg.codecs.items()]
        self._room = asyncio.Event()
        self._page: list[WholeCommit] = []
        """It is kept if its keys cannot be fetched, since the source has moved on."""

    def note_room(self) -> None:
        if self._term.strategy.has_room:
            self._room.set()

    async def run(self) -> None:
        failures = 0
        while not self._is_at_end:
            try:
                has_news = await self._read_page()
            except Replaced:
                raise
            except HistoryLost as gap:
                self.gap = None if self._is_at_end else gap
                has_news = True
            except Unavailable as error:
                await self._ride_out(error, failures := failures + 1)
                continue
            if has_news or failures or not self.has_read:
                failures = 0
                self._note_read()
                await asyncio.sleep(0)  # The handler starts, and the next page is read as it waits.
        self._note_read()

    @property
    def _is_at_end(self) -> bool:
        until = self._term.leg.until
        return self.gap is not None or (until is not None and self._term.schedule.read >= until)

    def _note_read(self) -> None:
        self.has_read = True
        self._term.health.clear(Outage.TERM)
        self._term.health.clear(Outage.STREAM)
        self._term.changed.set()

    async def _ride_out(self, error: Unavailable, failures: int) -> None:
        term = self._term
        if term.session.closed:
            raise error
        if term.state.store.transactional:
            # The lease is not in NATS, and would keep out a standby that can still read.
            await self._wait_for_room()
            raise error
        logger.warning("projection %s will try again: %r", term.state.name, error)
        term.health.note(Outage.STREAM, error)
        await AFTER_OUTAGE.pause(failures)

    async def _read_page(self) -> bool:
        """Whether there was anything new."""
        commits = self._page = self._page or await self.source.next()
        if commits:
            await self._add(commits)
        await self.source.check()
        return bool(commits)

    async def _add(self, commits: list[WholeCommit]) -> None:
        term = self._term
        schedule = term.schedule
        events_of = [self._events_in(records) for records, _ in commits]
        if (until := term.leg.until) is not None:
            events_of = [[e for e in events if e[0].sequence <= until] for events in events_of]
        secrets = NO_SECRETS
        if term.definition.is_personal:
            every = [event for events in events_of for event in events]
            secrets = await term.definition.unseal(term.session, every)
        self._page = []
        await self._wait_for_room()
        for (records, end), events in zip(commits, events_of, strict=True):
            if schedule.is_full:
                await self._wait_for_room()
            schedule.add(events, end, secrets)
            if not events and schedule.is_idle and records and not is_marker(records[-1]):
                term.recorder.last_passed = records[-1]

    def _events_in(self, records: list[Record]) -> list[tuple[Record, AggregateKey]]:
        events = []
        for record in records:
            subject = record.subject
            for store, layout in self._layouts:
                if layout.matches(subject) and not subject.startswith(MARKERS):
                    events.append((record, (store, layout.id_in(subject))))
                    break
        return events

    async def _wait_for_room(self) -> None:
        if not self._term.strategy.has_room:
            self._note_read()
            self._room.clear()
            await self._room.wait()
