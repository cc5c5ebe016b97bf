"""What a Hamiltonian sampler's own statistics say: tree depth, energy and replayed divergences."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leapwatch._geometry.run import Run

# E-BFMI and its limit are from Betancourt (2017), arXiv:1701.02434, section 6.1.
LEAST_BFMI = 0.3
# The share of transitions at the depth limit from which it hampers a run.
CAPPED_SHARE = 0.2
DEFAULT_DEPTH = 10


@dataclass(frozen=True)
class Failure:
    """The leapfrog step at which a replayed transition diverged.

    Attributes:
        nonfinite: Whether the model gave NaN or infinity, and not merely by overflow.
        position: Unconstrained, by site.
        gradient: By site, there or, if it overflowed, a step earlier.
        is_jump: Whether the density fell there in one finite step.
    """

    nonfinite: bool
    position: dict[str, np.ndarray]
    gradient: dict[str, np.ndarray]
    is_jump: bool = False


def hits_a_wall(failures: Sequence[Failure]) -> bool:
    """Whether most divergences come from a wall, which also bends the draws beside it."""
    return 2 * sum(f.nonfinite or f.is_jump for f in failures) > len(failures)


def bfmi(run: Run) -> np.ndarray:
    """Each chain's E-BFMI, or NaN if its energy was not recorded."""
    if "energy" not in run.stats:
        return np.full(len(run.chains), np.nan)
    energy = run.stats["energy"].astype(float)
    return np.mean(np.diff(energy) ** 2, axis=1) / energy.var(1)


def low_on_energy(run: Run) -> np.ndarray:
    return bfmi(run) < LEAST_BFMI


def is_capped(run: Run) -> bool:
    return bool(np.mean(at_depth_limit(run)) >= CAPPED_SHARE)


def tree_depths(run: Run) -> np.ndarray:
    if "tree_depth" in run.stats or "n_steps" not in run.stats:
        return run.stats.get("tree_depth", np.array(DEFAULT_DEPTH))
    return np.ceil(np.log2(run.stats["n_steps"] + 1.0))


def at_depth_limit(run: Run) -> np.ndarray:
    """Where the trace does not say, the fullest trees, if they reach every library's default."""
    if "reached_max_treedepth" in run.stats:
        return run.stats["reached_max_treedepth"]
    is_counted = run.stats.keys() & {"tree_depth", "n_steps"} and run.length
    if not is_counted or not run.may_be_nuts:
        return np.zeros(1, bool)
    depths = tree_depths(run)
    limit = int(run.settings.get("max_tree_depth", max(depths.max(), DEFAULT_DEPTH)))
    return run.stats["n_steps"] >= 2.0**limit - 1 if "n_steps" in run.stats else depths >= limit
