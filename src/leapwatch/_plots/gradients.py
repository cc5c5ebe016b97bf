"""Each parameter's gradient against its position."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from leapwatch._plots import canvas
from leapwatch._plots.phases import divergent
from leapwatch._report.text import plot_text
from leapwatch._trace.selection import Element
from leapwatch._types import Options

_MOST_DOTS = 8000
_DOTS: Options = {"s": 7, "linewidths": 0, "alpha": 0.5, "rasterized": True}
_NORMAL: Options = {"color": "black", "linestyle": "--", "linewidth": 1}


def draw_gradients(
    positions: xr.Dataset,
    gradients: xr.Dataset,
    stats: xr.Dataset,
    panels: list[Element],
    note: str,
    funnel: tuple[Element, Element] | None = None,
) -> Figure:
    """``funnel`` is a parameter and the scale that it narrows with, which get a panel first."""
    count = len(panels) + bool(funnel)
    rows, columns = canvas.grid_shape(count)
    figure = canvas.new_figure(max(2.7 * columns, 7), max(2.2 * rows, 3) + 0.7)
    diverged = divergent(stats if stats.sizes else positions[["chain", "draw"]])
    chains, draws = diverged.shape
    kept = canvas.thinned(draws, max(_MOST_DOTS // chains, 1))
    colours = to_rgba_array([canvas.chain_colour(i, chains) for i in range(chains)])
    # Draw by draw, so that the last chain does not hide the others.
    colours = np.tile(colours, (len(range(draws)[kept]), 1))

    def scatter(number: int, x: np.ndarray, y: np.ndarray) -> Axes:
        axes = figure.add_subplot(rows, columns, number + 1)
        axes.scatter(x[:, kept].T, y[:, kept].T, c=colours, **_DOTS)
        marks = canvas.thinned(int(diverged.sum()), _MOST_DOTS)
        axes.plot(x[diverged][marks], y[diverged][marks], markersize=5, **canvas.DIVERGENCE)
        return axes

    if funnel:
        member, scale = funnel
        axes = scatter(0, scale.of(positions), member.of(positions))
        axes.set(
            title="Funnel",
            xlabel=plot_text(f"unconstrained {scale.title}"),
            ylabel=plot_text(member.title),
        )
    for i, panel in enumerate(panels, bool(funnel)):
        x, gradient = panel.of(positions), panel.of(gradients)
        axes = scatter(i, x, gradient)
        finite = x[np.isfinite(x)].astype(float)
        if finite.size and (variance := finite.var()) > 0:
            ends = np.array([finite.min(), finite.max()])
            axes.plot(ends, (finite.mean() - ends) / variance, **_NORMAL)
        lost = np.count_nonzero(~np.isfinite(x) | ~np.isfinite(gradient))
        axes.set_title(canvas.with_losses(plot_text(panel.title), int(lost)))
        if i % columns == 0 or (funnel and i == 1):
            axes.set_ylabel("gradient")
        if i + columns >= count:
            axes.set_xlabel("unconstrained position")
    if note:
        figure.suptitle(note)
    keys = canvas.chain_keys(positions["chain"].values)
    keys += canvas.divergence_keys(stats)
    return canvas.finish(figure, [*keys, Line2D([], [], label="independent normal", **_NORMAL)])
