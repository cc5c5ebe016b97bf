"""Estimates of the mass round a point or a chain. Height alone says nothing of that."""

import numpy as np
from numpy.typing import ArrayLike

_LOG_TWO_PI = np.log(2 * np.pi)


def log_mass(potential: float, hessian: np.ndarray, slope: np.ndarray | None = None) -> float:
    """Laplace's estimate. With the ``slope``, it is of the peak that the point is on the side of.

    Negative curvature counts by its size. The result is infinite if a direction has none, or if
    any input is not finite, since the mass then has no known bound.
    """
    diagonal = np.abs(np.diag(hessian))
    if not (np.isfinite(potential) and np.isfinite(hessian).all() and diagonal.all()):
        return np.inf
    # In these units, columns of very different widths cost the eigenvalues no precision.
    widths = diagonal**-0.5
    values, vectors = np.linalg.eigh(hessian * np.outer(widths, widths))
    values = np.abs(values)
    if not values.all():
        return np.inf
    rise = 0.0 if slope is None else np.sum(((slope * widths) @ vectors) ** 2 / values) / 2
    volume = np.log(widths).sum() + (_LOG_TWO_PI - np.log(values)).sum() / 2
    return float(rise - potential + volume)


def least_log_mass(potentials: np.ndarray, slopes: np.ndarray) -> float:
    """A lower bound on the mass that some draws are from. ``slopes`` are by draw and column.

    Log mass is entropy less mean potential. Of all distributions with these mean squared slopes,
    the normal has the least entropy (Stam, 1959).
    """
    log_precision = np.log(np.mean(slopes**2, axis=0)).sum()
    return float(normal_entropy(-log_precision, slopes.shape[1]) - potentials.mean())


def normal_entropy(log_determinant: ArrayLike, size: int) -> np.ndarray:
    """Of a normal of this many columns, from the log-determinant of its covariance."""
    return np.add(log_determinant, size * (_LOG_TWO_PI + 1)) / 2
