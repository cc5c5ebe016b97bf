"""What a gradient costs, from its traced program. A clock would make no two warmups alike."""

import math
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn

from leapwatch._compat.jax import FACTORISATIONS, inner_programs
from leapwatch._model.program import feeding

# The unit is one element of an elementwise operation, which is about a nanosecond.
_PER_OPERATION, _PER_FACTORISATION, _PRODUCTS_PER_UNIT = 30, 2000, 8
# The sampler's own work for a gradient, and for each of its columns.
_SAMPLER, _SAMPLER_PER_COLUMN = 3000, 10
# A loop whose length is not known in advance counts as this many turns.
_TURNS = 4


def gradient_work(gradient: jax.stages.Traced, size: int) -> float:
    """Good to a factor of about three, which is enough to tell a dense Hessian from none."""
    program = gradient.jaxpr.jaxpr
    own = _work(feeding(program.eqns, program.outvars[:1]))
    return own + _SAMPLER + _SAMPLER_PER_COLUMN * size


def _work(equations: Sequence[JaxprEqn]) -> float:
    return sum(map(_work_of, equations))


def _work_of(equation: JaxprEqn) -> float:
    name = equation.primitive.name
    if inner := list(inner_programs(equation)):
        turns = {"scan": equation.params.get("length", 1), "while": _TURNS}.get(name, 1)
        return turns * sum(_work(program.eqns) for program in inner)
    size = sum(math.prod(getattr(out.aval, "shape", ())) for out in equation.outvars)
    first: Sequence[int] = getattr(equation.invars[0].aval, "shape", ()) if equation.invars else ()
    if name == "dot_general":
        summed = equation.params["dimension_numbers"][0][0]
        size += size * math.prod(first[axis] for axis in summed) / _PRODUCTS_PER_UNIT
    elif name in FACTORISATIONS:
        size += _PER_FACTORISATION + size * first[-1] / _PRODUCTS_PER_UNIT
    return _PER_OPERATION + size
