"""Draws with their gradients, which a change of variables carries over without the model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leapwatch._backends.numpyro.centring import Offset, Parent, Recentring
from leapwatch._model.layout import spaced

Sites = dict[str, np.ndarray]
# Fits use no more numbers than this, unless that would leave too few rows.
_MOST_NUMBERS, _LEAST_ROWS = 3_000_000, 200


class Draws(NamedTuple):
    """Unconstrained positions and the log-density's gradients, by site, with one leading axis."""

    x: Sites
    g: Sites

    @classmethod
    def pooled(cls, parts: Sequence["Draws"]) -> "Draws":
        """As many rows of these as a fit can use, in float64."""
        most = max(_MOST_NUMBERS // parts[0].width, _LEAST_ROWS) // len(parts)
        rows = [spaced(range(part.length), most) for part in parts]

        def join(sides: Sequence[Sites]) -> Sites:
            pairs = list(zip(sides, rows, strict=True))
            return {s: np.concatenate([v[s][r] for v, r in pairs], dtype=float) for s in sides[0]}

        return cls(*map(join, zip(*parts, strict=True)))

    @property
    def length(self) -> int:
        return len(next(iter(self.x.values())))

    @property
    def width(self) -> int:
        return sum(x[0].size for x in self.x.values())

    def at(self, rows: Sequence[int] | np.ndarray) -> "Draws":
        return Draws(*({site: a[rows] for site, a in side.items()} for side in self))

    def columns(self, sites: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """These sites' draws and gradients, each as a matrix."""
        x, g = (np.hstack([side[site].reshape(self.length, -1) for site in sites]) for side in self)
        return x, g

    def inflation(self, site: str) -> np.ndarray:
        """sd(x) × sd(g), which is 1 for an independent normal and more for any other."""
        return self.x[site].std(0) * self.g[site].std(0)

    def in_sampler_space(self, centrings: Sequence[Recentring]) -> "Draws":
        x, g = dict(self.x), dict(self.g)
        for centring in centrings:
            site, (shift, factor, _) = centring.site, centring.affine(x)
            _pass_to_parents(centring, x, g, factor, 1)
            x[site], g[site] = (x[site] - shift) / factor, g[site] * factor
        return Draws(x, g)

    def in_model_space(self, centrings: Sequence[Recentring]) -> "Draws":
        x, g = dict(self.x), dict(self.g)
        for centring in reversed(centrings):
            site, (shift, factor, _) = centring.site, centring.affine(x)
            x[site], g[site] = shift + factor * x[site], g[site] / factor
            _pass_to_parents(centring, x, g, factor, -1)
        return Draws(x, g)


def summed_for(parent: Parent, terms: np.ndarray) -> np.ndarray:
    """A child's terms, added up for each element of its parent."""
    axes = tuple(axis + 1 for axis, length in enumerate(parent.shape) if length == 1)
    return terms.sum(axes, keepdims=True)


def _pass_to_parents(
    centring: Recentring, x: Sites, g: Sites, factor: np.ndarray, sign: int
) -> None:
    """The chain rule's terms, from the child's draws and gradients as the model has them."""
    slope, lead = g[centring.site], g[centring.site].shape[:1]
    if isinstance(centring, Offset):
        for site, weights in zip(centring.effects, centring.weights, strict=True):
            pulled = slope.reshape(*lead, -1) @ weights.reshape(len(weights), -1).T
            g[site] = g[site] + sign * pulled.reshape(g[site].shape)
        return
    offset = x[centring.site] - centring.centre
    terms = []
    if centring.loc:
        offset = offset - centring.loc.value(x, lead)
        terms.append((centring.loc, slope * (1 - centring.kept * factor)))
    terms.append((centring.scale, centring.power * (slope * offset + 1)))
    for parent, each in terms:
        flat = g[parent.site].reshape(*lead, -1).copy()
        place = slice(None) if parent.element is None else [parent.element]
        flat[:, place] += sign * summed_for(parent, each).reshape(*lead, -1)
        g[parent.site] = flat.reshape(g[parent.site].shape)
