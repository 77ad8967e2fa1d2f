"""Where histories end, for `append`, which needs no state."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from natsoc._domain.codec import Codec, Draft
from natsoc._domain.event import E
from natsoc._domain.history.events import AggregateHistory, open_history
from natsoc._domain.history.fold import Fold
from natsoc._domain.history.isolation import Isolated, Trusted
from natsoc._domain.history.key_index import KeyIndex
from natsoc._domain.history.snapshots import Rehydrated
from natsoc._domain.history.states import States
from natsoc._domain.history.tip import Tip
from natsoc._errors import HistoryLost
from natsoc._log.session import Session
from natsoc._time import Deadline

_REMEMBERED = 10_000


class Tips(States[None, E]):
    """It reads only the newest event. With a keyring it needs the generations too, and so reads
    the events that it has not seen, but decrypts none."""

    def __init__(self, codec: Codec[E]) -> None:
        super().__init__(codec, Fold(lambda: None, lambda *_: None))
        self._seen: OrderedDict[str, Tip] = OrderedDict()  # by id

    def empty(self, tip: Tip = Tip()) -> Rehydrated[None]:  # noqa: B008
        return Rehydrated(tip, Trusted(None), KeyIndex(keeps_older=False))

    async def at_head(
        self, session: Session, id: str, deadline: Deadline, known: object, floor: int
    ) -> tuple[Rehydrated[None], Deadline]:
        history = await open_history(session, self.codec.layout.filter(id), deadline, floor)
        tip = await (self._read_on(id, history) if self.codec.sealing else history.tip())
        self.remember(session, id, now := self.empty(tip))
        return now, history.deadline

    async def _read_on(self, id: str, history: AggregateHistory) -> Tip:
        tip = self._seen.get(id, Tip())
        try:
            while part := await history.next_part(tip):
                tip = self._tip_after(tip, part)
            if (new := await history.since(tip)) is None:
                tip, new = Tip(), await history.between(0)
        except HistoryLost:
            # What is left of a history with a gap can still be read, so it must be erasable.
            tip, new = Tip(), await history.what_is_left()
        return self._tip_after(tip, new)

    def remember(self, session: Session, id: str, now: Rehydrated[None]) -> None:
        if self.codec.sealing:
            self._seen[id] = now.tip
            self._seen.move_to_end(id)
            if len(self._seen) > _REMEMBERED:
                self._seen.popitem(last=False)

    def find(self, tip: Tip, at_hand: Iterable[Rehydrated[None] | None]) -> Rehydrated[None]:
        return self.empty(tip)

    def apply_others(self, start: Isolated[None], drafts: Sequence[Draft]) -> Isolated[None]:
        return start
