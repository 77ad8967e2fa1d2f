"""Taking turns between processes: the one that has waited longest for an aggregate goes next.

A *ticket* is a place in that queue: the stream's sequence when it was taken, and the process's
random id. For each aggregate, a process announces the earliest ticket that its calls have, and
announces again when that changes or is given up.

Announcements are plain NATS messages, and only advice. Any can be lost or forged, and their sender
can die. So a ticket lapses by the hearer's clock, the table is bounded, and no call yields for
long. Guards keep writes safe whatever is heard.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from natsoc._errors import Unavailable
from natsoc._log.read.reader import Reader
from natsoc._telemetry import logger

Ticket = tuple[float, str]
NO_TICKET: Ticket = (math.inf, "")
"""Stands for having no ticket, and sorts after every ticket."""

LAPSE_SECONDS = 0.9
MOST_AGGREGATES = 10_000
MOST_RIVALS = 100
_DENIED_SECONDS = 60.0
_ANNOUNCEMENT = re.compile(r"([0-9a-f]{16}) (\d{1,20}|-) (\S{1,3500})", re.ASCII)
"""The process, its ticket's sequence or a dash for none, and the aggregate's filter."""


@dataclass(slots=True)
class _Own:
    """This process's tickets for one aggregate."""

    calls: Counter[Ticket] = field(default_factory=Counter)
    open: Ticket | None = None
    """The ticket that further calls may join, as none of its calls has decided yet."""
    announced: Ticket | None = None
    announced_at: float = 0.0


class Tickets:
    def __init__(self, reader: Reader, on_change: Callable[[str, bool], None]) -> None:
        """`on_change` gets a filter, and whether a rival's turn on it has ended."""
        self.rivals: dict[str, dict[str, tuple[Ticket, float]]] = {}
        """By filter and process: its ticket, and when that lapses."""
        self._reader = reader
        self._connection = reader.connection
        self._on_change = on_change
        self._subject = f"_natsoc-live.{reader.stream.name}.turns"
        self._process = os.urandom(8).hex()
        self._own: dict[str, _Own] = {}
        self.is_listening = False
        self._next_sweep = 0.0
        self._silent_until = 0.0

    def listen(self) -> None:
        """Start at a log's first command, since a process that always wins must hear the losers."""
        self.is_listening = True
        if not (self._connection.closed or self._reader.stream.captures(self._subject)):
            self._connection.start_task(self._subscribe(), "natsoc turns")

    def first_rival(self, filter: str) -> Ticket:
        if filter not in self.rivals:
            return NO_TICKET
        self._drop_lapsed(filter, monotonic())
        return min(self.rivals.get(filter, {}).values(), default=(NO_TICKET, 0))[0]

    def new_ticket(self, filter: str) -> Ticket:
        """Calls that come to wait together get the same one, and so go in one turn."""
        own = self._own.get(filter)
        if own and own.open:
            return own.open
        heard = [ticket[0] + 1 for ticket, _ in self.rivals.get(filter, {}).values()]
        ticket = max([self._reader.look.reached, *heard]), self._process
        self._own.setdefault(filter, _Own()).open = ticket
        return ticket

    def add(self, filter: str, ticket: Ticket) -> None:
        if filter not in self._own:
            self._own[filter] = _Own()
        self._own[filter].calls[ticket] += 1

    def close(self, filter: str, ticket: Ticket) -> None:
        """The ticket's turn has begun, so calls that come from now on must take a later one."""
        own = self._own.get(filter)
        if own and own.open == ticket:
            own.open = None

    def remove(self, filter: str, ticket: Ticket) -> None:
        own = self._own[filter]
        own.calls[ticket] -= 1
        if own.calls[ticket]:
            return
        del own.calls[ticket]
        self.close(filter, ticket)
        if own.announced:
            self.announce(filter)
        if not own.calls:
            del self._own[filter]

    def announce(self, filter: str) -> None:
        """Tell the others of the earliest ticket, unless they have just heard of it."""
        own = self._own[filter]
        earliest = min(own.calls, default=None)
        now = monotonic()
        if earliest == own.announced and now < own.announced_at + LAPSE_SECONDS / 10:
            return
        own.announced = earliest
        own.announced_at = now
        if self._may_announce(now):
            sequence = earliest[0] if earliest else "-"
            self._connection.notify(self._subject, f"{self._process} {sequence} {filter}".encode())

    def _may_announce(self, now: float) -> bool:
        if now < self._silent_until or self._reader.stream.captures(self._subject):
            return False
        if self._connection.is_denied([self._subject]):
            self._silent_until = now + _DENIED_SECONDS
            logger.warning(
                "this process cannot take turns with others, so contested commands may run out of "
                "time%s; allow it to publish and subscribe to that subject",
                self._connection.explain_silence([self._subject]),
            )
            return False
        return True

    async def _subscribe(self) -> None:
        try:
            await self._connection.subscribe(self._subject, self._hear)
        except Unavailable:
            self.is_listening = False  # The next command tries again.

    def _hear(self, subject: bytes, reply: bytes, data: bytes, block: bytes | None) -> None:
        announcement = _ANNOUNCEMENT.fullmatch(data.decode(errors="replace"))
        if not announcement or announcement[1] == self._process:
            return
        process, sequence, filter = announcement.groups()
        now = monotonic()
        if now >= self._next_sweep:
            self._next_sweep = now + LAPSE_SECONDS
            for each in list(self.rivals):
                self._drop_lapsed(each, now)

        queue = self.rivals.pop(filter, {})
        earlier, _ = queue.pop(process, (NO_TICKET, 0))
        ticket = NO_TICKET if sequence == "-" else (int(sequence), process)
        has_room = len(queue) < MOST_RIVALS and len(self.rivals) < MOST_AGGREGATES
        if ticket is not NO_TICKET and has_room:
            queue[process] = ticket, now + LAPSE_SECONDS
        if queue:
            self.rivals[filter] = queue
        self._on_change(filter, ticket > earlier)

    def _drop_lapsed(self, filter: str, now: float) -> None:
        queue = self.rivals[filter]
        for process in [process for process, (_, lapses) in queue.items() if lapses <= now]:
            del queue[process]
        if not queue:
            del self.rivals[filter]
