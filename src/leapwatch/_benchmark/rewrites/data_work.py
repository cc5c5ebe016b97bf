"""`data-work`: work on the data alone that every gradient repeats.

XLA moves such work out of the sampler's loop, unless it is done row by row in a scan, or inside a
branch. So only those two are searched.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from leapwatch._benchmark.interpreter import (
    Operand,
    Staged,
    Variables,
    are_constant,
    arrays,
    computable,
    execute,
    rough_work,
)
from leapwatch._benchmark.rewrites.trial import Trial
from leapwatch._compat.jax import all_equations, scan_sizes
from leapwatch._model.source import Place, place_of
from leapwatch._report.phrasebook import Draft
from leapwatch._report.report import Kind
from leapwatch._types import Array

# These only pick data out or lay them out, which the cure has to do as well.
_MOVES = {
    *("broadcast_in_dim", "convert_element_type", "dynamic_slice", "gather", "reshape", "slice"),
    *("squeeze", "transpose"),
}
# Less arithmetic than this, in one step and as a share of that step, is not worth a trial.
_LEAST_WORK, _LEAST_SHARE = 10, 0.2
# What the results of all steps may hold.
_MOST_NUMBERS = 50_000_000
_IN_A_LOOP = (
    "at each step of a loop",
    "Compute it for all steps before the loop, and scan over the results.",
)
_IN_A_BRANCH = "inside a branch", "Compute it before the branch."


class _Work(NamedTuple):
    """Work that was taken out, by the line that does most of it."""

    work: float
    place: Place
    where: str
    cure: str


def data_work(trial: Trial) -> Draft | None:
    rule = _TakenOut()
    program = trial.rewritten(rule)
    gain = trial.gain(program) if rule.moved else None
    if not (gain and gain.is_worthwhile):
        return None
    most = max(rule.moved, key=lambda each: each.work)
    message = (
        f"{most.place} needs only the data, but it runs {most.where}, so every gradient repeats it."
    )
    if others := sorted({each.place.location for each in rule.moved} - {most.place.location}):
        message += f" So does work at {', '.join(others)}."
    return Draft(Kind.DATA_WORK, message, edit=f"{most.cure} {{gain}}", facts={"gain": gain})


class _TakenOut:
    """A rule that moves the work on constants to before each scan and branch."""

    def __init__(self) -> None:
        self.moved: list[_Work] = []

    def __call__(
        self, equation: JaxprEqn, inputs: list[Operand], place: Place | None
    ) -> Sequence[Array] | None:
        rewrite = {"scan": self._scan, "cond": self._cond}.get(equation.primitive.name)
        return rewrite(equation, inputs, place) if rewrite and not are_constant(inputs) else None

    def _cond(
        self, equation: JaxprEqn, inputs: list[Operand], place: Place | None
    ) -> Sequence[Array] | None:
        index, *operands = inputs

        def prepared(branch: ClosedJaxpr) -> Any:
            known = _constants(branch, operands)
            staged = Staged.of(branch.jaxpr, computable(branch.jaxpr, known))
            if not self._note(staged, place, 1, _IN_A_BRANCH):
                staged = Staged.of(branch.jaxpr, [])
            values = execute(staged.early, known, staged.handed_on)
            known |= zip(staged.handed_on, values, strict=True)
            known |= zip(branch.jaxpr.invars, arrays(operands), strict=True)
            return partial(execute, staged.late, known, branch.jaxpr.outvars)

        return jax.lax.switch(index.array, list(map(prepared, equation.params["branches"])))

    def _scan(
        self, equation: JaxprEqn, inputs: list[Operand], place: Place | None
    ) -> Sequence[Array] | None:
        body, length = equation.params["jaxpr"], equation.params["length"]
        jaxpr, (fixed, carried) = body.jaxpr, scan_sizes(equation)
        carry, rows = jaxpr.invars[fixed : fixed + carried], jaxpr.invars[fixed + carried :]
        following = dict(zip(carry, jaxpr.outvars, strict=False))
        constants = _staying_constant(body, _constants(body, inputs), following)
        early = computable(jaxpr, constants)
        # What is the same at every step, the compiler takes out itself.
        same = set(map(id, computable(jaxpr, constants.keys() - {*carry, *rows})))
        staged = Staged.of(jaxpr, [each for each in early if id(each) not in same])
        if not self._note(staged, place, length, _IN_A_LOOP):
            return None

        def scan(
            equations: list[JaxprEqn], known: Variables, by_step: Sequence[Any], outputs: list[Any]
        ) -> tuple[list[Array], list[Array]]:
            """Over those of the carried and scanned variables that are known."""
            own_carry, own_rows = ([v for v in each if v in known] for each in (carry, by_step))
            wanted = [*(following[variable] for variable in own_carry), *outputs]

            def step(state: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
                now = dict(zip([*own_carry, *own_rows], [*state, *row], strict=True))
                values = execute(equations, known | now, wanted)
                return values[: len(state)], values[len(state) :]

            start, stacked = ([known[v] for v in each] for each in (own_carry, own_rows))
            options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
            return jax.lax.scan(step, start, stacked, **options)

        known = constants | dict(zip(jaxpr.invars, arrays(inputs), strict=True))
        results = scan(early, constants, rows, staged.handed_on)[1]
        known |= zip(staged.handed_on, results, strict=True)
        both = scan(staged.late, known, [*rows, *staged.handed_on], list(jaxpr.outvars[carried:]))
        return list(itertools.chain(*both))

    def _note(
        self, staged: Staged, outer: Place | None, steps: int, words: tuple[str, str]
    ) -> bool:
        """Whether the early part is worth moving. If so, it is added to ``moved``."""
        work = _work(staged.early)
        size = steps * sum(math.prod(getattr(v.aval, "shape", ())) for v in staged.handed_on)
        is_much = work >= max(_LEAST_WORK, _LEAST_SHARE * _work([*staged.early, *staged.late]))
        if not is_much or size > _MOST_NUMBERS:
            return False
        place = place_of(max(staged.early, key=lambda each: _work([each]))) or outer
        if place:
            self.moved.append(_Work(steps * work, place, *words))
        return place is not None


def _constants(program: ClosedJaxpr, inputs: list[Operand]) -> Variables:
    pairs = zip(program.jaxpr.invars, inputs, strict=True)
    own = dict(zip(program.jaxpr.constvars, program.consts, strict=True))
    return own | {variable: operand.array for variable, operand in pairs if operand.is_constant}


def _staying_constant(body: ClosedJaxpr, constants: Variables, following: Variables) -> Variables:
    """Without what a parameter reaches after the first step. A loop's counter stays."""
    made = (v for equation in computable(body.jaxpr, constants) for v in equation.outvars)
    known = {*constants, *made}
    reached = {
        variable
        for variable, after in following.items()
        if variable in constants and not (isinstance(after, Literal) or after in known)
    }
    rest = {variable: value for variable, value in constants.items() if variable not in reached}
    return _staying_constant(body, rest, following) if reached else rest


def _work(equations: Sequence[JaxprEqn]) -> float:
    def is_arithmetic(equation: Any) -> bool:
        is_float = any(jnp.issubdtype(v.aval.dtype, jnp.inexact) for v in equation.outvars)
        return is_float and equation.primitive.name not in _MOVES

    return sum(map(rough_work, filter(is_arithmetic, all_equations(equations))))
