"""The one cache. Pure functions use `functools.lru_cache`."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(OrderedDict[K, V]):
    """Holds the `size` values that were used last. `get` and `in` do not count as uses."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def use(self, key: K) -> V | None:
        """The key's value, if any, which now counts as the one that was used last."""
        value = self.get(key)
        if value is not None:
            self.move_to_end(key)
        return value

    def keep(self, key: K, value: V) -> tuple[K, V] | None:
        """Store a value. Returns the key and the value that were dropped to make room, if any."""
        self[key] = value
        self.move_to_end(key)
        if len(self) > self.size:
            return self.popitem(last=False)
        return None
