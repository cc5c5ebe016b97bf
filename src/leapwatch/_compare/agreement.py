"""Whether two runs' draws have the same location and spread, within Monte Carlo error.

The draws of both are ranked together and given normal scores, as for the R-hat of Vehtari et al.
(2021), arXiv:1903.08008. So the test holds for heavy tails, where a mean or an sd has no error.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit
from scipy.stats import rankdata

from leapwatch._geometry.mixing import effective_size
from leapwatch._geometry.run import Run, batches

FALSE_ALARMS = 0.01
# An ESS is itself an estimate, about as good as a variance from this share as many draws.
_FREEDOM = 1 / 6
# Runs that could be this many sds apart unnoticed are not said to agree.
_COARSEST = 1.0


class Agreement(NamedTuple):
    """Of two runs.

    Attributes:
        apart: The columns that differ beyond chance, the clearest first.
        resolution: The shift, in sds, that is just beyond chance in the slowest column.
    """

    apart: np.ndarray
    resolution: float

    @property
    def agrees(self) -> bool | None:
        return False if len(self.apart) else True if self.resolution <= _COARSEST else None


def agreement(
    runs: tuple[Run, Run], least_ess: tuple[float, float], compared: np.ndarray, false_alarms: float
) -> Agreement:
    columns = np.flatnonzero(compared)
    # Each column has two tests, and each test two tails.
    level = false_alarms / (4 * len(columns))
    chances = np.ones(len(columns))
    longer = max(runs, key=lambda run: run.total)
    for part in batches(longer.x[..., : len(columns)]):
        scores = _normal_scores([run.x[..., columns[part]] for run in runs])
        tests = (scores, [np.abs(z) for z in scores])
        chances[part] = np.fmin(*(_chances(terms, least_ess, level) for terms in tests))
    order = np.argsort(chances)[: np.count_nonzero(chances < level)]
    ess = np.minimum(least_ess, [run.total for run in runs])
    error = np.sqrt(np.sum(1 / ess))
    return Agreement(columns[order], float(-stdtrit(_freedom(1 / ess, ess), level) * error))


def _normal_scores(draws: list[np.ndarray]) -> list[np.ndarray]:
    flat = [x.reshape(-1, x.shape[2]) for x in draws]
    ranks = rankdata(np.concatenate(flat), axis=0)
    scores = np.split(ndtri((ranks - 0.5) / len(ranks)), [len(flat[0])])
    return [z.reshape(x.shape) for z, x in zip(scores, draws, strict=True)]


def _chances(terms: list[np.ndarray], least_ess: tuple[float, float], level: float) -> np.ndarray:
    """For each column, the one-sided chance of means this far apart; 1 if it is over ``level``."""
    totals = np.array([[x.shape[0] * x.shape[1]] for x in terms])
    gap = np.abs(terms[0].mean((0, 1)) - terms[1].mean((0, 1)))
    own = np.stack([x.var((0, 1)) for x in terms])
    # A run that saw little of a rare value understates its own variance.
    variances = np.maximum(own, (own * totals).sum(0) / totals.sum())
    chances = np.ones(len(gap))
    # ESS is slow to find, and needed only where independent draws would be too far apart.
    if len(large := np.flatnonzero(gap > -ndtri(level) * np.sqrt((variances / totals).sum(0)))):
        found = np.stack([effective_size(x[..., large]) for x in terms])
        # A column that stood still has no ESS of its own.
        still = np.stack([np.ptp(x[..., large], axis=(0, 1)) == 0 for x in terms])
        ess = np.minimum(np.where(still, np.array(least_ess)[:, None], found), totals)
        squares = np.maximum(variances[:, large], 1e-12) / ess
        chances[large] = stdtr(_freedom(squares, ess), -gap[large] / np.sqrt(squares.sum(0)))
    return chances


def _freedom(squared_errors: np.ndarray, ess: np.ndarray) -> np.ndarray:
    """Welch's degrees of freedom for a difference."""
    own = np.maximum(_FREEDOM * ess, 1)
    return squared_errors.sum(0) ** 2 / (squared_errors**2 / own).sum(0)
