"""Follows one NaN or infinity back through a traced program to the operation that made it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from leapwatch._compat.jax import evaluate, scan_sizes
from leapwatch._inspection.elements import first_index, kind_of
from leapwatch._model.program import compile_quickly
from leapwatch._model.source import Place, place_of
from leapwatch._report.phrases import figure
from leapwatch._types import Array, ChainState, Index, Program

# An input or output of a program, by position, and one element of it.
Slot = tuple[int, Index]

_COPIES = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose"}
_LINEAR = _COPIES | {
    *("concatenate", "cumsum", "dot_general", "dynamic_slice", "dynamic_update_slice", "gather"),
    *("pad", "reduce_sum", "rev", "scatter-add", "slice", "split", "stack", "unstack"),
}
_OPAQUE = {"while", "pure_callback", "io_callback", "cholesky", "lu", "triangular_solve"}
_POLES = {"log", "log1p", "atanh", "lgamma", "digamma", "erf_inv", "select_n", "while"}


@dataclass(frozen=True)
class Origin:
    """The operation at which a value stopped being finite.

    Attributes:
        operation: The primitive, which may be part of a derivative.
        function: What the user's expression calls, such as ``sqrt``.
        operands: Its inputs, if it works element by element.
        shape: Of its result.
        constant: The array, and its element, if a NaN or infinity came in as a constant.
        behind: If an operand is zero, the operation that made that zero.
    """

    operation: str
    function: str
    operands: tuple[float, ...]
    result: float
    place: Place | None
    shape: Index
    constant: tuple[np.ndarray, Index] | None = None
    behind: "Origin | None" = None

    @property
    def is_data(self) -> bool:
        """A lone infinity, or one that is selected, is the code's way of saying "impossible"."""
        if self.constant is None or (self.behind or self).operation == "select_n":
            return False
        return bool(self.constant[1]) or bool(np.isnan(self.constant[0]))

    @property
    def is_overflow(self) -> bool:
        ordinary = all(np.isfinite(x) and x != 0 for x in self.operands)
        return bool(np.isinf(self.result)) and ordinary and self.operation not in _POLES

    @property
    def is_domain_error(self) -> bool:
        """As in log(-1). Rounding alone leads only to zeros and infinities."""
        return bool(np.isnan(self.result)) and any(
            -np.inf < x < 0 or 1 < x < np.inf for x in self.operands
        )

    def __str__(self) -> str:
        where = f"{self.function} at {self.place}" if self.place else self.function
        if self.operands:
            call = f"{self.operation}({', '.join(map(kind_of, self.operands))})"
            return f"{where}, where {call} gives {figure(self.result)}"
        return f"{where}, which gives {figure(self.result)}"


def find_origin(function: Program, position: np.ndarray, index: Index) -> Origin | None:
    """Trace element `index` of ``function(position)``. None if it is finite when taken apart."""
    walk = _Walk()
    walk.back(jax.make_jaxpr(function)(position), [position], (0, index), None, None)
    return walk.origin and replace(walk.origin, constant=walk.constant, behind=walk.behind)


