"""Looks for the posterior's mass where the chains have not been."""

from collections.abc import Sequence

import numpy as np

from leapwatch._check.climb import climb
from leapwatch._check.target import Point, Target
from leapwatch._geometry.modes import NEGLIGIBLE
from leapwatch._model.layout import spaced

_GRID, _CLIMBS = 400, 4
_MOST_ROUNDS = 150
# A small model is also climbed from a few points round the chains, which may share a minor mode.
_MOST_SCATTERED, _SCATTERED = 20, 8


def higher_peak(target: Target, x: np.ndarray, apart: int | None) -> tuple[Point, float] | None:
    """One far above draws ``x``, and by how much. The chains disagree on the column ``apart``."""
    ends, layout = x[:, -1], target.layout
    reached = max(target.at(end).value for end in ends)
    # A mode lies above its typical draws by about half the dimension.
    least = reached + NEGLIGIBLE + target.size
    # A frequency has many modes, even if every chain has found the same one.
    periodic = [s for s in layout.shapes if s in target.structure.periodic]
    suspects = [] if apart is None else [apart]
    suspects += [c for s in periodic if len(own := layout.columns([s]).tolist()) <= 3 for c in own]
    for column in list(dict.fromkeys(suspects))[:3]:
        means = x[..., column].mean(1)
        is_free = not target.sites[layout.owners[column]].is_bounded
        room = max(np.ptp(means), 2, abs(means).max() * is_free)
        top = _highest_along(
            target, spaced(list(ends), 2), column, means.min() - room, means.max() + room
        )
        if top and top.value > least:
            return top, top.value - reached
    if target.size > _MOST_SCATTERED or x.shape[0] * x.shape[1] < 10 * target.size:
        return None
    spread = np.atleast_2d(np.cov(x.reshape(-1, target.size), rowvar=False))
    centre, precision = x.mean((0, 1)), np.linalg.pinv(spread, hermitian=True)

    def is_among_draws(position: np.ndarray) -> bool:
        return bool((position - centre) @ precision @ (position - centre) < 4 * target.size)

    for move in np.random.default_rng(0).normal(size=(_SCATTERED, target.size)):
        if not (start := target.at(ends[0] + move)).smooth:
            continue
        # A spike can be high and yet hold no mass, so its width counts too.
        if (top := climb(target, start, until=is_among_draws)[0][-1]).value > least and (
            fit := newton(target, top.position)
        ):
            wider = (np.linalg.slogdet(fit[1])[1] - np.linalg.slogdet(spread)[1]) / 2
            if fit[0].value + min(wider, 0) > least:
                return fit[0], fit[0].value - reached
    return None


def _highest_along(
    target: Target, starts: Sequence[np.ndarray], column: int, low: float, high: float
) -> Point | None:
    """Scan one coordinate from each start, and climb from the best peaks."""
    peaks: list[Point] = []
    for start in starts:
        line = [
            target.at(np.where(np.arange(target.size) == column, x, start))
            for x in np.linspace(low, high, _GRID)
        ]
        values = np.array([point.value if point.smooth else -np.inf for point in line])
        # A dip is a peak once an amplitude has changed its sign.
        swing = np.abs(values - np.median(values))
        tops = (
            np.flatnonzero(
                (swing[1:-1] > swing[:-2]) & (swing[1:-1] >= swing[2:]) & np.isfinite(swing[1:-1])
            )
            + 1
        )
        peaks += [line[i] for i in tops[np.argsort(-swing[tops])][:_CLIMBS]]
    return max((climb(target, peak)[0][-1] for peak in peaks), key=lambda p: p.value, default=None)


def newton(target: Target, start: np.ndarray) -> tuple[Point, np.ndarray] | None:
    """A mode, and the covariance of the normal that fits there.

    Each round measures curvature along the last round's axes, so float32 copes with a long ridge.
    """
    point = target.at(start)
    axes = np.diag(1 / np.sqrt(1 + np.abs(point.gradient.astype(float))))
    for _ in range(_MOST_ROUNDS):
        turns = [
            target.at(point.position - axis).gradient.astype(float)
            - target.at(point.position + axis).gradient
            for axis in axes
        ]
        curvature = np.array(turns) @ axes.T / 2
        if not np.isfinite(curvature).all():
            axes = axes / 4
            continue
        values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
        axes = (vectors / np.sqrt(np.clip(np.abs(values), 0.01, 1e4))).T @ axes
        step = axes @ point.gradient
        if step @ step < 0.5 and values.min() > 0.3 and values.max() < 3:
            return point, axes.T @ axes
        tried = [
            target.at(point.position + length * step @ axes)
            for length in (2, 1, 0.3, 0.1, 0.01, 1e-3)
        ]
        point = max((p for p in (point, *tried) if p.smooth), key=lambda p: p.value, default=point)
    return None
