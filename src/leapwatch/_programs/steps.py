"""A traced program as plain steps, which can be pruned, described and traced again."""

import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from leapwatch._compat.jax import evaluate, scan_sizes
from leapwatch._types import Array, Program


@dataclass(eq=False, slots=True)
class Value:
    """An array in a program.

    Attributes:
        data: What it holds, if it is a constant.
        freedom: How many numbers determine it, or ``None`` if it depends on the arguments.
        is_fixed: Whether it is a constant that the compiler is to see.
    """

    aval: Any
    data: Array | None = None
    freedom: int | None = None
    is_fixed: bool = False


class Step(NamedTuple):
    """One operation. ``label`` says all that it does to its inputs, apart from its ``bodies``."""

    equation: JaxprEqn
    label: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    bodies: Sequence["Routine"] = ()


class Routine(NamedTuple):
    """Steps, which may also use the values of the routines around them."""

    inputs: Sequence[Value]
    steps: Sequence[Step]
    outputs: Sequence[Value]


def pruned(routine: Routine, needed: dict[Value, None]) -> Routine:
    """Without the steps that no output depends on. Adds all values that are used to ``needed``."""
    needed.update(dict.fromkeys(routine.outputs))
    kept = []
    for step in reversed(routine.steps):
        if any(output in needed for output in step.outputs):
            needed.update(dict.fromkeys(step.inputs))
            kept.append(step._replace(bodies=[pruned(body, needed) for body in step.bodies]))
    return routine._replace(steps=kept[::-1])


def description(routine: Routine) -> Iterator[str]:
    """Lines that are the same for two routines only if those compute the same."""
    return _lines(routine, ChainMap(), itertools.count())


def _lines(routine: Routine, outer: ChainMap[Value, int], unused: Iterator[int]) -> Iterator[str]:
    numbers = outer.new_child()

    def declare(values: Sequence[Value]) -> str:
        numbers.update({value: next(unused) for value in values})
        return " ".join(f"{value.aval.dtype}{value.aval.shape}" for value in values)

    def use(value: Value) -> str:
        return str(numbers[value]) if value in numbers else spelled(np.asarray(value.data))

    yield f"begin {declare(routine.inputs)}"
    for step in routine.steps:
        yield f"{step.label} of {' '.join(map(use, step.inputs))}"
        for body in step.bodies:
            yield from _lines(body, numbers, unused)
        yield f"gives {declare(step.outputs)}"
    yield f"end {' '.join(map(use, routine.outputs))}"


def spelled(data: np.ndarray) -> str:
    """A small constant, to its last bit."""
    return f"{data.dtype}{data.shape}={data.tobytes().hex()}"


def run(routine: Routine, outer: dict[Value, Any], *inputs: Any) -> list[Any]:
    """The routine's outputs. ``outer`` has the values of the routines around it."""
    # A body may make a broadcast again, and what it makes must not outlive it.
    known = outer | dict(zip(routine.inputs, inputs, strict=True))

    def read(values: Sequence[Value]) -> list[Any]:
        return [known.get(value, value.data) for value in values]

    for step in routine.steps:
        with step.equation.ctx.manager:
            known.update(zip(step.outputs, _run_step(step, known, read(step.inputs)), strict=True))
    return read(routine.outputs)


def _run_step(step: Step, known: dict[Value, Any], inputs: list[Any]) -> list[Any]:
    if not step.bodies:
        return evaluate(step.equation, inputs)
    name, params = step.equation.primitive.name, step.equation.params
    bodies = [partial(run, body, known) for body in step.bodies]
    if name == "cond":
        return jax.lax.switch(inputs[0], bodies)
    if name == "while":
        return _while(bodies[0], bodies[1], inputs, bool(step.bodies[0].outputs[0].aval.shape))
    carried = scan_sizes(step.equation)[1]

    def turn(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        made = bodies[0](*carry, *row)
        return made[:carried], made[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, rows = jax.lax.scan(turn, inputs[:carried], inputs[carried:], **options)
    return [*carry, *rows]


def _while(test: Program, body: Program, carry: list[Any], is_batched: bool) -> list[Any]:
    """Under vmap it goes on while any element does, and holds the others still."""

    def turn(old: list[Any]) -> list[Any]:
        new = body(*old)
        if not is_batched:
            return new
        (goes_on,) = test(*old)
        masks = (jax.lax.broadcast_in_dim(goes_on, x.shape, range(goes_on.ndim)) for x in old)
        return list(map(jax.lax.select, masks, new, old))

    return jax.lax.while_loop(lambda old: jnp.any(test(*old)[0]), turn, carry)
