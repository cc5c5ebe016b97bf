"""Says what an operation does, where its name and its parameters determine that."""

import functools
import re
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from leapwatch._compat.jax import called, is_own_primitive
from leapwatch._programs.steps import spelled

# These run code that is found by a name or an address, or that divides work among devices.
_OUTSIDE = ("callback", "ffi", "pallas", "shard", "pmap", "partitioning")
# A random generator is named by the type of its keys.
_IMPLIED = ("impl",)


class Unshareable(Exception):
    """The program depends on something that its description would not show."""


def require_plain(equation: JaxprEqn) -> None:
    if equation.effects or not _is_plain(equation.primitive):
        raise Unshareable(f"it has the operation {equation.primitive.name}")


def label_of(equation: JaxprEqn) -> str:
    """Raises `Unshareable` if no text can say it."""
    require_plain(equation)
    params = (f"{k}={_text(v)}" for k, v in sorted(equation.params.items()) if k not in _IMPLIED)
    return f"{equation.primitive.name}[{' '.join(params)}] {_settings(equation.ctx)}"


@functools.cache
def _is_plain(primitive: Any) -> bool:
    # Another library's operation means whatever that library's code says today.
    return is_own_primitive(primitive) and not any(word in primitive.name for word in _OUTSIDE)


@functools.lru_cache(maxsize=64)
def _settings(context: Any) -> str:
    return _text(context)


def _text(param: Any) -> str:
    if isinstance(param, ClosedJaxpr | Jaxpr):
        return _program_text(param)
    if isinstance(param, tuple | list):
        return f"{type(param).__name__}({', '.join(map(_text, param))})"
    text = repr(param)
    # Neither a function's text nor a long array's tells what it holds.
    if " at 0x" in text or re.search(r"\b[aA]rray\(", text):
        raise Unshareable(f"an operation holds a {type(param).__name__}")
    return text


def _program_text(closed: Any) -> str:
    """Of a small program that is part of an operation, such as a scatter's sum."""
    program = getattr(closed, "jaxpr", closed)
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> str:
        if not isinstance(atom, Literal):
            return f"{numbers.setdefault(atom, len(numbers))}:{atom.aval}"
        if np.ndim(atom.val):
            raise Unshareable("an operation holds data")
        return spelled(literal_of(atom))

    if program.constvars:
        raise Unshareable("an operation holds data")
    lines = [" ".join(map(name, program.invars))]
    for equation in program.eqns:
        body = called(equation)
        label = _program_text(body) if body else label_of(equation)
        lines.append(f"{label} {' '.join(map(name, (*equation.invars, *equation.outvars)))}")
    return "{" + "; ".join([*lines, " ".join(map(name, program.outvars))]) + "}"


def literal_of(atom: Any) -> np.ndarray:
    return np.asarray(atom.val, atom.aval.dtype)
