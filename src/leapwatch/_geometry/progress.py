"""The least ESS so far, in bounded time and memory however long or wide the run is."""

import math
from collections.abc import Mapping

import numpy as np

from leapwatch._geometry.mixing import effective_size

_MOST_DRAWS = 2048
_MOST_COLUMNS = 48
_SCREENED_DRAWS = 40


def least_ess(by_site: Mapping[str, np.ndarray]) -> tuple[float, bool] | None:
    """Of arrays of shape (chain, draw, ...). It is only a bound if some columns were left out."""
    flat = [x.reshape(*x.shape[:2], math.prod(x.shape[2:])) for x in by_site.values()]
    if not flat:
        return None
    chains, draws, _ = flat[0].shape
    recent = np.concatenate([x[:, -_SCREENED_DRAWS:] for x in flat], axis=2)
    # What moves least from draw to draw, for its spread, is likely to mix worst.
    jumps = np.mean(np.diff(recent, axis=1) ** 2, axis=(0, 1)) / recent.var((0, 1))
    moving = np.flatnonzero(np.isfinite(jumps))
    chosen = moving[np.argsort(jumps[moving])[:_MOST_COLUMNS]]
    if not len(chosen):
        return None
    starts = np.cumsum([0, *(x.shape[2] for x in flat)])

    def ess(rows: slice) -> np.ndarray:
        owners = np.searchsorted(starts, chosen, side="right") - 1
        columns = [flat[i][:, rows, c - starts[i]] for i, c in zip(owners, chosen, strict=True)]
        return effective_size(np.stack(columns, axis=2).astype(float))

    stride = math.ceil(draws / _MOST_DRAWS)
    found = ess(slice(None, None, stride))
    if stride > 1:
        # Thinning hides nothing of a slow parameter. A quick one is judged by its latest draws.
        quick = ess(slice(-_MOST_DRAWS, None)) * draws / _MOST_DRAWS
        found = np.where(found < chains * draws / stride / 3, found, quick)
    if np.isnan(found).all():
        return None
    return float(np.nanmin(found)), len(chosen) < len(moving)
