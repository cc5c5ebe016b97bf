"""Every use of NumPyro's private names. pyproject.toml allows only the releases that have them."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.infer
from numpyro.infer import HMC, NUTS, SA, HMCGibbs
from numpyro.infer.hmc import momentum_generator
from numpyro.infer.hmc_util import euclidean_kinetic_energy
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import ParamInfo, _unconstrain_reparam
from numpyro.primitives import _PYRO_STACK

from leapwatch._types import (
    Args,
    ChainState,
    Density,
    InitStrategy,
    Kwargs,
    ModelFn,
    Program,
    PyTree,
)

# What a kernel works out in `init`, as opposed to what the user set.
_DERIVED = {
    "_init_fn", "_sample_fn", "_potential_fn_gen", "_postprocess_fn", "_inv_transforms",
    "_dynamic_support", "_wa_update", "_batch_log_density", "batch_log_density", "_gibbs_update",
    "_model", "_potential_fn",
}  # fmt: skip
DRAWS = ("_states", "_states_flat")


def computing_potential() -> bool:
    """Whether the model is being run to find a sampler's potential energy."""
    chosen = (getattr(handler, "substitute_fn", None) for handler in _PYRO_STACK)
    return any(getattr(fn, "func", None) is _unconstrain_reparam for fn in chosen)


def potential_of(kernel: MCMCKernel, args: Args, kwargs: Kwargs) -> Density:
    """The potential energy that an initialised kernel moves by."""
    make = getattr(kernel, "_potential_fn_gen", None)
    if make is None and getattr(kernel, "model", None):
        return kernel.get_potential_fn(args, kwargs)
    return make(*args, **kwargs) if make else kernel._potential_fn


def set_prepared(kernel: HMC, potentials: Callable[..., Density] | None) -> None:
    """Give a kernel what ``initialize_model`` made of its model, or take that away."""
    kernel._potential_fn_gen = potentials
    kernel._postprocess_fn = kernel._inv_transforms = None


def is_prepared(kernel: HMC) -> bool:
    return kernel.model is None or kernel._potential_fn_gen is not None


def prepared_model(kernel: HMC, args: Args, kwargs: Kwargs, summed: bool) -> ModelFn:
    """The model inside a kernel's potential, whose ``param`` sites and keys are fixed.

    If ``summed``, its discrete sites are enumerated as they are there.
    """
    potential = kernel._potential_fn_gen(*args, **kwargs)
    model = potential.args[0]
    return model.fn if potential.keywords["enum"] and not summed else model


def prepare_and_start(
    kernel: HMC, key: jax.Array, args: Args, kwargs: Kwargs, given: PyTree
) -> PyTree:
    """The first half of NumPyro's ``init``, which gives the position to start from."""
    return position_in(kernel._init_state(key, args, kwargs, given))


def position_in(init_params: PyTree) -> PyTree:
    """NumPyro also takes a position together with its potential and gradient."""
    return init_params.z if isinstance(init_params, ParamInfo) else init_params


def is_masked_out(fn: object) -> bool:
    """Whether a constant mask hides every element of a distribution."""
    while fn is not None:
        mask = getattr(fn, "_mask", True)
        if not isinstance(mask, jax.core.Tracer) and not np.any(mask):
            return True
        fn = getattr(fn, "base_dist", None)
    return False


def is_initialised(kernel: MCMCKernel) -> bool:
    return getattr(kernel, "_sample_fn", None) is not None


def forget_initialisation(kernel: MCMCKernel) -> None:
    """Make the next ``init`` build the kernel's step anew, and not wrap or reuse the old one."""
    if isinstance(kernel, HMC | SA):
        kernel._init_fn = kernel._sample_fn = None


def uninitialised_copy(kernel: MCMCKernel) -> Any:
    fresh = copy.copy(kernel)
    forget_initialisation(fresh)
    return fresh


def without_derived(kernel: MCMCKernel) -> Any:
    """A copy to pickle. An ``init`` under ``jit`` leaves tracers in its transforms."""
    fresh = uninitialised_copy(kernel)
    fresh._postprocess_fn = fresh._inv_transforms = None
    return fresh


def mass_matrix_protected(kernel: MCMCKernel) -> AbstractContextManager[None]:
    """Keep ``init`` from writing into the user's dict, where it could leave a tracer."""
    inner = getattr(kernel, "inner_kernel", kernel)
    return _replaced(
        inner, "_inverse_mass_matrix", lambda m: copy.copy(m) if isinstance(m, dict) else m
    )


def starting_by(
    kernel: MCMCKernel, choose: Callable[..., InitStrategy]
) -> AbstractContextManager[None]:
    """Have ``init`` use the strategy that ``choose`` gives for the kernel's model and its own."""
    inner = getattr(kernel, "inner_kernel", kernel)
    return _replaced(inner, "_init_strategy", partial(choose, getattr(inner, "_model", None)))


