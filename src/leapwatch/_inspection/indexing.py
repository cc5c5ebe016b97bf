"""Finds the subscripts in a model whose index is out of range, which JAX clamps in silence."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from leapwatch._compat.jax import all_equations, evaluate, frames_of, inner_programs, scan_sizes
from leapwatch._inspection.target import Target
from leapwatch._model.program import compile_quickly
from leapwatch._model.source import Place, is_jax, is_users, place_of
from leapwatch._types import Array, Index

# Every value of a program, and for each subscript whether it has been out of range so far.
_Result = tuple[list[Any], jax.Array]


class Subscript(NamedTuple):
    """``shape`` is that of the array that is read."""

    place: Place
    shape: Index


def clamped(target: Target, positions: Sequence[np.ndarray]) -> dict[Subscript, float]:
    """Each subscript that is out of range at some of these positions, and at what share."""
    reads = [each for each in all_equations(target.equations) if _is_plain_subscript(each)]
    if not reads or not positions:
        return {}
    program = target.program

    @compile_quickly
    def flags_at(position: jax.Array) -> jax.Array:
        return _Watch(reads).run(program.jaxpr, [*program.consts, position])[1]

    shares = np.mean([flags_at(position.astype(target.dtype)) for position in positions], axis=0)
    return {_described(read): share for read, share in zip(reads, shares, strict=True) if share}


def _described(equation: JaxprEqn) -> Subscript:
    place, array = place_of(equation), equation.invars[0].aval
    assert place
    return Subscript(place, getattr(array, "shape", ()))


def _is_plain_subscript(equation: JaxprEqn) -> bool:
    """Whether the model itself wrote ``x[i]``, or ``x.at[i].get()`` with no mode."""
    name = equation.primitive.name
    if name not in ("gather", "dynamic_slice") or not (place := place_of(equation)):
        return False
    codes = [code for code, _ in frames_of(equation)]
    in_jax = list(itertools.takewhile(lambda code: is_jax(code.co_filename), codes))
    if not 0 < len(in_jax) < len(codes):
        return False
    # A library may clamp on purpose. PyTensor only carries out the model's own subscripts.
    caller = codes[len(in_jax)].co_filename
    if not (is_users(caller) or caller == place.file or caller.endswith("subtensor.py")):
        return False
    has_no_mode = equation.params.get("mode") == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return in_jax[-1].co_name == "op" or (in_jax[-1].co_name == "get" and has_no_mode)


def _is_out_of_range(equation: JaxprEqn, inputs: Sequence[Array]) -> jax.Array:
    array, *indices = inputs
    last = np.subtract(np.shape(array), equation.params["slice_sizes"])
    if equation.primitive.name == "gather":
        starts = jnp.asarray(indices[0])
        last = last[list(equation.params["dimension_numbers"].start_index_map)]
    else:
        starts = jnp.stack(indices)
    return jnp.any((starts < 0) | (starts > last))


class _Watch:
    """Runs a program step by step, into its calls and loops, and tests these subscripts."""

    def __init__(self, reads: Sequence[JaxprEqn]) -> None:
        self._numbers = {id(equation): number for number, equation in enumerate(reads)}
        self._none = jnp.zeros(len(reads), bool)

    def run(self, jaxpr: Jaxpr, inputs: Sequence[Array]) -> _Result:
        """``inputs`` start with the program's constants."""
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read(atoms: Sequence[Any]) -> list[Array]:
            return [atom.val if isinstance(atom, Literal) else known[atom] for atom in atoms]

        flags = self._none
        for equation in jaxpr.eqns:
            outputs, own = self._apply(equation, read(equation.invars))
            known.update(zip(equation.outvars, outputs, strict=True))
            if own is not self._none:
                flags |= own
        return read(jaxpr.outvars), flags

    def _enter(self, program: Any, inputs: Sequence[Array]) -> _Result:
        constants = getattr(program, "consts", ())
        return self.run(getattr(program, "jaxpr", program), [*constants, *inputs])

    def _apply(self, equation: JaxprEqn, inputs: list[Array]) -> _Result:
        name, params = equation.primitive.name, equation.params
        if (number := self._numbers.get(id(equation))) is not None:
            flags = self._none.at[number].set(_is_out_of_range(equation, inputs))
            return evaluate(equation, inputs), flags
        inside = (each for inner in inner_programs(equation) for each in all_equations(inner.eqns))
        if any(id(each) in self._numbers for each in inside):
            if name == "scan":
                return self._scan(equation, inputs)
            if name == "while":
                return self._while(equation, inputs)
            if name == "cond":
                branches = [partial(self._enter, branch) for branch in params["branches"]]
                return jax.lax.switch(inputs[0], branches, inputs[1:])
            if inner := params.get("jaxpr", params.get("call_jaxpr")):
                return self._enter(inner, inputs)
        return evaluate(equation, inputs), self._none

    def _scan(self, equation: JaxprEqn, inputs: list[Array]) -> _Result:
        params = equation.params
        fixed, carried = scan_sizes(equation)

        def step(before: _Result, rows: list[Array]) -> tuple[_Result, list[Array]]:
            outputs, flags = self._enter(params["jaxpr"], [*inputs[:fixed], *before[0], *rows])
            return (outputs[:carried], before[1] | flags), outputs[carried:]

        start, rows = (inputs[fixed : fixed + carried], self._none), inputs[fixed + carried :]
        (last, flags), stacked = jax.lax.scan(
            step, start, rows, params["length"], params["reverse"]
        )
        return [*last, *stacked], flags

    def _while(self, equation: JaxprEqn, inputs: list[Array]) -> _Result:
        params = equation.params
        body_start = params["cond_nconsts"]
        carry_start = body_start + params["body_nconsts"]

        def goes_on(now: _Result) -> Array:
            return self._enter(params["cond_jaxpr"], [*inputs[:body_start], *now[0]])[0][0]

        def step(now: _Result) -> _Result:
            given = [*inputs[body_start:carry_start], *now[0]]
            outputs, flags = self._enter(params["body_jaxpr"], given)
            return outputs, now[1] | flags

        return jax.lax.while_loop(goes_on, step, (inputs[carry_start:], self._none))
