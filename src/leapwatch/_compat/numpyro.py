"""Every use of NumPyro's private names. pyproject.toml allows only the releases that have them."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.infer
from numpyro.infer import HMC, NUTS, SA, HMCGibbs
from numpyro.infer.hmc import hmc, momentum_generator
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


class WrappedHMC(HMC):
    """A base for kernels that keep NumPyro's step, but change its potential and its start."""

    _init_fn: Program | None
    _potential_fn_gen: Callable[..., Density] | None

    def wrap_potential(self, potential: Density) -> Density:
        raise NotImplementedError

    def first_position(self, key: jax.Array, given: PyTree, found: PyTree) -> PyTree:
        """``given`` are the user's ``init_params``, and ``found`` where NumPyro would start."""
        raise NotImplementedError

    def _init_state(self, key: jax.Array, args: Args, kwargs: Kwargs, given: PyTree) -> PyTree:
        is_fresh = self._init_fn is None
        found = super()._init_state(key, args, kwargs, given)
        make = self._potential_fn_gen if self._model else None

        def make_wrapped(*args: object, **kwargs: object) -> Density:
            return self.wrap_potential(make(*args, **kwargs) if make else self._potential_fn)

        self._potential_fn_gen = make_wrapped
        if is_fresh:
            self._init_fn, self._sample_fn = hmc(None, make_wrapped, self._kinetic_fn, self._algo)
        return self.first_position(key, given, found.z if isinstance(found, ParamInfo) else found)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_potential_fn_gen": None}


def computing_potential() -> bool:
    """Whether the model is being run to find a sampler's potential energy."""
    chosen = (getattr(handler, "substitute_fn", None) for handler in _PYRO_STACK)
    return any(getattr(fn, "func", None) is _unconstrain_reparam for fn in chosen)


def potential_of(kernel: MCMCKernel, args: Args, kwargs: Kwargs) -> Density:
    """The potential energy that an initialised kernel moves by."""
    make = getattr(kernel, "_potential_fn_gen", None)
    return make(*args, **kwargs) if make else kernel._potential_fn


def is_masked_out(fn: object) -> bool:
    """Whether a distribution was given ``.mask(False)``."""
    while fn is not None and getattr(fn, "_mask", None) is not False:
        fn = getattr(fn, "base_dist", None)
    return fn is not None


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
    is_known = type(kernel) in (HMC, NUTS) or isinstance(kernel, WrappedHMC)
    return is_known and kernel._kinetic_fn is euclidean_kinetic_energy


def potential_fn(kernel: MCMCKernel) -> Any:
    """The potential that a kernel without a model was given."""
    return getattr(kernel, "_potential_fn", None)


def gibbs_function(kernel: MCMCKernel, sites: Collection[str]) -> Program | None:
    """The user's own update in an ``HMCGibbs``, as a function of a key and all sites' values."""
    update, own = getattr(kernel, "_gibbs_fn", None), getattr(kernel, "_gibbs_sites", None)
    if type(kernel) is not HMCGibbs or not update or not own:
        return None
    return lambda key, values: update(
        rng_key=key,
        gibbs_sites={site: values[site] for site in own},
        hmc_sites={site: values[site] for site in sites if site not in own},
    )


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


def has_run(mcmc: numpyro.infer.MCMC) -> bool:
    return mcmc._states is not None


def jits_model_args(mcmc: numpyro.infer.MCMC) -> bool:
    return bool(mcmc._jit_model_args)


def publish(
    mcmc: numpyro.infer.MCMC,
    args: Args,
    kwargs: Kwargs,
    fields: dict[str, Any],
    last_state: ChainState,
) -> None:
    """Put a run's NumPy arrays, of shape (chain, draw, ...), where ``get_samples`` looks."""
    mcmc._args, mcmc._kwargs, mcmc._last_state = args, kwargs, last_state
    # On a CPU both forms share the arrays' memory, where NumPyro's own reshape would copy it.
    mcmc._states = jax.device_put(fields)
    mcmc._states_flat = jax.device_put(_flat(fields)) if jax.default_backend() == "cpu" else None


def without_draws(attributes: dict[str, Any]) -> dict[str, Any]:
    return {**attributes, "_states": None, "_states_flat": None}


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
