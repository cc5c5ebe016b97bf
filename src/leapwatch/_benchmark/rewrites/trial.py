"""Times a rewritten density against the model's own, once they are seen to agree."""

from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from leapwatch._benchmark.agreement import disagreement, probe_points
from leapwatch._benchmark.interpreter import (
    Interpreter,
    Operand,
    Rule,
    Staged,
    computable,
    execute,
)
from leapwatch._benchmark.programs import Mode, Repeats
from leapwatch._benchmark.rounds import Budget, time_in_turns
from leapwatch._benchmark.verdicts import beats
from leapwatch._compat.jax import PLAIN_CALLS
from leapwatch._inspection.target import Target
from leapwatch._model.program import compile_quickly
from leapwatch._report.phrases import rounded
from leapwatch._report.text import duration
from leapwatch._timing.running import Estimate
from leapwatch._types import Array, Position, Program

# A smaller gain is not worth an edit.
_LEAST_GAIN = 1.3
_BUDGET = Budget(seconds=0.4)


class Speedup(NamedTuple):
    """Seconds per gradient, of the model alone."""

    before: Estimate
    after: Estimate

    @property
    def factor(self) -> float:
        return self.before.seconds / self.after.seconds

    @property
    def is_worthwhile(self) -> bool:
        return self.factor >= _LEAST_GAIN and beats(self.after, self.before)

    def __str__(self) -> str:
        before, after = (duration(each.seconds) for each in self)
        return (
            f"In a trial, the model's gradient went from {before} to {after}: "
            f"{rounded(self.factor)}× quicker."
        )


class Trial:
    """A model at one position. Nothing is compiled until there is a rewrite to try.

    Attributes:
        can_time: False where another library's code ran the model, so that JAX's time says nothing.
    """

    def __init__(
        self, target: Target, position: Position, forward: bool = False, can_time: bool = True
    ) -> None:
        self.target, self.can_time = target, can_time
        self.position = np.asarray(target.layout.join(position), target.dtype)
        self._mode: Mode = "forward" if forward else "reverse"

    def rewritten(self, rule: Rule) -> ClosedJaxpr:
        """The log-density's program, with whatever operations ``rule`` replaces."""

        def density(position: jax.Array) -> Array:
            interpreter = Interpreter(rule, PLAIN_CALLS)
            return interpreter.run(self._program, [Operand(position, False)])[0].array

        return jax.make_jaxpr(density)(self.target.blank)

    def gain(self, program: ClosedJaxpr, tolerance: float | None = None) -> Speedup | None:
        """None unless this is the same log-density, but for a constant."""
        if not self.can_time:
            return None
        loops = self._loop, Repeats(_with_data_work_done(program), self.position, self._mode)
        points = probe_points(self.position)
        given, changed = (list(map(loop.at, points)) for loop in loops)
        if disagreement(given, changed, tolerance):
            return None
        before, after = time_in_turns([loop.run for loop in loops], _BUDGET)
        return Speedup(before.estimate, after.estimate)

    @cached_property
    def _program(self) -> ClosedJaxpr:
        return jax.make_jaxpr(self._density)(self.target.blank)

    @cached_property
    def _loop(self) -> Repeats:
        return Repeats(self._density, self.position, self._mode)

    def _density(self, position: jax.Array) -> jax.Array:
        return self.target.density(self.target.layout.split(position))


def _with_data_work_done(program: ClosedJaxpr) -> Program:
    """The compiler would do that work once a round, which a short round would count."""
    jaxpr = program.jaxpr
    staged = Staged.of(jaxpr, computable(jaxpr, ()))

    def prepare(constants: list[Array]) -> list[Array]:
        known = dict(zip(jaxpr.constvars, constants, strict=True))
        return execute(staged.early, known, staged.handed_on)

    values = [*program.consts, *compile_quickly(prepare)(list(program.consts))]
    known = dict(zip([*jaxpr.constvars, *staged.handed_on], values, strict=True))
    return lambda x: execute(staged.late, known | {jaxpr.invars[0]: x}, jaxpr.outvars)[0]
