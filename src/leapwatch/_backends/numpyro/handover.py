"""The last state of a tuned run, as one from which NumPyro's own kernel can go on."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc import HMCState
from numpyro.infer.hmc_util import HMCAdaptState

from leapwatch._compat.numpyro import kernel_settings
from leapwatch._types import PyTree
from leapwatch._warmup.kernel import TunedHMC, latest_rows
from leapwatch._warmup.metric import best_diagonal, stable_step


def untuned_state(kernel: TunedHMC, state: HMCState, num_warmup: int) -> HMCState:
    """With a diagonal mass matrix and a step size that suit the model's own variables.

    ``state`` is one chain's, or has all chains along its first axes.
    """
    chains = np.shape(state.i)
    real, whole = state.potential_energy.dtype, jnp.result_type(int)

    def each(value: np.ndarray | float, dtype: np.dtype = real) -> np.ndarray:
        return np.broadcast_to(value, (*chains, *np.shape(value))).astype(dtype)

    def blocks(value: PyTree) -> PyTree:
        return {tuple(sorted(state.z)): value} if kernel.model else value

    variances, step = _adapted(*latest_rows(state)[:2])
    zeros, none = each(np.zeros_like(variances)), each(0, whole)
    adapting = HMCAdaptState(
        step_size=each(step),
        inverse_mass_matrix=blocks(each(variances)),
        mass_matrix_sqrt=blocks(each(variances**-0.5)),
        mass_matrix_sqrt_inv=blocks(each(variances**0.5)),
        ss_state=(each(np.log(step)), each(np.log(step)), each(0), none, each(np.log(10 * step))),
        mm_state=blocks((zeros, zeros, none)),
        window_idx=none,
        rng_key=state.rng_key,
    )
    # NumPyro would go on adapting until it had counted all of its warmup.
    skipped = np.maximum(num_warmup - np.asarray(state.adapt_state.mm_state.window.end), 0)
    length = kernel_settings(kernel)["trajectory_length"]
    counts = (np.asarray(state.i) + skipped).astype(whole), np.asarray(state.num_steps, whole)
    plain = state._replace(
        i=counts[0],
        num_steps=counts[1],
        trajectory_length=None if length is None else each(length),
        adapt_state=adapting,
    )
    return jax.device_put(plain)


def _adapted(x: np.ndarray, slope: np.ndarray) -> tuple[np.ndarray, float]:
    """From draws and slopes by chain, draw and column."""
    size = x.shape[2]
    if x.shape[1] < 2:
        return np.ones(size), 1.0
    with np.errstate(all="ignore"):
        variances = best_diagonal(x.var(1).mean(0), slope.var(1).mean(0))
        variances = np.where(np.isfinite(variances) & (variances > 0), variances, 1)
        return variances, stable_step(slope.reshape(-1, size) * np.sqrt(variances))
