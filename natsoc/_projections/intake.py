"""Reading commits from the source into the schedule, as far ahead as there is room."""

import asyncio

from natsoc._errors import HistoryLost, Unavailable
from natsoc._format.commits import is_marker
from natsoc._log.session import Replaced
from natsoc._projections.health import Outage
from natsoc._projections.jobs import Item
from natsoc._projections.source import CommitPage, CommitSource
from natsoc._projections.term import Term
from natsoc._telemetry import logger
from natsoc._time import AFTER_OUTAGE, RetryLoop


class Intake:
    def __init__(self, term: Term) -> None:
        self.source = CommitSource(term.state, term.leg)
        self.has_read = False
        """No job starts before a read, which shows that the checkpoint fits the stream."""
        self.gap: HistoryLost | None = None
        """A loss in the stream. It ends the term once every event before it is finished."""
        self._term = term
        self._stores = [
            (store, codec.layout.find_id, codec.layout.id_of)
            for store, codec in term.leg.codecs.items()
        ]
        self._room = asyncio.Event()
        self._page: CommitPage | None = None
        """The page in hand, kept if its keys cannot be fetched, as the source has moved on."""

    def note_room(self) -> None:
        if self._term.strategy.has_room:
            self._room.set()

    async def run(self) -> None:
        retries = RetryLoop(AFTER_OUTAGE)
        async for failures in retries:
            if self._is_at_end:
                break
            try:
                has_news = await self._read_page()
            except Replaced:
                raise
            except HistoryLost as gap:
                self.gap = None if self._is_at_end else gap
                has_news = True
            except Unavailable as error:
                await self._note_outage(error)
                continue
            retries.reset()
            if has_news or failures or not self.has_read:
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

    async def _note_outage(self, error: Unavailable) -> None:
        """Raises unless this worker should wait for the outage to end."""
        term = self._term
        if term.session.connection.closed:
            raise error
        if term.state.store.transactional:
            # The lease is not in NATS, and would keep out a standby that can still read.
            await self._wait_for_room()
            raise error
        logger.warning("projection %s will try again: %r", term.state.name, error)
        term.health.note(Outage.STREAM, error)

    async def _read_page(self) -> bool:
        """Add the next page to the schedule. Returns whether there was one."""
        if self._page is None:
            self._page = await self.source.next()
        page = self._page
        if page:
            items = self._items_in(page)
            await self._term.definition.unseal(self._term.session, items)
            self._page = None
            await self._add(items, page)
        await self.source.check()
        return page is not None

    def _items_in(self, page: CommitPage) -> list[Item]:
        items = []
        for record, before in zip(page.records, page.befores, strict=True):
            for store, find_id, id_of in self._stores:
                if match := find_id(record.subject):
                    items.append(Item(record, (store, id_of(match)), before))
                    break
        until = self._term.leg.until
        if until is None:
            return items
        return [item for item in items if item.record.sequence <= until]

    async def _add(self, items: list[Item], page: CommitPage) -> None:
        """Add the items to the schedule: in several parts of whole commits, if room is short."""
        schedule = self._term.schedule
        await self._wait_for_room()
        while len(items) > schedule.room:
            cut = schedule.room
            while cut < len(items) and items[cut].before is items[cut - 1].before:
                cut += 1
            if cut == len(items):
                break
            schedule.add(items[:cut], items[cut].before)
            items = items[cut:]
            await self._wait_for_room()
        schedule.add(items, page.end)
        last = next((record for record in reversed(page.records) if not is_marker(record)), None)
        if last and schedule.is_idle:
            self._term.recorder.last_passed = last

    async def _wait_for_room(self) -> None:
        while not self._term.strategy.has_room:
            self._note_read()
            self._room.clear()
            await self._room.wait()
