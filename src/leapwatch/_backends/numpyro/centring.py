"""Changes of variables that centre or non-centre a site, element by element.

They act on unconstrained values and know nothing of distributions, so they also undo a
non-centring that was written by hand, and serve a bare density. The degrees of centring are those
of Gorinova, Moore and Hoffman (2020), "Automatic reparameterisation of probabilistic programs".
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from leapwatch._model.trees import named_leaves
from leapwatch._pickles import stored
from leapwatch._types import Array, Density, Index, Position, PyTree


@stored
@dataclass(frozen=True)
class Parent:
    """A site, or one element of it by flat index, in a shape that broadcasts against its child."""

    site: str
    element: int | None
    shape: Index

    def value(self, z: Position, lead: Index = ()) -> Any:
        flat = z[self.site].reshape(*lead, -1)
        chosen = flat if self.element is None else flat[..., self.element]
        return chosen.reshape((*lead, *self.shape))


@stored
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Centring:
    """``x = loc + centre + exp(power × (scale − origin)) × (u − centre − kept × loc)``.

    The model has ``x`` at ``site`` where the sampler has ``u``. ``scale`` and ``loc`` are other
    unconstrained values, so a positive one is a logarithm. A ``power`` of 1 non-centres an element,
    −1 centres one that was non-centred, and 0 with ``kept`` at 1 leaves it as it is.
    """

    site: str = field(metadata={"static": True})
    scale: Parent = field(metadata={"static": True})
    loc: Parent | None = field(metadata={"static": True})
    origin: Array
    power: Array
    centre: Array
    kept: Array

    @property
    def wiring(self) -> tuple[str, Parent, Parent | None]:
        return self.site, self.scale, self.loc

    def switched_off(self) -> "Centring":
        """The same wiring, so that a compiled loop serves, but with no effect."""
        return replace(self, power=0 * self.power, kept=np.ones_like(self.kept))

    def affine(self, z: Position) -> tuple[Any, Any, Any]:
        """``x = shift + factor × u``: the shift, the factor and its logarithm.

        The parents are the same on both sides, so ``z`` may hold either. It may have leading axes.
        """
        own = z[self.site]
        lead = own.shape[: own.ndim - self.power.ndim]
        logarithm = self.power * (self.scale.value(z, lead) - self.origin)
        factor = own.__array_namespace__().exp(logarithm)
        shift = self.centre * (1 - factor)
        if self.loc:
            shift = shift + self.loc.value(z, lead) * (1 - self.kept * factor)
        return shift, factor, logarithm


@stored
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Offset:
    """``x = u + Σ weights × effects``, as when an intercept takes up the mean of some effects.

    Otherwise the ridge between the two would bend once the effects are non-centred. There is an
    array of weights for each site of effects, of shape (its size, *shape of ``site``).
    """

    site: str = field(metadata={"static": True})
    effects: tuple[str, ...] = field(metadata={"static": True})
    weights: tuple[Array, ...]

    @property
    def wiring(self) -> tuple[str, tuple[str, ...]]:
        return self.site, self.effects

    def switched_off(self) -> "Offset":
        return replace(self, weights=tuple(0 * each for each in self.weights))

    def affine(self, z: Position) -> tuple[Any, Any, Any]:
        own = z[self.site]
        lead = own.shape[: own.ndim - self.weights[0].ndim + 1]
        terms = zip(self.effects, self.weights, strict=True)
        shift: Any = sum(z[site].reshape(*lead, -1) @ w.reshape(len(w), -1) for site, w in terms)
        return shift.reshape(own.shape), 1, np.zeros((), own.dtype)


Recentring = Centring | Offset


def to_model(centrings: Sequence[Recentring], position: PyTree) -> tuple[PyTree, Any]:
    """One position of the sampler's as the model has it, and the logarithm of the Jacobian."""
    z, volume = named_leaves(position), 0.0
    for centring in reversed(centrings):
        shift, factor, logarithm = centring.affine(z)
        z[centring.site] = shift + factor * z[centring.site]
        volume = volume + logarithm.sum()
    return jax.tree.unflatten(jax.tree.structure(position), z.values()), volume


def to_sampler(centrings: Sequence[Recentring], position: PyTree) -> PyTree:
    """Undo `to_model`."""
    z = named_leaves(position)
    for centring in centrings:
        shift, factor, _ = centring.affine(z)
        z[centring.site] = (z[centring.site] - shift) / factor
    return jax.tree.unflatten(jax.tree.structure(position), z.values())


def recentred(centrings: Sequence[Recentring], potential: Density) -> Density:
    """The potential energy of the same posterior, in the sampler's variables."""

    def changed(position: PyTree) -> jax.Array:
        z, volume = to_model(centrings, position)
        return potential(z) - volume

    return changed
