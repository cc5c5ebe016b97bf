"""NUTS and HMC in the tuned variables. The state is NumPyro's, and in the model's own variables.

Under our driver its ``adapt_state.mm_state`` is a `Tuning`. Under NumPyro's it holds nothing of
ours, and the transform is the one that the kernel has learned.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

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
)
from numpyro.infer.util import constrain_fn
from numpyro.util import is_prng_key

from leapwatch._compat import numpyro as private
from leapwatch._model.model import Model
from leapwatch._model.translated import own_start
from leapwatch._model.trees import unstack
from leapwatch._pickles import stored
from leapwatch._programs.lifting import OWN_NUMBERS
from leapwatch._programs.shared import split_key
from leapwatch._types import Args, Array, Kwargs, Options, PyTree
from leapwatch._warmup.first_run import prepare
from leapwatch._warmup.leapfrog import Leapfrog, in_model, in_sampler, tuned_leapfrog
from leapwatch._warmup.released import from_format_1
from leapwatch._warmup.state import (
    Rows,
    Scalar,
    ShownTransition,
    Transform,
    TunedPoint,
    Tuning,
    WarmupWindow,
    cast,
)
from leapwatch._warmup.steps import adapted
from leapwatch._warmup.stored import plain_transform, plain_wiring, transform_from, wiring_from
from leapwatch._warmup.transform import Space
from leapwatch._warmup.wires import Wiring

# NumPyro's fixed limit: a larger rise in energy is a divergence.
MAX_ENERGY_ERROR = 1000.0
# Without windows, the step size starts to settle this long before the end of warmup.
_SETTLING, _FIRST_STEP = 75, 0.5


class _Moved(NamedTuple):
    """The outcome of one transition."""

    point: TunedPoint
    energy: jax.Array
    steps: jax.Array
    rate: jax.Array
    diverging: jax.Array


class _Iteration(NamedTuple):
    """The outcome of one transition or several. The last three are those of the one ``shown``."""

    point: TunedPoint
    key: jax.Array
    steps: Scalar
    shown: ShownTransition
    energy: Scalar
    rate: Scalar
    diverging: Scalar


@stored
class TunedHMC(HMC):
    """A copy of the user's kernel, with what a warmup has ``learned``, if any has.

    Attributes:
        learned: The ``shapes`` of the sites, the ``wiring`` and the ``transform``, as plain data.
        start: Where chains start near, if there is neither a model nor ``init_params``.
        wiring: That of the latest run.
    """

    learned: Options | None = None
    start: PyTree = None
    wiring = Wiring()
    _num_warmup = 0
    # Whether its step is compiled for the conditional map, which few runs need.
    _is_conditional = False

    def conditional_twin(self) -> Self:
        """The kernel that steps a state whose conditional map is on."""
        twin = copy.copy(self)
        twin._is_conditional = True
        return twin

    def keep(self, space: Space, transform: Transform) -> None:
        """Make this what later runs begin with."""
        self.learned = {
            "shapes": space.layout.shapes,
            "wiring": plain_wiring(space.wiring),
            "transform": plain_transform(transform),
        }

    def prepare(self, key: jax.Array, args: Args, kwargs: Kwargs) -> None:
        """Make the model's potential as ``init`` would with this key, unless that is done."""
        if not private.is_prepared(self):
            strategy = private.kernel_settings(self)["init_strategy"]
            start_key = unstack(split_key(key, 2), 2)[1]
            private.set_prepared(self, prepare(self.model, args, kwargs, start_key, strategy))

    def space(self, args: Args, kwargs: Kwargs | None, like: PyTree) -> Space:
        kwargs = kwargs or {}
        fn = private.model_of(self)
        if self.model:
            fn = private.prepared_model(self, args, kwargs, summed=False)
        model = Model(fn, args, kwargs) if fn else None
        return Space(private.potential_of(self, args, kwargs), model, like, self.wiring)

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
        self.wiring = wiring_from(self.learned["wiring"]) if self.learned else Wiring()
        self._num_warmup = num_warmup

        def start(key: jax.Array, start_key: jax.Array, z: PyTree) -> HMCState:
            z = self._near_start(start_key) if z is None else z
            z = jax.tree.map(lambda x: jnp.asarray(x, float), z)
            self._require_shapes(self.space(model_args, kwargs, z))
            potential = private.potential_of(self, model_args, kwargs)
            derive = jax.jacfwd if self.is_forward else jax.grad
            slope, value = derive(lambda z: (potential(z),) * 2, has_aux=True)(z)
            return first_state(z, value, slope, value.dtype.type(_FIRST_STEP), None, key)

        return each_chain(start)(key, start_key, given)

    def sample(self, state: HMCState, model_args: Args, model_kwargs: Kwargs | None) -> HMCState:
        if jnp.ndim(state.i):
            return jax.vmap(lambda one: self.sample(one, model_args, model_kwargs))(state)
        if state.r is not None:
            raise TypeError("A tuned kernel draws its own momentum, so MixedHMC cannot use it.")
        space = self.space(model_args, model_kwargs, state.z)
        own = state.adapt_state.mm_state
        transform, point, window = self._parts(space, state)
        step, is_warmup = state.adapt_state.step_size, state.i < window.end
        depth = jnp.where(is_warmup, window.depth, self.depths[1])
        leapfrog = tuned_leapfrog(space, transform, self.is_forward)
        repeats = jnp.where(is_warmup, 0, own.learning.repeats) if isinstance(own, Tuning) else 0
        with jax.named_scope(OWN_NUMBERS):
            moved = self._iteration(leapfrog, point, step, depth, state.rng_key, repeats)
        x, value, slope = in_model(space, transform, moved.point)
        if isinstance(own, Tuning):
            stats = [moved.point.potential, moved.steps, moved.rate, moved.diverging, step]
            row = jnp.concatenate([x, slope, jnp.array(stats, x.dtype)])
            rows = jnp.asarray(own.rows).at[state.i % len(own.rows)].set(row)
            own = own._replace(point=moved.point, rows=rows, shown=moved.shown)
        next_step = adapted(step, moved.rate, moved.diverging, state.i - window.start, self.target)
        step = jnp.where(is_warmup & (window.is_trial == 0), next_step, step)
        count = jnp.where(is_warmup, state.i, state.i - window.end) + 1
        return state._replace(
            i=state.i + 1,
            z=space.unflatten(x),
            z_grad=space.unflatten(slope),
            potential_energy=value,
            energy=moved.energy,
            num_steps=jnp.asarray(moved.steps, state.num_steps.dtype),
            accept_prob=moved.rate,
            mean_accept_prob=state.mean_accept_prob + (moved.rate - state.mean_accept_prob) / count,
            diverging=moved.diverging,
            adapt_state=state.adapt_state._replace(step_size=step, mm_state=own),
            rng_key=moved.key,
        )

    def postprocess_fn(self, args: Args, kwargs: Kwargs) -> Callable[[PyTree], PyTree]:
        if self.model is None:
            return lambda z: z
        model = private.prepared_model(self, args, kwargs or {}, summed=True)
        return partial(constrain_fn, model, args, kwargs or {}, return_deterministic=True)

    def __getstate__(self) -> Options:
        return super().__getstate__() | {"wiring": plain_wiring(self.wiring)}

    def __setstate__(self, state: Options) -> None:
        self.__dict__.update(from_format_1(dict(state)) if "centrings" in state else state)
        self.wiring = wiring_from(state.get("wiring") or {})

    @property
    def depths(self) -> tuple[int, int]:
        """The deepest tree in warmup, and after it."""
        given = private.kernel_settings(self)["max_tree_depth"]
        return given if isinstance(given, tuple) else (given, given)

    @property
    def target(self) -> float:
        return float(private.kernel_settings(self)["target_accept_prob"])

    @property
    def is_forward(self) -> bool:
        return bool(private.kernel_settings(self)["forward_mode_differentiation"])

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

    def _parts(self, space: Space, state: HMCState) -> tuple[Transform, TunedPoint, WarmupWindow]:
        if isinstance(own := state.adapt_state.mm_state, Tuning):
            centring = own.transform.centring
            if not self._is_conditional:
                centring = centring._replace(conditional=None)
            return own.transform._replace(centring=centring), own.point, own.window
        # The point is worked out each time, since a Gibbs step may have changed the potential.
        x, slope = space.flatten(state.z), space.flatten(state.z_grad)
        transform = transform_from(self.learned["transform"]) if self.learned else space.identity()
        transform = jax.tree.map(jnp.asarray, cast(transform.in_use(), x.dtype))
        end = self._num_warmup
        window = WarmupWindow(0, end, max(end - _SETTLING, 0), end, self.depths[0], 0)
        return transform, in_sampler(space, transform, x, state.potential_energy, slope), window

    def _iteration(
        self,
        leapfrog: Leapfrog,
        point: TunedPoint,
        step: Array,
        depth: Array,
        key: jax.Array,
        repeats: Scalar,
    ) -> _Iteration:
        def once_more(earlier: jax.Array, last: _Iteration) -> _Iteration:
            # In NumPyro's order, which a replay follows.
            key, momentum_key, transition_key = jax.random.split(last.key, 3)
            v, potential, slope = last.point
            start = IntegratorState(
                v, jax.random.normal(momentum_key, v.shape, v.dtype), potential, slope
            )
            moved = self._transition(leapfrog, start, step, depth, transition_key)
            steps = jnp.int32(moved.steps)
            shown = ShownTransition(jnp.int32(earlier), steps, last.point, moved.point)
            reported = jax.tree.map(
                partial(jnp.where, last.diverging),
                (last.shown, last.energy, last.rate, last.diverging),
                (shown, moved.energy, moved.rate, moved.diverging),
            )
            return _Iteration(moved.point, key, last.steps + steps, *reported)

        none, zero = np.int32(0), jnp.zeros_like(point.potential)
        shown = ShownTransition(none, none, point, point)
        first = _Iteration(point, key, none, shown, zero, zero, np.False_)
        return jax.lax.fori_loop(none, jnp.int32(1 + repeats), once_more, first)

    def _transition(
        self, leapfrog: Leapfrog, start: IntegratorState, step: Array, depth: Array, key: jax.Array
    ) -> _Moved:
        """A standard normal forgets its start in a quarter of a period. The length is jittered."""
        mass, (length_key, accept_key) = jnp.ones_like(start.z), jax.random.split(key)
        length = jnp.pi / 2 * jax.random.uniform(length_key, (), step.dtype, 0.5, 1.5)
        needed = jnp.clip(jnp.ceil(length / step), 1, 2**depth).astype(int)
        steps = private.kernel_settings(self)["num_steps"] or needed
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
        point = TunedPoint(end.z, end.potential_energy, end.z_grad)
        return _Moved(point, energy, steps, rate, error > MAX_ENERGY_ERROR)


