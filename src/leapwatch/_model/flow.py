"""Follows named inputs through a traced program, to learn what each output depends on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from leapwatch._compat.jax import inner_programs, scan_sizes
from leapwatch._model.program import feeding
from leapwatch._model.source import Place, place_of

_STEPS = {"ceil", "floor", "round", "sign"}
# These have derivatives of their own, whatever is inside them.
_OPAQUE = ("custom_jvp_call", "custom_vjp_call")


class Reach(NamedTuple):
    """The inputs that a value depends on, and those of them in which it has a slope."""

    every: frozenset[str] = frozenset()
    smooth: frozenset[str] = frozenset()

    @classmethod
    def join(cls, parts: Sequence["Reach"]) -> "Reach":
        return cls(*(frozenset().union(*(part[i] for part in parts)) for i in range(2)))


Visit = Callable[[JaxprEqn, list[Reach], list[Reach], Place | None], None]


def follow(
    jaxpr: Jaxpr, inputs: Sequence[Reach], visit: Visit, outer: Place | None = None
) -> list[Reach]:
    """Each output's reach. ``visit`` gets every operation that an input reaches."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Reach]:
        return [Reach() if isinstance(a, Literal) else known.get(a, Reach()) for a in atoms]

    for equation in feeding(jaxpr.eqns, jaxpr.outvars):
        given = read(equation.invars)
        if any(part.every for part in given):
            made = _apply(equation, given, visit, place_of(equation) or outer)
            known.update(zip(equation.outvars, made, strict=True))
    return read(jaxpr.outvars)


def _apply(
    equation: JaxprEqn, given: list[Reach], visit: Visit, place: Place | None
) -> list[Reach]:
    name, inner = equation.primitive.name, list(inner_programs(equation))
    if name == "cond":
        branches = [follow(branch, given[1:], visit, place) for branch in inner]
        return [Reach.join([given[0], *each]) for each in zip(*branches, strict=True)]
    if name == "scan":
        fixed, carried = scan_sizes(equation)
        while True:
            made = follow(inner[0], given, visit, place)
            carry = [Reach.join(pair) for pair in zip(given[fixed:], made[:carried], strict=False)]
            if carry == given[fixed : fixed + carried]:
                return made
            given = [*given[:fixed], *carry, *given[fixed + carried :]]
    if len(inner) == 1 and not name.startswith(_OPAQUE):
        sizes = len(inner[0].invars), len(inner[0].outvars)
        if sizes == (len(given), len(equation.outvars)):
            return follow(inner[0], given, visit, place)
    whole = Reach.join(given)
    made = [whole if _has_slope(equation, out) else Reach(whole.every) for out in equation.outvars]
    visit(equation, given, made, place)
    return made


def _has_slope(equation: JaxprEqn, output: Any) -> bool:
    dtype = getattr(output.aval, "dtype", int)
    return equation.primitive.name not in _STEPS and bool(jnp.issubdtype(dtype, jnp.inexact))