@contextlib.contextmanager
def _replaced(kernel: MCMCKernel, name: str, change: Callable[..., object]) -> Iterator[None]:
    """Change a setting for a while, if the kernel has it."""
    given = getattr(kernel, name, None)
    if given is None or (changed := change(given)) is given:
        yield
        return
    setattr(kernel, name, changed)
    try:
        yield
    finally:
        setattr(kernel, name, given)


def is_plain_hmc(kernel: MCMCKernel) -> bool:
    """Whether the kernel's step follows from its settings and its potential alone."""
    return type(kernel) in (HMC, NUTS) and kernel._kinetic_fn is euclidean_kinetic_energy


def potential_fn(kernel: MCMCKernel) -> Any:
    """The potential that a kernel without a model was given."""
    return getattr(kernel, "_potential_fn", None)


def model_of(kernel: object) -> ModelFn | None:
    """A kernel's model, or else the one that its potential is known to stand for."""
    potential = getattr(kernel, "_potential_fn", None)
    return getattr(kernel, "model", None) or getattr(potential, "leapwatch_model", None)


def set_potential(kernel: MCMCKernel, potential: Density) -> None:
    kernel._potential_fn = potential


def is_numpyros_kernel(kernel: MCMCKernel) -> bool:
    """Whether its step is NumPyro's or ours, as that of a subclass may still be."""
    homes = (getattr(type(kernel), name).__module__ for name in ("init", "sample"))
    return all(home.startswith(("numpyro.infer.", "leapwatch.")) for home in homes)


def has_own_step(kernel: MCMCKernel) -> bool:
    """Whether a kernel's class or its kinetic energy is the user's."""
    kinetic = getattr(kernel, "_kinetic_fn", None) or euclidean_kinetic_energy
    is_own = not is_numpyros_kernel(kernel)
    return (
        is_own or kinetic is not euclidean_kinetic_energy or any(map(has_own_step, _blocks(kernel)))
    )


def _blocks(kernel: MCMCKernel) -> list[MCMCKernel]:
    inner = [kernel.inner_kernel] if hasattr(kernel, "inner_kernel") else []
    return list(getattr(kernel, "_kernels", inner))


def gibbs_functions(kernel: MCMCKernel, sites: Collection[str]) -> list[Program]:
    """The user's own updates in a Gibbs kernel, as functions of a key and all sites' values."""

    def bound(update: Program, own: Collection[str]) -> Program:
        return lambda key, values: update(
            rng_key=key,
            gibbs_sites={site: values[site] for site in own},
            hmc_sites={site: values[site] for site in sites if site not in own},
        )

    if type(kernel) is HMCGibbs:
        return [bound(kernel._gibbs_fn, kernel._gibbs_sites)]
    blocks = getattr(kernel, "blocks", ())
    named = {site for _, own in blocks if isinstance(own, list | tuple) for site in own}
    return [
        bound(block._gibbs_fn, own if isinstance(own, list | tuple) else set(sites) - named)
        for block, own in blocks
        if hasattr(block, "_gibbs_fn") and not callable(own)
    ]


def kernel_settings(kernel: MCMCKernel) -> dict[str, Any]:
    """The kernel's attributes, under the names of its arguments."""
    return {k.lstrip("_"): v for k, v in vars(kernel).items() if k not in _DERIVED}


