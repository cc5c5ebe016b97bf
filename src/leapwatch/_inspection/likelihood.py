"""Moves of the parameters that the likelihood cannot see.

Along such a move the likelihood's gradient is zero at every point. So each kind of move gives a
number for each site and point, and a symmetry is a combination of sites whose numbers cancel.
"""

import contextlib
import itertools
from collections.abc import Collection, Sequence
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from leapwatch._driver.observations import all_finite
from leapwatch._inspection.sites import term
from leapwatch._inspection.target import Target
from leapwatch._model.layout import spaced
from leapwatch._model.program import compile_quickly
from leapwatch._model.sites import unwrapped
from leapwatch._types import Position

_POINTS = 48
_MOST_SITES = 16
_MOST_FACTORS = 10
# What rounding leaves of an exact symmetry. Predictors that are nearly collinear leave more.
_EXACT, _EXACT_SHIFT = 1e-3, 1e-4
_TAKES_PART = 0.1
_TINY = 1e-300

Slopes = list[tuple[dict[str, np.ndarray], dict[str, np.ndarray]]]


class Likelihood:
    """The likelihood's gradient with respect to each latent site, in the site's own units."""

    def __init__(self, target: Target, draws: Sequence[Position]) -> None:
        self._target, structure = target, target.structure
        seen = set().union(*(structure.inputs[name].smooth for name in structure.observed))
        # Every move would take a simplex or a Cholesky factor out of its support.
        shapes = target.layout.shapes
        movable = [s for s in shapes if s in seen and shapes[s] == target.sites[s].shape]
        self._sites = movable[:_MOST_SITES]
        # So would a rotation take any other bounded site.
        self._free = [site for site in self._sites if not target.sites[site].is_bounded]
        self._draws = spaced(draws, _POINTS)

        def total(values: Position) -> jax.Array:
            trace = target.run(lambda site: values.get(site["name"]))
            return sum((jnp.sum(term(trace[name])) for name in structure.observed), jnp.zeros(()))

        def slopes(position: Position) -> tuple[Position, Position]:
            values = {k: v for k, v in target.draw_of(position).items() if k in structure.latent}
            return values, target.differentiate(total)(values)

        self._slopes = compile_quickly(slopes)

    def sees_only_sum(self, sites: Collection[str]) -> dict[str, float]:
        """Those of these sites that can shift together, each with the sign of its shift."""
        slopes = self._at(self._draws)
        shifts = {
            site: _column(slopes, site, scaled=False) for site in self._sites if site in sites
        }
        return _cancelling(shifts, _EXACT_SHIFT)

    def sees_only_product(self, held: Collection[str]) -> dict[str, float]:
        """The sites that can be rescaled against each other, each with the sign of its power."""
        slopes = self._scattered
        scalings = {s: _column(slopes, s, scaled=True) for s in self._sites if s not in held}
        shifts = [_column(slopes, site, scaled=False) for site in self._sites]
        # A shift of a site on the log scale rescales too, so shifts may take part unnamed.
        return _cancelling(scalings, _EXACT) or _cancelling(scalings, _EXACT, shifts)

    def is_linear_in(self, site: str, outcome: str) -> bool:
        """Whether an observed site's location is an affine function of this site."""
        target = self._target

        def location(position: Position) -> jax.Array:
            return jnp.asarray(unwrapped(target.sample_sites(position)[outcome]["fn"]).loc)

        compiled, first = compile_quickly(location), dict(self._draws[0])
        move = self._draws[-1][site] - first[site]
        low, middle, high = (compiled(first | {site: first[site] + k * move}) for k in (-3, 0, 3))
        return bool(np.abs(low + high - 2 * middle).max() < _EXACT * np.abs(high - low).max())

    def rotates(self) -> dict[str, int]:
        """The sites that can be rotated together, each with the length of the axis that turns."""
        slopes = self._scattered
        for size in range(2, _MOST_FACTORS + 1):
            turns = {
                f"{axis} {site}": np.concatenate([_turn(x[site], g[site], axis) for x, g in slopes])
                for site in self._free
                for axis, length in enumerate(slopes[0][0][site].shape if slopes else ())
                if length == size and slopes[0][0][site].ndim > 1
            }
            if found := _cancelling(turns, _EXACT):
                return {name.partition(" ")[2]: size for name in found}
        return {}

    @cached_property
    def _scattered(self) -> Slopes:
        """Among the draws themselves a site may hardly vary, and a rescaling looks like a shift."""
        rng = np.random.default_rng(0)

        def move(x: np.ndarray) -> np.ndarray:
            return (x + np.minimum(0.3 * np.abs(x), 0.5) * rng.normal(size=x.shape)).astype(x.dtype)

        return self._at([jax.tree.map(move, dict(draw)) for draw in self._draws])

    def _at(self, positions: Sequence[Position]) -> Slopes:
        found = []
        for position in positions:
            # A solver may refuse a point that no chain has visited.
            with contextlib.suppress(jax.errors.JaxRuntimeError, RuntimeError):
                both = jax.tree.map(lambda x: np.asarray(x, float), self._slopes(dict(position)))
                if all_finite(both):
                    found.append(both)
        return found


def _column(slopes: Slopes, site: str, scaled: bool) -> np.ndarray:
    """The likelihood's slope along a rescaling or a shift of one site, and its terms' size."""
    terms = [g[site] * x[site] if scaled else g[site] for x, g in slopes]
    return np.array([(np.sum(each), np.sum(np.abs(each))) for each in terms]).reshape(-1, 2)


def _turn(x: np.ndarray, g: np.ndarray, axis: int) -> np.ndarray:
    x, g = (np.moveaxis(a, axis, 0).reshape(a.shape[axis], -1) for a in (x, g))
    pairs = itertools.combinations(range(len(x)), 2)
    return np.array([(x[i] @ g[j] - x[j] @ g[i], abs(x[i]) @ abs(g[j])) for i, j in pairs])


def _cancelling(
    columns: dict[str, np.ndarray], tolerance: float, free: Sequence[np.ndarray] = ()
) -> dict[str, float]:
    """The weights of a combination of columns that is zero, whatever ``free`` ones add to it."""
    every = [*columns.values(), *free]
    if not columns or len(every[0]) < len(every) + 8:
        return {}
    slopes, sizes = np.stack(every, axis=1).transpose(2, 0, 1)
    # No point and no site may outweigh the rest.
    relative = sizes / np.maximum(np.median(sizes, axis=0), _TINY)
    rows = np.maximum(relative.max(1, keepdims=True), _TINY)
    matrix = slopes / rows / np.maximum(np.linalg.norm(sizes / rows, axis=0), _TINY)
    own, rest = matrix[:, : len(columns)], matrix[:, len(columns) :]
    alive = np.linalg.norm(own, axis=0) > tolerance
    if not alive.all():
        # A site that cancels by itself, as under a normalisation, unless nothing depends on it.
        alone = [n for n, ok, s in zip(columns, alive, sizes.T, strict=False) if not ok and s.any()]
        return dict.fromkeys(alone[:1], 1.0)
    own = own / np.linalg.norm(own, axis=0)
    if rest.size:
        own = own - rest @ np.linalg.lstsq(rest, own, rcond=10 * tolerance)[0]
    _, values, vectors = np.linalg.svd(own, full_matrices=False)
    weights = dict(zip(columns, vectors[-1].tolist(), strict=True))
    return (
        {k: w for k, w in weights.items() if abs(w) > _TAKES_PART} if values[-1] < tolerance else {}
    )
