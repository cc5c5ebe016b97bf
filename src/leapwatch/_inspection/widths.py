"""How far each coordinate can move from a point, found from the gradient alone."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from leapwatch._inspection.target import Point, Target

_COORDINATES = 16


class Width(NamedTuple):
    """How far one coordinate can move: its conditional scale, and the step that measured it."""

    coordinate: int
    scale: float
    step: float


def float_spacing(target: Target, value: float) -> float:
    return float(np.spacing(np.abs(target.dtype.type(value))))


def largest(target: Target, point: Point, sites: Iterable[str], count: int) -> list[int]:
    """The largest element of each site, then the next largest, and so on."""
    sizes = np.abs(point.position)
    ranked = [
        (rank, -sizes[span[i]], span[i])
        for span in (target.layout.ranges[site] for site in sites)
        for rank, i in enumerate(np.argsort(-sizes[span.start : span.stop])[:count])
    ]
    return [coordinate for *_, coordinate in sorted(ranked)[:count]]


def widths_at(target: Target, point: Point) -> list[Width]:
    """Measure the largest elements, as floats are sparsest there."""
    coordinates = largest(target, point, target.layout.shapes, _COORDINATES)
    return list(filter(None, (width_of(target, point, each) for each in coordinates)))


def moved(target: Target, point: Point, coordinate: int, step: float) -> Point:
    position = point.position.copy()
    position[coordinate] += step
    return target.at(position)


def width_of(target: Target, point: Point, coordinate: int) -> Width | None:
    """Find the shortest step over which the slope turns as a Gaussian's does over one scale."""
    size = abs(float(point.position[coordinate]))
    # Steps grow from a short one: a long leap can stall an ODE solver.
    step = max(float_spacing(target, size), 1e-9)
    for _ in range(32):
        behind, ahead = (moved(target, point, coordinate, s) for s in (-step, step))
        turn = (float(behind.gradient[coordinate]) - float(ahead.gradient[coordinate])) * step / 2
        if not np.isfinite(turn):
            return None
        if turn >= 0.5:
            return Width(coordinate, step / np.sqrt(turn), step)
        step *= 8 if abs(turn) < 0.005 else 2
        if step > 1e3 * (1 + size):
            break
    return None


def log_mass(target: Target, point: Point) -> float:
    """Laplace's estimate of the mass round a point, from each site's mean log scale."""
    logs = defaultdict(list)
    for width in widths_at(target, point):
        logs[target.layout.locate(width.coordinate)[0]].append(np.log(width.scale))
    volumes = {site: np.mean(logs[site]) * len(target.layout.ranges[site]) for site in logs}
    for site, state in target.states(point.position).items():
        if site in target.layout.ranges and target.structure.scales[site]:
            # The few elements measured can be a horseshoe's widest. None is wider than its prior.
            prior = -np.sum(state.log_prob)
            volumes[site] = min(volumes.get(site, prior), prior)
    return point.value + float(sum(volumes.values()))


def typical_point(target: Target, path: Sequence[Point]) -> Point:
    """A funnel's mode is in its neck, which no sampler visits. This is where the most mass is."""
    distinct = {id(point): point for point in reversed(path)}
    return max(distinct.values(), key=lambda point: log_mass(target, point))
