"""Starts the chains of a tuned run. It promises no particular draws, so nothing runs eagerly."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import init_to_uniform
from numpyro.infer.hmc import HMCState

from leapwatch._backends.numpyro.start import Request, split
from leapwatch._compat import numpyro as private
from leapwatch._compat.jax import HASTY_OPTIONS
from leapwatch._driver.launch import Setup
from leapwatch._driver.loop import Pooling, Sampler
from leapwatch._model.model import Model, unconstrain
from leapwatch._model.translated import own_start
from leapwatch._model.trees import host_leaves, stack, unstack
from leapwatch._programs.shared import compile_shared, split_key
from leapwatch._types import ChainState, Options, PyTree
from leapwatch._warmup import adaptation, words
from leapwatch._warmup.adaptation import TunedChain
from leapwatch._warmup.kernel import TunedHMC, first_chain, first_state, latest_rows
from leapwatch._warmup.plan import Allowance
from leapwatch._warmup.probe import Probe
from leapwatch._warmup.state import WarmupWindow, cast
from leapwatch._warmup.stored import transform_from, wiring_from
from leapwatch._warmup.wiring import find_wiring

_ATTEMPTS = 100
# Up to this much work in a gradient, about 50 µs, compiling is most of a first fit.
_MOST_HASTY_WORK = 50_000


class _Begun(NamedTuple):
    """``pooling`` is ``None`` once warmup is over."""

    probe: Probe
    pooling: Pooling | None
    states: list[ChainState]


def tuned_setup(request: Request) -> Setup:
    kernel, arguments, chains = request.kernel, request.arguments, request.chains
    given = private.position_in(request.init_params)
    keys, params, resumes = split(
        dataclasses.replace(request, method="parallel", init_params=given), split_key
    )

    @functools.cache
    def begin() -> _Begun:
        kernel.prepare(keys[0], arguments.args, arguments.kwargs)
        if request.resume is not None:
            return _Begun(_probe(kernel, request, resumes[0].z), None, resumes)
        probe = _probe(kernel, request, params[0])
        starts = _starts(kernel, probe, keys, params)
        space = probe.space
        if kernel.learned and kernel.learned["shapes"] != space.layout.shapes:
            kernel.learned = None
        learned = kernel.learned
        wiring = wiring_from(learned["wiring"]) if learned else find_wiring(probe)
        kernel.wiring = space.wiring = wiring
        transform = transform_from(learned["transform"]) if learned else None
        most, depth = request.num_warmup, kernel.depths[0]
        budget = Allowance(chains, space.layout.size, most, depth, kernel.target)
        first = adaptation.init(probe, budget, starts, transform)
        states = [_first_state(probe, *each) for each in zip(first, keys, strict=True)]
        pooling = _pooling(probe, budget, bool(learned), bool(request.batch_size))
        return _Begun(probe, pooling, states)

    def other(state: ChainState) -> Sampler | None:
        if not state.adapt_state.mm_state.transform.centring.in_use().conditional:
            return None
        twin = request.sampler(state, kernel.conditional_twin())
        return dataclasses.replace(twin, compiler_options={})

    def sampler(state: ChainState) -> Sampler:
        probe, pooling, _ = begin()
        # A resumed run must choose as the first did, or its last bits would differ.
        options = HASTY_OPTIONS if probe.work < _MOST_HASTY_WORK else {}
        own = request.sampler(state)
        return dataclasses.replace(own, pooling=pooling, other=other, compiler_options=options)

    each = [lambda i=i: begin().states[i] for i in range(chains)]
    return Setup(
        starts=[lambda: stack(begin().states)] if request.batch_size else each,
        sampler=sampler,
        data=arguments.data,
        inputs=(arguments.args, arguments.kwargs),
        parallel=request.method == "parallel",
    )


def _pooling(probe: Probe, budget: Allowance, is_warm: bool, is_batched: bool) -> Pooling:
    def meet(states: list[HMCState]) -> list[HMCState]:
        with np.errstate(all="ignore"):
            chains = adaptation.update(probe, budget, list(map(_chain_of, states)), is_warm)
        return [_with_chain(probe, *each) for each in zip(states, chains, strict=True)]

    def update(states: list[HMCState]) -> list[HMCState]:
        return [stack(meet(unstack(states[0], budget.chains)))] if is_batched else meet(states)

    def describe(state: HMCState) -> Options:
        tuning = first_chain(state).adapt_state.mm_state
        return words.attributes(probe.space, tuning, latest_rows(state))

    def window(state: HMCState) -> WarmupWindow:
        return jax.tree.map(lambda x: int(np.ravel(x)[0]), state.adapt_state.mm_state.window)

    return Pooling(
        pause=lambda state: window(state).pause,
        warmup=lambda state: window(state).end,
        update=update,
        describe=describe,
        compile_seconds=lambda: probe.compile_seconds,
    )


def _chain_of(state: HMCState) -> TunedChain:
    own = state.adapt_state.mm_state
    # The rows are the bulk of it, and only a few of them are read.
    tuning = cast(own._replace(rows=None), np.dtype(float))._replace(rows=np.asarray(own.rows))
    potential, step = float(state.potential_energy), float(state.adapt_state.step_size)
    return TunedChain(_flat(state.z), potential, _flat(state.z_grad), step, tuning)


def _first_state(probe: Probe, chain: TunedChain, key: jax.Array) -> HMCState:
    x, potential, slope, step, tuning = cast(chain, probe.dtype)
    unflatten = probe.space.unflatten
    return first_state(unflatten(x), potential, unflatten(slope), step, tuning, key)


def _with_chain(probe: Probe, state: HMCState, chain: TunedChain) -> HMCState:
    new = _first_state(probe, chain, state.rng_key)
    changed = ("z", "z_grad", "potential_energy", "adapt_state")
    return state._replace(**{name: getattr(new, name) for name in changed})


def _flat(position: PyTree) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(position)], dtype=float)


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
    return Probe(kernel.space(args, kwargs, like), dtype, kernel.is_forward)


def _starts(kernel: TunedHMC, probe: Probe, keys: list[Any], params: list[PyTree]) -> list[Any]:
    """Each chain's position, potential and gradient, as dispersed as without tuning."""
    space, model, size = probe.space, probe.space.model, probe.space.layout.size
    strategy = own_start(kernel.model, private.kernel_settings(kernel)["init_strategy"])

    def draw(seed: jax.Array) -> jax.Array:
        assert model
        return space.flatten(
            unconstrain(model.run(strategy, jax.random.key(seed, impl="unsafe_rbg")))
        )

    drawn = functools.cache(lambda: compile_shared(jax.jit(draw).trace(np.int32(0))).result())

    def attempt(rng: np.random.Generator, given: PyTree, number: int) -> np.ndarray:
        if given is not None:
            return _flat(given)
        if kernel.model is None:
            return _flat(kernel.start) + rng.uniform(-2, 2, size) * 0.8**number
        if strategy is init_to_uniform:
            return rng.uniform(-2, 2, size)
        return np.asarray(drawn()(rng.integers(2**31, dtype=np.int32)), float)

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
