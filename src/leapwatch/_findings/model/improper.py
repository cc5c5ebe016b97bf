"""`improper`: a direction in which the posterior never falls off."""

from collections.abc import Sequence

import numpy as np

from leapwatch._findings.evidence import Evidence, Stage
from leapwatch._findings.outcome import NotRun, Outcome, outcome_of
from leapwatch._inspection.climb import climb
from leapwatch._inspection.elements import element
from leapwatch._inspection.target import Point, Target
from leapwatch._inspection.widths import largest, log_mass, typical_point, width_of
from leapwatch._report.phrases import quoted
from leapwatch._report.report import Finding, Kind

_COORDINATES = 6
# How far to go: in conditional scales, or for a bounded site in its own logarithm.
_FAR, _FAR_IN_LOG = 1e4, 12.0
# A proper posterior has lost far more of its log mass than this by then.
_MOST_LOSS = 5.0


def detect(evidence: Evidence) -> Outcome:
    model = evidence.model
    if evidence.stage is not Stage.CHECK:
        points = model.smooth[-1:] or _drawn_in(model.target, model.given)
    elif all(p.smooth for p in (*model.usable_starts, *model.given) if p.defined):
        points = evidence.exploration.climb.path
    else:
        return NotRun("the gradient is not finite at some starts")
    return outcome_of(_improper(model.target, points))


def _drawn_in(target: Target, points: list[Point]) -> list[Point]:
    """A smooth point on the way from the origin to these, none of which is."""
    nearer = (target.at(p.position * share) for p in points[:1] for share in (0.1, 1e-3, 0))
    return [point for point in nearer if point.smooth][:1]


def _improper(target: Target, points: Sequence[Point]) -> Finding | None:
    """Hold one parameter far out and let the rest follow. Only a flat prior can allow that."""
    flat = [site for site in target.layout.shapes if target.sites[site].is_flat]
    # NumPyro's CircularReparam unwraps an angle on purpose.
    flat = [
        site for site in flat if not site.endswith("_unwrapped") and not target.sites[site].interval
    ]
    if not flat or not points:
        return None
    base = typical_point(target, points)
    columns = target.layout.columns(flat)
    for column in largest(target, base, flat, _COORDINATES):
        site, index = target.layout.locate(column)
        own = float(base.position[column])
        width = width_of(target, base, column)
        reach = _FAR * max(width.scale, abs(own) / _FAR) if width else 100 * (1 + abs(own))
        signs = [-1, 1] if own < 0 else [1, -1]
        if target.sites[site].is_bounded:
            # A flat prior has little mass near its bound, however high the density gets there.
            reach, signs = _FAR_IN_LOG, [1]
        for sign in signs:
            if _holds_its_mass(target, base, column, sign * reach, columns):
                message = (
                    f"The posterior is improper: as {element(site, index)} goes "
                    f"{'up' if sign > 0 else 'down'} without limit, the density does not fall off. "
                    f"The prior of {quoted(flat)} is flat, and the data do not make up for it, as "
                    "with separable classes or a redundant term. Use a proper prior."
                )
                return Finding(Kind.IMPROPER, message, tuple(dict.fromkeys([site, *flat])), index)
    return None


def _holds_its_mass(
    target: Target, base: Point, column: int, stride: float, flat: np.ndarray
) -> bool:
    """Over two strides, since from a base that is far from the mass, any one stride may climb."""
    point, mass = base, log_mass(target, base)
    for _ in range(2):
        # From chains that are lost far out, the way back to the origin does not count.
        own = float(point.position[column])
        start = own if own * stride > 0 else 0.0
        far = _follow(target, point, column, start + stride, flat)
        if far is None or far.value < point.value - _MOST_LOSS:
            return False
        if (far_mass := log_mass(target, far)) < mass - _MOST_LOSS:
            return False
        point, mass = far, far_mass
    return True


def _follow(
    target: Target, base: Point, column: int, value: float, flat: np.ndarray
) -> Point | None:
    alone, along_ray = base.position.copy(), base.position.copy()
    if value * base.position[column] > 0:
        along_ray[flat] *= value / base.position[column]
    alone[column] = along_ray[column] = value
    starts = [point for point in map(target.at, (alone, along_ray)) if point.smooth]
    return climb(target, max(starts, key=lambda p: p.value), column).best if starts else None
