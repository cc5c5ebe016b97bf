"""A cautious optimiser, which stays in the basin where it starts."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

Evaluate = Callable[[np.ndarray], tuple[float, np.ndarray]]

_GROWTH, _SHRINKAGE = 1.5, 0.5


def descend(evaluate: Evaluate, x: np.ndarray, steps: np.ndarray, count: int) -> np.ndarray:
    """The lowest point that ``count`` evaluations of the potential and its slope lead to."""
    return next(itertools.islice(descent(evaluate, x, steps), count - 1, None))


def descent(evaluate: Evaluate, x: np.ndarray, steps: np.ndarray) -> Iterator[np.ndarray]:
    """The lowest point so far, after each evaluation.

    Each column has a step of its own, at first that in ``steps``, and follows its slope's sign
    (Rprop: Riedmiller and Braun, 1993). A column whose step is zero stays where it is.
    """
    potential, slope = evaluate(x)
    best, lowest = x, potential
    while True:
        yield best
        trial = x - steps * np.sign(slope)
        found, found_slope = evaluate(trial)
        turned = np.sign(found_slope) * np.sign(slope) < 0
        # A small rise is let through, or one column's overshoot would hold back all the others.
        is_low = found <= potential + 1 + 1e-3 * abs(potential)
        if is_low and np.isfinite(found) and np.isfinite(found_slope).all():
            steps = steps * np.where(turned, _SHRINKAGE, _GROWTH)
            x, potential, slope = trial, found, found_slope
        else:
            steps = steps * np.where(turned | ~turned.any(), _SHRINKAGE, 1)
        if potential < lowest:
            best, lowest = x, potential
