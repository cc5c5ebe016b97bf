"""Whether a translated model has the density that PyMC itself computes."""

from collections.abc import Mapping

import jax
import numpy as np

from leapwatch._backends.pymc.evaluate import Points
from leapwatch._model.model import Model
from leapwatch._model.translated import Translated, precision_of
from leapwatch._programs.shared import compile_shared
from leapwatch._report.phrases import quoted
from leapwatch._wrapper.wrapper import tracing

# Shares of a value's size. A Cholesky factor or a long recursion loses half the digits.
_TOLERANCES = {"float64": 1e-6, "float32": 1e-3}


def require_agreement(
    model: Translated, points: Points, lp: np.ndarray, gradient: Mapping[str, np.ndarray]
) -> None:
    """``lp`` and ``gradient`` are PyMC's at the points. Raises ``ValueError`` if ours differ."""
    with tracing(), precision_of(model):
        at_point = jax.value_and_grad(Model(model, (), {}).density)  # type: ignore[arg-type]
        at_each = jax.jit(lambda every: jax.lax.map(at_point, every)).trace(dict(points))
        our_lp, our_gradient = jax.device_get(compile_shared(at_each).result()(dict(points)))
    tolerance = _TOLERANCES["float64" if model.is_double else "float32"]
    if fault := _fault(our_lp, lp, tolerance):
        raise ValueError(f"the log-density {fault}.")
    for site, theirs in gradient.items():
        if fault := _fault(our_gradient[site], theirs, tolerance):
            raise ValueError(f"the gradient of {quoted([site])} {fault}.")


def _fault(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> str | None:
    if not np.isfinite(theirs).all():
        return "is not finite"
    if not np.isfinite(ours).all():
        return "is not finite in JAX, though it is in PyMC"
    # An element near zero may be a difference of terms as large as the others at that point.
    size = np.abs(theirs).max(axis=tuple(range(1, theirs.ndim)), keepdims=True, initial=1.0)
    if (np.abs(ours - theirs) > tolerance * size).any():
        return "differs between JAX and PyMC"
    return None
