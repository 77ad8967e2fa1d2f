"""Who decides next on a contested aggregate.

Most commands never come here: on a warm lane they decide and queue their commit with no await.
Otherwise a call waits in the aggregate's *line*, before it decides, for as long as

- another call *holds* the aggregate, to load it;
- it is an `execute`, and another one is in an async `decide` (appends and units may overtake that);
- a call that has lost, and ranks before it, is deciding again; or
- another process has announced an earlier ticket (`tickets.py`).

Calls rank by their tickets, and then by when they began. A call takes a ticket when it first loses,
or first yields to another process, and keeps it to its end. So whoever lost first goes next. Its
turn lasts a fifth of the timeout at most, in case its own code is stuck.

Turns only spare wasted work. A commit that is queued is never held, and a call that was overtaken
all the same finds out from its lane, or from its guard.
"""

import asyncio
from bisect import insort
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from operator import attrgetter
from time import monotonic
from typing import NamedTuple

from natsoc._log.admission import too_late
from natsoc._log.read.reader import Reader
from natsoc._log.write import tickets
from natsoc._log.write.commit import Commit
from natsoc._log.write.lane import Lane
from natsoc._log.write.tickets import NO_TICKET, Ticket, Tickets
from natsoc._tasks import wake
from natsoc._time import Deadline

_LARGEST_WAVE = 64
_POLL_SECONDS = 0.1
"""How often a call that yields looks for tickets that have lapsed, and renews its own."""

_rank = attrgetter("rank")


class Caller:
    """One call, from when it first has to load, wait or decide again."""

    def __init__(self, number: int, is_execute: bool) -> None:
        """`number` orders calls by when they began."""
        self.is_execute = is_execute
        self.rank: tuple[Ticket, int] = NO_TICKET, number
        self.lines: set[str] = set()
        """The filters of the lines in which it is the holder, the decider or a loser."""
        self.covered: dict[str, bool] = {}
        """The filters that its ticket is for, each with `False` if it has lapsed there."""
        self.has_lost = False
        self.is_contested = False
        """Whether it has lost to a writer that may still be at work, and not to a stale cache."""
        self.is_public = False
        """Whether its ticket is announced."""
        self.yields_until = 0.0
        self.lapse: asyncio.TimerHandle | None = None

    @property
    def ticket(self) -> Ticket:
        return self.rank[0]


_last_loser: ContextVar[Caller | None] = ContextVar("natsoc loser", default=None)
"""The call that lost last in this task, or in the one that started it."""


class _Waiter(NamedTuple):
    rank: tuple[Ticket, int]
    caller: Caller
    woken: "asyncio.Future[None]"


class _Line:
    """The calls on one aggregate. It exists only while one waits, or others would have to."""

    __slots__ = ("decider", "executes", "holder", "losers", "others", "wave", "woken")

    def __init__(self) -> None:
        self.holder: Caller | None = None
        self.decider: Caller | None = None
        self.losers: list[Caller] = []  # by rank, like the next two
        self.executes: list[_Waiter] = []
        self.others: list[_Waiter] = []
        self.woken: set[asyncio.Future[None]] = set()
        """The futures of the calls that have been woken, and have not yet run."""
        self.wave = _LARGEST_WAVE
        """How many to wake at once. Those that run in one turn of the loop can share a batch."""

    @property
    def has_queue(self) -> bool:
        return bool(self.executes or self.others or self.woken)


