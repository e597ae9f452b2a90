"""The one table that forgets."""

import math
from collections.abc import Hashable


class LRU[K: Hashable, V]:
    """Drops the least recently used entries beyond a number of them, or a total size.

    It takes no lock and keeps no running total, so neither a fork nor Ctrl-C can leave it broken. Two threads at once
    can at worst lose an entry.
    """

    def __init__(self, entries: int, size: float = math.inf) -> None:
        self._limits = entries, size
        self._entries: dict[K, tuple[V, int]] = {}

    def get(self, key: K) -> V | None:
        if (entry := self._entries.pop(key, None)) is None:
            return None
        self._entries[key] = entry
        return entry[0]

    def put(self, key: K, value: V, size: int = 0, limit: float = math.inf) -> V:
        """`limit` is one on the total size that is tighter than the table's own."""
        self._entries.pop(key, None)
        self._entries[key] = value, size
        while len(self._entries) > self._limits[0] or (size and self.size > min(limit, self._limits[1])):
            self._entries.pop(next(iter(self._entries.copy()), key), None)
        return value

    def discard(self, key: K) -> None:
        if self._entries:  # Hashing a key can take microseconds.
            self._entries.pop(key, None)

    def clear(self) -> None:
        self._entries.clear()

    def items(self) -> list[tuple[K, V]]:
        """Return the entries, the least recently used first."""
        return [(key, entry[0]) for key, entry in self._entries.copy().items()]

    def values(self) -> list[V]:
        return [value for _, value in self.items()]

    @property
    def size(self) -> int:
        return sum(entry[1] for entry in self._entries.copy().values())

    def __len__(self) -> int:
        return len(self._entries)
