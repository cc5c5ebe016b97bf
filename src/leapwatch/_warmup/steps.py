"""The step size: how it adapts within a window, and which one a trial gets."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr, ndtri

from leapwatch._types import Array

# A step that is now and then far too long diverges in a long run, though its mean rate is good.
_POOR_RATE, _POOR_COST, _DIVERGENCE_COST = 0.25, 0.5, 1.0
# The gain falls as this power of the count. At a gain of one, these bound a log step's change.
_DECAY, _RISE, _FALL = 0.7, 0.7, -1.4
# Near a rate of 1 the rule hardly moves, so one with this share of the misses is too high.
_TOO_FEW_MISSES = 0.05
# Chains whose steps are within this factor of the median's share one.
_ALIKE = 3
# The longest step for a normal posterior at NumPyro's default target, and how fast a bend cuts it.
_LONGEST, _DEFAULT_TARGET, _PER_BEND = 1.15, 0.8, 1.8
# Between these bends, the share of the target's misses that a step aims at falls to this. NumPyro's
# own adaptation ends with about that share, so its steps are the ones that tails are known to bear.
_BENDS, _BENT_MISSES = (0.5, 0.9), 0.5
# A tree whose length is within these bounds has come full circle, in this many dimensions or more.
_FULL_CIRCLE, _MANY = (5.7, 7.2), 20


def adapted(step: Array, rate: Array, diverging: Array, since: Array, target: float) -> jax.Array:
    """Robbins and Monro's rule, which needs fewer iterations than dual averaging."""
    miss = rate - target - _POOR_COST * (rate < _POOR_RATE) - _DIVERGENCE_COST * diverging
    gain = 1.0 / (1 + jnp.maximum(since, 0) / 2) ** _DECAY
    is_far_too_short = 1 - rate < (1 - target) * _TOO_FEW_MISSES
    change = jnp.where(is_far_too_short, _RISE, jnp.maximum(miss, _FALL))
    return jnp.asarray(step * jnp.exp(gain * change), step.dtype)


def usual_step(size: int) -> float:
    """About what a standard normal takes. It falls as the fourth root of the dimension."""
    return min(1.2 * size**-0.25, 0.9)


def steps_for(target: float, steps: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Those that meet the target. Chains share one, but for any that needs quite another."""
    later = slice(steps.shape[1] // 3, None)
    steps, rates = steps[:, later], rates[:, later]
    own = np.log(steps).mean(1)
    alike = np.abs(own - np.median(own)) < np.log(_ALIKE)
    shared = _step_for(target, steps[alike], rates[alike]) if alike.any() else 0
    return np.where(alike, shared, np.exp(own))


def safe_steps(steps: np.ndarray, target: float, bend: float, size: int) -> np.ndarray:
    """Steps to sample with. ``bend`` is the share of a gradient's variance that is not linear.

    The mean acceptance rate is set by the bulk, but divergences by the tails, where the curvature
    is the greater the more the gradient bends.
    """
    longest = _LONGEST * np.sqrt((1 - target) / (1 - _DEFAULT_TARGET))
    steps = np.minimum(steps, longest / (1 + _PER_BEND * np.sqrt(bend)))
    if size < _MANY:
        return steps
    # All of a standard normal's directions have one period. NumPyro's tree misses its U-turn if one
    # doubling takes it from just short of half that period to just past the whole.
    counts = 2 ** np.ceil(np.log2(_FULL_CIRCLE[0] / steps + 1)) - 1
    return np.where(counts * steps < _FULL_CIRCLE[1], _FULL_CIRCLE[0] / counts, steps)


def share_of_misses(bend: float) -> float:
    """Of the rejections that the target allows, the share that a kernel for sampling may have."""
    return float(np.interp(bend, _BENDS, (1, _BENT_MISSES)))


def careful_steps(steps: np.ndarray, target: float, bend: float, size: int) -> np.ndarray:
    """`safe_steps` from those that just meet the target. Misses grow as the square of the step."""
    return safe_steps(np.sqrt(share_of_misses(bend)) * steps, target, bend, size)


def _step_for(target: float, steps: np.ndarray, rates: np.ndarray) -> float:
    """The mean rate is 2Φ(−c × step²): Beskos et al. (2013), Bernoulli 19(5A). This fits c."""
    usual = np.exp(np.log(steps).mean())
    tried = usual * np.geomspace(0.4, 2.5, 61)
    expected = 2 * ndtr(ndtri(target / 2) * (steps.ravel() / tried[:, None]) ** 2).mean(1)
    return float(tried[np.argmin(np.abs(expected - rates.mean()))])
