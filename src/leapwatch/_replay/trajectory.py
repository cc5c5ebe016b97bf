"""The leapfrog steps of one NUTS or HMC transition, computed again from the states around it."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpyro.infer.hmc import HMCState
from numpyro.infer.hmc_util import IntegratorState, velocity_verlet
from numpyro.infer.mcmc import MCMCKernel

from leapwatch._backends.numpyro.kernels import Arguments, adaptation
from leapwatch._backends.numpyro.traits import traits_of
from leapwatch._compat import numpyro as private
from leapwatch._model.trees import host_leaves, named_leaves, rebuild
from leapwatch._types import Array, PyTree
from leapwatch._warmup.kernel import MAX_ENERGY_ERROR, TunedHMC, as_sampled
from leapwatch._warmup.leapfrog import in_model, tuned_leapfrog
from leapwatch._warmup.state import TunedPoint
from leapwatch._warmup.transform import Space

# How far a replay may be from the run: in lengths of a typical step, and in acceptance rate.
_POSITION_TOLERANCE = 0.1
_ACCEPTANCE_TOLERANCE = 0.01
# A chain gets this far above its energy once in e^50 draws: what breaks there is not the cause.
_ASTRAY = 50.0
_HALVINGS = 30


@dataclass(frozen=True)
class Trajectory:
    """One transition. Every array's first axis goes with ``steps``.

    Attributes:
        steps: Consecutive integers. The start is 0, and steps back in time are negative.
        chosen: The step that became the chain's next position.
        divergence: What made the transition diverge, or ``"none"``.
        divergent_step: The first step at which it had, if any.
        mismatch: How this path differs from the one that the run took, if it does.
        is_jump: Whether it diverged at a finite step in the density, which no step size avoids.
    """

    steps: np.ndarray
    positions: dict[str, np.ndarray]
    gradients: dict[str, np.ndarray]
    lp: np.ndarray
    energy: np.ndarray
    energy_error: np.ndarray
    step_size: float
    chosen: int
    divergence: str
    divergent_step: int | None
    mismatch: str | None
    is_jump: bool


class Integrator:
    """A kernel's leapfrog step, compiled once for trajectories of any length."""

    def __init__(self, kernel: MCMCKernel, arguments: Arguments) -> None:
        traits = traits_of(kernel)
        kinetic, forward = (
            traits.settings[k] for k in ("kinetic_fn", "forward_mode_differentiation")
        )
        tuned = isinstance(kernel, TunedHMC) and kernel

        def space(data: PyTree) -> Space:
            assert tuned
            return tuned.space(*arguments.given(data[0]), data[2])

        def to_model(points: IntegratorState, data: PyTree) -> IntegratorState:
            def one(point: IntegratorState) -> IntegratorState:
                own, at = space(data), TunedPoint(point.z, point.potential_energy, point.z_grad)
                x, value, slope = in_model(own, data[1], at)
                return IntegratorState(own.unflatten(x), None, value, own.unflatten(slope))

            return jax.lax.map(one, points)

        def begin(state: HMCState) -> Any:
            momentum, forwards = private.transition_randomness(state)
            point = IntegratorState(state.z, momentum, state.potential_energy, state.z_grad)
            mass = state.adapt_state.inverse_mass_matrix
            return point, point.potential_energy + kinetic(mass, momentum), forwards

        def leapfrog(point: IntegratorState, size: Array, mass: Array, data: PyTree) -> Any:
            if tuned:
                point = tuned_leapfrog(space(data), data[1], forward)(size, mass, point)
            else:
                potential = private.potential_of(kernel, *arguments.given(data[0]))
                point = velocity_verlet(potential, kinetic, forward)[1](size, mass, point)
            return point, point.potential_energy + kinetic(mass, point.r)

        self._begin, self._leapfrog = jax.jit(begin), jax.jit(leapfrog)
        self._doubles = traits.is_nuts
        self._to_model = jax.jit(to_model) if tuned else None
        # The model's arrays and, for a tuned run, its transform and a position.
        self._data: PyTree = (jax.device_put(arguments.data),)

    def retrace(self, before: HMCState, after: HMCState) -> Trajectory:
        """The path from one state to the next.

        The length is taken from the run, since rounding could tip a U-turn test the other way.
        """
        if self._to_model:
            own = before.adapt_state.mm_state.transform.in_use(), before.z
            self._data = self._data[0], *rebuild(own, host_leaves(own))
            before, after = as_sampled(before, after)
        # Off their own devices, all chains share one compiled step. Warmup's sums can stay behind.
        unused = dict.fromkeys(("ss_state", "mm_state", "mass_matrix_sqrt_inv", "rng_key"))
        before = before._replace(adapt_state=before.adapt_state._replace(**unused))
        before = rebuild(before, host_leaves(before))
        count, size = int(after.num_steps), np.asarray(before.adapt_state.step_size)
        if not self._doubles and before.trajectory_length is not None:
            size = np.asarray(before.trajectory_length) / size.dtype.type(max(count, 1))
        steps, points, energy = self._walk(before, count, size)
        positions = named_leaves(points.z)
        gradients = {site: -x for site, x in named_leaves(points.z_grad).items()}
        lp = -points.potential_energy

        # What follows a divergence is often infinite or NaN.
        with np.errstate(all="ignore"):
            error = energy - energy[0]
            # HMC looks only at where it ends, NUTS at every step.
            judged = np.arange(1, count + 1) if self._doubles else np.array([count])
            eligible = np.append(0, judged)
            gaps = _gaps(positions, before, after, float(size), count)[eligible]
            nearest = np.lexsort((np.abs(energy[eligible] - float(after.energy)), gaps))[0]
            mismatch = _mismatch(gaps[nearest], error[judged], energy[0], after)
        cause, first = _divergence(lp, gradients, error) if after.diverging else ("none", None)
        is_jump = False
        if first:
            sign = int(np.sign(steps[first]))
            origin = np.flatnonzero(steps == steps[first] - sign)[0]
            point = jax.tree.map(lambda x: x[origin], points)
            if error[origin] > _ASTRAY:
                cause = "energy-error"
            elif jump := self._plunge(point, sign * size, before):
                cause, is_jump = "energy-error", jump > MAX_ENERGY_ERROR / 2

        if self._to_model:
            # Each length of path compiles anew, so there are few lengths.
            room = 1 << count.bit_length()
            padded = jax.tree.map(lambda x: np.resize(x, (max(room, 64), *x.shape[1:])), points)
            points = jax.device_get(self._to_model(padded, self._data))
            positions, lp = named_leaves(points.z), -points.potential_energy
            gradients = {site: -x for site, x in named_leaves(points.z_grad).items()}
        order = np.argsort(steps)
        return Trajectory(
            steps=steps[order],
            positions={site: x[order] for site, x in positions.items()},
            gradients={site: x[order] for site, x in gradients.items()},
            lp=lp[order],
            energy=energy[order],
            energy_error=error[order],
            step_size=float(size),
            chosen=int(steps[eligible[nearest]]),
            divergence=cause,
            divergent_step=None if first is None else int(steps[first]),
            mismatch=mismatch,
            is_jump=is_jump,
        )

    def _walk(self, state: HMCState, count: int, size: np.ndarray) -> tuple[Any, Any, Any]:
        """The step numbers, points and energies, in the order that the sampler computed them."""
        start, energy, forwards = self._begin(state)
        forwards, mass = np.asarray(forwards), state.adapt_state.inverse_mass_matrix
        ends = {1: (0, start), -1: (0, start)}
        visited = [(0, start, energy)]
        for n in range(1, count + 1):
            # Doubling d adds steps 2^d to 2^(d+1) - 1, all at one end.
            sign = -1 if self._doubles and not forwards[n.bit_length() - 1] else 1
            step, point = ends[sign]
            point, energy = self._leapfrog(point, size if sign > 0 else -size, mass, self._data)
            ends[sign] = (step + sign, point)
            visited.append((step + sign, point, energy))
        return jax.tree.map(lambda *column: np.stack(list(map(np.asarray, column))), *visited)

    def _plunge(self, point: IntegratorState, size: np.ndarray, state: HMCState) -> float | None:
        """How suddenly the density falls far enough to diverge, if it does while it is a number.

        In a funnel one step can take a scale to exp(-500), which is no fault of the model's code.
        The result is the fall across the last of many halvings: next to nothing unless it jumps.
        """

        def rise(length: np.ndarray) -> float:
            mass = state.adapt_state.inverse_mass_matrix
            end = self._leapfrog(point, length, mass, self._data)[0]
            return float(end.potential_energy) - float(point.potential_energy)

        near, far, low, high = size * 0, size, 0.0, rise(size)
        for _ in range(0 if -np.inf < high <= MAX_ENERGY_ERROR else _HALVINGS):
            middle = (near + far) / 2
            if -np.inf < (found := rise(middle)) <= MAX_ENERGY_ERROR:
                near, low = middle, found
            else:
                far, high = middle, found
        return high - low if MAX_ENERGY_ERROR < high < np.inf else None


