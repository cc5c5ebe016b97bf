"""What an effective draw cost in each run, and how well that is known."""

import math
from typing import NamedTuple

import numpy as np

from leapwatch._geometry.mixing import ESS_VARIANCE, measure_mixing
from leapwatch._geometry.run import Run

# Standard errors on each side of a ratio.
_ERRORS = 2
# Runs are timed at different moments, and no run's own error shows how the machine changed.
_LEAST_TIMING_ERROR = 0.1
# For a run that was timed in one piece, and so has no error of its own.
_UNKNOWN_TIMING_ERROR = 0.3


class Measured(NamedTuple):
    """A positive figure, NaN if it is not known, with the standard error of its logarithm."""

    value: float = math.nan
    error: float = 0.0
    is_upper_bound: bool = False
    is_lower_bound: bool = False

    def per(self, other: "Measured") -> "Measured":
        error = math.hypot(self.error, other.error)
        return Measured(self.value / other.value, error, self.is_upper_bound, other.is_upper_bound)


class Gain(NamedTuple):
    """How many times less something costs, with the range that chance and any bound leave open."""

    times: float
    low: float
    high: float

    @classmethod
    def of(cls, before: Measured, after: Measured) -> "Gain":
        times, error, *_ = before.per(after)
        if math.isnan(times):
            return cls(times, times, times)
        factor = math.exp(_ERRORS * error)
        low = 0.0 if before.is_upper_bound or after.is_lower_bound else times / factor
        high = math.inf if after.is_upper_bound or before.is_lower_bound else times * factor
        return cls(times, low, high)


class Costs(NamedTuple):
    """A run after warmup. ``gradients`` and ``seconds`` are for one effective draw."""

    ess: Measured
    per_gradient: Measured
    gradients: Measured
    seconds: Measured

    @classmethod
    def of(cls, run: Run, ess: Measured) -> "Costs":
        timing = run.timing.sampling or run.timing
        count, luck = run.gradient_count or math.nan, _between_chains(run)
        by_gradient = bool(timing.gradient and (run.gradient_count or not run.length))
        each = timing.gradient if by_gradient else timing.iteration
        per_gradient = seconds = Measured()
        if each and each.seconds > 0:
            error = each.stderr / each.seconds if each.stderr < math.inf else _UNKNOWN_TIMING_ERROR
            error = max(error, _LEAST_TIMING_ERROR)
            total = each.seconds * (count if by_gradient else run.total * run.thinning)
            seconds = Measured(total, math.hypot(error, luck), each.is_upper_bound)
            cost = each.seconds if by_gradient else total / count
            per_gradient = Measured(cost, error, each.is_upper_bound)
        return cls(ess, per_gradient, Measured(count, luck).per(ess), seconds.per(ess))


def least_ess(run: Run) -> Measured:
    """The least bulk ESS of the columns that the run watches."""
    bulk = measure_mixing(run).bulk
    if not np.isfinite(bulk).any():
        return Measured()
    least = float(np.nanmin(bulk))
    # Where draws alternate, the autocorrelations nearly cancel and their errors do not.
    error = math.sqrt(ESS_VARIANCE / least) * max(least / run.total, 1)
    # The least of many like figures is low by chance, and the more so the noisier they are.
    rivals = np.count_nonzero(bulk <= least * math.exp(2 * _ERRORS * error))
    error *= math.sqrt(1 + 2 * math.log(rivals) / _ERRORS**2)
    # Chains that have hardly mixed may be any amount worse than they look, but not much better.
    return Measured(least, min(error, 1.0), is_upper_bound=least < ESS_VARIANCE)


def _between_chains(run: Run) -> float:
    """The relative error of the gradient count: each chain adapts to a step size of its own."""
    steps = run.stats.get("n_gradients", run.stats.get("n_steps"))
    if steps is None or len(steps) < 2 or not run.gradient_count:
        return 0.0
    totals = steps.sum(1, dtype=float)
    return float(totals.std(ddof=1) / totals.mean() / math.sqrt(len(totals)))
