"""Notices when the whole process was suspended, as by Ctrl-Z or a sleeping laptop."""

import threading
from typing import Self

from leapwatch._timing import clock

_TICK_SECONDS = 0.05
_LEAST_PAUSE = 0.5


class Pauses:
    """A thread that wakes often. A long gap in which the process used no CPU is a pause.

    A model that sleeps, or waits for a GPU, does not stop that thread. One that holds the
    interpreter's lock does, but uses the CPU meanwhile.
    """

    def __init__(self) -> None:
        self._lock, self._over = threading.Lock(), threading.Event()
        self._last, self._seconds = (clock.steady(), clock.busy()), 0.0

    def __enter__(self) -> Self:
        self._last = clock.steady(), clock.busy()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._over.set()

    def seconds(self) -> float:
        """The length of all pauses up to this moment."""
        with self._lock:
            then, self._last = self._last, (clock.steady(), clock.busy())
            gap, work = self._last[0] - then[0], self._last[1] - then[1]
            if gap > _LEAST_PAUSE and work < gap / 4:
                self._seconds += gap
            return self._seconds

    def _watch(self) -> None:
        while not self._over.wait(_TICK_SECONDS):
            self.seconds()
