"""Rewrites a traced log-density so that one site scores only some of its rows, with weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from leapwatch._benchmark.interpreter import Interpreter, Operand, are_constant
from leapwatch._compat.jax import CALLS, evaluate
from leapwatch._inspection.sites import term
from leapwatch._inspection.target import Target
from leapwatch._model.source import Place
from leapwatch._types import Array

# A smaller saving in rows is not worth an edit.
LEAST_SAVING = 10
# The settings in which an operation spells out the number of rows.
_SHAPES = ("shape", "new_sizes", "limit_indices", "slice_sizes")


class KeptRows(NamedTuple):
    """A few rows that stand for all of a site's.

    Attributes:
        groups: For each of the site's rows, the number of the group of rows that are like it.
        values: What is observed in the kept rows, where that is not what was.
    """

    observed: np.ndarray
    groups: np.ndarray
    rows: np.ndarray
    weights: np.ndarray
    values: np.ndarray | None = None

    def is_observed(self, array: Array) -> bool:
        """Whether these are the observations, in any precision."""
        if np.shape(array) != self.observed.shape:
            return False
        return np.array_equal(np.asarray(array).astype(self.observed.dtype), self.observed)

    @classmethod
    def by_count(cls, groups: np.ndarray, observed: np.ndarray) -> "KeptRows":
        _, first, counts = np.unique(groups, return_index=True, return_counts=True)
        return cls(observed, groups, first, counts)

    @classmethod
    def by_moments(cls, groups: np.ndarray, observed: np.ndarray) -> "KeptRows":
        """A normal likelihood sees only a group's count, mean and variance. Two rows have those."""
        _, first, counts = np.unique(groups, return_index=True, return_counts=True)
        means = np.bincount(groups, observed.ravel()) / counts
        sds = np.sqrt(np.bincount(groups, (observed.ravel() - means[groups]) ** 2) / counts)
        values = np.concatenate([means - sds, means + sds])
        return cls(observed, groups, np.tile(first, 2), np.tile(counts / 2, 2), values)


def number_rows(columns: list[np.ndarray], least_saving: int) -> np.ndarray | None:
    """Numbers the distinct rows, unless they are too many for that saving."""
    groups = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values, numbers = np.unique(column, return_inverse=True)
        distinct, groups = np.unique(groups * len(values) + numbers, return_inverse=True)
        if len(distinct) * least_saving > len(groups):
            return None
    return groups


def with_rows(target: Target, name: str, kept: KeptRows) -> ClosedJaxpr | None:
    """Every axis that is as long as the site is taken for its rows, so the result must be tested.

    None if the shapes do not then fit.
    """
    if kept.observed.ndim != 1:
        return None

    def terms(position: jax.Array) -> tuple[jax.Array, jax.Array]:
        found = {key: term(site) for key, site in target.sites_at(position).items()}
        own = found.pop(name)
        return sum(map(jnp.sum, found.values()), jnp.zeros(())), own

    def operand(constant: Array) -> Operand:
        if kept.values is not None and kept.is_observed(constant):
            return Operand(kept.values.astype(target.dtype), False)
        return Operand(constant, True)

    def density(position: jax.Array) -> jax.Array:
        given = [*map(operand, program.consts), Operand(position, False)]
        rest, own = Interpreter(_Shortened(kept)).run_with(program.jaxpr, given)
        return rest.array + jnp.sum(kept.weights.astype(target.dtype) * own.array)

    program = jax.make_jaxpr(terms)(target.blank)
    try:
        return jax.make_jaxpr(density)(target.blank)
    except (TypeError, ValueError):
        return None


class _Shortened:
    """A rule that cuts data down where they meet a parameter, so that their own means stay."""

    def __init__(self, kept: KeptRows) -> None:
        self._kept = kept

    def __call__(
        self, equation: JaxprEqn, inputs: list[Operand], place: Place | None
    ) -> Sequence[Array] | None:
        if are_constant(inputs) or equation.primitive.name in CALLS:
            return None
        params = {k: self._shape(v) if k in _SHAPES else v for k, v in equation.params.items()}
        values = [self._rows(array) if is_constant else array for array, is_constant in inputs]
        return evaluate(equation.replace(params=params), values)

    def _shape(self, sizes: Any) -> tuple[int, ...]:
        every, few = self._kept.observed.size, len(self._kept.rows)
        return tuple(few if size == every else size for size in sizes)

    def _rows(self, array: Array) -> Array:
        for axis, size in enumerate(np.shape(array)):
            if size == self._kept.observed.size:
                array = jnp.take(array, self._kept.rows, axis)
        return array
