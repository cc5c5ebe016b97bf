"""Which chains and which columns do not move."""

import numpy as np

from leapwatch._geometry.run import Run
from leapwatch._report.stuck import is_collapsed, is_stuck

# Of the longest step of any chain.
_COLLAPSED_RATIO = 1e-3


def frozen_chains(run: Run) -> np.ndarray:
    return np.array([is_stuck(moves) for moves in run.moves])


def collapsed_chains(run: Run) -> np.ndarray:
    step = step_sizes(run)
    return (step < _COLLAPSED_RATIO * step.max()) | np.array(list(map(is_collapsed, step)))


def step_sizes(run: Run) -> np.ndarray:
    if "step_size" not in run.stats:
        return np.full(len(run.chains), np.nan)
    return np.median(run.stats["step_size"].astype(float), axis=1)


def still_columns(run: Run) -> np.ndarray:
    """Flags by chain and column. A rare discrete value may well be missing from one chain."""
    return (run.of_x.variances == 0) & run.watched & ~run.discrete
