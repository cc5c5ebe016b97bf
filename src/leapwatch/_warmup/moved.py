"""A tuned run's draws, in the variables that its sampler moved in."""

import jax
import numpy as np
from numpyro.infer.hmc import HMCState

from leapwatch._model.layout import Layout
from leapwatch._programs.shared import compile_shared
from leapwatch._types import Args, Kwargs
from leapwatch._warmup.kernel import TunedHMC, first_chain
from leapwatch._warmup.transform import carry_gradient
from leapwatch._wrapper.wrapper import tracing


def as_moved(
    kernel: TunedHMC,
    state: HMCState,
    arguments: tuple[Args, Kwargs],
    layout: Layout,
    positions: np.ndarray,
    gradients: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Positions and gradients after centring but before the linear map, so columns keep their site.

    Both are by draw and column, going in and coming out. The gradients are of the log-density, as
    in a trace. ``layout`` gives the order of the columns: ``Model.survey.layout``, or any other
    of the same sites.

    For an `MCMC` whose ``run = state_of(mcmc)`` has ``run.sampler["tuned"]``, and whose states are
    not lost, with ``request = request_of(mcmc)``::

        arguments = request.arguments.args, request.arguments.kwargs
        as_moved(request.kernel, run.states[0], arguments, layout, positions, gradients)

    All chains share one centring, so one call serves the draws of all, and ``state`` may be that of
    vectorized chains.
    """
    first = first_chain(state)
    like, (linear, centring) = first.z, first.adapt_state.mm_state.transform.in_use()
    with tracing():
        # A kernel from an early pickle has lost its potential, and its key with it.
        kernel.prepare(jax.random.key(0), *arguments)
        space = kernel.space(*arguments, like)
        if not space.recentres(centring):
            return positions, gradients

        centring = jax.device_put(centring)

        def one(draw: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            y = space.from_model(centring, draw[0]).value
            return y, carry_gradient(lambda y: space.to_model(centring, y), y, draw[1], 1)[0]

        order = layout.columns(list(space.layout.shapes))
        dtype = linear.scale.dtype
        given = positions[:, order].astype(dtype), gradients[:, order].astype(dtype)
        traced = jax.jit(lambda draws: jax.lax.map(one, draws)).trace(given)
        moved = compile_shared(traced).result()(given)
    back = np.argsort(order)
    return np.asarray(moved[0])[:, back], np.asarray(moved[1])[:, back]
