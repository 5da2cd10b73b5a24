"""The one cache for plans and small host arrays. It is bounded in bytes, and drops the oldest."""

import os
import threading
from collections import deque
from typing import Any, TypeVar

T = TypeVar("T")

BUDGET = 8 << 20
_OVERHEAD = 1024  # an entry's key and Python objects


class Cache:
    """Reading takes no lock, so a hit costs one dict lookup."""

    def __init__(self) -> None:
        self._values: dict[Any, Any] = {}
        self._order: deque[tuple[Any, int]] = deque()
        self.get = self._values.get
        self.reset()

    def reset(self) -> None:
        """Forget everything, the lock included: after a fork, a lost thread may hold it."""
        self._lock = threading.Lock()
        self._values.clear()
        self._order.clear()
        self.bytes = 0

    def keep(self, key: Any, value: T, size: int, most: int = BUDGET // 4) -> T:
        """Store `value`, unless it is over `most` bytes or `key` is None, and return it."""
        size += _OVERHEAD
        if key is None or size > most:
            return value
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self._order.append((key, size))
                self.bytes += size
            while self.bytes > BUDGET:
                oldest, freed = self._order.popleft()
                del self._values[oldest]
                self.bytes -= freed
        return value


CACHE = Cache()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=CACHE.reset)
