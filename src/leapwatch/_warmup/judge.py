"""What a window of warmup showed, from its arrays alone."""

from typing import NamedTuple

import numpy as np

from leapwatch._warmup.modes import NEGLIGIBLE
from leapwatch._warmup.state import Rows

# A chain whose potential is this far above the lowest, and two more for each column, is behind.
_FAR_ABOVE = 50
# A chain that is behind is stranded if a window closes less than this share of its gap.
_HARDLY = 0.1
# At a lower acceptance rate, a level potential does not show that the chains have arrived.
_LEAST_RATE = 0.2
# At a lower one still, they do not move at all.
_DEAD_RATE = 0.01
# The share of an independent draw that an iteration is taken to give at the least.
_LEAST_JUMP = 1e-3
# A regression of each gradient on all columns needs this many draws for each column.
_DRAWS_PER_COLUMN = 3
# The slowest columns are this share of all.
_SLOWEST = 0.01


class Seen(NamedTuple):
    """What a window showed. Down to ``bend`` it is of the chains that are not behind.

    Attributes:
        behind: The chains whose density is far below the others'.
        stranded: Those of them that hardly gain on the others.
        fall: How far a chain's potential fell in the window at the most, in sds.
        cost: The gradients that an independent draw of the slowest columns takes.
        misscaling: The root mean square of the logarithms by which the scales are off.
        bend: For the most bent column, the share of the gradient's variance that is not linear.
        draws: How many there were, in all chains.
        steps: The mean number of gradients in an iteration.
        capped: The share of iterations that reached the deepest tree.
        rate: The mean acceptance rate.
        least_rate: That of the worst chain.
        divergences: How many iterations diverged.
        efficiency: For the slowest of the model's own columns, the effective draws in an iteration.
    """

    behind: np.ndarray
    stranded: np.ndarray
    fall: float
    cost: float
    misscaling: float
    bend: float
    draws: int
    steps: float
    capped: float
    rate: float
    least_rate: float
    divergences: int
    efficiency: float

    @property
    def has_arrived(self) -> bool:
        return self.fall < 2

    @property
    def is_dead(self) -> bool:
        return self.rate < _DEAD_RATE


def judge(rows: Rows, v: np.ndarray, slope: np.ndarray, depth: int, is_early: bool) -> Seen:
    """``v`` and ``slope`` are the rows in the sampler's variables.

    While it ``is_early``, only a chain that is very far below the others counts as behind.
    """
    size = v.shape[2]
    # At rest, a chain's potential varies by about the root of half the dimension.
    noise = 1 + np.sqrt(size / 2)
    halves = np.array_split(rows.potential, min(2, v.shape[1]), axis=1)
    early, late = halves[0].mean(1), halves[-1].mean(1)
    gaps, falls = late - late.min(), early - late
    behind = gaps > _FAR_ABOVE + 2 * size
    if not is_early:
        lack = gaps + np.log(slope.std(1)).sum(1)
        behind |= (gaps > NEGLIGIBLE + 3 * noise) & (lack - lack[gaps.argmin()] > NEGLIGIBLE)
    v, slope = v[~behind], slope[~behind]
    moves = rows.rate[~behind].mean() > _LEAST_RATE
    jumps = np.sort(np.nan_to_num(_mean_squared_jumps(v) / (2 * v.var((0, 1)))))
    jump = max(jumps[: 1 + int(size * _SLOWEST)].mean(), _LEAST_JUMP)
    # Between separate modes no transform helps, so this is of the spread within each chain.
    own_jumps = np.nan_to_num(_mean_squared_jumps(rows.x) / (2 * rows.x.var(1).mean(0)))
    own_jump = np.clip(own_jumps.min(), _LEAST_JUMP, 1)
    return Seen(
        behind=behind,
        stranded=behind & (falls < _HARDLY * gaps),
        fall=falls[~behind].max() / noise if moves else np.inf,
        cost=rows.steps.mean() / jump,
        misscaling=np.sqrt(np.mean(np.log(v.std((0, 1)) / slope.std((0, 1))) ** 2)),
        bend=bend_of(v, slope),
        draws=rows.steps.size,
        steps=rows.steps.mean(),
        capped=np.mean(rows.steps >= 2**depth - 1),
        rate=rows.rate.mean(),
        least_rate=rows.rate.mean(1).min(),
        divergences=int(rows.diverging.sum()),
        # As for an autoregression whose correlation is one less the jump.
        efficiency=own_jump / (2 - own_jump),
    )


def bend_of(v: np.ndarray, slope: np.ndarray) -> float:
    """Zero for a normal posterior, and at most one. Both are by chain, draw and column."""
    chains, length, size = v.shape
    v, slope = ((a - a.mean(1, keepdims=True)).reshape(-1, size) for a in (v, slope))
    spare = chains * (length - 1)
    if not (spare and np.isfinite(v).all() and np.isfinite(slope).all()):
        return 1.0
    if spare >= _DRAWS_PER_COLUMN * size:
        residuals = slope - v @ np.linalg.lstsq(v, slope)[0]
        shares = residuals.var(0) / slope.var(0) * spare / (spare - size)
    else:
        shares = 1 - np.mean(v * slope, axis=0) ** 2 / (v.var(0) * slope.var(0))
    return float(np.clip(np.nan_to_num(shares, nan=1).max(), 0, 1))


def misfit(y: np.ndarray, slope: np.ndarray) -> float:
    """One if the columns are independent normals, and otherwise more."""
    return float(np.mean(y.std((0, 1)) * slope.std((0, 1))))


def _mean_squared_jumps(draws: np.ndarray) -> np.ndarray:
    return np.mean(np.diff(draws, axis=1) ** 2, axis=(0, 1))
