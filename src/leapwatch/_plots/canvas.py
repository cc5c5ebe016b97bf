"""What the plots share: figures, colours and legends."""

import math
from collections.abc import Iterable

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from leapwatch._plots.phases import divergent
from leapwatch._report.phrases import counted
from leapwatch._report.text import plot_text
from leapwatch._types import Options

# Okabe and Ito's palette, which colour-blind readers can tell apart. Red is kept for divergences.
_CHAIN_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#555555")
MAIN = _CHAIN_COLOURS[0]
RED = "#d7191c"
DIVERGENCE: Options = {"color": RED, "marker": "x", "linestyle": "none", "zorder": 4}
_COLUMNS = 4


class _ShownOnce(Figure):
    """A notebook shows a cell's value, and then every figure that pyplot still holds."""

    def _repr_html_(self) -> str | None:
        if "inline" in plt.get_backend():
            plt.close(self)
        return super()._repr_html_()

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return object.__new__, (Figure,), self.__getstate__()


def new_figure(width: float, height: float) -> Figure:
    return plt.figure(figsize=(width, height), layout="constrained", FigureClass=_ShownOnce)


def thinned(count: int, most: int) -> slice:
    """At most so many of these draws, which is all that the eye can tell apart."""
    return slice(None, None, max(math.ceil(count / most), 1))


def grid_shape(panels: int) -> tuple[int, int]:
    """Rows and columns, with as few gaps as possible."""
    rows = math.ceil(panels / _COLUMNS)
    return rows, math.ceil(panels / rows)


def chain_colour(index: int, chains: int) -> str:
    """Where there are too many chains to tell apart, they all get the same."""
    return _CHAIN_COLOURS[index] if chains <= len(_CHAIN_COLOURS) else MAIN


def chain_keys(chains: np.ndarray) -> list[Line2D]:
    if not 1 < len(chains) <= len(_CHAIN_COLOURS):
        return []
    return [
        Line2D([], [], color=colour, linewidth=3, label=plot_text(f"chain {chain}"))
        for chain, colour in zip(chains, _CHAIN_COLOURS, strict=False)
    ]


def divergence_keys(stats: xr.Dataset) -> list[Line2D]:
    marked = int(divergent(stats).sum())
    total = int(stats["n_divergences"].sum()) if "n_divergences" in stats else marked
    label = counted(total, "divergence")
    if total > marked:
        label += f", {total - marked} thinned out"
    return [Line2D([], [], label=label, **DIVERGENCE)] if total else []


def finish(figure: Figure, keys: Iterable[Artist]) -> Figure:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    if handles := list(keys):
        inches = sum(0.45 + 0.08 * len(str(handle.get_label())) for handle in handles)
        rows = math.ceil(inches / figure.get_figwidth())
        tight = {"handlelength": 1.4, "handletextpad": 0.5, "columnspacing": 1.2}
        columns = math.ceil(len(handles) / rows)
        figure.legend(
            handles=handles, loc="outside lower center", ncols=columns, frameon=False, **tight
        )
    return figure


def scale_to_fit(axes: Axes, values: np.ndarray, early: int = 0) -> None:
    """Start the y axis at zero, or make it logarithmic if the values span more than a factor 20.

    The first ``early`` draws may run off the axis: a chain's first steps would flatten the rest.
    """
    positive = values[:, early:][np.isfinite(values[:, early:]) & (values[:, early:] > 0)]
    if positive.size and positive.max() / 20 > positive.min():
        axes.set_yscale("log")
        narrow = positive.max() / 100 < positive.min()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if narrow else (1,), numticks=7))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.set_ylim(float(positive.min()) / 1.5, float(positive.max()) * 1.5)
    else:
        axes.set_ylim(0, 1.1 * float(positive.max()) if positive.size else 1)


def shade_warmup(axes: Axes, iterations: int) -> list[Artist]:
    """Shade warmup, and give its entry for the legend."""
    if not iterations:
        return []
    return [axes.axvspan(0, iterations, color="0.92", linewidth=0, zorder=0, label="warmup")]


def with_losses(title: str, lost: int) -> str:
    """``lost`` counts the points that could not be drawn."""
    return f"{title} ({lost} not finite)" if lost else title
