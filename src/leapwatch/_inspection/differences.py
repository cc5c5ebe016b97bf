"""Compares a derivative with finite differences, and reports only a certain mismatch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Function = Callable[[np.ndarray], tuple[float, np.ndarray]]

TOLERANCE = 0.05
_STEPS = 0.25 * np.exp(-np.arange(15))
_ROUNDING_UNITS = 2
_PLATEAU = 3


class Mismatch(NamedTuple):
    claimed: float
    measured: float


def mismatch(
    function: Function,
    position: np.ndarray,
    gradient: np.ndarray,
    direction: np.ndarray,
    floor: float = 0,
) -> Mismatch | None:
    """Test the slope along a direction, with ever shorter central differences.

    One step that agrees passes the gradient. To fail it, three in a row must agree with each
    other instead, well above the rounding error. Jumps and solver noise cannot do that, as their
    effect grows with 1/step. A gap under `TOLERANCE` of `floor`, the usual slope, is let pass.
    """
    slopes: list[float] = []
    verdict = None
    for step in _STEPS:
        ahead, behind = ((position + s * direction).astype(position.dtype) for s in (step, -step))
        # The step that was taken, after rounding, and not the one that was asked for.
        taken = (ahead.astype(float) - behind) / (2 * step)
        if np.abs(taken - direction).max() > 0.1:
            break
        (high, high_gradient), (low, low_gradient) = function(ahead), function(behind)
        claimed = float(gradient @ taken)
        # At a kink the difference is the mean of both sides' slopes, not the slope in the middle.
        ends = float(high_gradient @ taken + low_gradient @ taken) / 2
        measured = (high - low) / (2 * step)
        if not np.isfinite([measured, ends]).all():
            slopes.clear()
            continue
        gap = max(min(claimed, ends) - measured, measured - max(claimed, ends))
        noise = _ROUNDING_UNITS * np.finfo(position.dtype).eps * max(abs(high), abs(low)) / step
        allowed = TOLERANCE * max(abs(claimed), abs(measured), floor)
        bend = abs(ends - claimed)
        if verdict and bend > abs(verdict.claimed - verdict.measured) / 4:
            verdict = None  # The longer steps each spanned whole periods of a wave.
        if gap < 2 * noise and noise > allowed:
            break
        if gap <= allowed and min(bend, abs(measured - claimed)) <= allowed:
            return None
        # A long step over a curved stretch proves nothing either way.
        if gap <= allowed or bend > gap / 4:
            slopes.clear()
            continue
        slopes.append(measured)
        if len(slopes) >= _PLATEAU and np.ptp(slopes[-_PLATEAU:]) < gap / 5 and verdict is None:
            verdict = Mismatch(claimed, measured)
    return verdict
