"""Rank-normalised R-hat and ESS for every column, and the limits that they should meet.

The statistics are those of Vehtari et al. (2021), arXiv:1903.08008.
"""

from dataclasses import dataclass

import numpy as np
import numpyro.diagnostics
from scipy.special import chdtri, ndtri

from leapwatch._geometry.blocks import batches, by_batch
from leapwatch._geometry.run import Run
from leapwatch._timing.progress import ESS_PER_CHAIN

# A short run cannot reach the usual ESS, however well it mixes.
_ESS_SHARE = 0.1
FALSE_ALARMS = 0.005
# Summing M lags of the autocorrelation gives a relative variance of (4M + 2) ÷ draws: Madras and
# Sokal (1988), J. Stat. Phys. 50. The sum runs to about three autocorrelation times, so the
# variance of the log of an ESS is this over the ESS.
ESS_VARIANCE = 12
USUAL_RHAT = 1.01
# With only so many draws a chain, chains that agree reach this R-hat.
_ROUGH_DRAWS, ROUGH_RHAT = 500, 1.05
_TAILS = (0.05, 0.95)
# By each statistic, so many of the worst columns get ArviZ's own ESS, if one is within this factor
# of the limit.
_QUOTED, _NEAR = 8, 1.25


@dataclass(frozen=True)
class Mixing:
    """By column. One that is not watched has an infinite ESS and an R-hat of 1.

    Attributes:
        least_ess: What both ESS should reach.
        most_rhat: What chance can give among this many columns, at that ESS.
    """

    bulk: np.ndarray
    tail: np.ndarray
    rhat: np.ndarray
    least_ess: float
    most_rhat: float

    @property
    def ess(self) -> np.ndarray:
        return np.minimum(self.bulk, self.tail)

    def kind(self, column: int) -> str:
        """Which of the two ESS is the smaller."""
        return "tail" if self.tail[column] < self.bulk[column] else "bulk"

    @property
    def poor(self) -> np.ndarray:
        # Written so that a NaN fails.
        return ~((self.ess >= self.least_ess) & (self.rhat <= self.most_rhat))


def measure_mixing(run: Run) -> Mixing:
    if "mixing" not in run.measured:
        run.measured["mixing"] = _measure(run)
    return run.measured["mixing"]


def _measure(run: Run) -> Mixing:
    """ArviZ takes columns one at a time, which is too slow for many thousands.

    So all are measured in batches, with NumPyro's estimators. Its ESS can differ a little, so the
    worst columns are measured again to match ``az.summary``, if they come near to failing.
    """
    found = np.tile([[np.inf], [np.inf], [1.0]], run.layout.size)
    for part in batches(run.x):
        if (watched := run.watched[part]).any():
            found[:, part][:, watched] = _in_a_batch(run.x[..., part][..., watched])
    bulk, tail, rhat = found
    worst = np.unique(np.argsort([bulk, tail, -rhat])[:, :_QUOTED])
    # ArviZ's tails of a discrete site may be constants.
    worst = worst[np.isfinite(found[:, worst]).all(0) & ~run.discrete[worst]]
    if found[:2, worst].min(initial=np.inf) < _NEAR * _with_limits(run, *found).least_ess:
        bulk[worst] = _arviz_ess(run.x[..., worst], method="bulk")
        tail[worst] = _arviz_ess(run.x[..., worst], method="tail", prob=_TAILS)
    tail[run.discrete] = np.inf
    still = run.watched & (run.of_x.variances == 0).all(0)
    bulk[still], rhat[still] = 1, np.nan
    return _with_limits(run, bulk, tail, rhat)


def _in_a_batch(x: np.ndarray) -> np.ndarray:
    """The bulk ESS, tail ESS and R-hat of each column."""
    scores, folded, *tails = rank_statistics(x)
    # Where draws pile up on one value, a tail or the folded draws can be constant and give NaN.
    tail = np.fmin(*map(effective_size, tails))
    rhat = np.fmax(*map(numpyro.diagnostics.split_gelman_rubin, (scores, folded)))
    return np.stack([effective_size(scores), np.where(np.isnan(tail), np.inf, tail), rhat])


def some_draws(run: Run) -> dict[str, np.ndarray]:
    """Each site in the user's units, cut to each chain's last few hundred draws."""
    return {site: np.asarray(draws[:, -_ROUGH_DRAWS:]) for site, draws in run.draws.items()}


