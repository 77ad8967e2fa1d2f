"""A priority queue in which each key is due at one time, which can be changed."""

import math
from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Timetable(Generic[K]):
    def __init__(self) -> None:
        self._numbers: dict[K, int] = {}
        """The number of each key's current entry in the heap. Older entries are dropped later."""
        self._heap: list[tuple[float, int, K]] = []
        self._counter = count()

    def __contains__(self, key: K) -> bool:
        return key in self._numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def set(self, key: K, due: float) -> None:
        number = next(self._counter)
        self._numbers[key] = number
        heappush(self._heap, (due, number, key))
        if len(self._heap) > 2 * len(self._numbers) + 64:  # as when far times keep being put off
            self._heap = [each for each in self._heap if self._numbers.get(each[2]) == each[1]]
            heapify(self._heap)

    def discard(self, key: K) -> None:
        self._numbers.pop(key, None)

    @property
    def next_due(self) -> float:
        heap = self._heap
        while heap and self._numbers.get(heap[0][2]) != heap[0][1]:
            heappop(heap)
        return heap[0][0] if heap else math.inf

    def pop(self) -> K:
        """Remove and return the key that is due first."""
        assert self.next_due < math.inf
        _, _, key = heappop(self._heap)
        del self._numbers[key]
        return key
