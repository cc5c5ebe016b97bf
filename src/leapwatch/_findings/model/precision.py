"""`precision`: floats too coarse for a parameter, or for the density, near the posterior's mass."""

from collections.abc import Sequence

import numpy as np

from leapwatch._compat.jax import enable_x64
from leapwatch._findings.evidence import Evidence, Stage
from leapwatch._findings.outcome import PASSED, Outcome, outcome_of
from leapwatch._inspection.elements import element
from leapwatch._inspection.target import Point, Target
from leapwatch._inspection.widths import (
    Width,
    float_spacing,
    largest,
    moved,
    typical_point,
    widths_at,
)
from leapwatch._report.phrases import figure
from leapwatch._report.report import Finding, Kind

# With fewer floats than this to a standard deviation, leapfrog steps round to nothing.
_FLOATS_PER_SCALE = 4
# Noise of about 0.4 alone keeps NUTS under its target acceptance of 0.8, at any step size.
_MOST_NOISE = 0.25
_LOCATION_SCALE = {"Cauchy", "Laplace", "Logistic", "Normal", "StudentT"}
_LINE = np.linspace(-1, 1, 15)
# Long enough to change every rounding, and short enough for a cubic to follow the density.
_LINE_LENGTH = 2e-4
_POINTS = 3
# A spacing of the log-density's floats that no sum over real data reaches.
_HUGE = 1000