def transition_randomness(state: ChainState) -> tuple[Any, jax.Array]:
    """The momentum that HMC or NUTS draws from this state, and whether each doubling goes forward.

    This follows the order in which NumPyro splits its keys.
    """

    def toss(key: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        keys = jax.random.split(key, 3)
        return keys[0], jax.random.bernoulli(keys[1])

    keys = jax.random.split(state.rng_key, 3)
    momentum = state.r
    if momentum is None:
        momentum = momentum_generator(state.z, state.adapt_state.mass_matrix_sqrt, keys[1])
    # A 32-bit count of steps has room for no more doublings.
    return momentum, jax.lax.scan(toss, keys[2], length=31)[1]


def last_arguments(mcmc: numpyro.infer.MCMC) -> tuple[Args, Kwargs]:
    """The model's arguments in the latest run."""
    return mcmc._args, mcmc._kwargs


class PlannedCall(NamedTuple):
    """NumPyro's ``warmup`` sets up what to collect, and then calls ``run``."""

    is_warmup: bool
    collects: bool
    samples: int


def planned_call(mcmc: numpyro.infer.MCMC) -> PlannedCall | None:
    """What ``run`` is about to do. ``None`` if that is not the usual."""
    plan, usual = mcmc._collection_params, numpyro.infer.MCMC._single_chain_mcmc
    if type(mcmc)._single_chain_mcmc is not usual:
        return None
    if plan["phase"] == "warmup":
        return PlannedCall(True, plan["lower"] == 0, mcmc.num_samples)
    if mcmc.post_warmup_state is not None:
        return PlannedCall(False, False, mcmc.num_samples)
    is_usual = plan["lower"] == mcmc.num_warmup and plan["upper"] > plan["lower"]
    return PlannedCall(False, False, plan["upper"] - plan["lower"]) if is_usual else None


def take_results(mcmc: numpyro.infer.MCMC, other: numpyro.infer.MCMC) -> None:
    """Leave ``mcmc`` as if it had made the other's latest run."""
    for name in ("_args", "_kwargs", "_last_state", *DRAWS):
        setattr(mcmc, name, getattr(other, name))
    mcmc._set_collection_params()
    if getattr(other, "stop_reason", None):
        _shorten(mcmc, {"num_chains": other.num_chains, "num_samples": other.num_samples})


def _shorten(mcmc: numpyro.infer.MCMC, sizes: dict[str, int]) -> None:
    """ArviZ works out the draws' shape from these sizes, so they hold until the next run.

    That run may come when nothing is patched, so the object itself has to give them back.
    """
    planned = {name: getattr(mcmc, name) for name in sizes}

    def undo(attributes: dict[str, Any]) -> dict[str, Any]:
        for name in hooks:
            attributes.pop(name, None)
        # A size that the program has set since then stays.
        attributes |= {name: planned[name] for name in sizes if attributes.get(name) == sizes[name]}
        return attributes

    def begin_run(*args: object) -> ChainState:
        undo(vars(mcmc))
        return mcmc._get_cached_init_state(*args)

    cls: Any = type(mcmc)
    hooks = {
        # NumPyro's `run` calls this before it reads a size.
        "_get_cached_init_state": begin_run,
        "__getstate__": lambda: undo(dict(cls.__getstate__(mcmc))),
    }
    vars(mcmc).update(sizes, **hooks)


def restore_sizes(mcmc: numpyro.infer.MCMC) -> None:
    """Give back the sizes that the program had chosen, if its last run was cut short."""
    if "_get_cached_init_state" in vars(mcmc):
        mcmc._get_cached_init_state(None, (), {})


def cache_of(mcmc: numpyro.infer.MCMC) -> dict[object, Any]:
    """Lasts as long as the object, and is left out of its pickles and copies."""
    return mcmc._cache


def forget_last_state(mcmc: numpyro.infer.MCMC) -> None:
    mcmc._last_state = None


def has_run(mcmc: numpyro.infer.MCMC) -> bool:
    return mcmc._states is not None


def jits_model_args(mcmc: numpyro.infer.MCMC) -> bool:
    return bool(mcmc._jit_model_args)


def publish(mcmc: numpyro.infer.MCMC, args: Args, kwargs: Kwargs, last_state: ChainState) -> None:
    """Note a run. Its draws' attributes are removed, so that using one calls ``__getattr__``."""
    mcmc._args, mcmc._kwargs, mcmc._last_state = args, kwargs, last_state
    for name in DRAWS:
        vars(mcmc).pop(name, None)


def set_draws(mcmc: numpyro.infer.MCMC, fields: dict[str, Any]) -> None:
    """Put NumPy arrays, of shape (chain, draw, ...), where ``get_samples`` looks."""
    # On a CPU both forms share the arrays' memory, where NumPyro's own reshape would copy it.
    mcmc._states = jax.device_put(fields)
    mcmc._states_flat = jax.device_put(_flat(fields)) if jax.default_backend() == "cpu" else None


def without_draws(attributes: dict[str, Any]) -> dict[str, Any]:
    return attributes | dict.fromkeys(DRAWS)


def with_draws(
    mcmc: numpyro.infer.MCMC, model: ModelFn | None, draws: dict[str, np.ndarray], chains: int
) -> numpyro.infer.MCMC:
    """A new ``MCMC`` of this model for ArviZ to read, with the run's arguments and these draws."""
    kernel = NUTS(model) if model else NUTS(potential_fn=jnp.sum)
    bare = numpyro.infer.MCMC(kernel, num_warmup=0, num_samples=1)
    # The constructor refuses a run of no draws, and warns of too few devices.
    bare.num_chains, bare.num_samples = chains, next((x.shape[1] for x in draws.values()), 0)
    bare._args, bare._kwargs = mcmc._args, mcmc._kwargs
    bare._states, bare._states_flat = {"z": draws}, _flat({"z": draws})
    return bare


def _flat(fields: dict[str, Any]) -> dict[str, Any]:
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), fields)
