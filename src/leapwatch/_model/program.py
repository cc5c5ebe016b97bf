"""Reads traced programs, and compiles the short-lived ones that the checks run."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

from leapwatch._compat.jax import QUICK_OPTIONS, inner_programs
from leapwatch._model.source import Place, place_of
from leapwatch._types import Program


def compile_quickly(function: Program, fuse: bool = True) -> jax.stages.Wrapped:
    """`jax.jit` for a program that runs too few times to repay the optimiser's work."""
    options = QUICK_OPTIONS | ({} if fuse else {"xla_disable_hlo_passes": "fusion"})
    return jax.jit(function, compiler_options=options)


def operations(
    equations: Sequence[JaxprEqn], outer: Place | None = None
) -> Iterator[tuple[Any, Place | None]]:
    """Every operation, those inside calls and loops too, with the user's line that made it."""
    for equation in equations:
        place = place_of(equation) or outer
        yield equation, place
        for inner in inner_programs(equation):
            yield from operations(inner.eqns, place)


def feeding(equations: Sequence[JaxprEqn], outputs: Sequence[Any]) -> list[Any]:
    """The operations that the outputs depend on."""
    needed, kept = _variables(outputs), []
    for equation in reversed(equations):
        if needed.intersection(equation.outvars):
            needed |= _variables(equation.invars)
            kept.append(equation)
    return kept[::-1]


def _variables(atoms: Sequence[Any]) -> set[Any]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}
