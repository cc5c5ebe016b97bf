"""For each finding, the one plot that shows it."""

from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from leapwatch._geometry.condition import best_diagonal, inflation
from leapwatch._geometry.run import Run
from leapwatch._plots import canvas
from leapwatch._report.report import Finding, Kind
from leapwatch._report.text import plot_text
from leapwatch._types import Options

_MOST_DOTS = 8000
_MOST_CANDIDATES = 256
_DOTS: Options = {"s": 7, "linewidths": 0, "alpha": 0.5, "rasterized": True}
_GUIDE: Options = {"color": "black", "linestyle": "--", "linewidth": 1}
_BY_STATISTIC = {
    Kind.MAX_DEPTH: ("n_steps", "leapfrog steps"),
    Kind.LOW_ENERGY: ("energy", "energy"),
}
_IN_THE_GRADIENT = {Kind.BIAS, Kind.NONFINITE_GRADIENT, Kind.WRONG_GRADIENT, Kind.NO_GRADIENT}
_NOT_IN_THE_DRAWS = {
    Kind.COMPILE,
    Kind.SLOW_BACKWARD,
    Kind.SLOW_OPERATION,
    Kind.REPEATED_ROWS,
    Kind.EXPLICIT_INVERSE,
    Kind.DATA_WORK,
}

# A figure and its caption.
Picture = tuple[Figure, str]


def picture(run: Run, finding: Finding) -> Picture | None:
    """``None`` where the draws have nothing to show."""
    kind, sites = finding.kind, [site for site in finding.sites if site in run.layout.shapes]
    if kind in _NOT_IN_THE_DRAWS or run.length < 2 or not run.layout.size:
        return None
    if kind in _BY_STATISTIC and _BY_STATISTIC[kind][0] in run.stats:
        name, label = _BY_STATISTIC[kind]
        return _series(run, run.stats[name], label), f"The {label} of each draw."
    if not sites and kind not in (Kind.DIVERGENCES, Kind.STUCK_CHAIN, Kind.POOR_MIXING):
        return None
    named = finding.index is not None and sites[:1] == list(finding.sites[:1]) != []
    column = _at(run, sites[0], finding.index) if named else None
    if column is None:
        column = int(_ranked(run, sites[:1] or list(run.layout.shapes))[0])
    if kind == Kind.FUNNEL and len(sites) > 1:
        return _funnel(run, column, sites[1])
    if kind in (Kind.CORRELATION, Kind.UNIDENTIFIED) and len(_ranked(run, sites)) > 1:
        return _ridge(run, sites)
    if kind == Kind.SCALE and run.inverse_mass.keys() & set(run.gradient_sites):
        return _masses(run)
    if kind in _IN_THE_GRADIENT and column < run.g.shape[2]:
        return _gradient(run, column)
    caption = f"The draws of {run.layout.label(column)} in order. Sound chains look like one band."
    return _series(run, run.x[..., column], _label(run, column)), caption


def _at(run: Run, site: str, index: tuple[int, ...] | None) -> int | None:
    """The column of an element, if the site has such an element in the space that was stored."""
    shape = run.layout.shapes[site]
    if not index or len(index) != len(shape) or not np.less(index, shape).all():
        return None
    return run.layout.spans[site].start + int(np.ravel_multi_index(index, shape))


def _ranked(run: Run, sites: list[str]) -> np.ndarray:
    """These sites' columns, led by those furthest from an independent normal."""
    scores = np.where(run.watched, 0.0, -1.0)
    scores[: run.g.shape[2]] = np.nan_to_num(inflation(run))
    columns = run.layout.columns(sites)
    return columns[np.argsort(-scores[columns], kind="stable")]


def _funnel(run: Run, member: int, site: str) -> Picture:
    # Each element may have a scale of its own.
    owner, index = run.layout.locate(member)
    own = _at(run, site, index) if run.layout.shapes[site] == run.layout.shapes[owner] else None
    scale = int(_ranked(run, [site])[0]) if own is None else own
    names = run.layout.label(member), run.layout.label(scale)
    caption = f"The spread of {names[0]} changes with {names[1]}, so no one step size fits."
    return _pair(run, scale, member), caption


