"""The change of variables: a linear map, and then centring that follows each scale.

Given its scale, an effect's posterior is about normal, with a precision P that is the prior's plus
the data's. Sampling v, where x = mean + v ÷ √P, is non-centring where the data are weak and
centring where they are strong. See Kleppe (2019), "Dynamically rescaled HMC", JCGS 28(3).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import biject_to

from leapwatch._model.layout import Layout
from leapwatch._model.model import Model
from leapwatch._model.structure import base_of
from leapwatch._model.trees import named_leaves
from leapwatch._types import Array, Density, Message, PyTree
from leapwatch._warmup.conditional import conditional_map
from leapwatch._warmup.released import recentre
from leapwatch._warmup.state import (
    BlockFit,
    Centring,
    ConditionalFit,
    EffectFit,
    LinearMap,
    Scalar,
    Transform,
)
from leapwatch._warmup.wires import BlockWires, EffectWires, Wiring

# Below this many dimensions the linear map is a full matrix.
_MOST_DENSE, _RANK = 100, 32
# With more directions than this a CPU takes them a few at a time, so that those not in use cost
# nothing. It takes them singly in more dimensions than this.
_MOST_AT_ONCE, _FEW, _MOST_FOR_FEW = 16, 4, 1000
_MOST_LOG_SCALE = 18.0


class Mapped(NamedTuple):
    """A value, and the logarithm of the Jacobian of the map towards the model's variables."""

    value: jax.Array
    volume: Scalar


class Space:
    """A posterior on one flat vector, with the changes of variables that a wiring allows.

    Its methods take the part of a centring that is `Centring.in_use`.
    """

    def __init__(
        self, potential: Density, model: Model | None, like: PyTree, wiring: Wiring
    ) -> None:
        """``like`` has the structure and the shapes of a position."""
        self.model, self.wiring, self._potential = model, wiring, potential
        self._structure = jax.tree.structure(like)
        self.layout = Layout({site: np.shape(x) for site, x in named_leaves(like).items()})

    def flatten(self, position: PyTree) -> jax.Array:
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(position)])

    def unflatten(self, x: Array) -> PyTree:
        return jax.tree.unflatten(self._structure, self.layout.split(x).values())

    def potential(self, x: jax.Array) -> jax.Array:
        return self._potential(self.unflatten(x))

    def identity(self) -> Transform:
        size, shapes = self.layout.size, self.layout.shapes
        rank = size if size <= _MOST_DENSE else _RANK
        linear = LinearMap(np.zeros(size), np.ones(size), np.zeros((rank, size)), np.ones(rank))
        effects = {s: _unchanged_effect(own, shapes[s]) for s, own in self.wiring.effects.items()}
        blocks = [_unchanged_block(own) for own in self.wiring.blocks]
        return Transform(linear, Centring(effects, blocks, ConditionalFit(0.0, np.zeros(size))))

    def recentres(self, centring: Centring) -> bool:
        return any(centring) or bool(self.wiring.released)

    def to_model(self, centring: Centring, y: jax.Array) -> Mapped:
        """From recentred values to the model's."""
        y, volume = recentre(self.wiring.released, self.layout, y, False)
        for wires, fit in zip(self.wiring.blocks, centring.blocks, strict=True):
            y, own = _block(wires, fit, y, False)
            volume += own
        y, own = self._effects(centring, y, False)[0]
        x, last = self._conditional(centring.conditional, y, False)
        return Mapped(x, volume + own + last)

    def from_model(self, centring: Centring, x: jax.Array) -> Mapped:
        """Undo `to_model`."""
        y, volume = self._conditional(centring.conditional, x, True)
        y, own = self._effects(centring, y, True)[0]
        volume += own
        for wires, fit in zip(self.wiring.blocks, centring.blocks, strict=True):
            y, own = _block(wires, fit, y, True)
            volume += own
        y, own = recentre(self.wiring.released, self.layout, y, True)
        return Mapped(y, volume + own)

    def with_conditional(self, centring: Centring, origin: np.ndarray) -> Centring:
        """With the conditional map on, and of the rest only what has no part in its block."""
        assert self.wiring.latent
        none, latent = self.identity().centring, self.wiring.latent.columns
        effects, blocks = dict(centring.effects), list(centring.blocks)
        for site, wires in self.wiring.effects.items():
            used = np.r_[self.layout.columns([site, *wires.scales]), wires.rivals]
            if np.isin(used, latent).any():
                effects[site] = none.effects[site]
        for i, block in enumerate(self.wiring.blocks):
            if np.isin(np.r_[block.columns, block.drivers.ravel()], latent).any():
                blocks[i] = none.blocks[i]
        return Centring(effects, blocks, ConditionalFit(1.0, origin))

    def priors(self, centring: Centring, x: jax.Array) -> dict[str, jax.Array]:
        """Each effect's own log-prior."""
        return self._effects(centring, x, True)[1]

    def _conditional(self, fit: ConditionalFit | None, flat: jax.Array, back: bool) -> Mapped:
        if fit is None:
            return Mapped(flat, 0.0)
        wires, layout = self.wiring.latent, self.layout
        assert wires
        latent = Layout({site: layout.shapes[site] for site in layout.owners[wires.columns]})

        def given(flat: jax.Array) -> Density:
            # Joined by site and not in one vector, the rest has no derivative in the block. Work
            # that depends on it alone, such as a covariance's factor, is then done only once.
            def potential(block: jax.Array) -> jax.Array:
                values = layout.split(flat) | latent.split(block)
                return self._potential(jax.tree.unflatten(self._structure, values.values()))

            return potential

        return Mapped(*conditional_map(given, wires, fit.origin, flat, back))

    def _effects(
        self, centring: Centring, flat: jax.Array, back: bool
    ) -> tuple[Mapped, dict[str, jax.Array]]:
        """Run the model, which gives each effect's prior once the sites before it are known."""
        if not centring.effects or self.model is None:
            return Mapped(flat, 0.0), {}
        given, volumes, priors = self.layout.split(flat), {}, {}
        made = dict(given)
        waiting: dict[str, tuple[Array, ...]] = {}

        def value(site: Message) -> Array | None:
            if (name := site["name"]) not in given or site["type"] != "sample":
                return None
            if wires := self.wiring.effects.get(name):
                prior, fit = base_of(site["fn"]), centring.effects[name]
                change = _correlated if wires.kind == "correlated" else _independent
                if len(wires.rivals):
                    rivals = self._columns(given if back else made, wires.rivals)
                    fit = fit._replace(pull=fit.pull - product(fit.cross, rivals))
                if back:
                    priors[name] = jnp.sum(prior.log_prob(given[name]))
                if name in self.wiring.joined:
                    waiting[name] = prior.loc, prior.scale, *fit[:3], given[name]
                    # No effect reads it. If one did, this would still be the same both ways.
                    return biject_to(site["fn"].support)(jnp.ones_like(given[name]))
                made[name], volumes[name] = change(prior, fit, given[name], back)
            return biject_to(site["fn"].support)((given if back else made)[name])

        with numpyro.validation_enabled(False):
            self.model.run(value)
        volume = sum(volumes.values())
        if waiting:
            layout = Layout({site: self.layout.shapes[site] for site in waiting})
            values, own = _joined(list(waiting.values()), back)
            made, volume = made | layout.split(values), volume + own
        return Mapped(self.flatten(list(made.values())), volume), priors

    def _columns(self, values: dict[str, jax.Array], columns: np.ndarray) -> jax.Array:
        """Some whole sites' columns, without a copy of all the others."""
        return self.flatten([values[site] for site in dict.fromkeys(self.layout.owners[columns])])


