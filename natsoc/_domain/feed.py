"""Following a store's events."""

from typing import Generic, Self

from natsoc._domain.codec import Codec
from natsoc._domain.event import E, Recorded
from natsoc._domain.personal.sealing import NO_SECRETS
from natsoc._format.events import stored_version
from natsoc._format.record import Record
from natsoc._log.session import Feed, Session


class EventFeed(Generic[E]):
    """From `EventStore.follow`: like a `Feed`, but of events."""

    def __init__(self, _feed: Feed, _filter: str, _codec: Codec[E], _session: Session, /) -> None:
        self._feed = _feed
        self._filter = _filter
        self._codec = _codec
        self._session = _session
        self._secrets = NO_SECRETS
        if _codec.sealing:
            _feed._on_page = self._unseal

    async def __aenter__(self) -> Self:
        await self._session.check_filter(self._filter, self._session.deadline())
        await self._feed.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._feed.__aexit__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Recorded[E]:
        codec = self._codec
        while True:
            record = await anext(self._feed)
            if (event := codec.decode(record, self._secrets.get(record.sequence))) is not None:
                id = codec.layout.id_in(record.subject)
                return Recorded(record, event, codec.store, id, stored_version(record))

    async def caught_up(self) -> None:
        """Wait until the loop over this feed has finished with all that the log holds now."""
        await self._feed.caught_up()

    async def _unseal(self, page: list[Record]) -> None:
        self._secrets = await self._codec.unseal(self._session, page, self._session.deadline())