def _ridge(run: Run, sites: list[str]) -> Picture:
    columns = _ranked(run, sites)[:_MOST_CANDIDATES]
    matrix = np.nan_to_num(np.corrcoef(run.x[..., columns].reshape(run.total, -1), rowvar=False))
    rows, others = np.triu_indices(len(columns), 1)
    best = np.argmax(np.abs(matrix[rows, others]))
    caption = f"The most correlated pair in these sites, at {matrix[rows[best], others[best]]:.3f}."
    return _pair(run, int(columns[rows[best]]), int(columns[others[best]])), caption


def _pair(run: Run, across: int, up: int) -> Figure:
    axes = _axes(_label(run, across), _label(run, up))
    return _scatter(run, axes, run.x[..., across], run.x[..., up])


def _gradient(run: Run, column: int) -> Picture:
    axes = _axes(_label(run, column), "gradient")
    x = run.x[..., column].astype(float)
    ends = np.array([x.min(), x.max()])
    axes.plot(ends, (x.mean() - ends) / x.var(), **_GUIDE)
    caption = f"The gradient in {run.layout.label(column)}. An independent normal is on the line."
    return _scatter(run, axes, x, run.g[..., column]), caption


def _masses(run: Run) -> Picture:
    sites = [site for site in run.gradient_sites if site in run.inverse_mass]
    best = best_diagonal(run)[run.layout.columns(sites)]
    used = np.concatenate([run.inverse_mass[site] for site in sites], axis=1)
    axes = _axes("inverse mass that the draws call for", "inverse mass used")
    axes.set(xscale="log", yscale="log")
    for i, own in enumerate(used):
        axes.plot(best, own, "o", color=canvas.chain_colour(i, len(used)), rasterized=True)
    ends = [np.nanmin(best), np.nanmax(best)]
    axes.plot(ends, ends, **_GUIDE)
    figure = canvas.finish(cast(Figure, axes.figure), canvas.chain_keys(np.array(run.chains)))
    return figure, "A dot for each parameter. With the right matrix they run along the line."


def _scatter(run: Run, axes: Axes, x: np.ndarray, y: np.ndarray) -> Figure:
    chains = len(run.chains)
    kept = canvas.thinned(run.length, max(_MOST_DOTS // chains, 1))
    # Draw by draw, so that the last chain does not hide the others.
    colours = to_rgba_array([canvas.chain_colour(i, chains) for i in range(chains)])
    axes.scatter(x[:, kept].T, y[:, kept].T, c=np.tile(colours, (len(x[0, kept]), 1)), **_DOTS)
    return _finish(run, axes, x, y)


def _series(run: Run, values: np.ndarray, label: str) -> Figure:
    axes, draws = _axes("draw", label), np.arange(run.length)
    kept = canvas.thinned(run.length, max(_MOST_DOTS // len(values), 100))
    for i, own in enumerate(values):
        colour = canvas.chain_colour(i, len(values))
        axes.plot(draws[kept], own[kept], color=colour, linewidth=0.7, alpha=0.8, rasterized=True)
    return _finish(run, axes, np.broadcast_to(draws, values.shape), values)


def _finish(run: Run, axes: Axes, x: np.ndarray, y: np.ndarray) -> Figure:
    keys = canvas.chain_keys(np.array(run.chains))
    if run.divergences is not None and (diverged := run.divergences > 0).any():
        kept = canvas.thinned(int(diverged.sum()), _MOST_DOTS)
        marks: Options = {"markersize": 4, "rasterized": True, **canvas.DIVERGENCE}
        axes.plot(x[diverged][kept], y[diverged][kept], **marks)
        keys.append(Line2D([], [], label="divergence", **canvas.DIVERGENCE))
    return canvas.finish(cast(Figure, axes.figure), keys)


def _axes(across: str, up: str) -> Axes:
    return canvas.new_figure(5.6, 3.4).add_subplot(xlabel=plot_text(across), ylabel=plot_text(up))


def _label(run: Run, column: int) -> str:
    label, draws = run.layout.label(column), run.as_given(column)
    as_given = draws is not None and np.array_equal(draws, run.x[..., column], equal_nan=True)
    return label if as_given else f"{label}, unconstrained"
