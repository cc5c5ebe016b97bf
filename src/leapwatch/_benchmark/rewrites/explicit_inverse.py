"""`explicit-inverse`: an inverse or a determinant, where one Cholesky factor serves."""

import linecache
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.scipy.linalg import cho_solve

from leapwatch._benchmark.interpreter import Operand, arrays
from leapwatch._benchmark.rewrites.trial import Trial
from leapwatch._model.source import Place
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import listed
from leapwatch._report.report import Kind
from leapwatch._types import Array

_EXPLICIT = {"inv": "inverse", "det": "determinant", "slogdet": "determinant"}
# A distribution may invert a matrix too, but the user cannot change that.
_WRITTEN = re.compile(r"(inv|inverse|det)\(")
_FEWEST_ROWS = 10
_ASYMMETRY = 1e-4
# The matrix is tested, so the rewrite is exact. But in float32 an inverse can lose most figures.
_TOLERANCE = 0.05


def explicit_inverse(trial: Trial) -> Draft | None:
    rule = _ByCholesky()
    program = trial.rewritten(rule)
    gain = trial.gain(program, _TOLERANCE) if rule.replaced else None
    if not (gain and gain.is_worthwhile):
        return None
    taken = listed([f"the {what} at {place}" for what, place in rule.replaced])
    message = f"Each gradient takes {taken}, where one Cholesky factor serves."
    edit = (
        "If the matrix K is always symmetric and positive definite, as it was where it was tried, "
        "write {cholesky} {gain}"
    )
    return Draft(Kind.EXPLICIT_INVERSE, message, edit=edit, facts={"gain": gain})


class _ByCholesky:
    """A rule that factorises each matrix once. Any that has no such factor gives NaN.

    Attributes:
        replaced: What it has replaced, and where.
    """

    def __init__(self) -> None:
        self.replaced: dict[tuple[str, Place], None] = {}
        # By the identity of a matrix or an inverse. Holding it keeps that identity its own.
        self._factors: dict[int, tuple[Array, jax.Array]] = {}
        self._inverses: dict[int, tuple[Array, jax.Array]] = {}

    def __call__(
        self, equation: JaxprEqn, inputs: list[Operand], place: Place | None
    ) -> Sequence[Array] | None:
        if equation.primitive.name == "dot_general":
            return self._product(equation, *arrays(inputs))
        name = equation.params.get("name")
        if not (name in _EXPLICIT and place and _is_replaceable(inputs, place)):
            return None
        self.replaced[_EXPLICIT[name], place] = None
        factor = self._factor(inputs[0].array)
        if name == "inv":
            inverse = cho_solve((factor, True), jnp.eye(len(factor), dtype=factor.dtype))
            self._inverses[id(inverse)] = inverse, factor
            return [inverse]
        log_det = 2 * jnp.log(jnp.diag(factor)).sum()
        return [jnp.exp(log_det)] if name == "det" else [jnp.ones_like(log_det), log_det]

    def _factor(self, matrix: Array) -> jax.Array:
        if id(matrix) not in self._factors:
            fixed = jax.lax.stop_gradient(matrix)
            is_symmetric = jnp.abs(fixed - fixed.T).max() <= _ASYMMETRY * jnp.abs(fixed).max()
            factor = jnp.linalg.cholesky(matrix * jnp.where(is_symmetric, 1, jnp.nan))
            self._factors[id(matrix)] = matrix, factor
        return self._factors[id(matrix)][1]

    def _product(self, equation: JaxprEqn, left: Array, right: Array) -> list[Array] | None:
        """A product with an inverse is a solve. By symmetry, either of its axes will do."""
        (left_axes, right_axes), (batch, _) = equation.params["dimension_numbers"]
        if batch or len(left_axes) != 1 or max(jnp.ndim(left), jnp.ndim(right)) > 2:
            return None
        if known := self._inverses.get(id(left)):
            return [cho_solve((known[1], True), jnp.moveaxis(right, right_axes[0], 0))]
        if known := self._inverses.get(id(right)):
            return [cho_solve((known[1], True), jnp.moveaxis(left, left_axes[0], 0)).T]
        return None


def _is_replaceable(inputs: list[Operand], place: Place) -> bool:
    """The compiler takes the inverse of a constant out of the sampler's loop."""
    if len(inputs) != 1 or inputs[0].is_constant:
        return False
    shape = jnp.shape(inputs[0].array)
    is_large_square = len(shape) == 2 and shape[0] == shape[1] >= _FEWEST_ROWS
    source = linecache.getline(place.file, place.line)
    return is_large_square and (not source or bool(_WRITTEN.search(source)))
