"""The change of variables: a linear map, and then centring that follows each scale.

Given its scale, an effect's posterior is about normal, with a precision P that is the prior's plus
the data's. Sampling v, where x = mean + v ÷ √P, is non-centring where the data are weak and
centring where they are strong. See Kleppe (2019), "Dynamically rescaled HMC", JCGS 28(3).

A ``wiring`` says what is recentred, and is fixed before the loop is compiled. A ``transform`` holds
the numbers, and is part of the sampler's state. Both are plain data, since they get pickled.
"""

from collections.abc import Callable
from typing import Any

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
from leapwatch._types import Array, Density, Message, Options, PyTree
from leapwatch._warmup.released import recentre

# Below this many dimensions the linear map is a full matrix.
_MOST_DENSE, _RANK = 100, 32
_MOST_LOG_SCALE = 18.0


class Space:
    """A posterior on one flat vector, with the changes of variables that a wiring allows."""

    def __init__(
        self, potential: Density, model: Model | None, like: PyTree, wiring: Options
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

    def identity(self) -> Options:
        size = self.layout.size
        rank = size if size <= _MOST_DENSE else _RANK
        return {
            "shift": np.zeros(size),
            "scale": np.ones(size),
            "directions": np.zeros((rank, size)),
            "stretch": np.ones(rank),
            "effects": {
                site: _unchanged_effect(kind, self.layout.shapes[site], self.wiring["rivals"][site])
                for site, kind in self.wiring.get("effects", {}).items()
            },
            "blocks": list(map(_unchanged_block, self.wiring.get("blocks", ()))),
        }

    def to_model(self, transform: Options, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From recentred values to the model's, with the logarithm of the Jacobian."""
        y, volume = recentre(self.wiring.get("released", ()), self.layout, y, False)
        for wires, fit in zip(self.wiring.get("blocks", ()), transform["blocks"], strict=True):
            y, own = _block(wires, fit, y, False)
            volume += own
        x, own, _ = self._effects(transform, y, False)
        return x, volume + own

    def from_model(self, transform: Options, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Undo `to_model`. The logarithm is that of the same Jacobian, not of its inverse."""
        y, volume, _ = self._effects(transform, x, True)
        for wires, fit in zip(self.wiring.get("blocks", ()), transform["blocks"], strict=True):
            y, own = _block(wires, fit, y, True)
            volume += own
        y, own = recentre(self.wiring.get("released", ()), self.layout, y, True)
        return y, volume + own

    def priors(self, transform: Options, x: jax.Array) -> dict[str, jax.Array]:
        """Each effect's own log-prior."""
        return self._effects(transform, x, True)[2]

    def _effects(self, transform: Options, flat: jax.Array, back: bool) -> tuple[Any, Any, Any]:
        """Run the model, which gives each effect's prior once the sites before it are known."""
        kinds = self.wiring.get("effects")
        if not kinds or self.model is None:
            return flat, 0.0, {}
        given, volumes, priors = self.layout.split(flat), {}, {}
        made, columns = dict(given), self.wiring["rivals"]

        def value(site: Message) -> Array | None:
            if (name := site["name"]) not in given or site["type"] != "sample":
                return None
            if name in kinds:
                prior = base_of(site["fn"])
                change = _correlated if kinds[name] == "correlated" else _independent
                fit = transform["effects"][name]
                rivals = (flat if back else self.flatten(list(made.values())))[columns[name]]
                fit = fit | {"pull": fit["pull"] - product(fit["cross"], rivals)}
                made[name], volumes[name] = change(prior, fit, given[name], back)
                priors[name] = jnp.sum(prior.log_prob(given[name])) if back else 0.0
            return biject_to(site["fn"].support)((given if back else made)[name])

        with numpyro.validation_enabled(False):
            self.model.run(value)
        return self.flatten(list(made.values())), sum(volumes.values()), priors


def product(left: Array, right: Array) -> Any:
    """A matrix product that keeps every bit. A TPU's default would lose a narrow ridge."""
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return left @ right
    return jnp.matmul(left, right, precision="highest")


def stretched(transform: Options, v: Array, power: float = 1) -> Any:
    """The symmetric part of the linear map, to a power. ``v`` may have leading axes."""
    directions = transform["directions"]
    return v + product(product(v, directions.T) * (transform["stretch"] ** power - 1), directions)


def from_standard(transform: Options, v: Array) -> Any:
    return transform["shift"] + transform["scale"] * stretched(transform, v)


def to_standard(transform: Options, y: Array, slope: Array) -> tuple[Any, Any]:
    """A position and a gradient, in the sampler's variables."""
    v = stretched(transform, (y - transform["shift"]) / transform["scale"], -1)
    return v, stretched(transform, slope * transform["scale"])


def carry_gradient(change: Callable[..., Any], at: jax.Array, slope: jax.Array, sign: int) -> Any:
    """The potential's gradient at ``at``, from its gradient at ``change(at)``."""

    def linearised(at: jax.Array) -> tuple[jax.Array, jax.Array]:
        moved, volume = change(at)
        return product(moved, slope) + sign * volume, volume

    return jax.grad(linearised, has_aux=True)(at)


def _unchanged_effect(kind: str, shape: tuple[int, ...], rivals: np.ndarray) -> Options:
    """The log-likelihood is about ``(pull − cross × rivals) × x − curvature × x² ÷ 2``."""
    fit = {"on": np.zeros(()), "pull": np.zeros(shape), "curvature": np.zeros(shape)}
    fit["cross"] = np.zeros((*shape, len(rivals)))
    if kind == "correlated":
        fit["curvature"] = np.zeros((*shape, shape[-1]))
    return fit | ({"basis": np.eye(np.prod(shape))} if kind == "coupled" else {})


def _independent(prior: dist.Distribution, fit: Options, value: Any, back: bool) -> tuple[Any, Any]:
    def turned(x: jax.Array, forward: bool) -> jax.Array:
        if "basis" not in fit:
            return x
        flat = jnp.broadcast_to(x, value.shape).ravel()
        return product(fit["basis"] if forward else fit["basis"].T, flat).reshape(value.shape)

    loc, scale = turned(prior.loc, False), jnp.abs(prior.scale)
    shrunk = jnp.where(fit["on"], 1 + fit["curvature"] * scale**2, 1)
    mean = jnp.where(fit["on"], (loc + fit["pull"] * scale**2) / shrunk, 0)
    width = jnp.where(fit["on"], scale * jax.lax.rsqrt(shrunk), 1)
    made = (turned(value, False) - mean) / width if back else turned(mean + width * value, True)
    return made, jnp.sum(jnp.log(width))


def _correlated(prior: dist.Distribution, fit: Options, value: Any, back: bool) -> tuple[Any, Any]:
    """With x = loc + factor @ w, the precision of w is root @ root.T."""

    def times(matrix: jax.Array, vector: jax.Array) -> jax.Array:
        return jnp.sum(matrix * vector[..., None, :], axis=-1)

    def solve(matrix: jax.Array, vector: jax.Array, trans: int = 0) -> jax.Array:
        return solve_triangular(matrix, vector[..., None], trans, lower=True)[..., 0]

    curvature, eye = fit["curvature"], jnp.eye(value.shape[-1])
    factor = jnp.broadcast_to(jnp.where(fit["on"], prior.scale_tril, eye), curvature.shape)
    loc = jnp.broadcast_to(jnp.where(fit["on"], prior.loc, 0), value.shape)
    root = jnp.linalg.cholesky(eye + product(factor.mT, product(curvature, factor)))
    mean = solve(root, times(factor.mT, fit["pull"] - times(curvature, loc)))
    if back:
        made = times(root.mT, solve(factor, value - loc)) - mean
    else:
        made = loc + times(factor, solve(root, mean + value, 1))
    own, other = (jnp.diagonal(matrix, axis1=-2, axis2=-1) for matrix in (factor, root))
    return made, jnp.sum(jnp.log(jnp.abs(own) / other))


def _unchanged_block(wires: Options) -> Options:
    """The precision is ``fixed + moving × e²``, where e is a product of powers of the scales."""
    size, drivers = len(wires["columns"]), wires["drivers"].shape
    fit = {name: np.zeros(size) for name in ("moving", "pull", "moving pull")}
    fit |= {"fixed": np.ones(size), "powers": np.zeros(drivers), "origin": np.zeros(drivers)}
    return fit | ({"basis": np.eye(size), "inverse": np.eye(size)} if wires["coupled"] else {})


def _block(wires: Options, fit: Options, flat: jax.Array, back: bool) -> tuple[Any, Any]:
    """Needs no distribution, so it serves a walk, a bare density, or a site non-centred by hand."""
    logarithm = jnp.sum(fit["powers"] * (flat[wires["drivers"]] - fit["origin"]), axis=-1)
    e = jnp.exp(jnp.clip(logarithm, -_MOST_LOG_SCALE, _MOST_LOG_SCALE))
    precision = fit["fixed"] + fit["moving"] * e**2
    mean = (fit["pull"] + fit["moving pull"] * (e**2 if wires["centred"] else e)) / precision
    value = flat[wires["columns"]]
    # The basis changes the volume by a constant, which no sampler needs.
    if back:
        made = ((product(fit["inverse"], value) if wires["coupled"] else value) - mean) * jnp.sqrt(
            precision
        )
    else:
        made = mean + value * jax.lax.rsqrt(precision)
        made = product(fit["basis"], made) if wires["coupled"] else made
    changed = flat.at[wires["columns"]].set(made, unique_indices=True, indices_are_sorted=True)
    return changed, -jnp.sum(jnp.log(precision)) / 2