def detect(evidence: Evidence) -> Outcome:
    target = evidence.model.target
    if evidence.stage is Stage.CHECK:
        path = evidence.exploration.climb.path
        return outcome_of(coarse_floats(target, path)) if path else PASSED
    if not (draws := evidence.model.smooth):
        return PASSED
    middle = draws[len(draws) // 2]
    return outcome_of(coarse_floats(target, [middle]) or _noisy_density(target, draws))


def coarse_floats(target: Target, path: Sequence[Point]) -> Finding | None:
    """Judge the last of some points that lead to the posterior's mass."""
    # What the climb was still gaining; a density can be huge merely because the mode is far.
    gain = path[-1].value - path[-1 - len(path) // 4].value
    finding = _judge(target, path[-1], gain)
    if finding is None or len(path) == 1:
        return finding
    typical = typical_point(target, path)
    return finding if typical is path[-1] else _judge(target, typical, gain)


def _judge(target: Target, point: Point, gain: float) -> Finding | None:
    widths = widths_at(target, point)
    distances = [abs(float(point.gradient[w.coordinate])) * w.scale**2 / w.step for w in widths]
    if not widths or max(distances) > 8:
        # Far from any mode large numbers do no harm, unless their noise is what stopped the climb.
        return _noisy_density(target, [point]) if gain < 10 + 60 * _noise(target, point) else None

    def floats_per_scale(width: Width) -> float:
        return width.scale / float_spacing(target, point.position[width.coordinate])

    narrowest = min(widths, key=floats_per_scale)
    if floats_per_scale(narrowest) < _FLOATS_PER_SCALE:
        return _coarse_parameter(target, point, narrowest)

    if gain > 10 + 60 * _noise(target, point):
        return None
    return _coarse_observations(target, point) or _noisy_density(target, [point])


def _line(target: Target, point: Point) -> list[np.ndarray]:
    signs = np.random.default_rng(0).choice([-1, 1], target.size)
    step = _LINE_LENGTH * signs * np.clip(np.abs(point.position), 0.01, 10)
    return [(point.position + t * step).astype(point.position.dtype) for t in _LINE]


def _noise(target: Target, point: Point) -> float:
    """How far the values along a short line scatter round the integral of their gradient."""
    line = list(map(target.at, _line(target, point)))
    x, value, slope = (
        np.array([getattr(p, name) for p in line], float)
        for name in ("position", "value", "gradient")
    )
    residuals = np.diff(value) - np.sum(np.diff(x, axis=0) * (slope[1:] + slope[:-1]) / 2, axis=1)
    # Differencing drops smooth errors, and leaves six times the variance of one value.
    noise = np.nan_to_num(np.sqrt(np.mean(np.diff(residuals) ** 2) / 6), posinf=0)
    return max(float(noise), float_spacing(target, point.value) / np.sqrt(12))


def _remedy(target: Target) -> str:
    return "." if target.dtype == np.float64 else ", or call numpyro.enable_x64() first."


def _coarse_parameter(target: Target, point: Point, width: Width) -> Finding:
    site, index = target.layout.locate(width.coordinate)
    value = point.position[width.coordinate]
    spacing = float_spacing(target, value)
    message = (
        f"{target.dtype} cannot resolve {element(site, index)}, {target.location(site)}. Near the "
        f"mode its floats are {figure(spacing)} apart, "
        f"and the posterior's scale there is {width.scale:.2g}. Sample an offset from a fixed "
        f"reference and subtract that from the data{_remedy(target)}"
    )
    return Finding(Kind.PRECISION, message, (site,), index)


def _coarse_observations(target: Target, point: Point) -> Finding | None:
    """The density can be smooth while rounding has already erased the data's detail."""
    for name, state in target.states(point.position).items():
        family = target.sites[name].family if name in target.sites else None
        if name in target.layout.shapes or family not in _LOCATION_SCALE or not state.parameters:
            continue
        unmasked = state.log_prob != 0
        spacings = np.spacing(np.abs(np.asarray(state.value, target.dtype)))
        scales = state.parameters[f"scale of {family}"][0]
        if np.any(unmasked) and np.mean(state.by_element(spacings > scales), where=unmasked) > 0.5:
            message = (
                f"{target.dtype} cannot resolve the observations of {element(name)}, "
                f"{target.location(name)}. Floats there are up to {figure(np.nanmax(spacings))} "
                "apart, which is more than their scale. Subtract a fixed reference "
                f"from them in NumPy{_remedy(target)}"
            )
            return Finding(Kind.PRECISION, message, (name,))
    return None


def _noisy_density(target: Target, points: Sequence[Point]) -> Finding | None:
    """The rounding noise of the log-density itself, at the points that lie furthest out."""
    # Far from the mass the density is huge, and its rounding does no harm.
    near = [point for point in points if abs(point.value) * np.finfo(target.dtype).eps < _HUGE]
    if not (furthest := sorted(near, key=lambda point: -np.abs(point.position).max())[:_POINTS]):
        return None
    noise, point = max(((_noise(target, p), p) for p in furthest), key=lambda pair: pair[0])
    if noise <= _MOST_NOISE:
        return None
    # A model's own jumps, or a solver's error, would be there in float64 too.
    proof = "Float64 could not be tried, so that is a guess."
    if exact := target.in_float64:
        with enable_x64(True):
            if _noise(exact, exact.at(point.position)) > noise / 10:
                return None
        proof = "In float64 the scatter is gone."
    name = _roughest_term(target, point)
    message = (
        f"{target.dtype} cannot resolve the log-density: rounding scatters it by {noise:.2g}, and "
        f'NUTS needs differences well under 1. {proof} The noise is in the term of "{name}", '
        f"{target.location(name)}, where large numbers cancel."
    )
    if (column := _ran_off(target, point, noise)) is None:
        message += f" Centre or rescale them, or drop their constant part{_remedy(target)}"
        return Finding(Kind.PRECISION, message, (name,))
    site, index = target.layout.locate(column)
    message += (
        f" That is because {element(site, index)} has run off to an extreme, where the data no "
        "longer tell its values apart. Give it a prior that keeps it moderate, or use the "
        "simpler distribution that this extreme stands for."
    )
    return Finding(Kind.PRECISION, message, (site, name), index)


def _ran_off(target: Target, point: Point, noise: float) -> int | None:
    """A column that is far out, and that can come back with no loss of fit and no more noise."""
    for column in largest(target, point, target.layout.shapes, _POINTS):
        nearer = moved(target, point, column, -point.position[column] / 2)
        if nearer.value > point.value - 50 - 20 * noise and _noise(target, nearer) < noise / 4:
            return column
    return None


def _roughest_term(target: Target, point: Point) -> str:
    states = map(target.states, _line(target, point))
    terms = np.array([[np.sum(state.log_prob) for state in each.values()] for each in states])
    roughness = np.abs(np.diff(terms, 3, axis=0)).mean(0) + np.spacing(np.abs(terms)).mean(0)
    return target.owner(target.term_names[int(np.nanargmax(roughness))])
