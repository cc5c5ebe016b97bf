"""`precision`: floats too coarse for a parameter, or for the density, near the posterior's mass."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leapwatch._check.elements import element, figure
from leapwatch._check.target import Point, Target
from leapwatch._compat.jax import enable_x64
from leapwatch._report.report import Finding, Kind

# With fewer floats than this to a standard deviation, leapfrog steps round to nothing.
_FLOATS_PER_SCALE = 4
# Noise of about 0.4 alone keeps NUTS under its target acceptance of 0.8, at any step size.
_MOST_NOISE = 0.25
_COORDINATES = 16
_LOCATION_SCALE = {"Cauchy", "Laplace", "Logistic", "Normal", "StudentT"}
_LINE = np.linspace(-1, 1, 17)


class _Width(NamedTuple):
    """How far one coordinate can move: its conditional scale, and the step that measured it."""

    coordinate: int
    scale: float
    step: float


def coarse_floats(target: Target, path: Sequence[Point]) -> Finding | None:
    """Judge the last of some points that lead to the posterior's mass."""
    # What the climb was still gaining; a density can be huge merely because the mode is far.
    gain = path[-1].value - path[-1 - len(path) // 4].value
    finding = _judge(target, path[-1], gain)
    if finding is None or len(path) == 1:
        return finding
    # A funnel's mode is in its neck, which no float resolves and no sampler visits.
    typical = max(reversed(path), key=lambda point: _log_mass(target, point))
    return finding if typical is path[-1] else _judge(target, typical, gain)


def _judge(target: Target, point: Point, gain: float) -> Finding | None:
    widths = _widths(target, point)
    distances = [abs(float(point.gradient[w.coordinate])) * w.scale**2 / w.step for w in widths]
    if not widths or max(distances) > 8:
        return None  # Far from any mode, where large numbers do no harm.

    def floats_per_scale(width: _Width) -> float:
        return width.scale / _spacing(target, point.position[width.coordinate])

    narrowest = min(widths, key=floats_per_scale)
    if floats_per_scale(narrowest) < _FLOATS_PER_SCALE:
        return _coarse_parameter(target, point, narrowest)

    spacing = _spacing(target, point.value)
    noises = {width: _noise(target, point, width) for width in widths}
    roughest = max(noises, key=noises.__getitem__)
    if gain > 10 + 20 * max(spacing, noises[roughest]):
        return None
    if rounded := _coarse_observations(target, point):
        return rounded
    if spacing / np.sqrt(12) > _MOST_NOISE:
        return _coarse_density(target, point)
    if noises[roughest] > _MOST_NOISE and _is_rounding(target, point, roughest, noises[roughest]):
        return _noisy_density(target, point, roughest, noises[roughest])
    return None


def _spacing(target: Target, value: float) -> float:
    return float(np.spacing(np.abs(target.dtype.type(value))))


def _widths(target: Target, point: Point) -> list[_Width]:
    """Measure the largest elements, as floats are sparsest there, from every site in turn."""
    sizes = np.abs(point.position)
    ranked = [
        (rank, -sizes[span[i]], span[i])
        for span in target.layout.ranges.values()
        for rank, i in enumerate(np.argsort(-sizes[span.start : span.stop])[:_COORDINATES])
    ]
    widths = [_width(target, point, coordinate) for *_, coordinate in sorted(ranked)[:_COORDINATES]]
    return [width for width in widths if width]


def _moved(target: Target, point: Point, coordinate: int, step: float) -> Point:
    position = point.position.copy()
    position[coordinate] += step
    return target.at(position)


def _width(target: Target, point: Point, coordinate: int) -> _Width | None:
    """Find the shortest step over which the slope turns as a Gaussian's does over one scale."""
    size = abs(float(point.position[coordinate]))
    # Steps grow from a short one: a long leap can stall an ODE solver.
    step = max(_spacing(target, size), 1e-9)
    for _ in range(32):
        behind, ahead = (_moved(target, point, coordinate, s) for s in (-step, step))
        turn = (float(behind.gradient[coordinate]) - float(ahead.gradient[coordinate])) * step / 2
        if not np.isfinite(turn):
            return None
        if turn >= 0.5:
            return _Width(coordinate, step / np.sqrt(turn), step)
        step *= 8 if abs(turn) < 0.005 else 2
        if step > 1e3 * (1 + size):
            break
    return None


def _log_mass(target: Target, point: Point) -> float:
    """Laplace's estimate of the mass round a point, from each site's mean log scale."""
    widths = [(target.layout.locate(w.coordinate)[0], w.scale) for w in _widths(target, point)]
    counts = Counter(site for site, _ in widths)
    volume = sum(
        np.log(scale) * len(target.layout.ranges[site]) / counts[site] for site, scale in widths
    )
    return point.value + float(volume)


def _noise(target: Target, point: Point, width: _Width) -> float:
    """How far the values along a short line scatter round the integral of their gradient."""
    i = width.coordinate
    line = [_moved(target, point, i, step) for step in width.step * _LINE]
    x, value, slope = np.array([(p.position[i], p.value, p.gradient[i]) for p in line], float).T
    residuals = np.diff(value) - np.diff(x) * (slope[1:] + slope[:-1]) / 2
    # Differencing drops smooth errors, and leaves six times the variance of one value.
    noise = float(np.sqrt(np.mean(np.diff(residuals) ** 2) / 6))
    return noise if np.isfinite(noise) else 0.0


def _is_rounding(target: Target, point: Point, width: _Width, noise: float) -> bool:
    """A model's own jumps, or a solver's error, would be there in float64 too."""
    if target.dtype == np.float64:
        return False
    with enable_x64(True):
        try:
            exact = Target(target.model, target.args, target.kwargs)
            return _noise(exact, exact.at(point.position), width) < noise / 10
        except TypeError:
            return False  # A loop whose carry is declared float32 cannot be traced in float64.


def _remedy(target: Target) -> str:
    return "." if target.dtype == np.float64 else ", or call numpyro.enable_x64() first."


def _coarse_parameter(target: Target, point: Point, width: _Width) -> Finding:
    site, index = target.layout.locate(width.coordinate)
    value = point.position[width.coordinate]
    message = (
        f"{target.dtype} cannot resolve {element(site, index)}, {target.location(site)}. Near its "
        f"unconstrained value {figure(value)} floats are {figure(_spacing(target, value))} apart, "
        f"and the posterior's scale there is {width.scale:.2g}. Sample an offset from a fixed "
        f"reference and subtract that from the data{_remedy(target)}"
    )
    return Finding(Kind.PRECISION, message, (site,), index)


def _coarse_observations(target: Target, point: Point) -> Finding | None:
    """The density can be smooth while rounding has already erased the data's detail."""
    for name, state in target.states(point.position).items():
        family = target.sites[name].family if name in target.sites else None
        if name in target.layout.shapes or family not in _LOCATION_SCALE:
            continue
        unmasked = state.log_prob != 0
        spacings = np.spacing(np.abs(np.asarray(state.value, target.dtype)))
        scales = state.parameters[f"scale of {family}"][0]
        if np.any(unmasked) and np.mean(state.by_element(spacings > scales), where=unmasked) > 0.5:
            message = (
                f"{target.dtype} cannot resolve the observations of {element(name)}, "
                f"{target.location(name)}. Floats there are up to {figure(np.nanmax(spacings))} "
                f"apart, and their scale is {figure(np.min(scales))}. Subtract a fixed reference "
                f"from them in NumPy{_remedy(target)}"
            )
            return Finding(Kind.PRECISION, message, (name,))
    return None


def _coarse_density(target: Target, point: Point) -> Finding:
    terms = {name: np.sum(s.log_prob) for name, s in target.states(point.position).items()}
    name = max(terms, key=lambda name: abs(terms[name]))
    site = target.owner(name)
    message = (
        f"{target.dtype} cannot resolve the log-density. Near the mode it is "
        f"{figure(point.value)}, where floats are {figure(_spacing(target, point.value))} apart, "
        f'and NUTS needs differences well under 1. The largest term is that of "{site}" '
        f"({figure(terms[name])}), {target.location(site)}. Drop its constant part or "
        f"rescale it{_remedy(target)}"
    )
    return Finding(Kind.PRECISION, message, (site,))


def _noisy_density(target: Target, point: Point, width: _Width, noise: float) -> Finding:
    site, index = target.layout.locate(width.coordinate)
    message = (
        f"{target.dtype} cannot resolve the log-density. As {element(site, index)} moves by "
        f"{width.step:.2g} near the mode, rounding scatters it by {noise:.2g}, and NUTS needs "
        "differences well under 1. In float64 the scatter is gone, so large numbers cancel in the "
        f"model. Centre or rescale them{_remedy(target)}"
    )
    return Finding(Kind.PRECISION, message, (site,), index)
