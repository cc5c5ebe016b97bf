"""What only the model can tell: whether its gradient is right, why it diverged, what it costs."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpyro.infer import HMC, BarkerMH

from leapwatch._benchmark.operations import OperationCost, may_have_a_cure, time_operations
from leapwatch._benchmark.passes import gradient_cost
from leapwatch._benchmark.rewrites.search import slow_code
from leapwatch._benchmark.rewrites.trial import Trial
from leapwatch._compat import numpyro as private
from leapwatch._driver.observations import all_finite
from leapwatch._driver.results import state_of
from leapwatch._findings.evidence import Evidence
from leapwatch._findings.model.large_program import large_program
from leapwatch._findings.model.no_data import prior_remark
from leapwatch._geometry.health import Failure
from leapwatch._geometry.run import Run
from leapwatch._inspection.inspection import Inspection
from leapwatch._inspection.target import Target
from leapwatch._model.layout import spaced
from leapwatch._model.model import Model
from leapwatch._model.translated import translation_of
from leapwatch._model.trees import named_leaves
from leapwatch._record.record import Record
from leapwatch._replay.trajectory import Trajectory
from leapwatch._replay.transitions import find_transition
from leapwatch._report.report import Finding
from leapwatch._sampling.mcmc import request_of
from leapwatch._timing.running import Estimate
from leapwatch._trace.pymc_fit import PymcFit
from leapwatch._types import Args, Density, Kwargs, Position, PyTree
from leapwatch._warmup.moved import as_moved
from leapwatch._wrapper.wrapper import unwrap

_MOST_DRAWS = 16
_MOST_REPLAYS = 8


class SampledDensity:
    """The density behind a run of NUTS, HMC or BarkerMH."""

    def __init__(
        self, model: Any, arguments: tuple[Args, Kwargs], ends: PyTree, mcmc: Any = None
    ) -> None:
        """``ends`` has each chain's last position. With no ``model``, there is a potential."""
        self._model, self._arguments, self._mcmc = model, arguments, mcmc
        self._structure: Any = jax.tree.structure(ends)
        self._ends = named_leaves(ends)
        self._position = {site: z[0] for site, z in self._ends.items()}
        self._settings = private.kernel_settings(mcmc.sampler) if mcmc else {}
        self._forward = self._settings.get("forward_mode_differentiation", False)
        # What could not be looked at.
        self.notes: list[str] = []
        self.is_double = any(z.dtype == np.float64 for z in self._ends.values())
        by_name = type(ends) is dict and ends.keys() == self._ends.keys()
        self.flat_order = None if by_name else tuple(self._ends)

    @classmethod
    def of(cls, source: Any) -> "SampledDensity | None":
        """``None`` unless the sampler moves every site by the gradient of one density."""
        kernel, state = getattr(source, "sampler", None), getattr(source, "last_state", None)
        if not isinstance(kernel, HMC | BarkerMH) or state is None:
            return None
        lead = () if np.ndim(state.potential_energy) else (None,)
        ends = jax.tree.map(lambda z: np.asarray(z)[(*lead, ...)], state.z)
        return cls(private.model_of(kernel), private.last_arguments(source), ends, source)

    @classmethod
    def of_fit(cls, fit: PymcFit, record: Record) -> "SampledDensity | None":
        """``None`` if JAX does not give the density that PyMC sampled. The record then says why."""
        try:
            model = fit.translated()
        except ValueError as error:
            record.note_skipped(f"the model in JAX ({str(error).partition('. ')[0].rstrip('.')})")
            return None
        ends = {site: x[:, -1] for site, x in record.block()["positions"].items()}
        return cls(model, ((), {}), ends)

    def evidence(self, run: Run) -> Evidence:
        failures = self._replayed(run)
        if self._model is None:
            return Evidence(run, None, failures, self._as_moved(run))
        failures = list(map(self._excusing_rounding, failures))
        points = [*self._draws(run), *(f.position for f in failures if f.nonfinite)]
        strategy = self._mcmc and self._mcmc.sampler.model and self._settings.get("init_strategy")
        positions = list(map(self._target.layout.join, points))
        inspection = Inspection(self._target, positions, strategy or None)
        return Evidence(run, inspection, failures, self._as_moved(run))

    def _excusing_rounding(self, failure: Failure) -> Failure:
        """A path that flies out until a transform rounds is no fault of the model's."""
        target = self._target
        if failure.nonfinite and target.is_rounded_off_support(
            target.layout.join(failure.position)
        ):
            return replace(failure, nonfinite=False)
        return failure

    def _as_moved(self, run: Run) -> Callable[[Run], Run] | None:
        """For a tuned run that stored every position, the way to its sampler's variables."""
        state = state_of(self._mcmc)
        if not (run.is_tuned and state and self._ends.keys() == set(run.gradient_sites)):
            return None
        kernel: Any = request_of(self._mcmc).kernel

        def moved(run: Run) -> Run:
            x, g = (a[..., :].reshape(run.total, run.layout.size) for a in (run.x, run.g))
            x, g = as_moved(kernel, state.states[0], self._arguments, run.layout, x, g)
            return replace(run, x=x.reshape(run.x.shape), g=g.reshape(run.x.shape))

        return moved

    @property
    def remark(self) -> str | None:
        """What a report's summary should say of the model itself."""
        return self._model and prior_remark(self._target)

    def unrolled_loop(self) -> Finding | None:
        return self._model and large_program(self._target)

    def slow_code(self, can_time: bool) -> list[Finding]:
        if self._model is None:
            return []
        return slow_code(Trial(self._target, self._position, self._forward, can_time))

    @property
    def may_have_a_wasteful_matrix(self) -> bool:
        return self._model is not None and may_have_a_cure(self._target.equations)

    @property
    def compiles_its_data(self) -> bool:
        """Whether the model has arguments, which the sampler's loop holds as constants."""
        if self._mcmc is None or self._model is None or translation_of(self._model):
            return False
        return any(self._arguments) and not private.jits_model_args(self._mcmc)

    def operations(self, whole: Estimate) -> list[OperationCost]:
        if self._model is None:
            return []
        return time_operations(
            Model(self._model, *self._arguments), self._position, whole, self._forward
        )

    @cached_property
    def _target(self) -> Target:
        return Target(self._model, *self._arguments)

    def cost(self) -> Estimate:
        """Seconds per gradient with no sampler round it."""
        return gradient_cost(self._log_density(), self._position, forward=self._forward)

    def _log_density(self) -> Density:
        if self._model is not None:
            return Model(self._model, *self._arguments).density
        potential = unwrap(private.potential_fn(self._mcmc.sampler))
        return lambda z: -potential(self._structure.unflatten(z[site] for site in self._ends))

    def _draws(self, run: Run) -> list[Position]:
        """Some draws, or each chain's last state if positions were not stored for every site."""
        if not run.length or not self._ends.keys() <= set(run.gradient_sites):
            count = len(next(iter(self._ends.values())))
            return [{site: z[chain] for site, z in self._ends.items()} for chain in range(count)]
        rows = [run.x[divmod(i, run.length)] for i in spaced(range(run.total), _MOST_DRAWS)]
        return list(map(run.layout.split, rows))

    def _replayed(self, run: Run) -> list[Failure]:
        if run.divergences is None or self._mcmc is None:
            return []
        counts = zip(run.chains, run.divergences.sum(1), strict=True)
        every = [(chain, i) for chain, count in counts for i in range(count)]
        failures: list[Failure] = []
        for chain, i in spaced(every, _MOST_REPLAYS):
            try:
                path = find_transition(self._mcmc, chain, None, i).path
            except ValueError as error:
                self.notes.append(f"why transitions diverged ({str(error).partition('. ')[0]})")
                break
            # Rounding often changes an unstable path; one that no longer fails is skipped.
            if path.divergent_step is not None:
                failures.append(_failure(path, path.divergent_step))
        return failures


def _failure(path: Trajectory, step: int) -> Failure:
    row = step - int(path.steps[0])
    sound = np.isfinite(path.lp[row]) and all_finite([g[row] for g in path.gradients.values()])
    slope = row if sound else row - int(np.sign(step))
    return Failure(
        is_jump=path.is_jump,
        nonfinite=path.divergence != "energy-error",
        position={site: x[row] for site, x in path.positions.items()},
        gradient={site: g[slope] for site, g in path.gradients.items()},
    )
