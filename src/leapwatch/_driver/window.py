"""A chain's latest rows, which live findings are drawn from whether or not the run keeps them."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from leapwatch._pickles import stored
from leapwatch._types import Groups

# For all chains together, and for each of draws, positions and gradients.
_MOST_NUMBERS = 1_000_000
_MOST_ROWS, _LEAST_ROWS = 1000, 50
FEWEST_ROWS = 30
# More chains than this tell nothing new.
WATCHED_CHAINS = 8


@stored
class Window:
    """At most the later half of what a chain has done, as it starts far from the posterior.

    Attributes:
        iteration: How many the chain had done at the last row.
    """

    def __init__(self, chains: int) -> None:
        self._room = _MOST_NUMBERS // min(chains, WATCHED_CHAINS)
        self._chunks: deque[Groups] = deque()
        self._width = self._held = self._wanted = self.iteration = 0

    def __len__(self) -> int:
        return min(self._held, self._wanted)

    @property
    def numbers(self) -> int:
        return len(self) * self._width

    def append(self, rows: Groups, iteration: int) -> None:
        """The arrays are kept as they are, without a copy."""
        if not (count := _length(rows)):
            return
        self._width = sum(x[0].size for x in (rows.get("positions") or rows["draws"]).values())
        most = np.clip(self._room // max(self._width, 1), _LEAST_ROWS, _MOST_ROWS)
        self._chunks.append({group: rows[group] for group in rows if group != "extra"})
        self._held, self._wanted = self._held + count, int(min(most, iteration // 2))
        self.iteration = iteration
        while len(self._chunks) > 1 and self._held - _length(self._chunks[0]) >= self._wanted:
            self._held -= _length(self._chunks.popleft())

    def rows(self, count: int) -> Groups:
        return {
            group: {
                name: np.concatenate([chunk[group][name][-count:] for chunk in self._chunks])[
                    -count:
                ]
                for name in arrays
            }
            for group, arrays in self._chunks[0].items()
        }


def latest_rows(windows: Sequence[Window]) -> tuple[list[int], Groups, int] | None:
    """The chains that have enough rows, as many of each, and the least iteration among them."""
    longest = max(map(len, windows), default=0)
    chains = [
        i for i, window in enumerate(windows) if len(window) >= max(FEWEST_ROWS, longest // 2)
    ]
    if not chains:
        return None
    count = min(len(windows[chain]) for chain in chains)
    each = [windows[chain].rows(count) for chain in chains]
    rows = {g: {k: np.stack([one[g][k] for one in each]) for k in each[0][g]} for g in each[0]}
    return chains, rows, min(windows[chain].iteration for chain in chains)


def _length(rows: Groups) -> int:
    return len(rows["stats"]["perf_counter_diff"])
