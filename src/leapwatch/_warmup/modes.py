"""Decides whether a chain that lies far below the others may be restarted beside them."""

from collections.abc import Callable

import numpy as np

from leapwatch._numerics.curvature import hessian
from leapwatch._numerics.descent import Evaluate, descend
from leapwatch._numerics.laplace import log_mass

# A mode whose log mass is this far below another's has under a millionth of it.
NEGLIGIBLE = 15
# Beyond this size a Hessian costs too much, so nothing is known and the chain stays.
_MOST_COLUMNS = 1000
_DESCENT = 200
# A difference is taken over this share of a width, and over at least this many floats.
_STEP, _FLOATS = 0.1, 1000


def is_negligible(
    evaluate: Evaluate,
    at: np.ndarray,
    widths: np.ndarray,
    others: float,
    is_among_others: Callable[[np.ndarray], bool],
    dtype: np.dtype,
) -> bool:
    """Whether there is next to no mass where a chain is, or in any new place that it leads to.

    Args:
        evaluate: Gives the potential and its slope.
        at: The chain's position.
        widths: About how far each of its columns can move.
        others: A lower bound on the log mass round the other chains.
        is_among_others: Whether a position is one that they might have drawn.
        dtype: The floats in which ``evaluate`` works.
    """

    def steps(x: np.ndarray) -> np.ndarray:
        return np.maximum(_STEP * widths, _FLOATS * np.finfo(dtype).eps * np.abs(x))

    def curvature(x: np.ndarray) -> np.ndarray:
        return hessian(lambda x: evaluate(x)[1], x, steps(x))

    if len(at) > _MOST_COLUMNS:
        return False
    # A draw's potential lies about half the dimension above that of its mode.
    here = log_mass(evaluate(at)[0] - len(at) / 2, curvature(at))
    if not here < others - NEGLIGIBLE:
        return False
    peak = descend(evaluate, at, steps(at), _DESCENT)
    if is_among_others(peak):
        return True
    potential, slope = evaluate(peak)
    return log_mass(potential, curvature(peak), slope) < others - NEGLIGIBLE
