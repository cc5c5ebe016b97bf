"""`scale` and `correlation`: curvature near the mode that will make warmup crawl."""

import numpy as np

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Outcome, outcome_of
from leapwatch._inspection.target import Point, Target
from leapwatch._inspection.widths import Width, width_of
from leapwatch._model.layout import spaced
from leapwatch._report.phrases import rounded
from leapwatch._report.report import Finding, Kind

# NUTS starts with one step size for all, and stops a path at 1023 steps.
_SCALE_RATIO = 3000
_RIDGE_RATIO = 500
# Warmup soon learns a larger scale than this, whatever the others are.
_NARROW = 0.003
_MOST_COLUMNS = 40
_FAR = 30


def detect(evidence: Evidence) -> Outcome:
    model = evidence.exploration
    return outcome_of(_stiffness(model.target, model.climb.best)) if model.climb.path else PASSED


def _stiffness(target: Target, point: Point) -> Finding | None:
    """Only coefficients are judged: at the mode of a hierarchy, curvature says nothing."""
    structure, layout = target.structure, target.layout
    multiplied = {product.site for product in structure.products}
    sites = [
        site
        for site in structure.latent
        if not target.sites[site].is_bounded
        and not structure.inputs[site].every
        and set(structure.children(site)) <= set(structure.observed)
        and site not in multiplied
    ]
    columns = [
        c for site in sites for c in spaced(layout.ranges[site], _MOST_COLUMNS // len(sites) or 1)
    ]
    widths = list(filter(None, (width_of(target, point, c) for c in columns[:_MOST_COLUMNS])))
    if len(widths) < 2 or any(_is_far(point, width) for width in widths):
        return None
    narrow, wide = (pick(widths, key=lambda width: width.scale) for pick in (min, max))
    if (ratio := wide.scale / narrow.scale) >= _SCALE_RATIO and narrow.scale < _NARROW:
        site, index = layout.locate(narrow.coordinate)
        advice = "Sample it in units near its own scale."
        if site in structure.predictors:
            advice = "Standardise its predictor."
        message = (
            f"Near the mode {layout.label(narrow.coordinate)} needs steps {rounded(ratio)}× "
            f"shorter than {layout.label(wide.coordinate)}, so warmup will crawl. {advice}"
        )
        return Finding(Kind.SCALE, message, (site,), index)
    return _ridge(target, point, widths)


def _is_far(point: Point, width: Width) -> bool:
    """Whether the climb ended many scales short of the mode."""
    return abs(float(point.gradient[width.coordinate])) * width.scale > _FAR


def _ridge(target: Target, point: Point, widths: list[Width]) -> Finding | None:
    columns = [width.coordinate for width in widths]
    axes = np.zeros((len(widths), target.size))
    axes[range(len(widths)), columns] = [width.scale for width in widths]
    # The two differ by what rounding and the density's bends do to such differences.
    hessian, closer = (_correlations(target.curvature(point.position, axes / k)) for k in (1, 2))
    if not np.isfinite([hessian, closer]).all():
        return None
    values, vectors = np.linalg.eigh(hessian)
    error = np.abs(hessian - closer).max()
    # A saddle is no mode.
    if not max(abs(values[0]), error) * _RIDGE_RATIO**2 <= values[-1]:
        return None
    first, second = (columns[i] for i in np.argsort(-np.abs(vectors[:, 0]))[:2])
    layout = target.layout
    sites = tuple(dict.fromkeys(layout.owners[[first, second]]))
    advice = "The data tell little but one combination of them. Try tune=True."
    if any(site in target.structure.predictors for site in sites):
        advice = "Centre the predictors, and drop any that the others determine."
    message = (
        f"Near the mode {layout.label(first)} and {layout.label(second)} lie on a ridge over "
        f"{_RIDGE_RATIO}× longer than wide, so warmup will crawl. {advice}"
    )
    return Finding(Kind.CORRELATION, message, sites)


def _correlations(matrix: np.ndarray) -> np.ndarray:
    return matrix / np.sqrt(np.outer(np.diag(matrix), np.diag(matrix)))
