"""Following a store's events."""

from typing import Generic, Self

from natsoc._domain.codec import Codec
from natsoc._domain.event import E, Recorded
from natsoc._format.events import stored_version
from natsoc._log.session import Feed


class EventFeed(Generic[E]):
    """From `EventStore.follow`: like a `Feed`, but of events."""

    def __init__(self, _feed: Feed, _codec: Codec[E], /) -> None:
        self._feed = _feed
        self._codec = _codec

    async def __aenter__(self) -> Self:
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
            if (event := codec.decode(record)) is not None:
                id = codec.layout.id_in(record.subject)
                return Recorded(record, event, codec.store, id, stored_version(record))

    async def caught_up(self) -> None:
        """Wait until the loop over this feed has finished with all that the log holds now."""
        await self._feed.caught_up()
