"""What a benchmark's figures mean: a slow backward pass, and a winner among alternatives."""

import math
from collections.abc import Sequence

from leapwatch._benchmark.alternatives import Alternative
from leapwatch._benchmark.sites import SiteCost
from leapwatch._report.report import Finding, Kind
from leapwatch._timing.running import Estimate

# Reverse mode takes at most about five times the value's arithmetic.
_SLOW_RATIO = 10
# Below this the ratio reflects how the compiler treats tiny loops, and the sampler costs as much.
_SLOW_SECONDS = 20e-6
_MAIN_SHARE = 0.5
_STANDARD_ERRORS = 3
# Two compilations of one program differ steadily, by an amount that no standard error sees.
_LEAST_GAIN = 1.1


def slow_backward(
    value: Estimate,
    gradient: Estimate,
    sites: Sequence[SiteCost],
    dimension: int,
    forward: bool,
    has_solver: bool = True,
) -> tuple[Finding, ...]:
    """A finding if the gradient costs far more than the value."""
    if gradient.seconds < max(_SLOW_SECONDS, _SLOW_RATIO * value.seconds):
        return ()
    blamed = sites[0].sites if sites and sites[0].share > _MAIN_SHARE else ()
    ratio = gradient.seconds / value.seconds
    message = (
        f"The gradient costs {ratio:.0f}× the value ({gradient} against {value}), "
        "where 2 to 5× is usual. "
    )
    if len(blamed) == 1:
        message += f'{sites[0].share:.0%} of it goes to site "{blamed[0]}". '
    if forward:
        message += (
            f"Forward mode takes a pass for each of the {dimension} parameters: "
            'see what reverse mode costs with compare=["mode"].'
        )
    else:
        message += (
            "Look for an ODE solver's adjoint, a custom derivative, or a loop that indexes a large "
            "array. For an ODE, differentiate through fixed steps in a scan."
            if has_solver
            else "Look for a loop that indexes a large array, or that does much in each turn."
        )
        message += (
            f" With few parameters (here {dimension}), forward mode may be faster: try "
            'compare=["mode"].'
        )
    return (Finding(Kind.SLOW_BACKWARD, message, sites=blamed),)


def beats(fast: Estimate, slow: Estimate) -> bool:
    """Whether ``fast`` is faster beyond the noise."""
    noise = _STANDARD_ERRORS * math.hypot(fast.stderr, slow.stderr)
    return slow.seconds - fast.seconds > noise and slow.seconds > _LEAST_GAIN * fast.seconds


def pick_winner(rows: Sequence[Alternative]) -> tuple[Alternative | None, str]:
    """The fastest row among those that agree with the first, and the verdict in words."""
    timed = [(row, row.gradient) for row in rows if row.status == "ok" and row.gradient]
    if len(rows) == 1:
        return None, "Nothing to compare: JAX sees no other device."
    if len(timed) < 2:
        return None, "No winner: no other row both ran and agreed with the first."
    first, given = timed[0]
    best, fastest = min(timed, key=lambda pair: pair[1].seconds)
    level = [row for row, cost in timed if row is not best and not beats(fastest, cost)]
    names = ", ".join(f'"{row.name}"' for row in level)
    if level and (best is first or level[0] is first):
        return None, f'No winner: "{best.name}" is within the noise of {names}.'
    if best is first:
        return first, "The model as given is the fastest: change nothing."
    # Of two changes that both beat the first row, either is worth making.
    tie = f" It is within the noise of {names}." if level else ""
    gain = given.seconds / fastest.seconds
    return best, f'"{best.name}" is {gain:.1f}× as fast: use {best.setting}.{tie}'
