"""ArviZ's R-hat and ESS for every column, and the limits that they should meet."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpyro.diagnostics
from scipy.special import chdtri

from leapwatch._geometry.run import Run, batches, by_batch
from leapwatch._timing.progress import ESS_PER_CHAIN

# A short run cannot reach the usual ESS, however well it mixes.
_ESS_SHARE = 0.1
_FALSE_ALARMS = 0.01
# ArviZ takes a millisecond or more for each column, so past this many only the worst are measured.
_MOST_COLUMNS = 3000
_PIECES = 10


@dataclass(frozen=True)
class Mixing:
    """By column. One that is not measured has an infinite ESS and an R-hat of 1.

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
        return np.fmin(self.bulk, self.tail)

    def kind(self, column: int) -> str:
        """Which of the two ESS is the smaller."""
        return "tail" if self.tail[column] < self.bulk[column] else "bulk"

    @property
    def poor(self) -> np.ndarray:
        # Written so that a NaN fails.
        return ~((self.ess >= self.least_ess) & (self.rhat <= self.most_rhat))


def measure_mixing(run: Run) -> Mixing:
    bulk, tail, rhat = (np.full(run.layout.size, value) for value in (np.inf, np.inf, 1.0))
    chosen = _suspects(run)
    for part in batches(run.x[..., : len(chosen)]):
        columns = chosen[part]
        if not len(columns):
            continue
        x = run.x[..., columns]
        bulk[columns] = _by_column("ess", x, method="bulk")
        tail[columns] = _by_column("ess", x, method="tail", prob=(0.05, 0.95))
        # ArviZ gives no R-hat for one chain, so its halves stand in for two.
        half = run.length // 2
        chains = x if len(x) > 1 else np.concatenate([x[:, :half], x[:, -half:]])
        rhat[columns] = _by_column("rhat", chains)
        if (whole := run.discrete[columns]).any():
            # Folding an evenly split indicator leaves a constant, and its tails are its bulk.
            rhat[columns[whole]] = _by_column("rhat", chains[..., whole], method="z_scale")
    tail[run.discrete] = np.inf
    # ArviZ counts every draw of a constant as effective, and its R-hat there is rounding noise.
    still = run.watched & (run.of_x.variances == 0).all(0)
    bulk[still], rhat[still] = 1, np.nan

    return _with_limits(run, bulk, tail, rhat)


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
    chance = chdtri(halves - 1, _FALSE_ALARMS / max(run.watched.sum(), 1)) / (halves - 1)
    return np.fmax(1.01, np.sqrt(1 + chance * halves / ess))


def _suspects(run: Run) -> np.ndarray:
    """The columns to measure: those whose level or spread differs most between pieces of chains."""
    watched = np.flatnonzero(run.watched)
    if len(watched) <= _MOST_COLUMNS:
        return watched

    def unevenness(x: np.ndarray) -> np.ndarray:
        x = x[:, : run.length - run.length % _PIECES]
        both = np.stack([x, np.abs(x - x.mean((0, 1)))])
        pieces = both.reshape(2, len(x) * _PIECES, -1, x.shape[2]).mean(2)
        return np.max(pieces.var(1) / both.var((1, 2)), axis=0)

    scores = np.nan_to_num(by_batch(unevenness, run.x)[watched], nan=np.inf)
    return np.sort(watched[np.argsort(-scores)[:_MOST_COLUMNS]])


def effective_size(values: np.ndarray) -> np.ndarray:
    """The ESS of the mean of each column of an array of shape (chain, draw, column)."""
    half, total = values.shape[1] // 2, values.shape[0] * values.shape[1]
    found = numpyro.diagnostics.effective_sample_size(
        np.concatenate([values[:, :half], values[:, -half:]])
    )
    # Draws that alternate can give any figure, even a negative one. Stan has the same cap.
    most = total * np.log10(total)
    return np.where(found < 0, most, np.minimum(found, most))


def _by_column(statistic: str, values: np.ndarray, **options: Any) -> np.ndarray:
    # ArviZ takes seconds to import, which a run that is being watched cannot spare.
    from leapwatch._compat.arviz import of_each_column

    # Each column's draws are made contiguous, since ArviZ takes them one column at a time.
    columns = np.ascontiguousarray(np.moveaxis(values, 2, 0), float)
    return of_each_column(statistic, columns, **options)
