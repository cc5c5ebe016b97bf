"""NUTS and HMC in the tuned variables. The state is NumPyro's, and in the model's own variables.

What is ours lies in its ``adapt_state.mm_state``: the ``transform``, the ``point`` in the sampler's
variables, the ``clock`` of warmup's windows, and the ``rows`` of the latest draws.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import HMC, NUTS
from numpyro.infer.hmc import HMCState
from numpyro.infer.hmc_util import (
    HMCAdaptState,
    IntegratorState,
    build_tree,
    euclidean_kinetic_energy,
    velocity_verlet,
)
from numpyro.infer.util import constrain_fn
from numpyro.util import is_prng_key

from leapwatch._compat import numpyro as private
from leapwatch._model.model import Model, prepare
from leapwatch._model.translated import own_start
from leapwatch._pickles import stored
from leapwatch._types import Args, Array, Density, Kwargs, Options, PyTree
from leapwatch._warmup.released import from_format_1
from leapwatch._warmup.transform import Space, carry_gradient, from_standard, stretched, to_standard

# NumPyro's fixed limit: a larger rise in energy is a divergence.
MAX_ENERGY_ERROR = 1000.0
# Without windows, the step size starts to settle this long before the end of warmup.
_SETTLING, _FIRST_STEP = 75, 0.5
# A step that is now and then far too long diverges in a long run, though its mean rate is good.
_POOR_RATE, _POOR_COST, _DIVERGENCE_COST = 0.25, 0.5, 1.0


@stored
class TunedHMC(HMC):
    """A copy of the user's kernel, with what a warmup has ``learned``, if any has.

    Attributes:
        learned: The ``shapes`` of the sites, the ``wiring`` and the ``transform``.
        start: Where chains start near, if there is neither a model nor ``init_params``.
        wiring: That of the latest run.
    """

    learned: Options | None = None
    start: PyTree = None
    wiring: Options | None = None
    _num_warmup = 0

    def prepare(self, key: jax.Array, args: Args, kwargs: Kwargs) -> None:
        """Make the model's potential as ``init`` would with this key, unless that is done."""
        if not private.is_prepared(self):
            strategy = private.kernel_settings(self)["init_strategy"]
            start_key = jax.random.split(key)[1]
            private.set_prepared(self, prepare(self.model, args, kwargs, start_key, strategy))

    def space(self, args: Args, kwargs: Kwargs | None, like: PyTree) -> Space:
        kwargs = kwargs or {}
        fn = private.model_of(self)
        if self.model:
            fn = private.prepared_model(self, args, kwargs, summed=False)
        model = Model(fn, args, kwargs) if fn else None
        return Space(private.potential_of(self, args, kwargs), model, like, self.wiring or {})

    def init(
        self,
        rng_key: jax.Array,
        num_warmup: int,
        init_params: PyTree = None,
        model_args: Args = (),
        model_kwargs: Kwargs | None = None,
    ) -> HMCState:
        """For NumPyro's own ``MCMC`` and Gibbs kernels, under which only the step size adapts."""
        each_chain = (lambda fn: fn) if is_prng_key(rng_key) else jax.vmap
        key, start_key = each_chain(lambda key: tuple(jax.random.split(key)))(rng_key)
        kwargs = model_kwargs or {}
        with private.starting_by(self, own_start):
            given = private.prepare_and_start(self, start_key, model_args, kwargs, init_params)
        self.wiring = self.learned["wiring"] if self.learned else {}
        self._num_warmup = num_warmup

        def start(key: jax.Array, start_key: jax.Array, z: PyTree) -> HMCState:
            z = self._near_start(start_key) if z is None else z
            z = jax.tree.map(lambda x: jnp.asarray(x, float), z)
            self._require_shapes(self.space(model_args, kwargs, z))
            potential = private.potential_of(self, model_args, kwargs)
            slope, value = self._derive(lambda z: (potential(z),) * 2, has_aux=True)(z)
            return first_state(z, value, slope, value.dtype.type(_FIRST_STEP), None, key)

        return each_chain(start)(key, start_key, given)

    def sample(self, state: HMCState, model_args: Args, model_kwargs: Kwargs | None) -> HMCState:
        if jnp.ndim(state.i):
            return jax.vmap(lambda one: self.sample(one, model_args, model_kwargs))(state)
        if state.r is not None:
            raise TypeError("A tuned kernel draws its own momentum, so MixedHMC cannot use it.")
        space = self.space(model_args, model_kwargs, state.z)
        own = dict(state.adapt_state.mm_state) if is_tuned(state) else self._adopt(space, state)
        step, (v, value, slope) = state.adapt_state.step_size, own["point"]
        since, is_warmup = state.i - own["clock"]["start"], state.i < own["clock"]["end"]
        depth = jnp.where(is_warmup, own["clock"]["depth"], self.depths[1])
        # In NumPyro's order, which a replay follows.
        key, momentum_key, transition_key = jax.random.split(state.rng_key, 3)
        start = IntegratorState(v, jax.random.normal(momentum_key, v.shape, v.dtype), value, slope)
        forward = private.kernel_settings(self)["forward_mode_differentiation"]
        leapfrog = velocity_verlet(
            tuned_potential(space, own["transform"]), euclidean_kinetic_energy, forward
        )[1]
        own["point"], energy, steps, rate, diverging = self._transition(
            leapfrog, start, step, depth, transition_key
        )
        z, value, slope = in_model(space, own)
        if "rows" in own:
            stats = jnp.array([own["point"][1], steps, rate, diverging, step], v.dtype)
            row = jnp.concatenate([space.flatten(z), space.flatten(slope), stats])
            own["rows"] = own["rows"].at[state.i % len(own["rows"])].set(row)
        step = jnp.where(is_warmup, self._adapted(step, rate, diverging, since), step)
        count = jnp.where(is_warmup, state.i, state.i - own["clock"]["end"]) + 1
        memory = own if is_tuned(state) else state.adapt_state.mm_state
        return state._replace(
            i=state.i + 1,
            z=z,
            z_grad=slope,
            potential_energy=value,
            energy=energy,
            num_steps=jnp.asarray(steps, state.num_steps.dtype),
            accept_prob=rate,
            mean_accept_prob=state.mean_accept_prob + (rate - state.mean_accept_prob) / count,
            diverging=diverging,
            adapt_state=state.adapt_state._replace(step_size=step, mm_state=memory),
            rng_key=key,
        )

    def postprocess_fn(self, args: Args, kwargs: Kwargs) -> Callable[[PyTree], PyTree]:
        if self.model is None:
            return lambda z: z
        model = private.prepared_model(self, args, kwargs or {}, summed=True)
        return partial(constrain_fn, model, args, kwargs or {}, return_deterministic=True)

    def __setstate__(self, state: Options) -> None:
        self.__dict__.update(from_format_1(dict(state)) if "centrings" in state else state)

    @property
    def depths(self) -> tuple[int, int]:
        """The deepest tree in warmup, and after it."""
        given = private.kernel_settings(self)["max_tree_depth"]
        return given if isinstance(given, tuple) else (given, given)

    @property
    def target(self) -> float:
        return float(private.kernel_settings(self)["target_accept_prob"])

    @property
    def _derive(self) -> Callable[..., Any]:
        return (
            jax.jacfwd
            if private.kernel_settings(self)["forward_mode_differentiation"]
            else jax.grad
        )

    def _near_start(self, key: jax.Array) -> PyTree:
        """Chains start far enough apart for R-hat to see separate modes."""
        if self.start is None:
            raise ValueError("A potential_fn needs init_params: a position for each chain.")
        space = self.space((), {}, self.start)
        x = space.flatten(self.start).astype(float)
        moved = x + jax.random.uniform(key, x.shape, x.dtype, -2, 2)
        return space.unflatten(jnp.where(jnp.isfinite(space.potential(moved)), moved, x))

    def _require_shapes(self, space: Space) -> None:
        if self.learned and (then := self.learned["shapes"]) != (now := space.layout.shapes):
            site = next(site for site in then | now if then.get(site) != now.get(site))
            raise ValueError(
                f'This kernel was tuned where "{site}" had shape {then.get(site)}, and here it has '
                f"{now.get(site)}. Run it with lw.MCMC, which tunes it again."
            )

    def _adopt(self, space: Space, state: HMCState) -> Options:
        """Our part of a state that has none. A Gibbs step may have changed the rest meanwhile."""
        x, slope = space.flatten(state.z), space.flatten(state.z_grad)
        transform = self.learned["transform"] if self.learned else space.identity()
        transform = jax.tree.map(lambda a: jnp.asarray(a, x.dtype), transform)
        y = space.from_model(transform, x)[0]
        slope, volume = carry_gradient(lambda y: space.to_model(transform, y), y, slope, -1)
        v, slope = to_standard(transform, y, slope)
        start = max(self._num_warmup - _SETTLING, 0)
        return {
            "transform": transform,
            "point": (v, state.potential_energy - volume, slope),
            "clock": {"start": start, "end": self._num_warmup, "depth": self.depths[0]},
        }

    def _adapted(self, step: Array, rate: Array, diverging: Array, since: Array) -> jax.Array:
        """Robbins and Monro's rule, which needs fewer iterations than dual averaging."""
        miss = rate - self.target - _POOR_COST * (rate < _POOR_RATE) - _DIVERGENCE_COST * diverging
        gain = 1.0 / (1 + jnp.maximum(since, 0) / 2) ** 0.7
        # Near a rate of 1 the rule hardly moves, however short the step is.
        change = jnp.where(1 - rate < (1 - self.target) / 20, 0.7, jnp.maximum(miss, -1.4))
        return jnp.asarray(step * jnp.exp(gain * change), step.dtype)

    def _transition(
        self,
        leapfrog: Callable[..., Any],
        start: IntegratorState,
        step: Array,
        depth: Array,
        key: jax.Array,
    ) -> tuple[Any, ...]:
        """A standard normal forgets its start in a quarter of a period. The length is jittered."""
        mass, (length_key, accept_key) = jnp.ones_like(start.z), jax.random.split(key)
        length = jnp.pi / 2 * jax.random.uniform(length_key, (), step.dtype, 0.5, 1.5)
        steps = private.kernel_settings(self)["num_steps"] or jnp.clip(
            jnp.ceil(length / step), 1, 2**depth
        ).astype(int)
        end = jax.lax.fori_loop(0, steps, lambda _, point: leapfrog(step, mass, point), start)
        before, after = (
            p.potential_energy + euclidean_kinetic_energy(mass, p.r) for p in (start, end)
        )
        error = jnp.nan_to_num(after - before, nan=jnp.inf)
        rate = jnp.minimum(jnp.exp(-error), 1)
        moves = jax.random.bernoulli(accept_key, rate)
        end, energy = jax.tree.map(
            lambda a, b: jnp.where(moves, a, b), (end, after), (start, before)
        )
        return (
            (end.z, end.potential_energy, end.z_grad),
            energy,
            steps,
            rate,
            error > MAX_ENERGY_ERROR,
        )


