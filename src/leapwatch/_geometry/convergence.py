"""Which columns fail R-hat or ESS, once chance among so many is allowed for.

The usual ESS falls whenever the chains' means differ, so among thousands of sound columns a few
get a poor R-hat and a poor ESS together. Each column that fails is therefore measured again with
every half-chain centred on its own mean. That ESS says how far apart chance can put the means.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from leapwatch._geometry.blocks import batches
from leapwatch._geometry.mixing import (
    ESS_VARIANCE,
    FALSE_ALARMS,
    USUAL_RHAT,
    Mixing,
    effective_size,
    measure_mixing,
    rank_statistics,
    rhat_by_chance,
)
from leapwatch._geometry.run import Run
from leapwatch._timing.progress import ESS_PER_CHAIN

# No R-hat above the first passes as chance, and none above the second as a mere lack of draws.
_MOST_RHAT, _APART_RHAT = 1.05, 1.1
# A column is compared with the typical one only among this many.
_FEWEST_PEERS = 10


@dataclass(frozen=True)
class Convergence:
    """Flags by column.

    Attributes:
        apart: The chains disagree by more than their own autocorrelation can account for.
        short: They may well agree, but there are too few effective draws.
        needed: What both ESS should reach.
    """

    mixing: Mixing
    apart: np.ndarray
    short: np.ndarray
    needed: int

    @property
    def failing(self) -> np.ndarray:
        return self.apart | self.short

    @property
    def has_outliers(self) -> bool:
        """Whether some column would fail the usual limits, were it the only one."""
        return bool(self.mixing.ess.min() < self.needed or self.mixing.rhat.max() > USUAL_RHAT)


class _Within(NamedTuple):
    """ESS by column within the half-chains. NaN for a column that was not measured."""

    bulk: np.ndarray
    tail: np.ndarray
    folded: np.ndarray


def measure_convergence(run: Run) -> Convergence:
    if "convergence" not in run.measured:
        run.measured["convergence"] = _measure(run)
    return run.measured["convergence"]


def _measure(run: Run) -> Convergence:
    mixing, needed = measure_mixing(run), ESS_PER_CHAIN * len(run.chains)
    rhat = mixing.rhat
    # R-hat also compares spreads, for which even NUTS has at most half as many effective draws.
    ess = np.clip(np.nan_to_num(mixing.ess), 1, run.total / 2)
    # Each test is written so that a NaN fails it.
    is_high = ~(rhat <= np.minimum(rhat_by_chance(run, ess), _MOST_RHAT))
    is_low = ~(mixing.ess >= needed)
    # In a very short run, chance alone can give more than the usual limit.
    is_far = ~(rhat <= max(_APART_RHAT, mixing.most_rhat))

    within = _within_chains(run, np.flatnonzero((is_high | is_low) & ~is_far))
    steady = np.fmin(within.bulk, within.folded)
    by_chance = rhat <= np.minimum(rhat_by_chance(run, steady), _MOST_RHAT)
    is_typical = _like_its_peers(run, within.bulk, mixing.bulk, needed)
    is_typical &= _like_its_peers(run, within.tail, mixing.tail, needed)
    failing = (is_high & ~by_chance) | (is_low & ~(by_chance & is_typical))
    # Within a chain the slowest drifts do not show, so that ESS may be twice too high.
    apart = failing & (is_far | (rhat > rhat_by_chance(run, steady / 2)))
    return Convergence(mixing, apart, failing & ~apart, needed)


def _within_chains(run: Run, columns: np.ndarray) -> _Within:
    def centred_ess(values: np.ndarray) -> np.ndarray:
        halves = np.array_split(values, 2, axis=1)
        centred = [half - half.mean(1, keepdims=True) for half in halves]
        return effective_size(np.concatenate(centred, axis=1))

    found = np.full((3, run.layout.size), np.nan)
    for part in batches(np.broadcast_to(0.0, (run.total, len(columns)))):
        if len(chosen := columns[part]):
            scores, folded, *tails = map(centred_ess, rank_statistics(run.x[..., chosen]))
            found[:, chosen] = scores, np.fmin(*tails), folded
    return _Within(*found)


def _like_its_peers(run: Run, own: np.ndarray, every: np.ndarray, needed: int) -> np.ndarray:
    """Whether a column's ESS is within chance of the median of its site, and that is enough."""
    measured = run.watched & np.isfinite(every)
    if measured.sum() < _FEWEST_PEERS:
        return np.zeros(run.layout.size, bool)
    typical = np.full(run.layout.size, np.median(every[measured]))
    for span in run.layout.spans.values():
        if measured[span].sum() >= _FEWEST_PEERS:
            typical[span] = np.median(every[span][measured[span]])
    errors = -ndtri(FALSE_ALARMS / measured.sum())
    least = typical * np.exp(-errors * np.sqrt(ESS_VARIANCE / typical))
    return (typical >= needed) & (own >= least)
