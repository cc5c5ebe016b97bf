"""`saturated`: a clamp that leaves badly fitted observations without a gradient."""

from collections.abc import Sequence

import numpy as np

from leapwatch._findings.evidence import Evidence, Stage
from leapwatch._findings.outcome import PASSED, Outcome, outcome_of
from leapwatch._inspection.target import Point, Target
from leapwatch._model.layout import spaced
from leapwatch._report.phrases import percent
from leapwatch._report.report import Finding, Kind

_POINTS = 16
# NumPyro clamps a probability at one float from 1, whose complement's logarithm is -16 in float32.
_BAD_FIT = -10
_LEAST_SHARE, _ROUNDED = 0.1, 1e-6


def detect_at_draws(evidence: Evidence) -> Outcome:
    return outcome_of(saturated(evidence.model.target, evidence.model.given, "draws", often=0.25))


def detect_at_starts(evidence: Evidence) -> Outcome:
    # Chains that agree have found their way, wherever they began.
    if evidence.stage is not Stage.CHECK and not evidence.is_lost:
        return PASSED
    model = evidence.model
    return outcome_of(saturated(model.target, model.usable_starts, "starts", often=0.5))


def saturated(target: Target, points: Sequence[Point], label: str, often: float) -> Finding | None:
    """Report a site that is flat at a share ``often`` of these points or more."""
    points = spaced([point for point in points if point.defined], _POINTS)
    for name in target.structure.observed if points else ():
        fed_by = [
            site for site in target.layout.shapes if site in target.structure.inputs[name].smooth
        ]
        if not fed_by or not (cause := _clamp(target, name)):
            continue
        shares = [s for p in points if (s := _flat_share(target, name, p)) >= _LEAST_SHARE]
        if len(shares) >= often * len(points):
            message = (
                f'The likelihood of "{name}", {target.location(name)}, is flat at {len(shares)} of '
                f"{len(points)} {label}: {percent(float(np.median(shares)))} of its observations "
                f"fit badly there and yet give no gradient. {cause}"
            )
            return Finding(Kind.SATURATED, message, (name, *fed_by))
    return None


def _clamp(target: Target, name: str) -> str | None:
    """What could flatten this site's term, and the cure."""
    if (target.sites[name].family or "").endswith("Probs"):
        return (
            "Its probabilities round to 0 or 1, where NumPyro clamps them. Pass logits= in place "
            "of probs=sigmoid(...) or softmax(...), and standardise the predictors."
        )
    clamps = (
        site for site in target.structure.inputs[name].smooth if site in target.structure.clamps
    )
    if site := min(clamps, default=None):
        return (
            f"The likely cause is the clamp at {target.structure.clamps[site]}. Use a smooth link, "
            f"such as {target.wording.softplus}, or start inside its range."
        )
    return None


def _flat_share(target: Target, name: str, point: Point) -> float:
    """The share of elements that fit badly and do not change a short way off."""
    signs = np.random.default_rng(0).choice([-1, 1], target.size)
    nearby = point.position + 1e-3 * signs * (np.abs(point.position) + 1e-3)
    here, there = (target.states(x.astype(target.dtype))[name] for x in (point.position, nearby))
    # A term that is coarsely rounded stays the same too.
    probs = [x for label, (x, _) in here.parameters.items() if label.startswith("probs of")]
    if any(np.min(np.minimum(x, 1 - x)) > _ROUNDED for x in probs):
        return 0.0
    return float(np.mean((here.log_prob < _BAD_FIT) & (here.log_prob == there.log_prob)))