def product(left: Array, right: Array) -> Any:
    """A matrix product that keeps every bit. A TPU's default would lose a narrow ridge."""
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return left @ right
    return jnp.matmul(left, right, precision="highest")


def stretched(linear: LinearMap, v: Array, power: float = 1) -> Any:
    """The symmetric part of the linear map, to a power. On the host ``v`` may have leading axes."""
    directions, gains = linear.directions, linear.stretch**power - 1
    if not len(gains):
        return v
    if isinstance(v, np.ndarray) or len(gains) <= _MOST_AT_ONCE or jax.default_backend() != "cpu":
        return v + product(product(v, directions.T) * gains, directions)

    count = _FEW if len(v) <= _MOST_FOR_FEW else 1

    def along(i: jax.Array, v: jax.Array) -> jax.Array:
        # The last few may begin among those before them, which must not count twice.
        first = jnp.minimum(count * i, len(gains) - count)
        some, own = (jax.lax.dynamic_slice_in_dim(x, first, count) for x in (directions, gains))
        own = jnp.where(first + jnp.arange(count) < count * i, 0, own)
        return v + product(product(some, v) * own, some)

    return jax.lax.fori_loop(0, (jnp.count_nonzero(gains) + count - 1) // count, along, v)


def from_standard(linear: LinearMap, v: Array) -> Any:
    return linear.shift + linear.scale * stretched(linear, v)


def to_standard(linear: LinearMap, y: Array, slope: Array) -> tuple[Any, Any]:
    """A position and a gradient, in the sampler's variables."""
    v = stretched(linear, (y - linear.shift) / linear.scale, -1)
    return v, stretched(linear, slope * linear.scale)


def carry_gradient(
    change: Callable[[jax.Array], Mapped], at: jax.Array, slope: jax.Array, sign: int
) -> tuple[jax.Array, jax.Array]:
    """The potential's gradient at ``at``, from its gradient at ``change(at)``, and the volume."""

    def linearised(at: jax.Array) -> tuple[jax.Array, jax.Array]:
        moved, volume = change(at)
        return product(moved, slope) + sign * volume, volume

    return jax.grad(linearised, has_aux=True)(at)


def _unchanged_effect(wires: EffectWires, shape: tuple[int, ...]) -> EffectFit:
    curvature = np.zeros((*shape, shape[-1]) if wires.kind == "correlated" else shape)
    basis = np.eye(np.prod(shape)) if wires.kind == "coupled" else None
    return EffectFit(0.0, np.zeros(shape), curvature, np.zeros((*shape, len(wires.rivals))), basis)


def _independent(prior: dist.Distribution, fit: EffectFit, value: jax.Array, back: bool) -> Mapped:
    def turned(x: jax.Array, forward: bool) -> jax.Array:
        if fit.basis is None:
            return x
        flat = jnp.broadcast_to(x, value.shape).ravel()
        return product(fit.basis if forward else fit.basis.T, flat).reshape(value.shape)

    loc, scale = turned(prior.loc, False), jnp.abs(prior.scale)
    shrunk = jnp.where(fit.on, 1 + fit.curvature * scale**2, 1)
    mean = jnp.where(fit.on, (loc + fit.pull * scale**2) / shrunk, 0)
    width = jnp.where(fit.on, scale * jax.lax.rsqrt(shrunk), 1)
    made = (turned(value, False) - mean) / width if back else turned(mean + width * value, True)
    return Mapped(made, jnp.sum(jnp.log(width)))


def _joined(effects: list[tuple[Array, ...]], back: bool) -> Mapped:
    """Each effect is its prior's location and scale, the first parts of its fit, and its value."""
    parts = [[jnp.broadcast_to(x, own[-1].shape).ravel() for x in own] for own in effects]
    loc, scale, on, pull, curvature, value = map(jnp.concatenate, zip(*parts, strict=True))
    prior = dist.Normal(loc, scale, validate_args=False)
    return _independent(prior, EffectFit(on, pull, curvature, np.zeros(0)), value, back)


def _correlated(prior: dist.Distribution, fit: EffectFit, value: jax.Array, back: bool) -> Mapped:
    """With x = loc + factor @ w, the precision of w is root @ root.T."""

    def times(matrix: Array, vector: Array) -> jax.Array:
        return jnp.sum(matrix * vector[..., None, :], axis=-1)

    def solve(matrix: jax.Array, vector: jax.Array, trans: int = 0) -> jax.Array:
        return solve_triangular(matrix, vector[..., None], trans, lower=True)[..., 0]

    curvature, eye = fit.curvature, jnp.eye(value.shape[-1])
    factor = jnp.broadcast_to(jnp.where(fit.on, prior.scale_tril, eye), curvature.shape)
    loc = jnp.broadcast_to(jnp.where(fit.on, prior.loc, 0), value.shape)
    root = jnp.linalg.cholesky(eye + product(factor.mT, product(curvature, factor)))
    mean = solve(root, times(factor.mT, fit.pull - times(curvature, loc)))
    if back:
        made = times(root.mT, solve(factor, value - loc)) - mean
    else:
        made = loc + times(factor, solve(root, mean + value, 1))
    own, other = (jnp.diagonal(matrix, axis1=-2, axis2=-1) for matrix in (factor, root))
    return Mapped(made, jnp.sum(jnp.log(jnp.abs(own) / other)))


def _unchanged_block(wires: BlockWires) -> BlockFit:
    size = len(wires.columns)
    none, powers = np.zeros(size), np.zeros(wires.drivers.shape)
    basis = np.eye(size) if wires.coupled else None
    return BlockFit(np.ones(size), none, none, none, powers, powers, basis, basis)


def _block(wires: BlockWires, fit: BlockFit, flat: jax.Array, back: bool) -> Mapped:
    """Needs no distribution, so it serves a walk, a bare density, or a site non-centred by hand."""
    logarithm = jnp.sum(fit.powers * (flat[wires.drivers] - fit.origin), axis=-1)
    e = jnp.exp(jnp.clip(logarithm, -_MOST_LOG_SCALE, _MOST_LOG_SCALE))
    precision = fit.fixed + fit.moving * e**2
    mean = (fit.pull + fit.moving_pull * (e**2 if wires.centred else e)) / precision
    first, last = wires.columns[[0, -1]]
    # A slice costs far less than a gather and a scatter.
    columns = slice(first, last + 1) if last - first + 1 == len(wires.columns) else wires.columns
    value = flat[columns]
    # The basis changes the volume by a constant, which no sampler needs.
    if back:
        turned = value if fit.inverse is None else product(fit.inverse, value)
        made = (turned - mean) * jnp.sqrt(precision)
    else:
        turned = mean + value * jax.lax.rsqrt(precision)
        made = turned if fit.basis is None else product(fit.basis, turned)
    if isinstance(columns, slice):
        changed = jnp.concatenate([flat[:first], made, flat[last + 1 :]])
    else:
        changed = flat.at[columns].set(made, unique_indices=True, indices_are_sorted=True)
    return Mapped(changed, -jnp.sum(jnp.log(precision)) / 2)
