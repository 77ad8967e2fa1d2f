"""Following a store's events."""

import asyncio
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, Generic, Self

from natsoc._domain.codec import Codec
from natsoc._domain.event import E, Recorded
from natsoc._domain.history.events import AggregateHistory, open_history
from natsoc._domain.personal.sealing import NO_SECRETS, Secrets
from natsoc._errors import Unavailable
from natsoc._exposure import note_exposure
from natsoc._format.events import stored_version
from natsoc._format.record import Record
from natsoc._format.tokens import Position
from natsoc._log.session import Feed, Session


class Unsealer:
    """Decrypts the pages of all a store's feeds together, so that their keys are read in bulk.

    One group of pages is decrypted at a time. The pages that arrive meanwhile form the next group.
    """

    def __init__(self, codec: Codec[Any], session: Session) -> None:
        self.session = session
        self._codec = codec
        self._gathered: dict[int, Record] = {}
        self._group: asyncio.Task[Mapping[int, Secrets]] | None = None
        self._reading = asyncio.Lock()

    async def unseal(self, page: list[Record]) -> Mapping[int, Secrets]:
        note_exposure()
        if self._group is None:
            self._group = self.session.connection.start_task(self._read(), "natsoc keys")
        group = self._group
        self._gathered.update((record.sequence, record) for record in page)
        await asyncio.wait([group])
        if group.cancelled():
            raise Unavailable("the keys of a feed were not read, as the connection is closed")
        if error := group.exception():
            raise copy(error)
        found = group.result()
        return {each.sequence: found[each.sequence] for each in page if each.sequence in found}

    async def _read(self) -> Mapping[int, Secrets]:
        # An eager task factory starts this task before even the first page has been gathered.
        await asyncio.sleep(0)
        async with self._reading:
            records = [record for _, record in sorted(self._gathered.items())]
            self._gathered = {}
            self._group = None
            return await self._codec.unseal(self.session, records, self.session.deadline())


class EventFeed(Generic[E]):
    """The events of `EventStore.follow`. Enter it with `async with`, then use `async for`.

    It is like a `Feed`, but gives each event as a `Recorded`.
    """

    def __init__(
        self,
        _start: Callable[[Position | int | None], Feed],
        _filter: str,
        _id: str | None,
        _after: Position | int | None,
        _after_version: int,
        _codec: Codec[E],
        _unsealer: Unsealer,
        /,
    ) -> None:
        self._start = _start
        self._feed = _start(_after)
        self._filter = _filter
        self._id = _id
        self._to_skip = _after_version
        """How many records the feed must still skip to get past `after_version`."""
        self._codec = _codec
        self._unsealer = _unsealer
        self._session = _unsealer.session
        self._secrets = NO_SECRETS

    async def __aenter__(self) -> Self:
        session = self._session
        layout = self._codec.layout
        deadline = session.deadline()
        await session.check_filter(self._filter, deadline)
        await self._codec.tenancy.check(session, deadline)
        await self._feed.__aenter__()
        if self._id is not None and (self._to_skip or layout.raw_filter(self._id)):
            history = await open_history(session, self._filter, deadline)
            if history.head is None:
                await self._codec.check_new(session, self._id, deadline)
            elif self._to_skip:
                await self._start_after_version(history)
        if self._codec.sealing:
            self._feed._on_page = self._unseal
        return self

    async def _start_after_version(self, history: AggregateHistory) -> None:
        version, records = await history.select(0, self._to_skip, last=1)
        if history.is_purged:
            _, left = await history.between(0, self._to_skip)
            self._to_skip = len(left)
        elif records:
            self._to_skip -= version
            self._feed = await self._start(records[-1][1].position).__aenter__()

    async def __aexit__(self, *_: object) -> None:
        await self._feed.__aexit__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Recorded[E]:
        codec = self._codec
        while True:
            record = await anext(self._feed)
            if self._to_skip:
                self._to_skip -= 1
                continue
            event = codec.decode(record, self._secrets.get(record.sequence))
            if event is not None:
                id = codec.layout.id_in(record.subject)
                return Recorded(record, event, codec.store, id, stored_version(record))

    async def caught_up(self) -> None:
        """Wait until the loop over this feed has finished with all that the log holds now."""
        await self._feed.caught_up()

    async def _unseal(self, page: list[Record]) -> None:
        self._secrets = await self._unsealer.unseal(page)
