"""Inverse mass matrices from draws and gradients.

The estimate is the geometric mean of Cov(x) and Cov(g)⁻¹: Seyboldt, Carlson and Carpenter,
arXiv:2603.18845. For a normal it is exact from one draw more than there are dimensions.
"""

import numpy as np

from leapwatch._tune.draws import Draws

# Each block, under its sites: a matrix if it is dense, and a vector if not. This is NumPyro's form.
Mass = dict[tuple[str, ...], np.ndarray]
Blocks = tuple[tuple[str, ...], ...]

MOST_DENSE = 500
_SMALL = 64
# Below this sd(x) × sd(g), an element has nothing to gain from a dense block.
_TIED = 1.3
# Directions that differ from the diagonal's guess by less than this many times are left to it.
_NOISE = 1.5
_RIDGE = 1e-6


def dense_block(draws: Draws, whole_only: bool) -> Blocks:
    """The sites that deserve a dense block: the smallest first, as far as there is room."""
    sizes = {site: x[0].size for site, x in draws.x.items()}
    tied = [site for site in sizes if np.max(draws.inflation(site)) > _TIED]
    if whole_only or sum(sizes.values()) <= _SMALL:
        fits = tied and 1 < sum(sizes.values()) <= MOST_DENSE
        return (tuple(sizes),) if fits else ()
    tied.sort(key=sizes.__getitem__)
    chosen = tied[: np.searchsorted(np.cumsum([sizes[s] for s in tied]), MOST_DENSE, "right")]
    return (tuple(s for s in sizes if s in chosen),) if sum(sizes[s] for s in chosen) > 1 else ()


def from_gradients(draws: Draws, blocks: Blocks, epsilon: float) -> Mass:
    """``epsilon`` is the precision in which the sampler will factorise it."""
    mass = {}
    for sites in _with_rest(blocks, draws):
        x, g = draws.columns(sites)
        diagonal = _positive(x.std(0) / g.std(0), x.var(0))
        if sites in blocks:
            unit = np.sqrt(diagonal)
            scaled = _geometric_mean(x / unit, g * unit)
            mass[sites] = _factorisable(scaled * np.outer(unit, unit), epsilon)
        else:
            mass[sites] = diagonal
    return mass


def from_draws(draws: Draws, blocks: Blocks, is_regularised: bool) -> Mass:
    """What NumPyro's own adaptation comes to by the end of 1000 iterations of warmup."""
    mass, ridge = {}, 1e-3 * 5 / 505 * is_regularised
    for sites in _with_rest(blocks, draws):
        x, _ = draws.columns(sites)
        if sites in blocks:
            mass[sites] = np.atleast_2d(np.cov(x.T)) + ridge * np.eye(x.shape[1])
        else:
            mass[sites] = _positive(x.var(0) + ridge, 1.0)
    return mass


def _with_rest(blocks: Blocks, draws: Draws) -> list[tuple[str, ...]]:
    rest = tuple(site for site in draws.x if not any(site in block for block in blocks))
    return [*blocks, rest] if rest else list(blocks)


def _positive(values: np.ndarray, otherwise: np.ndarray | float) -> np.ndarray:
    """A flat density has no gradient to go by, and a frozen column no spread."""
    values = np.where(np.isfinite(values) & (values > 0), values, otherwise)
    return np.where(values > 0, values, 1.0)


def _geometric_mean(x: np.ndarray, g: np.ndarray) -> np.ndarray:
    ridge = _RIDGE * np.eye(x.shape[1])
    values, vectors = np.linalg.eigh(np.cov(g.T) + ridge)
    root, inverse_root = (
        (vectors * np.maximum(values, _RIDGE) ** p) @ vectors.T for p in (0.5, -0.5)
    )
    values, vectors = np.linalg.eigh(root @ (np.cov(x.T) + ridge) @ root)
    middle = (vectors * np.sqrt(np.maximum(values, _RIDGE**2))) @ vectors.T
    values, vectors = np.linalg.eigh(inverse_root @ middle @ inverse_root)
    values = np.where(np.abs(np.log(values)) < np.log(_NOISE), 1.0, values)
    return (vectors * values) @ vectors.T


def _factorisable(matrix: np.ndarray, epsilon: float) -> np.ndarray:
    """Widen the directions so narrow that rounding would leave the matrix indefinite."""
    scales = np.outer(*[np.sqrt(np.diag(matrix))] * 2)
    values, vectors = np.linalg.eigh(matrix / scales)
    return (vectors * np.maximum(values, 8 * epsilon * values.max())) @ vectors.T * scales
