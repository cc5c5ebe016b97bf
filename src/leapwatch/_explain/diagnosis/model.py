"""What only the model can tell: whether its gradient is right, why it diverged, what it costs."""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np
import numpyro.infer
from numpyro.infer import HMC, BarkerMH

from leapwatch._estimate.running import Estimate
from leapwatch._explain.check import check_at
from leapwatch._explain.checks.points import spaced
from leapwatch._explain.checks.target import Target
from leapwatch._explain.diagnosis.divergences import Failure
from leapwatch._explain.diagnosis.findings import ModelEvidence
from leapwatch._explain.diagnosis.run import Run
from leapwatch._measure import numpyro_private as private
from leapwatch._measure.bench import gradient_cost
from leapwatch._measure.trajectory import MAX_ENERGY_ERROR
from leapwatch._measure.trees import named_leaves
from leapwatch._measure.wrapper import unwrap
from leapwatch._trace.attributes import variable_name

Position = dict[str, np.ndarray]

_MOST_DRAWS = 16
_MOST_REPLAYS = 8
_HALVINGS = 24


class Model:
    """The density behind a run of NUTS, HMC or BarkerMH."""

    def __init__(self, mcmc: numpyro.infer.MCMC) -> None:
        self._kernel = mcmc.sampler
        self._model = getattr(self._kernel, "model", None)
        self._arguments = private.last_arguments(mcmc)
        state = mcmc.last_state
        batched = np.ndim(state.potential_energy) > 0
        ends = {site: np.asarray(z) for site, z in named_leaves(state.z).items()}
        self._ends = ends if batched else {site: z[None] for site, z in ends.items()}
        self._structure: Any = jax.tree.structure(state.z)
        self.is_double = np.asarray(state.potential_energy).dtype == np.float64
        by_name = isinstance(state.z, dict) and state.z.keys() == ends.keys()
        self.flat_order = None if by_name else tuple(ends)

    @classmethod
    def of(cls, source: Any) -> "Model | None":
        """``None`` unless the sampler moves every site by the gradient of one density."""
        is_mcmc = isinstance(source, numpyro.infer.MCMC)
        return cls(source) if is_mcmc and isinstance(source.sampler, HMC | BarkerMH) else None

    def evidence(self, run: Run, replay: Callable[..., Any]) -> ModelEvidence:
        failures, notes = self._replayed(run, replay)
        if self._model is None:
            notes.append("whether the gradient is right (a potential_fn has no model to check)")
            return ModelEvidence(False, (), tuple(failures), tuple(notes))
        points = [*self._draws(run), *(f.position for f in failures if f.nonfinite)]
        stacked = {site: np.stack([point[site] for point in points]) for site in self._ends}
        faults = check_at(self._model, *self._arguments, stacked)
        return ModelEvidence(True, faults, tuple(failures), tuple(notes))

    def cost(self) -> Estimate:
        """Seconds per gradient with no sampler round it."""
        forward = private.kernel_settings(self._kernel).get("forward_mode_differentiation", False)
        position = {site: z[0] for site, z in self._ends.items()}
        return gradient_cost(self._log_density, position, forward=forward)

    @cached_property
    def _log_density(self) -> Callable[[Mapping[str, Any]], Any]:
        if self._model is None:
            potential = unwrap(private.potential_fn(self._kernel))
            return lambda z: -potential(self._structure.unflatten(z[site] for site in self._ends))
        target = Target(unwrap(self._model), *self._arguments)

        def log_density(z: Mapping[str, Any]) -> Any:
            flat = jax.numpy.concatenate([z[site].ravel() for site in target.shapes])
            return target.log_density(flat.astype(target.dtype))[0]

        return log_density

    @cached_property
    def _compiled(self) -> Callable[[Position], Any]:
        return jax.jit(self._log_density)

    def _draws(self, run: Run) -> list[Position]:
        """Some draws, or each chain's last state if positions were not stored for every site."""
        if not run.length or not self._ends.keys() <= set(run.gradient_sites):
            count = len(next(iter(self._ends.values())))
            return [{site: z[chain] for site, z in self._ends.items()} for chain in range(count)]
        rows = [run.x[divmod(i, run.length)] for i in spaced(range(run.total), _MOST_DRAWS)]
        spans, shapes = run.layout.spans, run.layout.shapes
        return [{site: x[spans[site]].reshape(shapes[site]) for site in self._ends} for x in rows]

    def _replayed(self, run: Run, replay: Callable[..., Any]) -> tuple[list[Failure], list[str]]:
        if run.divergences is None:
            return [], []
        counts = zip(run.chains, run.divergences.sum(1), strict=True)
        every = [(chain, i) for chain, count in counts for i in range(count)]
        failures: list[Failure] = []
        for chain, i in spaced(every, _MOST_REPLAYS):
            try:
                with warnings.catch_warnings():
                    # Rounding often changes an unstable path; one that no longer fails is skipped.
                    warnings.filterwarnings("ignore", "The replay of iteration", RuntimeWarning)
                    path = replay(chain=chain, divergence=i)
            except ValueError as error:
                return failures, [f"why transitions diverged ({str(error).partition('. ')[0]})"]
            if "divergent_step" in path.attrs:
                failures.append(self._failure(path))
        return failures, []

    def _failure(self, path: Any) -> Failure:
        step = int(path.attrs["divergent_step"])
        before = step - int(np.sign(step))

        def at(group: str, step: int) -> Position:
            found = path[group].to_dataset().sel(step=step)
            names = {
                site: "step_" if site == "step" else variable_name(site) for site in self._ends
            }
            return {site: found[name].values for site, name in names.items()}

        position, gradient = at("position", step), at("gradients", step)
        if path.attrs["divergence"] == "energy-error":
            return Failure(False, position, gradient)
        lp = path["stats"]["lp"]
        floor = float(lp.sel(step=before)) - MAX_ENERGY_ERROR
        if np.isfinite(lp.sel(step=step)):
            overflow = bool(lp.sel(step=step) < floor)
        else:
            overflow = self._plunges(at("position", before), position, floor)
        return Failure(not overflow, position, at("gradients", before))

    def _plunges(self, good: Position, bad: Position, floor: float) -> bool:
        """Whether the density falls far enough to diverge before it stops being a number."""
        for _ in range(_HALVINGS):
            middle = {site: (good[site] + bad[site]) / 2 for site in good}
            value = float(self._compiled(middle))
            if not np.isfinite(value):
                bad = middle
            elif value < floor:
                return True
            else:
                good = middle
        return False
