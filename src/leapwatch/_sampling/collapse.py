"""Notices that a tuned kernel, though it had its trial, has stopped working."""

from collections import defaultdict

import numpy as np

from leapwatch._driver.state import RunState
from leapwatch._timing.progress import Progress, StopSampling

# A chain in a funnel's neck may diverge dozens of times, and then go on well.
_MOST_IN_A_ROW = 100


class Collapse:
    """A callback that ends the run, and keeps the ``reason``. No chunk's length changes that."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._in_a_row: dict[int, int] = defaultdict(int)

    def __call__(self, progress: Progress) -> None:
        if progress.phase != "sampling":
            return
        diverging, chain = progress.stats["diverging"], progress.chain
        sound = np.r_[-1 - self._in_a_row[chain], np.flatnonzero(~diverging), len(diverging)]
        stretches = np.diff(sound) - 1
        self._in_a_row[chain] = int(stretches[-1])
        if stretches.max() >= _MOST_IN_A_ROW and not self.reason:
            self.reason = f"chain {chain} diverged {_MOST_IN_A_ROW} times in a row once tuned"
            raise StopSampling(self.reason)

    def has_ended(self, run: RunState) -> bool:
        """Whether it has happened, and nothing else had asked the run to stop before."""
        return bool(self.reason) and run.stop_reason in (None, self.reason)
