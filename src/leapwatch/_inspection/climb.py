"""Climbs towards the posterior's mass, where some faults only show."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from leapwatch._inspection.target import Point, Target
from leapwatch._numerics.descent import descent

_STEPS = 300
_KEPT_EVERY = 15


class Climb(NamedTuple):
    """The best point so far at regular intervals, and the first point that had no gradient."""

    path: list[Point]
    rough: list[Point]

    @property
    def best(self) -> Point:
        return self.path[-1]


def climb(
    target: Target,
    start: Point,
    fixed: int | None = None,
    until: Callable[[np.ndarray], bool] = lambda position: False,
) -> Climb:
    """The coordinate ``fixed`` stays where it is. It ends early where ``until`` holds."""
    steps = np.full(target.size, 0.1)
    if fixed is not None:
        steps = np.maximum(steps, 1e-3 * np.abs(start.position))
        steps[fixed] = 0
    best, found = start, Climb([], [])

    def evaluate(position: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        point = target.at(position)
        if point.smooth and point.value >= best.value:
            best = point
        elif point.defined and not point.smooth and not found.rough and point.value >= start.value:
            found.rough.append(point)
        return -point.value if point.defined else np.inf, -point.gradient

    steps_taken = descent(evaluate, start.position, steps)
    for count in range(_STEPS + 1):
        next(steps_taken)
        if until(best.position):
            return Climb([*found.path, best], found.rough)
        if count % _KEPT_EVERY == 0:
            found.path.append(best)
    return found
