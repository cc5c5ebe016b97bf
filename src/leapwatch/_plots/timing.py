"""Where a run's time went, and its two factors through warmup and sampling."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from leapwatch._plots import canvas
from leapwatch._plots.phases import Stretch
from leapwatch._report.text import duration, number
from leapwatch._timing.timing import Timing, stage_seconds

_UNITS = {"n_gradients": "gradient", "n_evaluations": "evaluation"}
_BINS = 100


def draw_timing(timing: Timing, phases: list[Stretch]) -> Figure:
    # Some samplers have no count of evaluations, and so only the one factor.
    counter = next((name for name in _UNITS if name in phases[0].stats), None)
    unit = _UNITS[counter] if counter else "iteration"
    figure = canvas.new_figure(7.5, 6.2 if counter else 4.4)
    stages, cost, *rest = figure.subplots(3 if counter else 2)
    _draw_stages(stages, timing, warmed=bool(phases[0].prefix))

    bins = [_binned(phase, counter) for phase in phases]
    middles, seconds, counts, iterations = (np.concatenate(x, -1) for x in zip(*bins, strict=True))
    last = slice(-len(bins[-1][0]), None)
    when = "in warmup" if phases[-1].prefix else "while sampling"
    total = counts[:, last].sum()
    with np.errstate(divide="ignore", invalid="ignore"):
        _draw_series(cost, middles, seconds / counts, len(bins[0][0]) // 20 * (len(bins) > 1))
        mean = duration(seconds[:, last].sum() / total)
    cost.set_title(f"Seconds per {unit}: {mean} {when}", loc="left")
    cost.yaxis.set_major_formatter(EngFormatter(unit="s"))
    for work in rest:
        _draw_series(work, middles, counts / iterations)
        mean = number(total / iterations[last].sum() / len(counts))
        work.set_title(f"{unit.capitalize()}s per iteration: {mean} {when}", loc="left")

    for axes in (cost, *rest):
        keys = canvas.shade_warmup(axes, phases[0].iterations[-1] if phases[0].prefix else 0)
        axes.set_xlim(0, phases[-1].iterations[-1])
    axes.set_xlabel("iteration")
    return canvas.finish(figure, canvas.chain_keys(phases[-1].stats["chain"].values) + keys)


def _draw_stages(axes: Axes, timing: Timing, warmed: bool) -> None:
    stages = stage_seconds(timing)
    seconds = list(stages.values())
    total = sum(seconds)
    bars = axes.barh(list(stages), seconds, color="0.45")
    labels = {stage: f"{duration(x)} ({x / (total or 1):.0%})" for stage, x in stages.items()}
    if warmed and not timing.warmup_seconds:
        labels["warmup"] = "in an earlier call"
    axes.bar_label(bars, list(labels.values()), padding=4)
    axes.set_title(f"Where the time went: {duration(total)} in all", loc="left")
    axes.set(xticks=[], xlim=(0, 1.25 * max(seconds) or 1))
    axes.spines["bottom"].set_visible(False)
    axes.invert_yaxis()


def _binned(phase: Stretch, counter: str | None) -> tuple[np.ndarray, ...]:
    """Each bin's middle, and its totals of seconds, evaluations and iterations."""
    seconds = phase.stats["perf_counter_diff"].values
    counts = phase.stats[counter].values if counter else np.broadcast_to(phase.spans, seconds.shape)
    draws = len(phase.spans)
    starts = np.linspace(0, draws, min(draws, _BINS), endpoint=False).astype(int)
    totals = [np.add.reduceat(x, starts, axis=-1) for x in (seconds, counts, phase.spans)]
    middles = np.add.reduceat(phase.iterations, starts) / np.diff(starts, append=draws)
    return middles, *totals


def _draw_series(axes: Axes, iterations: np.ndarray, by_chain: np.ndarray, early: int = 0) -> None:
    for i, values in enumerate(by_chain):
        axes.plot(iterations, values, color=canvas.chain_colour(i, len(by_chain)), linewidth=1.2)
    canvas.scale_to_fit(axes, by_chain, early)
