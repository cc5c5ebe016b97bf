"""Finds which site takes its scale, and its location, from which others.

If x = loc + exp(c × s) × u with u independent of s, then the gradient in s holds the term
−c × Σ g × (x − loc). So a regression on that sum finds the parents and c, in any density.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from leapwatch._backends.numpyro.centring import Parent
from leapwatch._tune.draws import Draws, summed_for

# How many single elements are tried as parents: those whose draws are least like a normal's.
_MOST_SCALARS = 24
_SMALL_SITE = 12
# The share of the gradient's variance that the term must explain, and by how many times chance.
_LEAST_SHARE, _TIMES_CHANCE = 0.05, 30
# What it adds to the scale's (sd(x) × sd(g))², below which there is no funnel to speak of.
_LEAST_EFFECT = 0.25
# A location must leave no more than this much of what was unexplained without it.
_WORTH_A_LOCATION = 0.9
LEAST_POWER, MOST_POWER = 0.1, 2.5
_STANDARD_ERRORS = 3.0


class Wiring(NamedTuple):
    """A site and its parents, with a power that suits its elements in proportion to ``weights``."""

    site: str
    scale: Parent
    loc: Parent | None
    power: float
    weights: np.ndarray
    gain: float


def find_wiring(draws: Draws, tried: Collection[tuple[str, Parent]]) -> Wiring | None:
    """The one that promises most, among the sites and scales that were not tried."""
    scalars = _scalars(draws)
    found = []
    for site, x in draws.x.items():
        # A bare vector has no other site, so its parents are among its own elements.
        own = [
            Parent(name, element, (1,) * (x.ndim - 1))
            for name, element in scalars
            if name != site or (len(draws.x) == 1 and x[0].size > 1)
        ]
        by_shape = {own[0].shape: own} if own else {}
        for parent in _aligned(draws, site):
            by_shape.setdefault(parent.shape, []).append(parent)
        sizes = np.log(np.abs(draws.g[site] - draws.g[site].mean(0)))
        for parents in by_shape.values():
            found += [
                _regression(draws, site, weights, scale, parents)
                for scale in parents
                if (site, scale) not in tried
                for weights in _weightings(sizes, scale.value(draws.x, (draws.length,)))
            ]
    return max(filter(None, found), key=lambda wiring: wiring.gain, default=None)


def _scalars(draws: Draws) -> list[tuple[str, int]]:
    ranked = [
        (x[0].size > 1, -value, site, element)
        for site, x in draws.x.items()
        if x[0].size <= _SMALL_SITE or len(draws.x) == 1
        for element, value in enumerate(np.nan_to_num(draws.inflation(site).ravel()).tolist())
    ]
    return [(site, element) for *_, site, element in sorted(ranked)[:_MOST_SCALARS]]


def _aligned(draws: Draws, site: str) -> Iterator[Parent]:
    """Other sites that broadcast against this one, along its last axes or its first."""
    own = draws.x[site].shape[1:]
    for name, x in draws.x.items():
        shape, spare = x.shape[1:], (1,) * (len(own) - x.ndim + 1)
        if name != site and math.prod(shape) > 1 and len(shape) <= len(own):
            for padded in dict.fromkeys([spare + shape, shape + spare]):
                if all(length in (1, full) for length, full in zip(padded, own, strict=True)):
                    yield Parent(name, None, padded)


def _weightings(sizes: np.ndarray, s: np.ndarray) -> Iterator[np.ndarray]:
    """All elements alike; and each by how its gradient's size follows the scale, if they differ.

    Without the second, elements that the data pin down would drown the rest.
    """
    yield np.ones(sizes.shape[1:])
    s = s - s.mean(0)
    slopes = np.nan_to_num(np.abs(np.mean(sizes * s, axis=0)) / s.var(0))
    is_clear = slopes * s.std(0) * math.sqrt(len(s)) > _STANDARD_ERRORS * sizes.std(0)
    if is_clear.any() and not is_clear.all():
        yield is_clear * slopes / slopes[is_clear].max()


def _regression(
    draws: Draws, site: str, weights: np.ndarray, scale: Parent, locs: list[Parent]
) -> Wiring | None:
    x, g, lead = draws.x[site], weights * draws.g[site], (draws.length,)
    if scale.site == site:
        g.reshape(*lead, -1)[:, scale.element] = 0
    curved, *linear = (summed_for(scale, t) for t in (g * (x - x.mean(0)), g, g * x.mean(0)))
    s, slope = scale.value(draws.x, lead), scale.value(draws.g, lead)
    # What is linear a mass matrix cures, so only the rest counts.
    basis, spread = _orthonormal([np.ones_like(s), s, *linear]), s.std(0)
    y = _without(slope, basis) * spread
    choices = [None, *(loc for loc in locs if loc != scale)]
    fits = []
    for loc in choices:
        term = curved - (loc.value(draws.x, lead) * linear[0] if loc else 0)
        term = _without(term, basis) * spread
        power = -np.sum(y * term) / np.sum(term**2)
        fits.append((np.nan_to_num(np.mean((y + power * term) ** 2), nan=np.inf), power))
    best = int(np.argmin([left for left, _ in fits]))
    best = best if fits[best][0] < _WORTH_A_LOCATION * fits[0][0] else 0
    (left, power), whole = fits[best], np.mean(y**2)
    least = max(_LEAST_EFFECT, max(_LEAST_SHARE, _TIMES_CHANCE / y.size) * whole)
    if not (whole - left > least and LEAST_POWER < abs(power) < MOST_POWER):
        return None
    gain = spread.size * (math.sqrt(1 + whole) - math.sqrt(1 + left))
    return Wiring(site, scale, choices[best], float(power), weights, gain)


def _orthonormal(vectors: list[np.ndarray]) -> list[np.ndarray]:
    """Along the first axis, for each place on the others."""
    basis: list[np.ndarray] = []
    for vector in vectors:
        rest = _without(vector, basis)
        length = np.linalg.norm(rest, axis=0)
        basis.append(np.where(length > 1e-6 * np.linalg.norm(vector, axis=0), rest / length, 0))
    return basis


def _without(vector: np.ndarray, basis: list[np.ndarray]) -> np.ndarray:
    for unit in basis:
        vector = vector - unit * np.sum(unit * vector, axis=0)
    return vector
