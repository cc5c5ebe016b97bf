"""`DiskArray`: one of a record's arrays that is too large to hold, and stays on disk."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np


class DiskArray:
    """It has the shape (chain, draw, ...), and is read when it is indexed.

    Rows that are assigned wait in memory, until `flush` is called.
    """

    def __init__(self, stored: Any, dtype: np.dtype) -> None:
        """``stored`` is a zarr array. The chains that share its chunks must advance in step."""
        self._stored = stored
        self.shape, self.ndim, self.chunks = stored.shape, stored.ndim, stored.chunks
        self.dtype = dtype
        self._chains = np.arange(self.shape[0])
        self._waiting: dict[int, tuple[int, list[np.ndarray]]] = {}
        self._kept: Sequence[np.ndarray] | None = None

    def part(self, chains: Any, length: int) -> "DiskArray":
        """The first draws of some chains, still unread."""
        part = copy.copy(self)
        part._chains = self._chains[chains]
        part.shape = (len(part._chains), length, *self.shape[2:])
        return part

    def with_rows(self, kept: Sequence[np.ndarray]) -> "DiskArray":
        """Only these rows of each chain, still unread."""
        part = copy.copy(self)
        part._kept = kept
        return part

    def flush(self) -> None:
        """Write the rows that wait. If that fails, they go on waiting."""
        for first in sorted(self._waiting)[:: self.chunks[0]]:
            lane, start = range(first, first + self.chunks[0]), self._waiting[first][0]
            rows = np.stack([np.concatenate(self._waiting[chain][1]) for chain in lane])
            self._stored[lane.start : lane.stop, start : start + rows.shape[1]] = rows
            for chain in lane:
                del self._waiting[chain]

    def __setitem__(self, index: tuple[int, slice], rows: np.ndarray) -> None:
        self._waiting.setdefault(index[0], (index[1].start, []))[1].append(rows)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, tuple):
            return self.part(index, self.shape[1])
        chains, draws, rest = self._chains[index[0]], range(self.shape[1])[index[1]], index[2:]
        if isinstance(draws, int):
            return self[index[0], draws : draws + 1, *rest].squeeze(np.ndim(chains))
        each = np.atleast_1d(chains)
        if self._kept is not None:
            rows = slice(draws.start, draws.stop)
            found = np.stack([self._picked(c, self._kept[c][rows], rest) for c in each])
        elif any(chain in self._waiting for chain in each):
            found = np.stack([self._of_chain(chain, draws, rest) for chain in each])
        else:
            found = self._stored.oindex[each, draws.start : draws.stop, *rest]
        return found.astype(self.dtype, copy=False)[slice(None) if np.ndim(chains) else 0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:, :], dtype)

    def _picked(self, chain: int, rows: np.ndarray, rest: tuple[slice, ...]) -> np.ndarray:
        span = range(rows[0], rows[-1] + 1) if len(rows) else range(0)
        return self._of_chain(chain, span, rest)[rows - span.start]

    def _of_chain(self, chain: int, draws: range, rest: tuple[slice, ...]) -> np.ndarray:
        saved, waiting = self._waiting.get(chain, (draws.stop, []))
        parts = [self._stored[chain, min(draws.start, saved) : min(draws.stop, saved), *rest]]
        for rows in waiting:
            parts.append(rows[max(draws.start - saved, 0) : max(draws.stop - saved, 0), *rest])
            saved += len(rows)
        return np.concatenate(parts, dtype=self._stored.dtype, casting="unsafe")
