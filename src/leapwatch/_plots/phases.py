"""A trace's warmup and sampling on one axis of iterations."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from leapwatch._compat.arviz import Datasets
from leapwatch._trace.selection import Coords, select_coords


class Stretch(NamedTuple):
    """The draws of one phase.

    Attributes:
        prefix: What the names of the phase's groups start with.
        iterations: How many the chain had done at each draw.
        spans: How many of them went into each draw.
    """

    prefix: str
    stats: xr.Dataset
    iterations: np.ndarray
    spans: np.ndarray


def warmup_length(groups: Datasets) -> int:
    """Warmup's iterations as far as the trace has them. A plain MCMC records none."""
    stats = groups.get("warmup_sample_stats", xr.Dataset())
    return stats.sizes.get("draw", 0) * _thinning(stats)


def _thinning(stats: xr.Dataset) -> int:
    """Our own warmup is never thinned and has no such attribute. CmdStan's may be."""
    return int(stats.attrs.get("thinning", 1))


def stretches(groups: Datasets, coords: Coords) -> list[Stretch]:
    """The phases that have draws. Selecting by ``draw`` leaves warmup out, as ArviZ does."""
    found = []
    for prefix in ("",) if "draw" in (coords or {}) else ("warmup_", ""):
        whole = groups.get(f"{prefix}sample_stats")
        if whole is None or not whole.sizes.get("draw"):
            continue
        stats = select_coords(whole, coords)
        index = whole.get_index("draw").get_indexer(stats["draw"].values)
        thinning = _thinning(whole)
        iterations = (0 if prefix else warmup_length(groups)) + (index + 1) * thinning
        found.append(Stretch(prefix, stats, iterations, np.full(len(index), thinning)))
    return found


def divergent(stats: xr.Dataset) -> np.ndarray:
    """By chain and draw, whether the transition that made the draw diverged."""
    if "diverging" in stats:
        return stats["diverging"].values.astype(bool)
    return np.zeros((stats.sizes["chain"], stats.sizes["draw"]), bool)
