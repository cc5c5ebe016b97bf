"""The quantities that several detectors share, each computed once and only when it is asked for."""

from collections.abc import Callable, Sequence
from enum import Flag, auto
from functools import cached_property

import numpy as np

from leapwatch._findings.outcome import Lacking, NotRun
from leapwatch._geometry import frozen, health
from leapwatch._geometry.convergence import Convergence, measure_convergence
from leapwatch._geometry.funnel import Funnel, find_funnel, is_cut_off
from leapwatch._geometry.mixing import Mixing, measure_mixing
from leapwatch._geometry.modes import Modes, find_modes
from leapwatch._geometry.run import FEWEST_DRAWS, Run
from leapwatch._inspection.inspection import Exploration, Inspection
from leapwatch._inspection.posterior import ModelAtDraws
from leapwatch._record.record import FEWEST_FOR_GEOMETRY
from leapwatch._report.phrasebook import Phrasebook
from leapwatch._report.report import Finding

NO_MODEL = "the model's code"
# Chains this far apart have not found the posterior.
_LOST_RHAT = 1.2
# Gradients for an effective draw. A run that is cheaper needs no change to its model.
_COSTLY = 100


class Stage(Flag):
    """When detectors run: before sampling, on a run's latest iterations, or on its draws."""

    CHECK = auto()
    LIVE = auto()
    DIAGNOSE = auto()


class Need(Flag):
    """What a detector reads."""

    NOTHING = 0
    # The model's traced program, and its compiled density.
    MODEL = auto()
    DENSITY = auto()
    # A few draws, and enough of them from chains that move to judge the geometry by.
    DRAWS = auto()
    MANY_DRAWS = auto()
    GRADIENTS = auto()
    # The unconstrained draws of every latent site of the model.
    POSITIONS = auto()


