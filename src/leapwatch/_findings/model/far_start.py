"""`bad-init`: starts that are finite, but absurdly far from the prior's mass."""

import numpy as np
from numpyro.infer import init_to_median

from leapwatch._findings.evidence import Evidence, Stage
from leapwatch._findings.outcome import PASSED, Outcome, outcome_of
from leapwatch._inspection.elements import element, first_index
from leapwatch._inspection.points import draw_points
from leapwatch._inspection.target import Point, Target
from leapwatch._model.layout import spaced
from leapwatch._report.report import Finding, Kind

# A prior's log-density at a start that is 100,000 standard deviations out.
_ABSURD = -5e9
_FAR_POINTS = 5


def detect(evidence: Evidence) -> Outcome:
    # Chains that agree have found their way, wherever they began.
    if evidence.stage is not Stage.CHECK and not evidence.is_lost:
        return PASSED
    model = evidence.model
    return outcome_of(_far_start(model.target, model.usable_starts, model.rng))


def _far_start(target: Target, starts: list[Point], rng: np.random.Generator) -> Finding | None:
    starts = spaced(starts, _FAR_POINTS)
    states = [target.states(point.position) for point in starts]
    for site in target.layout.shapes if starts else ():
        terms = np.median([np.asarray(state[site].log_prob) for state in states], axis=0)
        if not terms.size or terms.min() > _ABSURD:
            continue
        good = [point for point in draw_points(target, init_to_median, rng) if point.smooth]
        if not good or np.min(target.states(good[0].position)[site].log_prob) < _ABSURD:
            continue
        index = first_index(terms == terms.min())
        message = (
            f"The start of {element(site, index)}, {target.location(site)}, is absurdly far from "
            f"its prior's mass. {target.wording.default_start} A chain may never find its way "
            "back: drop a bound that is there for safety alone, or use "
            "init_strategy=numpyro.infer.init_to_median."
        )
        fix = {"init_strategy": init_to_median}
        return Finding(Kind.BAD_INIT, message, (site,), index or None, fix=fix)
    return None
