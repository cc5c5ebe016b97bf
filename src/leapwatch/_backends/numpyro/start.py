"""Starts NumPyro chains exactly as ``numpyro.infer.MCMC`` does, so that the draws are the same."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from leapwatch._backends.numpyro.kernels import Arguments, Fields, as_sampler
from leapwatch._compat import numpyro as private
from leapwatch._driver.launch import Setup
from leapwatch._driver.loop import Sampler
from leapwatch._driver.observations import all_finite
from leapwatch._driver.placement import has_device_each
from leapwatch._model.program import compile_quickly
from leapwatch._model.translated import own_start, translation_of
from leapwatch._model.trees import unstack
from leapwatch._types import ChainState, PyTree


@dataclass(frozen=True)
class Request:
    """One call of ``run`` or ``warmup``. ``resume`` is a state from after warmup, if any."""

    kernel: MCMCKernel
    key: jax.Array
    arguments: Arguments
    fields: Fields
    init_params: PyTree
    resume: ChainState
    num_warmup: int
    chains: int
    method: str

    @property
    def batch_size(self) -> int | None:
        return self.chains if self.method == "vectorized" and self.chains > 1 else None

    def sampler(self, state: ChainState, kernel: MCMCKernel | None = None) -> Sampler:
        return as_sampler(
            kernel or self.kernel,
            state,
            self.arguments,
            self.fields,
            self.batch_size,
            self.num_warmup,
        )

    def init(self, kernel: MCMCKernel, key: jax.Array, params: PyTree) -> ChainState:
        args, kwargs = self.arguments.args, self.arguments.kwargs
        with private.mass_matrix_protected(kernel), private.starting_by(kernel, own_start):
            return kernel.init(key, self.num_warmup, params, model_args=args, model_kwargs=kwargs)


def setup(request: Request) -> Setup:
    kernel, arguments = request.kernel, request.arguments
    inputs = (arguments.args, arguments.kwargs)
    keys, params, resumes = split(request)
    parallel = request.method == "parallel"
    # A translated model has no draws of NumPyro's to match, and starts far sooner when compiled.
    hurried = (
        private.is_plain_hmc(kernel) and translation_of(kernel.model) and not request.batch_size
    )
    # With a device for each chain NumPyro initialises inside pmap, which rounds differently.
    compiled = hurried or (parallel and has_device_each(request.chains, inputs))
    compiled_init = (compile_quickly if hurried else jax.jit)(
        functools.partial(request.init, kernel)
    )

    def start(i: int) -> ChainState:
        if resumes[i] is not None and (i > 0 or private.is_initialised(kernel)):
            return resumes[i]
        if request.batch_size:
            private.forget_initialisation(kernel)
        if compiled and resumes[i] is None:
            state = compiled_init(keys[i], params[i])
            if hurried and not all_finite((state.potential_energy, state.z_grad)):
                # Under jit NumPyro cannot raise when it finds no valid start.
                private.forget_initialisation(kernel)
                return request.init(kernel, keys[i], params[i])
            if i == 0 and not _is_usable(request, state):
                private.forget_initialisation(kernel)
                request.init(kernel, keys[i], params[i])
            return state
        state = request.init(kernel, keys[i], params[i])
        return state if resumes[i] is None else resumes[i]

    def precompile() -> tuple[Sampler, ChainState]:
        if kernel.model is not None and not compiled:
            # A model may keep what it computes on its first call, so that call must be a real one.
            strategy = own_start(kernel.model, private.kernel_settings(kernel)["init_strategy"])
            seeded = handlers.seed(
                kernel.model, keys[0] if request.batch_size is None else keys[0][0]
            )
            handlers.substitute(seeded, substitute_fn=strategy)(*inputs[0], **inputs[1])
        twin = private.uninitialised_copy(kernel)
        state = jax.eval_shape(functools.partial(request.init, twin), keys[0], params[0])
        return request.sampler(state, twin), state

    precompilable = private.is_plain_hmc(kernel) and not private.is_initialised(kernel)
    return Setup(
        starts=[functools.partial(start, i) for i in range(len(keys))],
        sampler=request.sampler,
        data=arguments.data,
        inputs=inputs,
        parallel=parallel,
        # Without `init`, the kernel's step may still be one that another MCMC set up.
        is_shareable=request.resume is None,
        precompile=precompile if precompilable and request.resume is None else None,
    )


def split(
    request: Request, split_key: Callable[[jax.Array, int], jax.Array] = jax.random.split
) -> tuple[list[Any], list[Any], list[Any]]:
    """Each state's key, initial parameters, and state to resume from."""
    key, chains, resume = request.key, request.chains, request.resume
    if not hasattr(key, "dtype") or not (is_prng_key(key) or key.shape[:1] == (chains,)):
        raise TypeError(
            f"The first argument must be a PRNG key, such as jax.random.key(0), or one key for "
            f"each of the {chains} chains. Got {key!r}."
        )
    params = jax.tree.map(
        lambda x: jax.lax.convert_element_type(x, jnp.result_type(x)), request.init_params
    )
    if chains > 1:
        key = split_key(key, chains) if is_prng_key(key) else key
        if any(jnp.shape(leaf)[:1] != (chains,) for leaf in jax.tree.leaves(params)):
            raise ValueError("`init_params` must have the same leading dimension as `num_chains`.")
    if resume is not None:
        resume = resume._replace(rng_key=key[0] if request.kernel.is_ensemble_kernel else key)
    if chains == 1 or request.batch_size:
        return [key], [params], [resume]
    return unstack(key, chains), unstack(params, chains), unstack(resume, chains)


def _is_usable(request: Request, state: ChainState) -> bool:
    """Whether a kernel that was initialised under ``jit`` kept no tracer, such as a bound."""
    sampler = request.sampler(state)

    def once(state: ChainState, data: PyTree) -> ChainState:
        return (sampler.fingerprint or sampler.step)(state, data), sampler.record(
            state, state, data
        )

    try:
        jax.jit(once).lower(state, request.arguments.data)
    except jax.errors.UnexpectedTracerError:
        return False
    return True
