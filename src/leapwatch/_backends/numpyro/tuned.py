"""Starts the chains of a tuned run. It promises no particular draws, so nothing runs eagerly."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import init_to_uniform

from leapwatch._backends.numpyro.start import Request, split
from leapwatch._compat import numpyro as private
from leapwatch._driver.launch import Setup
from leapwatch._driver.loop import Sampler
from leapwatch._model.model import Model, unconstrain
from leapwatch._model.program import compile_quickly
from leapwatch._model.translated import own_start
from leapwatch._model.trees import host_leaves, stack
from leapwatch._types import ChainState, PyTree
from leapwatch._warmup.kernel import TunedHMC
from leapwatch._warmup.probe import Probe
from leapwatch._warmup.windows import Windows
from leapwatch._warmup.wiring import find_wiring

_ATTEMPTS = 100


def tuned_setup(request: Request) -> Setup:
    kernel, arguments, chains = request.kernel, request.arguments, request.chains
    given = private.position_in(request.init_params)
    keys, params, resumes = split(
        dataclasses.replace(request, method="parallel", init_params=given)
    )

    @functools.cache
    def begin() -> tuple[Windows | None, list[ChainState]]:
        kernel.prepare(keys[0], arguments.args, arguments.kwargs)
        if request.resume is not None:
            return None, resumes
        probe = _probe(kernel, request, params[0])
        starts = _starts(kernel, probe, keys, params)
        if kernel.learned and kernel.learned["shapes"] != probe.space.layout.shapes:
            kernel.learned = None
        kernel.wiring = probe.space.wiring = (
            kernel.learned["wiring"] if kernel.learned else find_wiring(probe)
        )
        windows = Windows(kernel, probe, chains, request.num_warmup)
        return windows, windows.first_states(starts, keys)

    def sampler(state: ChainState) -> Sampler:
        windows = begin()[0]
        pooling = windows.pooling(bool(request.batch_size)) if windows else None
        return dataclasses.replace(request.sampler(state), pooling=pooling)

    each = [lambda i=i: begin()[1][i] for i in range(chains)]
    return Setup(
        starts=[lambda: stack(begin()[1])] if request.batch_size else each,
        sampler=sampler,
        data=arguments.data,
        inputs=(arguments.args, arguments.kwargs),
        parallel=request.method == "parallel",
    )


def _probe(kernel: TunedHMC, request: Request, given: PyTree) -> Probe:
    args, kwargs = request.arguments.args, request.arguments.kwargs
    like = kernel.start if given is None else given
    if like is None and kernel.model is None:
        raise ValueError("A potential_fn needs init_params: a position for each chain.")
    if like is None:
        survey = Model(kernel.model, args, kwargs).survey
        like = {site: np.empty(shape, survey.dtype) for site, shape in survey.layout.shapes.items()}
    dtype = np.dtype(jnp.result_type(float, *jax.tree.leaves(like)))
    if not sum(map(np.size, jax.tree.leaves(like))):
        raise ValueError("The model has no continuous latent site, so there is nothing to tune.")
    forward = private.kernel_settings(kernel)["forward_mode_differentiation"]
    return Probe(kernel.space(args, kwargs, like), dtype, forward)


def _starts(kernel: TunedHMC, probe: Probe, keys: list[Any], params: list[PyTree]) -> list[Any]:
    """Each chain's position, potential and gradient, as dispersed as without tuning."""
    space, model, size = probe.space, probe.space.model, probe.space.layout.size
    strategy = own_start(kernel.model, private.kernel_settings(kernel)["init_strategy"])

    @compile_quickly
    def drawn(seed: jax.Array) -> jax.Array:
        assert model
        return space.flatten(
            unconstrain(model.run(strategy, jax.random.key(seed, impl="unsafe_rbg")))
        )

    def flat(position: PyTree) -> np.ndarray:
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(position)], dtype=float)

    def attempt(rng: np.random.Generator, given: PyTree, number: int) -> np.ndarray:
        if given is not None:
            return flat(given)
        if kernel.model is None:
            return flat(kernel.start) + rng.uniform(-2, 2, size) * 0.8**number
        if strategy is init_to_uniform:
            return rng.uniform(-2, 2, size)
        return np.asarray(drawn(rng.integers(2**31, dtype=np.int32)), float)

    def start(key: jax.Array, given: PyTree) -> tuple[np.ndarray, float, np.ndarray]:
        rng = np.random.default_rng(host_leaves(key)[0])
        for number in range(_ATTEMPTS if given is None else 1):
            value, slope = probe.at(x := attempt(rng, given, number))
            if np.isfinite(value) and np.isfinite(slope).all():
                return x, value, slope
        if given is None:
            raise RuntimeError(
                "Cannot find valid initial parameters. Please check your model again."
            )
        raise ValueError("The log-density or its gradient is not finite at init_params.")

    return list(map(start, keys, params))
