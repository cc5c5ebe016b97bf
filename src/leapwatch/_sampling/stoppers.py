"""Ready-made callbacks that end a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from leapwatch._driver.state import RunState
from leapwatch._pickles import stored
from leapwatch._timing.progress import Progress, StopSampling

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
    """A callback that ends sampling once the draws can be trusted, and are as good as asked.

    A run that diverges, has a stuck site, or would fail `diagnose` in any other way that its draws
    show is never ended as converged.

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
    """A `Converged` at work on one run."""

    def __init__(self, goal: Converged, run: RunState, note_adaptation: Callable[[], None]) -> None:
        self._goal, self._run, self._note_adaptation = goal, run, note_adaptation
        done = max(run.rows["sampling"].lengths)
        self._plan(max(_FEWEST_DRAWS, goal.ess / run.schedule.chains, done + 1))

    def __call__(self, progress: Progress) -> None:
        run = self._run
        if run.finished or any(tally.iteration < self.limit for tally in run.tallies):
            return
        with np.errstate(all="ignore"):
            ess, rhat, is_done = self._measure()
        if is_done:
            raise StopSampling(f"converged, with ESS {ess:,.0f} and R-hat {rhat:.3f}")
        # Where the ESS is not what is lacking, checking often would not help.
        shortfall = self._goal.ess / max(ess, 1) if ess < self._goal.ess else _MOST_GROWTH
        # Checks grow apart geometrically, by as much as the shortfall allows.
        growth = np.clip(shortfall, _LEAST_GROWTH, _MOST_GROWTH)
        self._plan(run.rows["sampling"].lengths[0] * growth)

    def _plan(self, draws: float) -> None:
        self._draws = math.ceil(draws)

    @property
    def limit(self) -> int:
        """The iteration of the next check, which no chain may pass until then."""
        schedule = self._run.schedule
        return min(schedule.iteration_of(self._draws - 1) + 1, schedule.total)

    def _measure(self) -> tuple[float, float, bool]:
        """The least ESS, the worst R-hat, and whether the run may end."""
        from leapwatch._findings.evidence import Evidence
        from leapwatch._findings.resolver import examine
        from leapwatch._geometry.columns import run_of
        from leapwatch._geometry.mixing import measure_mixing

        self._note_adaptation()
        run = run_of(self._run.record())
        mixings = [measure_mixing(each) for each in (run, run.constrained) if each]
        ess = min(float(np.nan_to_num(each.ess.min(initial=np.inf))) for each in mixings)
        rhat = float(np.max([each.rhat.max(initial=1) for each in mixings]))
        if not (ess >= self._goal.ess and rhat <= self._goal.rhat):
            return ess, rhat, False
        return ess, rhat, bool(examine(Evidence(run)).verdict.trustworthy)
