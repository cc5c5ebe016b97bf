"""Looks for peaks of the density away from a run's draws, and bounds the mass round each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from leapwatch._inspection.climb import climb
from leapwatch._inspection.target import Point, Target
from leapwatch._numerics.laplace import normal_entropy

_GRID, _CLIMBS = 400, 4
_MOST_ROUNDS = 150
_TRIAL_DRAWS = 100
_STEP_LENGTHS = (2, 1, 0.3, 0.1, 0.01, 1e-3)


class Peak(NamedTuple):
    """A normal round a point: its draws are ``point.position + noise @ axes``."""

    point: Point
    axes: np.ndarray


def trial_log_mass(target: Target, peak: Peak) -> float:
    """A lower bound on the log of the mass round a peak, from trial draws.

    By Jensen's inequality, the mean log-density of any distribution's draws plus its entropy is
    such a bound. A spike has a great height and a very low entropy, so it scores low.
    """
    noise = np.random.default_rng(0).normal(size=(_TRIAL_DRAWS, target.size))
    values = np.array([target.at(peak.point.position + each).value for each in noise @ peak.axes])
    entropy = normal_entropy(2 * np.linalg.slogdet(peak.axes)[1], target.size)
    bound = values.mean() + entropy - 3 * values.std() / np.sqrt(_TRIAL_DRAWS)
    return float(bound) if np.isfinite(bound) else -np.inf


def peaks_along(
    target: Target, starts: Sequence[np.ndarray], column: int, low: float, high: float
) -> Iterator[Point]:
    """Scan one coordinate from each start, and climb from the points that stand out most."""
    is_scanned = np.arange(target.size) == column
    for start in starts:
        line = [target.at(np.where(is_scanned, x, start)) for x in np.linspace(low, high, _GRID)]
        values = np.array([point.value if point.smooth else -np.inf for point in line])
        # A dip is a peak once an amplitude has changed its sign.
        swing = np.abs(values - np.median(values))
        inner = swing[1:-1]
        tops = 1 + np.flatnonzero((inner > swing[:-2]) & (inner >= swing[2:]) & np.isfinite(inner))
        for top in tops[np.argsort(-swing[tops])][:_CLIMBS]:
            yield climb(target, line[top]).best


def fit_peak(target: Target, start: np.ndarray) -> Peak | None:
    """The normal that fits the nearest mode, by Newton's method.

    Each round measures curvature along the last round's axes, so float32 copes with a long ridge.
    """
    point = target.at(start)
    axes = np.diag(1 / np.sqrt(1 + np.abs(point.gradient.astype(float))))
    for _ in range(_MOST_ROUNDS):
        curvature = target.curvature(point.position, axes)
        if not np.isfinite(curvature).all():
            axes = axes / 4
            continue
        values, vectors = np.linalg.eigh(curvature)
        axes = (vectors / np.sqrt(np.clip(np.abs(values), 0.01, 1e4))).T @ axes
        step = axes @ point.gradient
        if step @ step < 0.5 and values.min() > 0.3 and values.max() < 3:
            return Peak(point, axes)
        tried = [target.at(point.position + length * step @ axes) for length in _STEP_LENGTHS]
        point = max((p for p in (point, *tried) if p.smooth), key=lambda p: p.value, default=point)
    return None
