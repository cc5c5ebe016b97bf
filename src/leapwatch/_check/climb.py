"""Climbs towards the posterior's mass, where some faults only show."""

from collections.abc import Callable

import numpy as np

from leapwatch._check.target import Point, Target

_STEPS = 300
_GROWTH, _SHRINKAGE = 1.5, 0.5
_KEPT_EVERY = 15


def climb(
    target: Target,
    start: Point,
    fixed: int | None = None,
    until: Callable[[np.ndarray], bool] = lambda position: False,
) -> tuple[list[Point], list[Point]]:
    """Return the best point so far at regular intervals, and the first to have no gradient.

    The coordinate ``fixed`` stays where it is. It ends early where ``until`` holds.

    Each coordinate has a step of its own and follows its gradient's sign (Rprop: Riedmiller and
    Braun, 1993). That needs no common scale and no exact values, which the models in doubt lack.
    """
    point = best = start
    steps = np.full(target.size, 0.1)
    if fixed is not None:
        steps = np.maximum(steps, 1e-3 * np.abs(start.position))
        steps[fixed] = 0
    path = [start]
    rough: list[Point] = []
    for count in range(1, _STEPS + 1):
        trial = target.at(point.position + steps * np.sign(point.gradient))
        if trial.defined and not trial.smooth and not rough and trial.value >= start.value:
            rough.append(trial)
        turned = np.sign(trial.gradient) * np.sign(point.gradient) < 0
        if trial.smooth and trial.value >= point.value - 1 - 1e-3 * abs(point.value):
            steps *= np.where(turned, _SHRINKAGE, _GROWTH)
            point = trial
        else:
            steps *= np.where(turned | ~turned.any(), _SHRINKAGE, 1)
        if point.value >= best.value:
            best = point
        if until(best.position):
            return [*path, best], rough
        if count % _KEPT_EVERY == 0:
            path.append(best)
    return path, rough
