"""Time the value, the gradient and a call from Python, side by side."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from leapwatch._measure.bench.loop import Calls, Loop, Mode
from leapwatch._measure.bench.rounds import Plan, Timed, time_in_turns
from leapwatch._measure.bench.target import Target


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
    loop: Loop


def time_passes(target: Target, mode: Mode, plan: Plan, say: Callable[[str], None]) -> Passes:
    # This goes first: later programs find the model's inner functions already traced.
    say("compiling the gradient")
    calls = Calls(target.density, target.position, mode)
    say("compiling the loops")
    value = Loop(target.density, target.position, "value")
    gradient = Loop(target.density, target.position, mode)
    timed = time_in_turns([value.run, gradient.run, calls.run], plan, say)
    results = jax.tree.leaves(gradient.at(target.position))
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