@stored
class TunedNUTS(TunedHMC, NUTS):
    """The same for NUTS."""

    def _transition(
        self,
        leapfrog: Callable[..., Any],
        start: IntegratorState,
        step: Array,
        depth: Array,
        key: jax.Array,
    ) -> tuple[Any, ...]:
        mass, caps = jnp.ones_like(start.z), (depth, max(self.depths))
        tree = build_tree(
            leapfrog, euclidean_kinetic_energy, start, mass, step, key, MAX_ENERGY_ERROR, caps
        )
        point, count = (
            (tree.z_proposal, tree.z_proposal_pe, tree.z_proposal_grad),
            tree.num_proposals,
        )
        return point, tree.z_proposal_energy, count, tree.sum_accept_probs / count, tree.diverging


def tuned_copy(kernel: Any) -> TunedHMC:
    if isinstance(kernel, TunedHMC):
        made = copy.copy(kernel)
    elif not private.is_plain_hmc(kernel):
        raise TypeError(
            f"Tuning takes NUTS(model) or HMC(model) with NumPyro's own kinetic energy, not "
            f"{type(kernel).__name__}."
        )
    else:
        made = object.__new__(TunedNUTS if isinstance(kernel, NUTS) else TunedHMC)
        made.__dict__.update(kernel.__getstate__())
    private.set_prepared(made, None)
    return made