class _Walk:
    """Each method takes a bad output and returns the bad input behind it, or None at the end.

    Where the origin has a zero operand, as log(0) has, the walk goes on after that zero.
    """

    def __init__(self) -> None:
        self.origin: Origin | None = None
        self.behind: Origin | None = None
        self._after_zero = False
        self.constant: tuple[np.ndarray, Index] | None = None
        self._compiled: dict[Any, Program] = {}

    def back(
        self, program: Any, args: Sequence[Array], slot: Slot, place: Place | None, call: str | None
    ) -> Slot | None:
        jaxpr = getattr(program, "jaxpr", program)
        read = self._intermediates(program, args)
        makers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
        var, index = jaxpr.outvars[slot[0]], slot[1]
        if not self._is_bad(np.asarray(read(var))[index]):
            return None
        while not isinstance(var, Literal) and var in makers:
            equation = makers[var]
            inputs = [read(v) for v in equation.invars]
            slot = equation.outvars.index(var), index
            own = place_of(equation)
            function = _function(jaxpr, own) if own else call
            step = self._step(equation, inputs, slot, read(var), own or place, function)
            if step is None:
                return None
            var, index = equation.invars[step[0]], step[1]
        if not isinstance(var, Literal) and var in jaxpr.invars:
            return jaxpr.invars.index(var), index
        if not np.isfinite(np.asarray(read(var))[index]):
            self.constant = np.asarray(read(var)), index
        return None

    def _is_bad(self, value: float) -> bool:
        return not np.isfinite(value) or (self._after_zero and value == 0)

    def _step(
        self,
        equation: JaxprEqn,
        inputs: list[Array],
        slot: Slot,
        output: Array,
        place: Place | None,
        function: str | None,
    ) -> Slot | None:
        name, params = equation.primitive.name, equation.params
        if name == "scan":
            return self._scan(equation, inputs, slot, place)
        if name == "cond":
            found = self.back(params["branches"][int(inputs[0])], inputs[1:], slot, place, None)
            return found and (found[0] + 1, found[1])
        if inner := params.get("jaxpr", params.get("call_jaxpr")):
            return self.back(inner, inputs, slot, place, function or _name(equation))

        index, output = slot[1], np.asarray(output)
        result = float(output[index])
        operands: tuple[float, ...] = ()
        zeros = []
        if name not in _LINEAR | _OPAQUE and all(_spreads(x, output.shape) for x in inputs):
            own = [tuple(min(index[k], n - 1) for k, n in enumerate(np.shape(x))) for x in inputs]
            operands = tuple(float(np.asarray(x)[i]) for x, i in zip(inputs, own, strict=True))
            used = [int(operands[0]) + 1] if name == "select_n" else range(len(inputs))
            bad = [(k, own[k], operands[k]) for k in used if not np.isfinite(operands[k])]
            zeros = [(k, own[k]) for k in used if operands[k] == 0 and _is_float(inputs[k])]
        else:
            bad = _bad_inputs(equation, inputs, slot, result == 0)
        made = Origin(name, function or name, operands, result, place, output.shape)
        if self._after_zero:
            self.behind = self.behind if name in _LINEAR and bad else made
        elif name not in _LINEAR or not bad or self.origin is None:
            self.origin = replace(made, operands=()) if name == "select_n" else made
        if bad:
            # An infinity beside a NaN is often deliberate: a bound, or a masked term.
            return min(bad, key=lambda found: not np.isnan(found[2]))[:2]
        self._after_zero |= bool(zeros)
        return zeros[-1] if zeros else None  # The last is a quotient's divisor.

    def _scan(
        self, equation: JaxprEqn, inputs: list[Array], slot: Slot, place: Place | None
    ) -> Slot | None:
        params = equation.params
        body, length = params["jaxpr"], params["length"]
        fixed, carried = scan_sizes(equation)
        whole = fixed + carried

        def record(inputs: list[Array]) -> list[Array]:
            def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
                outputs = jax.core.eval_jaxpr(body.jaxpr, body.consts, *inputs[:fixed], *carry, *xs)
                return outputs[:carried], carry

            start = inputs[fixed:whole]
            return jax.lax.scan(step, start, inputs[whole:], length, params["reverse"])[1]

        carries = compile_quickly(record)(inputs)
        times = range(length)[:: -1 if params["reverse"] else 1]
        turn = length - 1
        if slot[0] >= carried:
            turn, slot = times.index(slot[1][0]), (slot[0], slot[1][1:])
        while True:
            sliced = [_row(x, times[turn]) for x in (*carries, *inputs[whole:])]
            found = self.back(body, [*inputs[:fixed], *sliced], slot, place, None)
            if found is None or found[0] < fixed:
                return found
            which, index = found
            if which >= whole:
                return which, (times[turn], *index)
            history = np.moveaxis(np.asarray(carries[which - fixed]), 0, -1)[index]
            while turn >= 0 and self._is_bad(history[times[turn]]):
                turn -= 1
            if turn < 0:
                return found
            slot = which - fixed, index

    def _intermediates(self, program: Any, args: Sequence[Array]) -> Callable[[Any], Any]:
        """Run a program once, and give access to every value in it."""
        jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        given = [*jaxpr.constvars, *jaxpr.invars]
        made = [var for equation in jaxpr.eqns for var in equation.outvars]

        def run(*values: Any) -> list[Array]:
            known = dict(zip(given, values, strict=True))
            for equation in jaxpr.eqns:
                inputs = [v.val if isinstance(v, Literal) else known[v] for v in equation.invars]
                outputs = evaluate(equation, inputs)
                known.update(zip(equation.outvars, outputs, strict=True))
            return [known[var] for var in made]

        results = self._compiled.setdefault(jaxpr, compile_quickly(run))(*consts, *args)
        known = dict(zip([*given, *made], [*consts, *args, *results], strict=True))
        return lambda var: var.val if isinstance(var, Literal) else known[var]


def _bad_inputs(
    equation: JaxprEqn, inputs: list[Array], slot: Slot, is_zero: bool
) -> list[tuple[int, Index, float]]:
    """For each input, an element that feeds this one of the output, and is bad as that is."""
    floats = {k: np.asarray(x) for k, x in enumerate(inputs) if _is_float(x)}
    flags = {k: x == 0 if is_zero else ~np.isfinite(x) for k, x in floats.items()}
    if equation.primitive.name == "while":
        flags = {k: np.isnan(x) for k, x in floats.items()}  # Infinity is a common step limit.
    elif equation.primitive.name in _LINEAR and sum(f.sum() for f in flags.values()) > 1:

        def output(replaced: dict[int, ChainState]) -> jax.Array:
            outputs = evaluate(equation, [replaced.get(k, x) for k, x in enumerate(inputs)])
            return outputs[slot[0]][slot[1]]

        feeds = compile_quickly(jax.grad(output))({k: np.ones_like(x) for k, x in floats.items()})
        flags = {k: flags[k] & (np.asarray(feeds[k]) != 0) for k in flags}
    found = []
    for k, bad in flags.items():
        if bad.any():
            nan = bad & np.isnan(floats[k])
            index = first_index(nan if nan.any() else bad)
            found.append((k, index, float(floats[k][index])))
    return found


def _function(jaxpr: Any, place: Place) -> str | None:
    """What an expression calls: that comes first, and its derivative's operations after it."""
    for equation in jaxpr.eqns:
        if equation.primitive.name not in _COPIES and place_of(equation) == place:
            return _name(equation)
    return None


def _name(equation: JaxprEqn) -> str:
    name = str(equation.params.get("name", equation.primitive.name)).lstrip("_")
    return "jnp.where" if name == "where" else name


def _is_float(value: Array) -> bool:
    return bool(jnp.issubdtype(jax.typeof(value).dtype, jnp.floating))


def _spreads(value: Array, shape: Index) -> bool:
    """Whether a real input lines up with the output element by element."""
    own = np.shape(value)
    fits = len(own) == len(shape) and all(n in (1, m) for n, m in zip(own, shape, strict=True))
    return (not own or fits) and not jnp.issubdtype(jax.typeof(value).dtype, jnp.complexfloating)


def _row(stacked: Array, time: int) -> Any:
    is_key = jnp.issubdtype(stacked.dtype, jax.dtypes.prng_key)
    return (stacked if is_key else np.asarray(stacked))[time]
