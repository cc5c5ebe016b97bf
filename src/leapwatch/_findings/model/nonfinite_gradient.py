"""`nonfinite-gradient`: a finite density whose gradient is NaN or infinite."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from leapwatch._findings.evidence import Evidence, Stage
from leapwatch._findings.outcome import Outcome, outcome_of
from leapwatch._inspection.cures import cure
from leapwatch._inspection.elements import element, faulty_index, others
from leapwatch._inspection.inspection import Exploration
from leapwatch._inspection.origin import Origin, find_origin
from leapwatch._inspection.sites import term
from leapwatch._inspection.starts import start_test, working_strategy
from leapwatch._inspection.target import Point, Target
from leapwatch._inspection.values import data_behind
from leapwatch._report.phrases import figure
from leapwatch._report.report import Finding, Kind

_MOST_TERMS = 8


def detect(evidence: Evidence) -> Outcome:
    if evidence.stage is Stage.CHECK:
        return outcome_of(_before_sampling(evidence.exploration))
    return outcome_of(_explain(evidence.model.target, evidence.model.given, "points"))


def _before_sampling(model: Exploration) -> Finding | None:
    target, starts = model.target, model.usable_starts
    tried = [*model.tried, *model.climb.rough]
    found = _explain(target, model.given, "points given")
    found = found or _explain(target, tried, "points tried", model.plausible)
    if not found or found.kind == Kind.BAD_DATA or any(start.smooth for start in starts):
        return found
    if not (working := working_strategy(target, start_test(target, starts), model.rng)):
        return found
    message = f"{found.message} NUTS can start with {working[0].__name__}."
    return replace(found, message=message, fix={"init_strategy": working[0]})


def _explain(
    target: Target, points: Sequence[Point], label: str, plausible: float = -np.inf
) -> Finding | None:
    """Explain the failing point of highest density. Below `plausible`, an overflow is excused."""
    failing = [point for point in points if point.defined and not point.smooth]
    if not failing:
        return None
    point = max(failing, key=lambda p: p.value)
    bad = ~np.isfinite(point.gradient)
    # A NaN spreads backwards, from a site to those it was computed from: blame the last.
    site = target.layout.locate(int(np.flatnonzero(bad)[-1]))[0]
    flags = target.layout.split(bad)[site]
    coordinate = target.layout.ranges[site][np.argmax(flags)]
    gradient = target.differentiate(lambda x: target.log_density(x)[0])
    origin = find_origin(gradient, point.position, (coordinate,))
    # Far down a slope, or up one that has no top, a true gradient can exceed the largest float.
    remote = point.value < plausible or (
        plausible > -np.inf and np.isinf(point.gradient[coordinate])
    )
    if remote and (origin is None or _is_rounding(origin)):
        return None

    index, through = faulty_index(flags), _spoiling_term(target, point, site, coordinate)
    extent = f"{len(failing)} of {len(points)} {label}"
    fact = (
        f"gradient is {figure(point.gradient[coordinate])} at {element(site, index)}"
        f"{others(flags)}, though the log-density is finite, at {extent}."
    )
    if through:
        fact += f' It comes through the term of "{through}", {target.location(through)}.'
    spread = [name for name, part in target.layout.split(bad).items() if part.any()]
    sites = tuple(dict.fromkeys([site, through or site, *spread]))
    if origin and origin.constant and origin.is_data and origin.place:
        message = (
            f"{data_behind(target, origin)} It is kept out of the density, but the {fact} A masked "
            "value is still multiplied by zero there: replace it with a finite one before using it."
        )
        return Finding(Kind.BAD_DATA, message, sites, index)
    cause = "No single operation could be blamed."
    if origin:
        cause = f"It starts in {origin}. {cure(origin, target.wording, in_gradient=True)}"
    return Finding(Kind.NONFINITE_GRADIENT, f"The {fact} {cause}", sites, index)


def _is_rounding(origin: Origin) -> bool:
    return origin.is_overflow or origin.operation == "while" or origin.place is None


def _spoiling_term(target: Target, point: Point, site: str, coordinate: int) -> str | None:
    """Differentiate the terms apart, since weighting one by zero would keep its NaN."""
    names = [*target.structure.children(site)[-_MOST_TERMS:], site]
    names = [name for name in names if name in target.term_names]

    def slope(name: str, position: jax.Array) -> jax.Array:
        total = target.differentiate(lambda x: jnp.sum(term(target.sites_at(x)[name])))
        return total(position)[coordinate]

    slopes = target.compile(lambda x: [slope(name, x) for name in names])(point.position)
    return next((name for name, s in zip(names, slopes, strict=True) if not np.isfinite(s)), None)