def worst_rhat(draws: np.ndarray) -> float:
    """Of a site's elements. A constant one has none, and is passed over."""

    def rhat(x: np.ndarray) -> np.ndarray:
        return np.fmax(*map(numpyro.diagnostics.split_gelman_rubin, rank_statistics(x)[:2]))

    return float(np.nanmax(by_batch(rhat, draws.reshape(*draws.shape[:2], -1)), initial=1))


def rank_statistics(x: np.ndarray) -> tuple[np.ndarray, ...]:
    """The draws' normal scores, those of their distances from the median, and each tail's flags."""
    flat = x.reshape(-1, x.shape[2])
    low, median, high = np.quantile(flat, [_TAILS[0], 0.5, _TAILS[1]], axis=0)
    scores = normal_scores(flat).reshape(x.shape)
    folded = normal_scores(np.abs(flat - median)).reshape(x.shape)
    return scores, folded, (x <= low).astype(float), (x <= high).astype(float)


def normal_scores(values: np.ndarray) -> np.ndarray:
    """The normal quantile of each value's rank in its column, with Blom's offset."""
    count = len(values)
    columns = np.ascontiguousarray(values.reshape(count, -1).T)
    order = np.argsort(columns)
    ordered = np.take_along_axis(columns, order, axis=1)
    # Equal values share the mean of their first and last places, which is a multiple of a half.
    places, differs = np.arange(count), ordered[:, 1:] != ordered[:, :-1]
    edge = np.ones((len(columns), 1), bool)
    first = np.maximum.accumulate(np.where(np.hstack([edge, differs]), places, 0), axis=1)
    ends = np.where(np.hstack([differs, edge]), places, count)
    last = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1]
    ranks = 1 + np.arange(2 * count - 1) / 2
    scores = np.empty(columns.shape)
    np.put_along_axis(scores, order, ndtri((ranks - 3 / 8) / (count + 1 / 4))[first + last], axis=1)
    scores[np.isnan(ordered[:, -1])] = np.nan
    return scores.T.reshape(values.shape)


def rough_mixing(run: Run) -> Mixing:
    """NumPyro's plain ESS and split R-hat, which are quick enough to take during a run."""
    ess = np.where(run.watched, by_batch(effective_size, run.x), np.inf)
    rhat = np.where(run.watched, by_batch(numpyro.diagnostics.split_gelman_rubin, run.x), 1.0)
    return _with_limits(run, ess, ess, rhat)


def _with_limits(run: Run, bulk: np.ndarray, tail: np.ndarray, rhat: np.ndarray) -> Mixing:
    least = min(ESS_PER_CHAIN * len(run.chains), _ESS_SHARE * run.total)
    return Mixing(bulk, tail, rhat, least, float(rhat_by_chance(run, np.array(least))))


def rhat_by_chance(run: Run, ess: np.ndarray) -> np.ndarray:
    """The R-hat that chains which agree can reach at this ESS, among this many columns."""
    # Between m half-chains, (R-hat² − 1) × ESS ÷ m is about a chi-square over its m − 1 degrees.
    halves = 2 * max(len(run.chains), 2)
    chance = chdtri(halves - 1, FALSE_ALARMS / max(run.watched.sum(), 1)) / (halves - 1)
    return np.fmax(USUAL_RHAT, np.sqrt(1 + chance * halves / ess))


def effective_size(values: np.ndarray) -> np.ndarray:
    """The ESS of the mean of each column of an array of shape (chain, draw, column)."""
    half, total = values.shape[1] // 2, values.shape[0] * values.shape[1]
    found = numpyro.diagnostics.effective_sample_size(
        np.concatenate([values[:, :half], values[:, -half:]])
    )
    # Draws that alternate can give any figure, even a negative one. Stan has the same cap.
    most = total * np.log10(total)
    return np.where(found < 0, most, np.minimum(found, most))


def _arviz_ess(values: np.ndarray, **options: object) -> np.ndarray:
    # ArviZ takes seconds to import, which a sound run is spared.
    from leapwatch._compat.arviz import ess_of_each_column

    # Each column's draws are made contiguous, since ArviZ takes them one column at a time.
    columns = np.ascontiguousarray(np.moveaxis(values, 2, 0), float)
    return ess_of_each_column(columns, **options)