def is_tuned(state: HMCState) -> bool:
    """Whether a state holds a change of variables, as those under our driver do."""
    own = state.adapt_state.mm_state
    return isinstance(own, dict) and "rows" in own


def warmup_end(state: HMCState) -> Array:
    return state.adapt_state.mm_state["clock"]["end"]


def latest_draws(state: HMCState) -> tuple[np.ndarray, np.ndarray]:
    """Positions and slopes in the model's variables, by chain, draw and column."""
    rows, done = np.asarray(state.adapt_state.mm_state["rows"], float), np.ravel(state.i)
    rows = rows.reshape(len(done), *rows.shape[-2:])
    count = min(done.min() // 2, rows.shape[1])
    kept = (done[:, None] - 1 - np.arange(count)) % rows.shape[1]
    x, slope = np.split(np.take_along_axis(rows, kept[..., None], 1)[..., :-5], 2, axis=2)
    return x, slope


def first_state(
    z: PyTree, value: Any, slope: PyTree, step: Any, own: Options | None, key: jax.Array
) -> HMCState:
    zero, none = np.zeros((), step.dtype), np.zeros((), np.int32)
    adapting = HMCAdaptState(step, None, None, None, None, own, None, None)
    return HMCState(
        none, z, slope, value, value, None, None, none, zero, zero, np.False_, adapting, key
    )


def as_sampled(state: HMCState) -> HMCState:
    """The state that NumPyro's kernel would have in the sampler's variables, with unit masses."""
    v, value, slope = state.adapt_state.mm_state["point"]
    ones = np.ones(v.shape, v.dtype)
    adapting = state.adapt_state._replace(inverse_mass_matrix=ones, mass_matrix_sqrt=ones)
    return state._replace(z=v, potential_energy=value, z_grad=slope, adapt_state=adapting)


def tuned_potential(space: Space, transform: Options) -> Density:
    def potential(v: jax.Array) -> jax.Array:
        x, volume = space.to_model(transform, from_standard(transform, v))
        return space.potential(x) - volume

    return potential


def in_model(space: Space, own: Options) -> tuple[PyTree, jax.Array, PyTree]:
    """The point's position, potential and gradient, with no new evaluation of the likelihood."""
    transform, (v, value, slope) = own["transform"], own["point"]
    x, volume = space.to_model(transform, from_standard(transform, v))
    slope = stretched(transform, slope, -1) / transform["scale"]
    if any(space.wiring.values()):
        slope = carry_gradient(lambda x: space.from_model(transform, x), x, slope, 1)[0]
    return space.unflatten(x), value + volume, space.unflatten(slope)
