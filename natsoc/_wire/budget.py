"""A bound on the reply bytes that one connection has asked for and not yet received.

Reads have no flow control, and the server closes a connection that has 64 MiB pending (by default)
as a slow consumer. All the logs on a connection therefore share half of that.

A message's size is not known before it is read. So a burst of reads begins by expecting the largest
that the server allows, and expects less with each small reply.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

LIMIT = 32 * 2**20
LEAST_GUESS = LIMIT // 32
"""The guess never falls below this, so at most 32 messages that may be large are asked for at once.
With the default `max_payload`, 32 of the largest replies take 43 MiB in base64. The server counts
them as pending until it has written them all, and by then 16 MiB more may be asked for."""
_BURST_GAP_SECONDS = 1.0
_MEMORY_SECONDS = 5.0


class Budget:
    """Starts reads in the order of asking, as long as their replies fit within `LIMIT`."""

    def __init__(self) -> None:
        self.users = 0
        self._spent = 0
        self._waiting: deque[tuple[int, int, Callable[[int], bool]]] = deque()
        self._guess = math.inf
        """The bytes that a message of unknown size is expected to take."""
        self._guess_until = 0.0
        self._least: float = LEAST_GUESS
        """The floor of the guess: twice the size of the largest recent message."""
        self._least_until = 0.0

    def spend(self, known: int, unknown: int, start: Callable[[int], bool]) -> None:
        """Call `start(cost)` once the cost fits, after the reads that asked earlier.

        The cost is the `known` bytes, and a guess at one message of up to `unknown` bytes. `start`
        returns `False` if its read was withdrawn, and then nothing is spent.
        """
        if not self._spent and monotonic() > self._guess_until:
            self._guess = math.inf
        self._waiting.append((known, unknown, start))
        self._admit()

    def refund(self, cost: int) -> None:
        self._spent -= cost
        self._admit()

    def note_size(self, size: float) -> None:
        """Learn from the size of a message. For a reply that never came, give infinity."""
        now = monotonic()
        if 2 * size >= self._least or now > self._least_until:
            self._least = max(2 * size, LEAST_GUESS)
            self._least_until = now + _MEMORY_SECONDS
        self._guess = max(min(self._guess, LIMIT) * 0.75, self._least)
        self._guess_until = now + _BURST_GAP_SECONDS

    def _admit(self) -> None:
        while self._waiting:
            known, unknown, start = self._waiting[0]
            cost = known + int(min(unknown, self._guess))
            if self._spent and self._spent + cost > LIMIT:
                return
            self._waiting.popleft()
            if start(cost):
                self._spent += cost


@contextmanager
def shared_budget(client: object) -> Iterator[Budget]:
    """The client's budget. It is kept on the client, which is all that the logs have in common."""
    budget: Budget = vars(client).setdefault("_natsoc_budget", Budget())
    budget.users += 1
    try:
        yield budget
    finally:
        budget.users -= 1
        if not budget.users:
            del vars(client)["_natsoc_budget"]
