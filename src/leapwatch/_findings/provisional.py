"""The evidence of a run's latest iterations, while its chains may not yet be stationary."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from leapwatch._findings.evidence import Evidence, Stage
from leapwatch._geometry import frozen
from leapwatch._geometry.funnel import Funnel, find_funnel
from leapwatch._geometry.mixing import Mixing, rough_mixing
from leapwatch._geometry.modes import Modes, find_modes
from leapwatch._geometry.run import Run
from leapwatch._inspection.inspection import Inspection
from leapwatch._record.record import FEWEST_ROWS
from leapwatch._report.phrasebook import Draft
from leapwatch._report.report import Finding

# With shorter trees than this, neither a ridge nor a bad scale is costing much.
_MANY_STEPS = 30
# On its way in, a chain's gradient shrinks along with whatever else is drifting, as in a funnel.
_FEWEST_FOR_FUNNEL = 150
_FEWEST_FOR_MODES = 100
# NumPyro's warmup ends with this many iterations that adapt only the step size.
_LAST_BUFFER = 50


class Provisional(Evidence):
    """``run`` holds the rows up to ``iteration``."""

    def __init__(self, run: Run, iteration: int, model: Inspection | None = None) -> None:
        super().__init__(run, model)
        self.iteration = iteration
        self._warmup = int(run.settings.get("tuning_steps", 0))

    @property
    def stage(self) -> Stage:
        return Stage.LIVE

    @property
    def is_adapting(self) -> bool:
        """Whether the mass matrix will still change."""
        adapts = bool(self.run.settings.get("adapt_mass_matrix", True))
        return adapts and self.iteration < self._warmup - _LAST_BUFFER

    def qualify(self, finding: Finding) -> Finding:
        iterations = "warmup iterations" if self.iteration <= self._warmup else "iterations"
        opening = f"Likely cause, from {self.iteration:,} {iterations}: "
        finding = replace(finding, message=opening + finding.message)
        # Chains that may not be stationary promise no figure.
        return replace(finding, gain=None) if isinstance(finding, Draft) else finding

    @property
    def _has_many_draws(self) -> bool:
        # A tuned warmup is still changing its variables.
        if self.stuck.all() or self.run.is_tuned:
            return False
        return self.settled.length >= FEWEST_ROWS

    @cached_property
    def stuck(self) -> np.ndarray:
        # In warmup a step size may be tiny for good reason, so only the draws tell.
        return frozen.frozen_chains(self.run)

    @cached_property
    def settled(self) -> Run:
        """The rows from the first at which every chain's density is near what it is now."""
        run = self.moving
        lp = run.stats.get("lp")
        if lp is None:
            return run
        recent = lp[:, -FEWEST_ROWS:]
        # At equilibrium the log-density has a variance of about half the dimension.
        room = 4 * np.maximum(recent.std(1), np.sqrt(run.layout.size / 2))
        has_arrived = lp >= (np.median(recent, axis=1) - room)[:, None]
        start = int(np.argmax(has_arrived, axis=1).max())
        stats = {name: values[:, start:] for name, values in run.stats.items()}
        return replace(run, x=run.x[:, start:], g=run.g[:, start:], stats=stats)

    @cached_property
    def mixing(self) -> Mixing:
        return rough_mixing(self.settled)

    @cached_property
    def slow_columns(self) -> np.ndarray:
        # So few rows cannot tell.
        return np.zeros(self.run.layout.size, bool)

    @cached_property
    def cost_per_draw(self) -> float:
        """No ESS is known yet, so this is the least that it can be."""
        return float(np.mean(self.settled.stats.get("n_steps", 0)))

    @property
    def is_costly(self) -> bool:
        return self.cost_per_draw >= _MANY_STEPS

    @cached_property
    def is_strained(self) -> bool:
        # Every warmup diverges, and its ESS means nothing.
        return self.funnel is not None

    @cached_property
    def funnel(self) -> Funnel | None:
        return find_funnel(self.settled) if self.settled.total >= _FEWEST_FOR_FUNNEL else None

    @cached_property
    def modes(self) -> Modes | None:
        if self.settled.length < _FEWEST_FOR_MODES:
            return None
        return find_modes(self.settled, self.mixing)
