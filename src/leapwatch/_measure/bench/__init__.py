"""The cost of a log-density alone, outside any sampler."""

from typing import Any

from leapwatch._estimate.running import Estimate
from leapwatch._measure.bench.loop import Density, Loop
from leapwatch._measure.bench.rounds import Plan, time_in_turns


def gradient_cost(
    log_density: Density, position: Any, seconds: float = 0.3, *, forward: bool = False
) -> Estimate:
    """Seconds per gradient in a compiled loop: one compilation, then about ``seconds`` at most."""
    loop = Loop(log_density, position, "forward" if forward else "reverse")
    return time_in_turns([loop.run], Plan(seconds=seconds))[0].estimate
