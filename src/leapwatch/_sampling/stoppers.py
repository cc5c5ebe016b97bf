"""Ready-made callbacks that end a run."""

import math
from dataclasses import dataclass, replace

import numpy as np

from leapwatch._driver.recording import Recording
from leapwatch._pickles import stored
from leapwatch._timing.progress import Progress, StopSampling
from leapwatch._timing.timing import Timing

_FEWEST_DRAWS = 100
_LEAST_GROWTH, _MOST_GROWTH = 1.1, 1.5


@stored
@dataclass(frozen=True)
class TimeLimit:
    """A callback that ends the run after the first chunk to finish past ``seconds``.

    The time counts from the call of ``run``, so it includes initialisation and compilation.
    """

    seconds: float

    def __post_init__(self) -> None:
        if not self.seconds >= 0:
            raise ValueError(f"TimeLimit needs zero or more seconds, not {self.seconds!r}.")

    def __call__(self, progress: Progress) -> None:
        if progress.elapsed >= self.seconds:
            raise StopSampling(f"time limit of {self.seconds:g} s reached")


@stored
@dataclass(frozen=True)
class DivergenceLimit:
    """A callback that ends the run once a chain has over ``count`` divergences after warmup."""

    count: int

    def __post_init__(self) -> None:
        if not self.count >= 0:
            raise ValueError(f"DivergenceLimit needs a count of zero or more, not {self.count!r}.")

    def __call__(self, progress: Progress) -> None:
        if progress.phase == "sampling" and progress.divergences > self.count:
            raise StopSampling(
                f"chain {progress.chain} had {progress.divergences} divergences, "
                f"over the limit of {self.count}"
            )


@stored
@dataclass(frozen=True)
class Converged:
    """A callback that ends sampling once every parameter's draws are good enough over all chains.

    The chains wait for each other at each check, so they end at one length, and the same key gives
    the same draws. ``num_samples`` is the most that each makes. Pass it to ``callbacks`` itself.

    Args:
        ess: What ArviZ's bulk and tail ESS must both reach.
        rhat: What its rank-normalised R-hat must not exceed.
    """

    ess: float = 400
    rhat: float = 1.01

    def __post_init__(self) -> None:
        if not (0 < self.ess < math.inf and self.rhat > 1):
            raise ValueError(f"Converged needs an ess above 0 and an rhat above 1, not {self!r}.")

    def __call__(self, progress: Progress) -> None:
        raise TypeError(
            "Converged judges all chains together, so it cannot be called from another callback. "
            "Pass it to callbacks itself."
        )


class ConvergenceChecks:
    """A `Converged` at work on one run.

    Attributes:
        limit: The iteration of the next check, which no chain may pass until then.
    """

    def __init__(self, goal: Converged, recording: Recording) -> None:
        self._goal, self._recording = goal, recording
        done = max(recording.tables["sampling"].lengths)
        self._plan(max(_FEWEST_DRAWS, goal.ess / recording.schedule.chains, done + 1))

    def __call__(self, progress: Progress) -> None:
        recording = self._recording
        if recording.finished or any(tally.iteration < self.limit for tally in recording.tallies):
            return
        ess, rhat = self._measure()
        if ess >= self._goal.ess and rhat <= self._goal.rhat:
            raise StopSampling(f"converged, with ESS {ess:,.0f} and R-hat {rhat:.3f}")
        # Checks grow apart geometrically, by as much as the shortfall allows.
        growth = np.clip(self._goal.ess / max(ess, 1), _LEAST_GROWTH, _MOST_GROWTH)
        self._plan(recording.tables["sampling"].lengths[0] * growth)

    def _plan(self, draws: float) -> None:
        schedule = self._recording.schedule
        self.limit = min(schedule.iteration_of(math.ceil(draws) - 1) + 1, schedule.total)

    def _measure(self) -> tuple[float, float]:
        """The least ESS and the worst R-hat. A site that is constant in all chains is left out."""
        from leapwatch._geometry.columns import build_run
        from leapwatch._geometry.mixing import measure_mixing

        chains = range(self._recording.schedule.chains)
        draws = self._recording.tables["sampling"].block(chains)["draws"]
        with np.errstate(all="ignore"):
            run = build_run({"draws": draws}, {}, {}, {}, chains, Timing())
            run = replace(run, watched=run.watched & (run.of_x.variance != 0))
            if not run.watched.any():
                return 0.0, math.inf
            mixing = measure_mixing(run)
        return float(np.nan_to_num(mixing.ess.min())), float(mixing.rhat.max())
