"""`Recent`: a small store that forgets what was used longest ago."""

import math
import threading
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Recent(Generic[_Item]):
    """At most this many items, of at most this many bytes together. Threads may share it."""

    def __init__(self, most: int, most_bytes: float = math.inf) -> None:
        self._most, self._most_bytes = most, most_bytes
        self._kept: dict[str, tuple[_Item, int]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._kept)

    def get(self, key: str) -> _Item | None:
        with self._lock:
            if key not in self._kept:
                return None
            self._kept[key] = self._kept.pop(key)
            return self._kept[key][0]

    def put(self, key: str, item: _Item, size: int = 0) -> None:
        """``size`` counts the bytes that the item keeps alive."""
        if size > self._most_bytes:
            return
        with self._lock:
            kept = self._kept
            kept[key] = item, size
            while len(kept) > self._most or sum(n for _, n in kept.values()) > self._most_bytes:
                del kept[next(iter(kept))]

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()
