"""Decides if failed starts matter, and whether the data, the start or the model is to blame."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpyro.infer import init_to_feasible, init_to_mean, init_to_median, init_to_uniform

from leapwatch._inspection import data
from leapwatch._inspection.elements import element
from leapwatch._inspection.points import draw_points
from leapwatch._inspection.target import Point, Target
from leapwatch._inspection.values import Fault, explain_value, mildest
from leapwatch._model.layout import spaced
from leapwatch._report.report import Finding, Kind
from leapwatch._types import InitStrategy

Fails = Callable[[Point], bool]

_STRATEGIES = (init_to_median, init_to_mean, init_to_feasible, init_to_uniform)
_RELIABLE = 0.95
_OFTEN = 0.25
# NumPyro retries a start that overflows, so only this share of them is worth a word.
_MOSTLY = 0.75


class FailedStarts(NamedTuple):
    """Findings about the density's value, and starts that work if the user's do not."""

    findings: Sequence[Finding] = ()
    better: Sequence[Point] = ()


def failed_starts(
    target: Target, starts: list[Point], prior: list[Point], rng: np.random.Generator
) -> FailedStarts:
    fails = start_test(target, starts)
    bad_starts, bad_prior = (list(filter(fails, group)) for group in (starts, prior))
    share, prior_share = len(bad_starts) / len(starts), len(bad_prior) / max(len(prior), 1)
    if not bad_starts and prior_share < _OFTEN:
        return FailedStarts()

    finite = [point for point in (*starts, *prior) if np.isfinite(point.position).all()]
    if finite and all(map(fails, finite)):
        found = data.impossible_observations(target, spaced(finite, 16))
        fault = explain_value(target, mildest(finite), [finding.sites[0] for finding in found])
        if fault.kind == Kind.BAD_DATA:
            found.append(fault.finding("whatever the parameters"))
        if found:
            return FailedStarts(found)

    point = mildest(bad_starts or bad_prior)
    fault = explain_value(target, point)
    raising = sum(not start.parameters_fit for start in bad_starts) / len(starts)
    if not (
        fault.is_mistake or raising >= _OFTEN or share >= (_OFTEN if fault.is_wall else _MOSTLY)
    ):
        return FailedStarts()

    extent = f"at {len(bad_starts)} of {len(starts)} starts"
    # A vague prior's draws overflow in a sound model too.
    seldom_fails = bool(prior) and prior_share <= 1 - _RELIABLE
    prior_is_fine = seldom_fails or not (fault.is_mistake or fault.is_wall)
    start_is_to_blame = bad_starts and fault.kind != Kind.BAD_DATA and (share == 1 or prior_is_fine)
    if start_is_to_blame and (working := working_strategy(target, fails, rng)):
        strategy, good = working
        finding = _bad_start(target, fault, extent, point, good[0], strategy, fails)
        return FailedStarts([finding], good)
    if prior:
        extent += f" and {len(bad_prior)} of {len(prior)} prior draws"
    return FailedStarts([fault.finding(extent)])


def start_test(target: Target, starts: Sequence[Point]) -> Fails:
    """Tell which starts NumPyro would refuse for their value, or for a parameter's."""
    # Whether an invalid parameter raises depends on validate_args and on scan, so ask NumPyro.
    doubtful = next((p for p in starts if p.defined and not p.parameters_fit), None)
    strict = doubtful is None or target.is_rejected_at(doubtful.position)
    return lambda point: not point.defined or (strict and not point.parameters_fit)


def working_strategy(
    target: Target, fails: Fails, rng: np.random.Generator
) -> tuple[Any, list[Point]] | None:
    """The first of NumPyro's strategies that works for nearly every seed, with its starts."""
    for strategy in _STRATEGIES:
        points = draw_points(target, strategy, rng)
        good = [point for point in points if point.smooth and not fails(point)]
        if len(good) >= _RELIABLE * len(points):
            return strategy, good
    return None


def _bad_start(
    target: Target,
    fault: Fault,
    extent: str,
    bad: Point,
    good: Point,
    strategy: InitStrategy,
    fails: Fails,
) -> Finding:
    site = _misplaced(target, bad, good, fails)
    blame = f" The start of {element(site)} is to blame." if site else ""
    message = (
        f"{fault.fact} {extent}. {fault.cause}{blame} With "
        f"init_strategy=numpyro.infer.{strategy.__name__} the density and gradient are finite."
    )
    sites = tuple(dict.fromkeys(name for name in (site, fault.site) if name))
    index = None if site else fault.index
    return Finding(Kind.BAD_INIT, message, sites, index, fix={"init_strategy": strategy})


def _misplaced(target: Target, bad: Point, good: Point, fails: Fails) -> str | None:
    """The site whose start cures the failure, or else causes it, when it alone is exchanged."""

    def fails_with(base: Point, other: Point, site: str) -> bool:
        is_own = target.layout.owners == site
        return fails(target.at(np.where(is_own, other.position, base.position)))

    cures = (site for site in target.layout.shapes if not fails_with(bad, good, site))
    causes = (site for site in target.layout.shapes if fails_with(good, bad, site))
    return next(cures, None) or next(causes, None)
