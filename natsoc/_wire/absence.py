"""Confirming the leader's "no such message".

A server that cannot open one of a stream's files, as when it is out of file descriptors, gives that
answer for every message in the file. But its counts of subjects and messages are kept in memory,
and stay right. So "none" is believed only if a count agrees.
"""

from collections.abc import Iterable, Sequence
from time import monotonic

from natsoc._errors import Unavailable
from natsoc._format.record import Record
from natsoc._tasks import run_together
from natsoc._time import WHILE_SERVERS_CATCH_UP, Deadline
from natsoc._wire.stream_api import Query, StreamApi, last_match, next_match

RECENT_SECONDS = 1.0
"""For how long a filter that had no match needs no new count. Any match that was written since is
still in the server's memory, and so can be read."""

_EVERY_SUBJECT = ("*", "*.>")
"""Together these match what ">" does. But for the last match of ">" the server looks only at the
stream's last sequence, so it also says "none" if just that message was deleted."""


class Absences:
    """Confirms the leader's "none", and remembers for a moment which filters have no match."""

    def __init__(self, api: StreamApi) -> None:
        self._api = api
        self._empty_until: dict[str, float] = {}
        self._next_sweep = 0.0
        self._reconnects = 0

    async def confirm(
        self, queries: Sequence[Query], deadline: Deadline, reach: int = 0
    ) -> list[Record | None]:
        """Run `confirm_none` for all of the queries at once."""
        empty = self._recently_empty()
        until = monotonic() + RECENT_SECONDS

        async def confirm(query: Query) -> Record | None:
            record = await confirm_none(self._api, query, deadline, reach)
            filter = query.get("last_by_subj")
            if record is None and filter:
                empty[filter] = until
            return record

        if len(queries) == 1:
            return [await confirm(queries[0])]
        return await run_together(map(confirm, queries))

    def was_just_empty(self, filter: str) -> bool:
        return self._recently_empty().get(filter, 0) > monotonic()

    async def is_empty(self, filter: str, deadline: Deadline) -> bool:
        """Ask only for the count, which saves a request where a match is unlikely."""
        empty = self._recently_empty()
        until = monotonic() + RECENT_SECONDS
        if await self._api.count_subjects(filter, deadline):
            return False
        empty[filter] = until
        return True

    async def check_readable(self, filters: Iterable[str], deadline: Deadline) -> None:
        """Raise if a filter has a match that the server cannot read.

        Call this before sending a guard of 0, which the server would let pass in that case.
        """
        empty = self._recently_empty()
        now = monotonic()
        doubtful = [last_match(filter) for filter in filters if empty.get(filter, 0) < now]
        if doubtful:
            await self.confirm(doubtful, deadline)

    def _recently_empty(self) -> dict[str, float]:
        """For each filter that had no match, the time until which that may be believed."""
        reconnects = self._api.connection.stats["reconnects"]
        now = monotonic()
        if reconnects != self._reconnects:
            self._reconnects = reconnects
            self._empty_until = {}
        elif now >= self._next_sweep:
            self._next_sweep = now + RECENT_SECONDS
            expired = [filter for filter, until in self._empty_until.items() if until < now]
            for filter in expired:
                del self._empty_until[filter]
        return self._empty_until


async def confirm_none(
    api: StreamApi, query: Query, deadline: Deadline, reach: int = 0
) -> Record | None:
    """Check the leader's "none" for `query`. Returns `None`, or a match that was stored since.

    A node's count is believed only if that node has reached the sequence `reach`. Raises
    `Unavailable` if a match is counted and the leader still does not find it.
    """
    if not await _has_match(api, query, deadline, reach):
        return None
    # For a moment, the count and the answer can come from two leaders.
    grace = Deadline.after(min(api.connection.max_silence, deadline.remaining / 2))
    async for _ in grace.retry_loop(WHILE_SERVERS_CATCH_UP):
        (record,) = await api.ask_leader([query], deadline)
        if record or not await _has_match(api, query, deadline, reach):
            return record
    raise Unavailable(
        f"stream {api.stream} has messages that its server does not find, most likely since it "
        "is out of file descriptors; see its log, and raise its limit of open files"
    )


async def _has_match(api: StreamApi, query: Query, deadline: Deadline, reach: int) -> bool:
    """Whether `query` has a match, judged by counts and by wider queries."""

    async def ask(wider: Query) -> Record | None:
        (record,) = await api.ask_leader([wider], deadline)
        return record or await confirm_none(api, wider, deadline, reach)

    async def last_kept() -> int:
        """The sequence of the newest message that has not been deleted, or 0."""
        records = [await ask(last_match(filter)) for filter in _EVERY_SUBJECT]
        return max(record.sequence if record else 0 for record in records)

    match query:
        case {"last_by_subj": ">"}:
            stream = await api.describe(deadline)
            if not stream.messages or stream.is_gapless:
                return stream.messages > 0
            return await last_kept() >= stream.last_sequence
        case {"last_by_subj": filter}:
            return await api.count_subjects(filter, deadline, reach) > 0
        case {"next_by_subj": ">", "seq": int(first_wanted)}:
            (newest,) = await api.ask_leader([last_match(">")], deadline)
            return (newest.sequence if newest else await last_kept()) >= first_wanted
        case {"next_by_subj": filter, "seq": first_wanted}:
            newest = await ask(last_match(filter))
            return newest is not None and newest.sequence >= first_wanted
        case {"seq": sequence}:
            following = await ask(next_match(">", sequence - 1))
            return following is not None and following.sequence == sequence
    return False
