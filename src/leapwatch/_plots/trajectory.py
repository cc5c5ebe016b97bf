"""One replayed trajectory, with its energy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from leapwatch._plots import canvas
from leapwatch._report.phrases import counted
from leapwatch._report.text import plot_text
from leapwatch._trace.selection import Element
from leapwatch._types import Options
from leapwatch._warmup.kernel import MAX_ENERGY_ERROR

_MARKS: dict[str, Options] = {
    "start": {"marker": "o", "markersize": 10, "color": "black", "fillstyle": "none"},
    "chosen": {"marker": "*", "markersize": 11, "color": "#e69f00", "zorder": 3},
    "divergence": {"marker": "x", "markersize": 8, "color": canvas.RED, "markeredgewidth": 2},
}
_CAUSES = {
    "energy-error": "the energy error is too large",
    "non-finite-lp": "the log-density is not finite",
    "non-finite-gradient": "the gradient is not finite",
}
_MAX_DOTS = 64


def draw_trajectory(
    position: xr.Dataset,
    stats: xr.Dataset,
    attrs: Mapping[str, Any],
    panels: list[Element],
    note: str,
) -> Figure:
    steps = stats["step"].values
    at = {"start": 0, "chosen": attrs["chosen_step"], "divergence": attrs.get("divergent_step")}
    marks = {name: step for name, step in at.items() if step is not None and step in steps}
    # HMC goes on after it has diverged, to values that would hide all that came before.
    shown = steps <= (marks["divergence"] if marks.get("divergence", 0) > 0 else np.inf)
    rows, columns = canvas.grid_shape(len(panels))
    figure = canvas.new_figure(max(2.5 * columns, 7), 3.1 + 1.8 * rows)
    grid = figure.add_gridspec(rows + 1, columns, height_ratios=[1.3, *[1] * rows])

    energy, error = figure.add_subplot(grid[0, :]), stats["energy_error"].values[shown]
    energy.set(ylabel="energy error", xlabel="leapfrog step")
    if attrs["diverging"]:
        energy.set_yscale("symlog", linthresh=1)
        energy.yaxis.get_major_locator().set_params(numticks=6)  # type: ignore[call-arg]
        energy.axhline(MAX_ENERGY_ERROR, color="0.5", linestyle=":", label="divergence threshold")
    _draw_path(energy, steps[shown], error, marks)
    for i, panel in enumerate(panels):
        axes = figure.add_subplot(grid[1 + i // columns, i % columns])
        _draw_path(axes, steps[shown], panel.of(position)[shown], marks)
        axes.set_title(plot_text(panel.title))
        if i % columns == 0:
            axes.set_ylabel("unconstrained\nposition")
        if i + columns >= len(panels):
            axes.set_xlabel("leapfrog step")

    figure.suptitle(_title(attrs, note))
    keys = [Line2D([], [], label=name, linestyle="none", **_MARKS[name]) for name in marks]
    return canvas.finish(figure, keys + energy.get_legend_handles_labels()[0])


def _draw_path(axes: Axes, steps: np.ndarray, values: np.ndarray, marks: dict[str, int]) -> None:
    # In double precision, since matplotlib's margins would overflow a huge single.
    values = values.astype(float)
    axes.plot(steps, values, color=canvas.MAIN, marker="." if len(steps) <= _MAX_DOTS else "")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.margins(y=0.12)
    for name, step in marks.items():
        value = values[steps == step]
        if np.isfinite(value).all():
            axes.plot([step] * len(value), value, **_MARKS[name])
        else:
            axes.axvline(step, color=_MARKS[name]["color"], linewidth=1)
            top: Options = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(step, 1, **_MARKS[name], **top)


def _title(attrs: Mapping[str, Any], note: str) -> str:
    which = f"draw {attrs['draw']}" if "draw" in attrs else f"iteration {attrs['iteration']}"
    length = f"{counted(attrs['n_steps'], 'step')} of {attrs['step_size']:.2g}"
    lines = [f"Chain {attrs['chain']}, {which}: {length}"]
    if note:
        lines[0] += f" ({note})"
    if cause := _CAUSES.get(attrs["divergence"]):
        lines.append(f"Diverged at step {attrs['divergent_step']}: {cause}")
    if not attrs["matches_run"]:
        lines.append("This replay is not the path that the run took")
    return "\n".join(lines)
