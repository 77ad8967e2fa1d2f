"""One aggregate's history for a feed: by its links, which cost the server far less than a scan."""

from natsoc._domain.history.events import AggregateHistory
from natsoc._errors import DecodeError
from natsoc._format.record import Record
from natsoc._log.session import Scan, Session
from natsoc._time import Deadline


class LinkedPages:
    """Gives the history after a sequence, page by page. If the links fail, it scans the rest."""

    def __init__(self, session: Session, filter: str, after: int, newest: Record) -> None:
        self.last = newest.sequence
        self._history = AggregateHistory(session, filter, newest, session.deadline(), session.era)
        self._after = after
        self._version: int | None = None
        self._scan: Scan | None = None

    async def page(self, deadline: Deadline) -> list[Record]:
        history = self._history
        while self._scan is None and self._after < self.last:
            history.deadline = deadline
            try:
                numbered = await history.linked_after(self._after, self._version)
            except DecodeError:  # The feed raises that when it gets to the event.
                numbered = None
            if not numbered:
                self._scan = history.session.scan(
                    history.filter, self._after, self.last, history.head, is_narrow=True
                )
                break
            self._version = numbered[-1][0]
            records = [record for _, record in numbered if record.sequence > self._after]
            if records:
                self._after = records[-1].sequence
                return records
            deadline = history.session.deadline()
        return await self._scan.page(deadline) if self._scan else []