class Evidence:
    """A run, a model, or both.

    Args:
        failures: The divergences that were replayed.
        as_moved: For a tuned run, a function that gives it in the variables that its sampler used.
    """

    def __init__(
        self,
        run: Run | None = None,
        model: Inspection | None = None,
        failures: Sequence[health.Failure] = (),
        as_moved: Callable[[Run], Run] | None = None,
    ) -> None:
        self._run, self._model = run, model
        self.failures, self._as_moved = failures, as_moved

    @property
    def stage(self) -> Stage:
        return Stage.CHECK if self._run is None else Stage.DIAGNOSE

    @property
    def run(self) -> Run:
        assert self._run, "The detector's row must ask for draws."
        return self._run

    @property
    def has_model(self) -> bool:
        return self._model is not None

    @property
    def model(self) -> Inspection:
        assert self._model, "The detector's row must ask for the model."
        return self._model

    @property
    def exploration(self) -> Exploration:
        assert isinstance(self._model, Exploration), "The detector's row must be for CHECK alone."
        return self._model

    @property
    def words(self) -> Phrasebook:
        return self._run.words if self._run else self.model.target.wording

    def qualify(self, finding: Finding) -> Finding:
        """The finding, with any doubt that is due to this kind of evidence."""
        return finding

    def lacks(self, needs: Need) -> NotRun | None:
        """Why a detector with these needs cannot run, if it cannot."""
        if needs & (Need.MODEL | Need.DENSITY | Need.POSITIONS) and not self.has_model:
            return Lacking(NO_MODEL)
        if Need.DENSITY in needs and self.model.is_too_large:
            return Lacking("the model's numbers (its program is too large)")
        if Need.GRADIENTS in needs and not self.run.gradient_sites:
            return Lacking("geometry and bias (no gradients)")
        if Need.POSITIONS in needs and not self._has_positions:
            return Lacking("the model's shape (not every site has gradients)")
        if needs & (Need.DRAWS | Need.MANY_DRAWS) and not self.run.layout.size:
            return NotRun("no parameter moves")
        if Need.DRAWS in needs and self.run.length < FEWEST_DRAWS:
            return self._too_few
        if Need.MANY_DRAWS in needs and not self._has_many_draws:
            return self._too_few
        return None

    @property
    def _too_few(self) -> NotRun:
        return NotRun(f"there are too few, as each chain needs {FEWEST_FOR_GEOMETRY}")

    @property
    def _has_many_draws(self) -> bool:
        return self.run.length >= FEWEST_FOR_GEOMETRY and not self.stuck.all()

    @property
    def _has_positions(self) -> bool:
        return set(self.model.target.layout.shapes) <= set(self.run.gradient_sites)

    @cached_property
    def stuck(self) -> np.ndarray:
        """Flags for the chains that have stopped as a whole."""
        return frozen.frozen_chains(self.run) | frozen.collapsed_chains(self.run)

    @cached_property
    def moving(self) -> Run:
        """The other chains, if there are any."""
        if self.stuck.all() or not self.stuck.any():
            return self.run
        return self.run.only(~self.stuck)

    @cached_property
    def settled(self) -> Run:
        """The rows by which the posterior's shape is judged."""
        return self.moving

    @cached_property
    def mixing(self) -> Mixing:
        return measure_mixing(self.settled)

    @cached_property
    def convergence(self) -> Convergence:
        return measure_convergence(self.settled)

    @cached_property
    def slow_columns(self) -> np.ndarray:
        """Flags for those that mix badly even for a run of this length."""
        return self.mixing.poor & self.convergence.failing

    @cached_property
    def least_ess(self) -> float | None:
        """The smallest bulk ESS, if there are draws to measure it by."""
        if self.lacks(Need.DRAWS) or self.stuck.all() or not np.isfinite(self.mixing.bulk).any():
            return None
        return float(np.nanmin(self.mixing.bulk))

    @cached_property
    def cost_per_draw(self) -> float | None:
        """Gradients per effective draw, if they were counted."""
        count = self.settled.gradient_count
        return count / self.least_ess if count and self.least_ess else None

    @property
    def is_costly(self) -> bool:
        return self.cost_per_draw is None or self.cost_per_draw > _COSTLY

    @property
    def is_lost(self) -> bool:
        """Whether some chain is stuck, or they are far apart."""
        if self.lacks(Need.DRAWS):
            return False
        return bool(self.stuck.any() or np.nanmax(self.mixing.rhat, initial=1) > _LOST_RHAT)

    @cached_property
    def is_strained(self) -> bool:
        """Whether the sampler shows that some shape of the posterior is in its way.

        Most posteriors narrow somewhere. That does harm only if the chains cannot follow.
        """
        run = self.settled
        if run.divergences is None or run.diverges_often or self.slow_columns.any():
            return True
        if health.is_capped(run) or health.low_on_energy(run).any():
            return True
        if self.funnel is None:
            return False
        is_slow = bool(self.convergence.failing[self.funnel.driver])
        return is_slow or is_cut_off(self.as_sampled, self.funnel)

    @cached_property
    def as_sampled(self) -> Run:
        """In the variables that the sampler moved in, where they are known."""
        return self._as_moved(self.settled) if self._as_moved else self.settled

    @property
    def knows_sampled_variables(self) -> bool:
        return self._as_moved is not None or not self.run.is_tuned

    @cached_property
    def funnel(self) -> Funnel | None:
        return find_funnel(self.as_sampled)

    @cached_property
    def modes(self) -> Modes | None:
        return find_modes(self.settled, self.mixing)

    @cached_property
    def posterior(self) -> ModelAtDraws:
        return ModelAtDraws(self.model.target, self.settled)

    @property
    def rightly_non_centred(self) -> set[str]:
        """Standardised sites and their scales: a funnel among these has no other form to take."""
        if self.lacks(Need.POSITIONS):
            return set()
        return {site for product in self.posterior.scaled for site in (product.site, product.by)}
