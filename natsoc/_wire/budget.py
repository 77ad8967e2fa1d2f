"""A bound on the reply bytes that one connection has asked for and not yet received.

Reads have no flow control, and the server closes a connection that has 64 MiB pending (by default)
as a slow consumer. All the logs on a connection therefore share half of that.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LIMIT = 32 * 2**20


class Budget:
    def __init__(self) -> None:
        self.users = 0
        self._spent = 0
        self._waiting: deque[tuple[int, Callable[[], bool]]] = deque()

    def spend(self, cost: int, start: Callable[[], bool]) -> None:
        """Call `start`, in turn, once `cost` fits. It answers False if it is no longer wanted."""
        self._waiting.append((cost, start))
        self._admit()

    def refund(self, cost: int) -> None:
        self._spent -= cost
        self._admit()

    def _admit(self) -> None:
        while self._waiting and (not self._spent or self._spent + self._waiting[0][0] <= LIMIT):
            cost, start = self._waiting.popleft()
            if start():
                self._spent += cost


@contextmanager
def shared_budget(client: object) -> Iterator[Budget]:
    """The client's budget. Logs have only the client in common, so it carries it for them."""
    budget: Budget = vars(client).setdefault("_natsoc_budget", Budget())
    budget.users += 1
    try:
        yield budget
    finally:
        budget.users -= 1
        if not budget.users:
            del vars(client)["_natsoc_budget"]