class Turns:
    def __init__(self, reader: Reader, lanes: Mapping[str, Lane]) -> None:
        self._lanes = lanes
        self._lines: dict[str, _Line] = {}
        self._sent: dict[Ticket, dict[Caller, Commit]] = {}
        """The calls that have used their ticket, and have not ended."""
        self._tickets = Tickets(reader, self._heard)
        self._timeout = reader.connection.timeout
        self._loop = asyncio.get_running_loop()

    def is_contested(self, filter: str) -> bool:
        """Whether a call on this aggregate has to go through `wait`."""
        if not self._tickets.is_listening:
            self._tickets.listen()
        return filter in self._lines or filter in self._tickets.rivals

    async def wait(self, caller: Caller, filter: str, deadline: Deadline) -> None:
        """Wait until the call may decide on the aggregate. It holds nothing there meanwhile."""
        has_waited = False
        while self.is_contested(filter):
            self._pass_own_caller(caller, filter)
            if not caller.yields_until and self._tickets.first_rival(filter) < caller.ticket:
                caller.yields_until = monotonic() + deadline.seconds / 4
            is_yielding = self._yields(caller, filter)
            if is_yielding:
                caller.is_public = True
                self._take_ticket(caller, [filter])
            line = self._lines.get(filter)
            is_behind = line and line.has_queue and not has_waited and line.holder is not caller
            if not (is_yielding or is_behind or (line and _is_blocked(line, caller))):
                break
            await self._wait_in_line(caller, filter, deadline, has_waited)
            has_waited = True
        if has_waited and caller.covered:
            self._renew(caller)

    def hold(self, caller: Caller, filter: str) -> None:
        """Keep other calls waiting, if none has the aggregate, until `release` or `decided`."""
        line = self._line(filter)
        if line.holder is None:
            line.holder = caller
            caller.lines.add(filter)

    def release(self, caller: Caller, filter: str) -> None:
        line = self._lines.get(filter)
        if line and line.holder is caller:
            line.holder = None
            self._advance(filter)

    def begin_async_decide(self, caller: Caller, filter: str) -> None:
        """Keep other executes waiting until `decided`, but nothing else."""
        self._line(filter).decider = caller
        caller.lines.add(filter)
        self.release(caller, filter)

    def decided(self, caller: Caller, commit: Commit) -> None:
        """The call is about to queue its commit. It keeps its ticket until that has an outcome."""
        if caller.covered:
            self._sent.setdefault(caller.ticket, {})[caller] = commit
        self._end_deciding(caller)

    def lose(self, caller: Caller, filters: Iterable[str]) -> None:
        """Reserve these aggregates for the next attempt. The call has lost on the first one."""
        caller.has_lost = True
        _last_loser.set(caller)
        self._take_ticket(caller, filters)
        for filter in caller.lines:
            line = self._lines.get(filter)
            if line and line.decider is caller:
                line.decider = None
                self._advance(filter)
            self.release(caller, filter)

    def leave(self, caller: Caller) -> None:
        """The call needs no more turns."""
        if caller.lines or caller.covered:
            self._end_deciding(caller)
            self._lapse(caller)
        # The next process need not wait until all callers of one batch have woken.
        if sent := self._sent.pop(caller.ticket, None):
            for other, commit in list(sent.items()):
                if other is caller or commit.stands:
                    del sent[other]
                    self._lapse(other)
            if sent:
                self._sent[caller.ticket] = sent

    def _line(self, filter: str) -> _Line:
        line = self._lines.get(filter)
        if line is None:
            line = self._lines[filter] = _Line()
        return line

    def _yields(self, caller: Caller, filter: str) -> bool:
        if monotonic() >= caller.yields_until:
            return False
        return self._tickets.first_rival(filter) < caller.ticket

    def _pass_own_caller(self, caller: Caller, filter: str) -> None:
        """End the turn of the call that this one runs inside.

        An erasure from inside another call's `decide` or `work` would otherwise wait for itself.
        """
        line = self._lines.get(filter)
        outer = line.losers[0] if line and line.losers else caller
        if outer is not caller and outer is _last_loser.get():
            self.leave(outer)

    def _take_ticket(self, caller: Caller, filters: Iterable[str]) -> None:
        for filter in filters:
            if caller.ticket is NO_TICKET:
                caller.rank = self._tickets.new_ticket(filter), caller.rank[1]
            caller.covered.setdefault(filter, False)
        self._renew(caller)

    def _renew(self, caller: Caller) -> None:
        """Make the call's ticket count on all the aggregates that it covers, until it lapses."""
        for filter, counts in caller.covered.items():
            if not counts:
                caller.covered[filter] = True
                self._tickets.add(filter, caller.ticket)
            if caller.has_lost:
                losers = self._line(filter).losers
                if caller not in losers:
                    insort(losers, caller, key=_rank)
                    caller.lines.add(filter)
        if caller.lapse:
            caller.lapse.cancel()
        seconds = self._timeout / 5
        if not caller.is_contested:
            seconds = min(seconds, tickets.LAPSE_SECONDS)
        self._keep_alive(caller, monotonic() + seconds)

    def _keep_alive(self, caller: Caller, until: float) -> None:
        """Repeat the call's announcement, since its turn can last longer than that does."""
        seconds = min(until - monotonic(), tickets.LAPSE_SECONDS / 3)
        if seconds <= 0:
            return self._lapse(caller)
        for filter, counts in caller.covered.items():
            if counts and caller.is_public:
                self._tickets.announce(filter)
        caller.lapse = self._loop.call_later(seconds, self._keep_alive, caller, until)

    def _lapse(self, caller: Caller) -> None:
        """End the call's turn, as its code may be stuck. It keeps its rank for its next wait."""
        for filter, counts in caller.covered.items():
            if counts:
                caller.covered[filter] = False
                self._tickets.remove(filter, caller.ticket)
            line = self._lines.get(filter)
            if line and caller in line.losers:
                line.losers.remove(caller)
                self._advance(filter)

    def _end_deciding(self, caller: Caller) -> None:
        for filter in caller.covered:
            self._tickets.close(filter, caller.ticket)
        if caller.lapse:
            caller.lapse.cancel()
            caller.lapse = None
        self._let_go(caller)

    def _let_go(self, caller: Caller) -> None:
        while caller.lines:
            filter = caller.lines.pop()
            if line := self._lines.get(filter):
                if line.holder is caller:
                    line.holder = None
                if line.decider is caller:
                    line.decider = None
                if caller.has_lost and caller in line.losers:
                    line.losers.remove(caller)
                self._advance(filter)

    async def _wait_in_line(
        self, caller: Caller, filter: str, deadline: Deadline, is_again: bool
    ) -> None:
        seconds = deadline.remaining - deadline.margin
        if seconds <= 0:
            raise too_late(filter, deadline)
        if monotonic() < caller.yields_until:
            seconds = min(seconds, _POLL_SECONDS)
        line = self._line(filter)
        if line.holder is caller:
            line.holder = None
        elif is_again and not line.holder and _is_blocked(line, caller):
            line.wave = 1  # These calls go one by one, so waking many is no use.
        woken = self._loop.create_future()
        queue = line.executes if caller.is_execute else line.others
        waiter = _Waiter(caller.rank, caller, woken)
        insort(queue, waiter, key=_rank)
        timer = self._loop.call_later(seconds, wake, woken)
        self._advance(filter)
        try:
            await woken
        finally:
            timer.cancel()
            if woken in line.woken:
                line.woken.remove(woken)
            else:
                queue.remove(waiter)
            self._advance(filter)
        if deadline.remaining <= deadline.margin:
            raise too_late(filter, deadline)

    def _advance(self, filter: str) -> None:
        """Wake the next calls in line, if the first of them may go. Each looks again for itself."""
        line = self._lines[filter]
        if line.woken or line.holder:
            return
        queues = [
            queue
            for queue in (line.others, line.executes)
            if queue
            and not _is_blocked(line, queue[0].caller)
            and not self._yields(queue[0].caller, filter)
        ]
        if not queues:
            if not (line.has_queue or line.decider or line.losers):
                del self._lines[filter]
            return
        while queues and len(line.woken) < line.wave:
            waiter = min(queues, key=lambda queue: queue[0].rank).pop(0)
            line.woken.add(waiter.woken)
            wake(waiter.woken)
            queues = [queue for queue in queues if queue]
        line.wave = min(2 * line.wave, _LARGEST_WAVE)

    def _heard(self, filter: str, has_had_its_turn: bool) -> None:
        lane = self._lanes.get(filter)
        if lane and has_had_its_turn:
            lane.is_stale = True
        if filter in self._lines:
            self._advance(filter)


def _is_blocked(line: _Line, caller: Caller) -> bool:
    """Whether another call of this process stands in the caller's way."""
    if line.holder not in (None, caller):
        return True
    if caller.is_execute and line.decider not in (None, caller):
        return True
    return bool(line.losers) and line.losers[0].rank < caller.rank
