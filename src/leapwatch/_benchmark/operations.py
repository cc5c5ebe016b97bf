"""Which of a gradient's operations take its time, and which lines of the model they come from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from leapwatch._benchmark.interpreter import (
    LOOPS,
    Interpreter,
    Operand,
    are_constant,
    arrays,
    rough_work,
)
from leapwatch._benchmark.rounds import Budget, time_in_turns
from leapwatch._compat.jax import FACTORISATIONS, all_equations, evaluate
from leapwatch._model.model import Model
from leapwatch._model.program import compile_quickly
from leapwatch._model.source import Place, place_of
from leapwatch._pickles import stored
from leapwatch._report.phrasebook import Phrasebook
from leapwatch._report.phrases import listed, percent
from leapwatch._report.report import Finding, Kind
from leapwatch._timing.running import Estimate
from leapwatch._types import Array, Position

_TIMED, _SHOWN = 8, 4
# The compiler fuses whatever else there is, so that it has no time of its own.
_UNFUSED = FACTORISATIONS | LOOPS | {"dot_general", "conv_general_dilated", "fft", "sort", "cumsum"}
_MOSTLY = 0.5
# A gradient that is quicker than this has no operation worth rewriting.
SLOW_SECONDS = 50e-6
_LARGE = 30


@stored
@dataclass(frozen=True)
class OperationCost:
    """The heavy operations of one line of the model, forward and backward, each timed alone.

    Attributes:
        operations: JAX's names for them, costliest first.
        line: The file and line.
        share: Their part of the gradient's time. All rows together have at most 1.
        site: The site that is declared on that line, if any.
        advice: The usual cure, or nothing if none is known.
    """

    operations: tuple[str, ...]
    line: str
    share: float
    site: str | None = None
    advice: str = ""


class _Call(NamedTuple):
    equation: JaxprEqn
    place: Place


def time_operations(
    model: Model, position: Position, whole: Estimate, forward: bool
) -> list[OperationCost]:
    """``whole`` is the time of the gradient that they are part of."""
    if whole.seconds < SLOW_SECONDS:
        return []
    places = {name: site.place for name, site in model.survey.sites.items()}
    calls, inputs = _heavy_calls(model, position, forward)
    lines: dict[str, list[tuple[float, _Call, str]]] = {}
    for call, values in zip(calls, inputs, strict=True):
        seconds = _time_alone(call.equation, values)
        cure = _cure(call, values, model.wording)
        lines.setdefault(call.place.location, []).append((seconds, call, cure))
    total = max(whole.seconds, sum(seconds for timed in lines.values() for seconds, _, _ in timed))
    rows = []
    for line, timed in lines.items():
        timed.sort(key=lambda each: -each[0])
        names = tuple(dict.fromkeys(call.equation.primitive.name for _, call, _ in timed))
        site = next((k for k, place in places.items() if place and place.location == line), None)
        advice = next((cure for _, _, cure in timed if cure), "")
        rows.append(OperationCost(names, line, sum(t[0] for t in timed) / total, site, advice))
    return sorted(rows, key=lambda row: -row.share)[:_SHOWN]


def slow_operation(rows: Sequence[OperationCost]) -> Finding | None:
    """A plain matrix product is the work that a regression has to do, and no finding."""
    # One wasteful matrix is often built on one line and used on the next.
    if not rows or rows[0].share < (_MOSTLY / 2 if rows[0].advice else _MOSTLY):
        return None
    top = rows[0]
    if not top.advice and not set(top.operations) & (FACTORISATIONS | LOOPS):
        return None
    message = (
        f"{percent(top.share)} of a gradient's time goes to {listed(top.operations)} at "
        f"{top.line}. {top.advice or 'No quicker form is known.'}"
    )
    return Finding(Kind.SLOW_OPERATION, message, (top.site,) if top.site else ())


def _heavy_calls(
    model: Model, position: Position, forward: bool
) -> tuple[list[_Call], list[list[np.ndarray]]]:
    """The largest unfused operations of the gradient, and their inputs at this position."""
    places = [site.place for site in model.survey.sites.values()]
    numbers = {name: i for i, name in enumerate(model.survey.sites)}

    def density(position: Position) -> jax.Array:
        total = jnp.zeros(())
        for name, site in model.sample_sites(position).items():
            # A term is computed after the model has returned, so only a scope ties it to its line.
            with jax.named_scope(f"leapwatch_site_{numbers[name]}" if name in numbers else "term"):
                total += jnp.sum(site["fn"].log_prob(site["value"]))
        return total

    program = jax.make_jaxpr((jax.jacfwd if forward else jax.grad)(density))(position)
    found: list[tuple[_Call, list[Array]]] = []

    def locate(equation: JaxprEqn) -> Place | None:
        scope = re.search(r"leapwatch_site_(\d+)", str(equation.source_info.name_stack))
        return place_of(equation) or (places[int(scope[1])] if scope else None)

    def note(equation: JaxprEqn, inputs: list[Operand], place: Place | None) -> None:
        # The compiler takes work on constants out of the sampler's loop.
        if place and equation.primitive.name in _UNFUSED and not are_constant(inputs):
            found.append((_Call(equation, place), arrays(inputs)))

    def inputs_of_largest(leaves: list[jax.Array]) -> list[list[Array]]:
        Interpreter(note, locate=locate).run(program, [Operand(leaf, False) for leaf in leaves])
        found.sort(key=lambda pair: -rough_work(pair[0].equation))
        return [values for _, values in found[:_TIMED]]

    inputs = compile_quickly(inputs_of_largest)(jax.tree.leaves(position))
    return [call for call, _ in found[:_TIMED]], inputs


def may_have_a_cure(equations: Sequence[JaxprEqn]) -> bool:
    """Whether some matrix is large enough for `time_operations` to have advice on it."""
    return any(
        len(shape := getattr(atom.aval, "shape", ())) >= 2 and min(shape[-2:]) >= _LARGE
        for equation in all_equations(equations)
        if equation.primitive.name in {*FACTORISATIONS, "dot_general"}
        for atom in equation.invars
    )


def _time_alone(equation: JaxprEqn, inputs: list[np.ndarray]) -> float:
    @jax.jit
    def repeat(inputs: list[jax.Array], count: int) -> list[jax.Array]:
        def body(turn: jax.Array, _: list[jax.Array]) -> list[jax.Array]:
            # Tied to the counter, the inputs cannot be seen to be the same at each turn.
            return evaluate(equation, jax.lax.optimization_barrier((inputs, turn))[0])

        shapes = jax.eval_shape(lambda: evaluate(equation, inputs))
        return jax.lax.fori_loop(0, count, body, [jnp.zeros_like(shape) for shape in shapes])

    def work(count: int) -> None:
        jax.block_until_ready(repeat(inputs, count))

    return time_in_turns([work], Budget(seconds=0.1, least_rounds=3))[0].estimate.seconds


def _cure(call: _Call, inputs: list[np.ndarray], wording: Phrasebook) -> str:
    name = call.equation.primitive.name
    matrices = [np.asarray(x) for x in inputs if np.ndim(x) >= 2 and min(x.shape[-2:]) > 1]
    if name in FACTORISATIONS and matrices and _is_large_diagonal(matrices[0]):
        return (
            "The matrix is diagonal, yet it is factorised at every gradient: use "
            f"{wording.normal} with the square root of its diagonal as the scale."
        )
    if name == "dot_general" and any(map(_is_one_hot, matrices)):
        return "One factor is a one-hot matrix: index with its groups, as in effect[group]."
    return ""


def _is_large_diagonal(matrix: np.ndarray) -> bool:
    is_diagonal = not (np.triu(matrix, 1).any() or np.tril(matrix, -1).any())
    return is_diagonal and matrix.shape[-1] >= _LARGE


def _is_one_hot(matrix: np.ndarray) -> bool:
    if matrix.ndim != 2 or min(matrix.shape) < _LARGE or not ((matrix == 0) | (matrix == 1)).all():
        return False
    return any((matrix.sum(axis) <= 1).all() for axis in (0, 1))