def _gaps(
    positions: dict[str, np.ndarray], before: HMCState, after: HMCState, size: float, count: int
) -> np.ndarray:
    """Each step's distance from the run's draw, in units of what rounding may account for."""
    variances = adaptation(before, batch=0)["diagonal"]
    gaps = np.zeros(count + 1)
    for site, drawn in named_leaves(jax.device_get(after.z)).items():
        rounding = np.sqrt(count + 1) * np.spacing(np.abs(drawn))
        allowed = _POSITION_TOLERANCE * size * np.sqrt(variances[site]) + rounding
        scaled = (np.abs(positions[site] - drawn) / allowed).reshape(count + 1, drawn.size)
        gaps = np.maximum(gaps, scaled.max(axis=1, initial=0))
    return np.nan_to_num(gaps, nan=np.inf)


def _mismatch(gap: float, errors: np.ndarray, energy: Array, after: HMCState) -> str | None:
    """How the path differs from the run's draw, divergence flag or acceptance rate, if it does."""
    if gap > 1:
        return "it does not pass through the run's draw"
    errors = np.where(np.isnan(errors), np.inf, errors)
    too_large = errors > MAX_ENERGY_ERROR
    if too_large[:-1].any():
        return "it diverges at a step where the run went on"
    if too_large[-1] != bool(after.diverging):
        return "only the run diverged" if after.diverging else "only the replay diverges"
    ours, theirs = np.exp(-np.maximum(errors, 0)).mean(), float(after.accept_prob)
    if abs(ours - theirs) > _ACCEPTANCE_TOLERANCE + 4 * np.spacing(np.abs(energy)):
        return f"its acceptance rate is {ours:.3f}, and the run's was {theirs:.3f}"
    return None


def _divergence(
    lp: np.ndarray, gradients: dict[str, np.ndarray], error: np.ndarray
) -> tuple[str, int | None]:
    """The cause and the step of the first failure. Later steps only inherit it."""
    sound = np.ones(len(lp), bool)
    for gradient in gradients.values():
        sound &= np.isfinite(gradient).all(axis=tuple(range(1, gradient.ndim)))
    wrong = np.flatnonzero(~sound | ~(error <= MAX_ENERGY_ERROR))
    if not wrong.size:
        return "unknown", None
    first = int(wrong[0])
    if not np.isfinite(lp[first]):
        return "non-finite-lp", first
    return "energy-error" if sound[first] else "non-finite-gradient", first
