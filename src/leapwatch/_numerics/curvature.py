"""A potential's second derivatives, from differences of its gradient."""

from collections.abc import Callable

import numpy as np

Slope = Callable[[np.ndarray], np.ndarray]


def hessian(slope: Slope, x: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """By central differences, so it costs two gradients a column. ``steps`` has one for each."""
    rows = np.empty((len(x), len(x)))
    for column, step in enumerate(steps):
        move = np.zeros(len(x))
        move[column] = step
        rows[column] = (slope(x + move) - slope(x - move)) / (2 * step)
    return (rows + rows.T) / 2
