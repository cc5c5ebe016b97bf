"""Each parameter's gradient against its position."""

import numpy as np
import xarray as xr
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from leapwatch._plots import canvas
from leapwatch._plots.phases import divergent
from leapwatch._report.text import plot_text
from leapwatch._trace.selection import Element
from leapwatch._types import Options

_DOTS: Options = {"s": 7, "linewidths": 0, "alpha": 0.5, "rasterized": True}
_NORMAL: Options = {"color": "black", "linestyle": "--", "linewidth": 1}


def draw_gradients(
    positions: xr.Dataset,
    gradients: xr.Dataset,
    stats: xr.Dataset,
    panels: list[Element],
    note: str,
) -> Figure:
    rows, columns = canvas.grid_shape(len(panels))
    figure = canvas.new_figure(max(2.7 * columns, 7), max(2.2 * rows, 3) + 0.7)
    diverged = divergent(stats)
    chains, draws = diverged.shape
    colours = to_rgba_array([canvas.chain_colour(i, chains) for i in range(chains)])
    # Draw by draw, so that the last chain does not hide the others.
    colours = np.tile(colours, (draws, 1))
    for i, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, i + 1)
        x, gradient = panel.of(positions), panel.of(gradients)
        axes.scatter(x.T, gradient.T, c=colours, **_DOTS)
        axes.plot(x[diverged], gradient[diverged], markersize=5, **canvas.DIVERGENCE)
        finite = x[np.isfinite(x)].astype(float)
        if finite.size and (variance := finite.var()) > 0:
            ends = np.array([finite.min(), finite.max()])
            axes.plot(ends, (finite.mean() - ends) / variance, **_NORMAL)
        lost = np.count_nonzero(~np.isfinite(x) | ~np.isfinite(gradient))
        axes.set_title(plot_text(panel.title) + f" ({lost} not finite)" * bool(lost))
        if i % columns == 0:
            axes.set_ylabel("gradient")
        if i + columns >= len(panels):
            axes.set_xlabel("unconstrained position")
    if note:
        figure.suptitle(note)
    keys = canvas.chain_keys(positions["chain"].values)
    keys += canvas.divergence_keys(stats)
    return canvas.finish(figure, [*keys, Line2D([], [], label="independent normal", **_NORMAL)])
