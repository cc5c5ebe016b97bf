"""The metric that draws and gradients imply: Seyboldt, Carlson and Carpenter, arXiv:2603.18845.

For a normal posterior it is the covariance, however little of that the chains have seen.
"""

import numpy as np

from leapwatch._warmup.state import LinearMap

# A direction is kept if its variance is off by this factor.
_LEAST_STRETCH = 2.0
# With fewer draws than this for each column, chance adds about this × √(columns ÷ draws) to that.
_DRAWS_PER_COLUMN, _CHANCE = 3, 0.5
# Few draws need a ridge, but it hides the widest directions, whose gradients are the smallest. So
# it is only this × columns ÷ draws, and at most this.
_RIDGE, _MOST_RIDGE = 0.01, 0.1


def best_diagonal(of_x: np.ndarray, of_g: np.ndarray) -> np.ndarray:
    """From the variances of the draws and of the gradients."""
    return np.sqrt(of_x / of_g)


def best_matrix(of_x: np.ndarray, of_g: np.ndarray) -> np.ndarray:
    """The M with M Cov(g) M = Cov(x)."""
    sd = np.sqrt(best_diagonal(np.diag(of_x), np.diag(of_g)))
    unit = np.outer(sd, sd)
    root, inverse_root = matrix_power(of_g * unit, 0.5), matrix_power(of_g * unit, -0.5)
    best = inverse_root @ matrix_power(root @ (of_x / unit) @ root, 0.5) @ inverse_root
    return unit * (best + best.T) / 2


def matrix_power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, values[-1] * 1e-15) ** exponent) @ vectors.T


def stable_step(slopes: np.ndarray) -> float:
    """A step size that suits unit masses, from slopes by draw and column.

    The squared product of two draws' slopes has the mean Σλ², over the Hessian's eigenvalues. A
    step h then raises the energy by about h⁴ Σλ² ÷ 32, and this one by 1 ÷ 32.
    """
    products = (slopes @ slopes.T)[np.triu_indices(len(slopes), 1)]
    step = np.mean(products**2) ** -0.25
    return float(step) if 0 < step < np.inf else 1.0


def fit_linear(x: np.ndarray, g: np.ndarray, old: LinearMap, with_directions: bool) -> LinearMap:
    """A scale for each column, and the few directions that stand out. The inputs are centred."""
    count, size = x.shape
    scale = np.sqrt(best_diagonal(np.mean(x**2, 0), np.mean(g**2, 0)))
    scale = np.where(np.isfinite(scale) & (scale > 0), scale, old.scale)
    directions, stretch = np.zeros_like(old.directions), np.ones_like(old.stretch)
    if with_directions and size > 1:
        x, g = x / scale, g * scale
        span = np.linalg.qr(np.concatenate([x, g]).T)[0] if size > 2 * count else np.eye(size)
        is_short = count < _DRAWS_PER_COLUMN * size
        height = min(_RIDGE * size / count, _MOST_RIDGE) if is_short else 1e-9
        ridge = height * np.eye(span.shape[1])
        values, vectors = np.linalg.eigh(
            best_matrix(*(a.T @ a / count + ridge for a in (x @ span, g @ span)))
        )
        sizes = np.abs(np.log(np.maximum(values, 1e-12)))
        least = np.log(_LEAST_STRETCH * (1 + is_short * _CHANCE * np.sqrt(size / count)))
        kept = np.argsort(-sizes)[: min(np.count_nonzero(sizes > least), len(stretch))]
        directions[: len(kept)] = (span @ vectors[:, kept]).T
        stretch[: len(kept)] = np.sqrt(np.maximum(values[kept], 1e-12))
    return LinearMap(old.shift, scale, directions, stretch)
