"""Which chains share a mode, and how much mass each mode has."""

from typing import NamedTuple

import numpy as np

from leapwatch._geometry.mixing import Mixing, effective_size
from leapwatch._geometry.run import Run
from leapwatch._numerics.laplace import normal_entropy

_APART_RHAT = 1.1
# In log mass: a mode that is this far below another has under 1% of its mass.
_NEGLIGIBLE = 5.0
# With fewer draws than this for each column, correlations are left out of a mass's bounds.
_DRAWS_PER_COLUMN = 10


class Bounds(NamedTuple):
    """On some quantity of each chain."""

    least: np.ndarray
    most: np.ndarray

    @classmethod
    def unknown(cls, chains: int) -> "Bounds":
        return cls(np.full(chains, -np.inf), np.full(chains, np.inf))


class Modes(NamedTuple):
    """``groups`` has the indices of each mode's chains, the most mass first."""

    groups: list[list[int]]
    column: int
    is_lopsided: bool


def find_modes(run: Run, mixing: Mixing) -> Modes | None:
    """Chains that are steady and apart, or of which some are trapped far below the rest."""
    moves = (run.of_x.variances > 0).all(0) | run.discrete
    apart = np.flatnonzero(~(mixing.rhat <= _APART_RHAT) & moves)
    if len(run.chains) < 2 or not len(apart):
        return None
    means, sds = run.of_x.means[:, apart], np.sqrt(run.of_x.variances[:, apart])
    masses = log_masses(run)
    best = int(np.argmax(masses.least))
    trapped = masses.most < masses.least[best] - _NEGLIGIBLE
    if trapped.any():
        column = int(apart[np.argmax((np.abs(means - means[best]) / sds[best])[trapped].min(0))])
    else:
        # R-hat would not do: it is as high where the chains differ only in their widths.
        column = int(apart[np.argmax(np.ptp(means, axis=0) / sds.mean(0))])
        own, width = run.of_x.means[:, column], np.sqrt(run.of_x.variances[:, column])
        steady = (run.x[..., column] - own[:, None]) / np.where(width > 0, width, 1)[:, None]
        overlap = np.ptp(own) <= 2 * width.mean()
        if overlap or effective_size(steady[..., None])[0] < mixing.least_ess:
            return None

    def share_a_mode(one: int, other: int) -> bool:
        is_near = np.abs(means[one] - means[other]) <= (sds[one] + sds[other]) / 2
        return bool(trapped[one] == trapped[other] and is_near.all())

    groups: list[list[int]] = []
    for chain in np.argsort(-masses.least, kind="stable").tolist():
        if group := next((each for each in groups if share_a_mode(each[0], chain)), None):
            group.append(chain)
        else:
            groups.append([chain])
    if len(groups) < 2:
        return None
    return Modes(groups, column, all(trapped[group[0]] for group in groups[1:]))


def log_masses(run: Run) -> Bounds:
    """The log of a region's mass is its draws' mean log-density plus their entropy."""
    lp = run.stats.get("lp")
    if lp is None or not np.isfinite(lp).all():
        return Bounds.unknown(len(run.chains))
    level = lp.mean(1, dtype=float)
    least, most = entropies(run)
    return Bounds(level + least, level + most)


def entropies(run: Run) -> Bounds:
    """A chain's is at most that of a normal with its draws' covariance.

    By Stam's inequality it is at least that of a normal whose precision is its gradients'
    covariance. Without every gradient, nothing is known.
    """
    if len(run.usable) < run.layout.size:
        return Bounds.unknown(len(run.chains))
    if run.length >= _DRAWS_PER_COLUMN * run.layout.size:
        of_x, of_g = (_log_determinants(values[..., run.usable]) for values in (run.x, run.g))
    else:
        of_x, of_g = (np.log(each.variances).sum(1) for each in (run.of_x, run.of_g))
    # A chain that has not covered its region has too small a spread, and the bounds cross.
    return Bounds(*np.sort(normal_entropy([-of_g, of_x], run.layout.size), axis=0))


def _log_determinants(values: np.ndarray) -> np.ndarray:
    covariances = [np.atleast_2d(np.cov(chain, rowvar=False)) for chain in values]
    return np.linalg.slogdet(covariances)[1]
