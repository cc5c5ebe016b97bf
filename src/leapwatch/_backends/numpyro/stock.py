"""A `Recording` of a run that NumPyro drove, with gradients computed afterwards if need be."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.infer
from numpyro import handlers
from numpyro.infer import HMCECS, NUTS
from numpyro.infer.mcmc import MCMCKernel

from leapwatch._backends.numpyro.centring import recentred, to_sampler
from leapwatch._backends.numpyro.kernels import adaptation, describe, moving_part
from leapwatch._backends.numpyro.tuned import centrings_of
from leapwatch._compat import numpyro as private
from leapwatch._driver import observations
from leapwatch._driver.recording import Recording, Schedule
from leapwatch._model.model import Model
from leapwatch._model.trees import named_leaves
from leapwatch._types import Groups, Position, PyTree
from leapwatch._wrapper.wrapper import Wrapper, tracing

# NumPyro's names for the statistics that the trace has names of its own for.
STAT_NAMES = {
    "potential_energy": "lp",
    "num_steps": "n_steps",
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
    "energy": "energy",
    "diverging": "diverging",
}


def record_stock_run(mcmc: numpyro.infer.MCMC, selection: observations.Selection) -> Recording:
    kernel = mcmc.sampler
    samples = mcmc.get_samples(group_by_chain=True)
    extra = mcmc.get_extra_fields(group_by_chain=True)
    groups: dict[str, Any] = {
        "draws": named_leaves(samples),
        "extra": {name: x for name, x in extra.items() if hasattr(x, "shape")},
        "stats": _stats(kernel, extra),
    }
    has_gradient = hasattr(moving_part(mcmc.last_state), "z_grad")
    if selection and has_gradient:
        with tracing():
            found = _gradients(mcmc, samples, extra, selection)
        groups.update(found, stats={**groups["stats"], **found["stats"]})
    else:
        observations.select_sites(selection, ())

    arrays: Groups = jax.device_get(groups)
    chains, draws = next((x.shape[:2] for x in jax.tree.leaves(arrays)), (mcmc.num_chains, 0))
    schedule = Schedule(chains, mcmc.num_warmup, draws * mcmc.thinning, mcmc.thinning)
    recording = Recording(schedule, describe(kernel))
    recording.tables["sampling"].adopt(arrays)
    timed = getattr(kernel, "model", None) or private.potential_fn(kernel)
    masses = adaptation(mcmc.last_state, batch=int(chains > 1))
    for chain, tally in enumerate(recording.tallies):
        tally.iteration = schedule.total
        own = jax.tree.map(lambda x, i=chain: x[i], masses) if chains > 1 else masses
        recording.adaptation.append(own)
    if isinstance(timed, Wrapper):
        recording.tallies[0].timing = timed.timing
    return recording


def _stats(kernel: MCMCKernel, extra: dict[str, Any]) -> dict[str, Any]:
    stats = {ours: np.asarray(extra[name]) for name, ours in STAT_NAMES.items() if name in extra}
    if "lp" in stats:
        stats["lp"] = -stats["lp"]
    if "n_steps" in stats and isinstance(kernel, NUTS):
        stats["tree_depth"] = depth = np.asarray(observations.tree_depth(stats["n_steps"]))
        stats["reached_max_treedepth"] = depth >= describe(kernel)["max_tree_depth"]
    return stats


def _gradients(
    mcmc: numpyro.infer.MCMC,
    samples: PyTree,
    extra: dict[str, Any],
    selection: observations.Selection,
) -> dict[str, Any]:
    kernel = mcmc.sampler
    collected = extra.get("z_grad", extra.get("hmc_state.z_grad"))
    unconstrain, potential = _model_functions(mcmc, samples)
    forward = private.kernel_settings(kernel).get("forward_mode_differentiation", False)
    # A position that was collected is exact, where undoing a constraint would round.
    exact = {name[2:]: x for name, x in extra.items() if name.startswith("z.")}

    def at_draw(inputs: PyTree) -> dict[str, Any]:
        draw, exact, z_grad = inputs
        position = unconstrain(draw, exact)
        stats = {}
        if z_grad is None:
            stats["lp"] = -potential(position, draw)
            z_grad = (jax.jacfwd if forward else jax.grad)(potential)(position, draw)
        gradient = jax.tree.map(jnp.negative, z_grad)
        groups = observations.gradient_groups(position, gradient, selection)
        groups["stats"].update(stats)
        return groups

    every_draw = jax.jit(lambda all: jax.lax.map(lambda one: jax.lax.map(at_draw, one), all))
    return every_draw(jax.device_get((samples, exact, collected)))


def _model_functions(
    mcmc: numpyro.infer.MCMC, samples: PyTree
) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    """Functions from a draw to its position, and from both to the potential energy."""
    kernel, model = mcmc.sampler, getattr(mcmc.sampler, "model", None)
    state = mcmc.last_state
    latent = getattr(state, "hmc_state", state).z
    missing = [site for site in latent if site not in samples] if model else []
    if missing or mcmc.postprocess_fn is not None or isinstance(kernel, HMCECS):
        cause = f"sites {missing} were left out" if missing else "of postprocess_fn or subsampling"
        raise ValueError(
            f"The sampler's positions cannot be recovered from these draws, because {cause}. "
            "Sample with leapwatch.MCMC, or pass gradients=False to to_arviz."
        )
    centrings = centrings_of(kernel)
    if model is None:
        given = private.potential_fn(kernel)
        changed = recentred(centrings, given)
        return lambda draw, _: to_sampler(centrings, draw), lambda position, _: changed(position)
    args, kwargs = private.last_arguments(mcmc)

    def unconstrain(draw: Position, exact: Position) -> Position:
        found = Model(model, args, kwargs).position_of({site: draw[site] for site in state.z})
        found = to_sampler(centrings, found)
        return {site: exact.get(site, found[site]) for site in latent}

    # The kernel's own potential may hold tracers left over from pmap, so we make another.
    def potential(position: Position, draw: Position) -> jax.Array:
        gibbs = {site: draw[site] for site in state.z if site not in latent}
        density = Model(handlers.condition(model, gibbs), args, kwargs).density
        return recentred(centrings, lambda z: -density(z))(position)

    return unconstrain, potential
