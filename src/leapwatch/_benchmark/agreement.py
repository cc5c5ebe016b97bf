"""Whether two ways of computing a log-density give the same values and gradients."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from leapwatch._types import Array, PyTree

# (value, gradient) at each of the points.
Evaluations = Sequence[tuple[Any, Any]]


def same_parameters(one: PyTree, other: PyTree) -> bool:
    return jax.tree.map(np.shape, one) == jax.tree.map(np.shape, other)


def probe_points(position: PyTree) -> list[Any]:
    """The position and a neighbour: at zeros or at a mode, unlike densities often coincide."""
    rng = np.random.default_rng(0)

    def nudge(leaf: Array) -> Any:
        # Relative, so that a positive parameter stays positive and a small one small.
        size = 0.1 * np.where(leaf == 0, 1, np.abs(leaf))
        return np.asarray(leaf + size * rng.uniform(0.5, 1, leaf.shape), leaf.dtype)

    return [position, jax.tree.map(nudge, position)]


def disagreement(
    first: Evaluations, other: Evaluations, tolerance: float | None = None
) -> str | None:
    """Say what differs by more than rounding explains, or return ``None``.

    The values may differ by a constant, which no sampler sees.
    """
    wide = all(leaf.dtype == np.float64 for leaf in jax.tree.leaves((first, other)))
    tolerance = tolerance or (1e-6 if wide else 1e-3)

    def stack(results: Evaluations, part: int) -> Any:
        parts = [result[part] for result in results]
        return jax.tree.map(lambda *leaves: np.array(leaves, float), *parts)

    gradients = jax.tree.leaves_with_path(stack(first, 1))
    # A gradient that cancels to nothing holds only the rounding errors of the larger ones.
    floor = tolerance * max(_size(leaf) for _, leaf in gradients)
    for (path, ours), theirs in zip(gradients, jax.tree.leaves(stack(other, 1)), strict=True):
        if problem := _mismatch(ours, theirs, tolerance, floor):
            return f"gradient{jax.tree_util.keystr(path)} {problem}"
    ours, theirs = stack(first, 0), stack(other, 0)
    constant = theirs[0] - ours[0] if np.isfinite([ours[0], theirs[0]]).all() else 0
    if problem := _mismatch(ours, theirs - constant, tolerance, max(_size(theirs), 1.0)):
        return f"value, less any constant, {problem}, though the gradient agrees"
    return None


def _size(array: np.ndarray) -> float:
    return float(np.max(np.abs(array), where=np.isfinite(array), initial=0))


def _mismatch(ours: np.ndarray, theirs: np.ndarray, tolerance: float, floor: float) -> str | None:
    finite = np.isfinite(ours)
    # The neighbour may lie outside the support, but agreement needs numbers at the position.
    if not finite[0].all() or (finite != np.isfinite(theirs)).any():
        return "is not finite in this row or in the first"
    gap, size = _size(ours[finite] - theirs[finite]), max(_size(ours), _size(theirs))
    if gap <= tolerance * max(size, floor):
        return None
    return f"differs by {gap:.3g} in {size:.3g}"
