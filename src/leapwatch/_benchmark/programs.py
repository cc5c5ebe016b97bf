"""Compiled programs that evaluate a log-density or its gradient again and again."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from leapwatch._timing import clock
from leapwatch._types import Array, Density, Program, PyTree

# The value and the gradient; and in a loop, the position before them.
Evaluation = tuple[Array, PyTree]
Carry = tuple[PyTree, Array, PyTree]
Mode = Literal["value", "reverse", "forward"]


def _evaluator(density: Density, mode: Mode) -> Callable[[PyTree], Evaluation]:
    """Position → (value, gradient), differentiated as NumPyro's samplers do it."""

    def forward(position: PyTree) -> Evaluation:
        gradient, value = jax.jacfwd(lambda x: (density(x),) * 2, has_aux=True)(position)
        return value, gradient

    if mode == "value":
        return lambda position: (density(position), None)
    return forward if mode == "forward" else jax.value_and_grad(density)


def _on_device(position: PyTree) -> Any:
    # By way of NumPy, which drops weak types and lands on the default device.
    return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)), position)


class _Program:
    """A function compiled ahead of time, so that no timed call can include compilation."""

    def __init__(self, function: Program, *args: object) -> None:
        start = clock.now()
        lowered = jax.jit(function).lower(*args)
        traced = clock.now()
        self._compiled = lowered.compile()
        self.trace_seconds, self.compile_seconds = traced - start, clock.now() - traced

    @property
    def peak_bytes(self) -> int | None:
        """The compiler's own figure for scratch space and outputs, if it gives one."""
        memory = self._compiled.memory_analysis()
        # Inputs are left out: some versions of JAX count the data among them, and others do not.
        return memory and memory.temp_size_in_bytes + memory.output_size_in_bytes

    @property
    def flops(self) -> float:
        """The compiler's count of arithmetic, with each loop's body counted once; 0 if unknown."""
        return max((self._compiled.cost_analysis() or {}).get("flops", 0.0), 0.0)


class Repeats(_Program):
    """Evaluations at one position, repeated on the device with no Python between them."""

    def __init__(self, density: Density, position: PyTree, mode: Mode) -> None:
        evaluate = _evaluator(density, mode)

        def repeat(position: PyTree, count: Array, zero: Array) -> Carry:
            def move(leaf: Array, result: Array) -> Any:
                # The compiler cannot know that this adds zero, so each evaluation must wait for
                # the whole of the last. Without the guard, one NaN would spoil the position.
                step = jnp.where(jnp.isfinite(result), result, 0)
                return leaf + zero.astype(leaf.dtype) * step.astype(leaf.dtype)

            def body(_: int, carry: Carry) -> Carry:
                position, value, gradient = carry
                if mode == "value":
                    position = jax.tree.map(lambda leaf: move(leaf, value), position)
                else:
                    position = jax.tree.map(lambda x, g: move(x, g + value), position, gradient)
                return position, *traced(position)

            # The jit lets the shapes and the loop's body share one run of the user's Python.
            traced = jax.jit(evaluate)
            shapes = traced.eval_shape(position)
            blank = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
            return jax.lax.fori_loop(0, count, body, (position, *blank))

        self._position = _on_device(position)
        self._zero = _on_device(np.float32(0))
        super().__init__(repeat, self._position, np.int32(1), self._zero)

    def run(self, count: int) -> Carry:
        """Evaluate ``count`` times. Returns the last position, value and gradient."""
        # JAX returns before the work is done; without this wait we would time the dispatch.
        return jax.block_until_ready(self._compiled(self._position, np.int32(count), self._zero))

    def at(self, position: PyTree) -> Evaluation:
        """The value and gradient at any position of the same shape, as NumPy arrays."""
        return jax.device_get(self._compiled(_on_device(position), np.int32(1), self._zero)[1:])


class Calls(_Program):
    """Evaluations called one by one from Python, as ``timeit`` would call them."""

    def __init__(self, density: Density, position: PyTree, mode: Mode) -> None:
        self._position = _on_device(position)
        super().__init__(_evaluator(density, mode), self._position)
        # The first call moves the data to the device.
        self.run(1)

    def run(self, count: int) -> None:
        for _ in range(count):
            jax.block_until_ready(self._compiled(self._position))