@stored
class TunedNUTS(TunedHMC, NUTS):
    """The same for NUTS."""

    def _transition(
        self, leapfrog: Leapfrog, start: IntegratorState, step: Array, depth: Array, key: jax.Array
    ) -> _Moved:
        mass, caps = jnp.ones_like(start.z), (depth, max(self.depths))
        tree = build_tree(
            leapfrog, euclidean_kinetic_energy, start, mass, step, key, MAX_ENERGY_ERROR, caps
        )
        point = TunedPoint(tree.z_proposal, tree.z_proposal_pe, tree.z_proposal_grad)
        rate = tree.sum_accept_probs / tree.num_proposals
        return _Moved(point, tree.z_proposal_energy, tree.num_proposals, rate, tree.diverging)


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


def tuning_of(state: HMCState) -> Tuning | None:
    """What a state holds of a tuned warmup. Only those under our driver hold any."""
    own = state.adapt_state.mm_state
    return own if isinstance(own, Tuning) else None


def first_chain(state: HMCState) -> HMCState:
    """On the host and without its key, whether or not it is a state of vectorized chains."""
    index = 0 if np.ndim(state.i) else ...
    return jax.tree.map(lambda x: np.asarray(x)[index], state._replace(rng_key=None))


def latest_rows(state: HMCState) -> Rows:
    """Of one chain or many. They are from the later half of its work, since it starts far away."""
    rings, done = np.asarray(state.adapt_state.mm_state.rows), np.ravel(state.i)
    return Rows.latest(rings.reshape(len(done), *rings.shape[-2:]), done, done.min() // 2)


def first_state(
    z: PyTree, value: Any, slope: PyTree, step: Any, own: Tuning | None, key: jax.Array
) -> HMCState:
    zero, none = np.zeros((), step.dtype), np.zeros((), np.int32)
    adapting = HMCAdaptState(step, None, None, None, None, own, None, None)
    return HMCState(
        none, z, slope, value, value, None, None, none, zero, zero, np.False_, adapting, key
    )


def as_sampled(before: HMCState, after: HMCState) -> tuple[HMCState, HMCState]:
    """The ends of an iteration's shown transition, as NumPyro's kernel would have them.

    They are in the sampler's variables, with unit masses.
    """

    def at(state: HMCState, point: TunedPoint) -> HMCState:
        ones = np.ones(point.v.shape, point.v.dtype)
        adapting = state.adapt_state._replace(inverse_mass_matrix=ones, mass_matrix_sqrt=ones)
        return state._replace(
            z=point.v, potential_energy=point.potential, z_grad=point.slope, adapt_state=adapting
        )

    own = after.adapt_state.mm_state
    # A state from an early pickle has no shown transition, and never had more than one.
    if not own.shown.steps:
        return at(before, before.adapt_state.mm_state.point), at(after, own.point)
    key = before.rng_key
    for _ in range(int(own.shown.earlier)):
        key = jax.random.split(key, 3)[0]
    before, after = before._replace(rng_key=key), after._replace(num_steps=own.shown.steps)
    return at(before, own.shown.start), at(after, own.shown.end)
