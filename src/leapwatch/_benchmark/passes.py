"""Time the value, the gradient and a call from Python, side by side."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from leapwatch._benchmark.programs import Calls, Mode, Repeats
from leapwatch._benchmark.rounds import Budget, Timed, time_in_turns
from leapwatch._benchmark.subject import Subject
from leapwatch._timing.running import Estimate
from leapwatch._types import Density, PyTree


@dataclass(frozen=True)
class Passes:
    """What one density costs. ``loop`` is its compiled gradient, kept for comparisons."""

    value: Timed
    gradient: Timed
    call: Timed
    trace_seconds: float
    compile_seconds: float
    peak_bytes: int | None
    is_finite: bool
    dtype: str
    loop: Repeats


def time_passes(subject: Subject, mode: Mode, budget: Budget, say: Callable[[str], None]) -> Passes:
    # This goes first: later programs find the model's inner functions already traced.
    say("compiling the gradient")
    calls = Calls(subject.density, subject.position, mode)
    say("compiling the loops")
    value = Repeats(subject.density, subject.position, "value")
    gradient = Repeats(subject.density, subject.position, mode)
    timed = time_in_turns([value.run, gradient.run, calls.run], budget, say)
    results = jax.tree.leaves(gradient.at(subject.position))
    return Passes(
        value=timed[0],
        gradient=timed[1],
        call=timed[2],
        trace_seconds=calls.trace_seconds,
        compile_seconds=calls.compile_seconds,
        peak_bytes=calls.peak_bytes,
        is_finite=all(np.isfinite(result).all() for result in results),
        dtype=str(results[0].dtype),
        loop=gradient,
    )


def gradient_cost(density: Density, position: PyTree, *, forward: bool = False) -> Estimate:
    """Seconds per gradient in a compiled loop: one compilation, then about 0.3 s at most."""
    loop = Repeats(density, position, "forward" if forward else "reverse")
    return time_in_turns([loop.run], Budget(seconds=0.3))[0].estimate
