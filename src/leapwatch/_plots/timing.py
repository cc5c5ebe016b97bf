"""Where a run's time went, and its two factors through warmup and sampling."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from leapwatch._plots import canvas
from leapwatch._plots.phases import Stretch
from leapwatch._report.phrasebook import Phrasebook
from leapwatch._report.text import duration, number
from leapwatch._timing.timing import Timing, stage_seconds

_UNITS = {"n_gradients": "gradient", "n_evaluations": "evaluation"}
_BINS = 100


def draw_timing(timing: Timing, phases: list[Stretch], words: Phrasebook) -> Figure:
    # Some samplers have no count of evaluations, and CmdStan clocks only whole phases.
    units = {"n_steps": "gradient"} if words.is_foreign else _UNITS
    counter = next((name for name in units if name in phases[0].stats), None)
    is_clocked = "perf_counter_diff" in phases[0].stats
    unit = units[counter] if counter else "iteration"
    has_both = bool(counter) and is_clocked
    figure = canvas.new_figure(7.5, 6.2 if has_both else 4.4)
    stages, *series = figure.subplots(3 if has_both else 2)
    _draw_stages(stages, timing, bool(phases[0].prefix), words.is_summed)

    bins = [_binned(phase, counter) for phase in phases]
    middles, seconds, counts, iterations = (np.concatenate(x, -1) for x in zip(*bins, strict=True))
    last = slice(-len(bins[-1][0]), None)
    when = "in warmup" if phases[-1].prefix else "while sampling"
    total = counts[:, last].sum()
    if is_clocked:
        cost = series[0]
        early = len(bins[0][0]) // 20 if len(bins) > 1 else 0
        with np.errstate(divide="ignore", invalid="ignore"):
            _draw_series(cost, middles, seconds / counts, early)
            mean = duration(seconds[:, last].sum() / total)
        cost.set_title(f"Seconds per {unit}: {mean} {when}", loc="left")
        cost.yaxis.set_major_formatter(EngFormatter(unit="s"))
    for work in series[is_clocked:]:
        _draw_series(work, middles, counts / iterations)
        mean = number(total / iterations[last].sum() / len(counts))
        title = f"{unit.capitalize()}s per iteration: {mean} {when}"
        if not is_clocked and (each := (timing.sampling or timing).gradient):
            title += f", at {each} each"
        work.set_title(title, loc="left")

    for axes in series:
        keys = canvas.shade_warmup(axes, phases[0].iterations[-1] if phases[0].prefix else 0)
        axes.set_xlim(0, phases[-1].iterations[-1])
    axes.set_xlabel("iteration")
    return canvas.finish(figure, canvas.chain_keys(phases[-1].stats["chain"].values) + keys)


def _draw_stages(axes: Axes, timing: Timing, warmed: bool, is_summed: bool) -> None:
    stages = stage_seconds(timing)
    if is_summed:
        stages = {name: stages[name] for name in ("warmup", "sampling") if getattr(timing, name)}
    seconds = list(stages.values())
    total = sum(seconds)
    bars = axes.barh(list(stages), seconds, color="0.45")
    labels = {stage: f"{duration(x)} ({x / (total or 1):.0%})" for stage, x in stages.items()}
    if warmed and not timing.warmup_seconds and not is_summed:
        labels["warmup"] = "in an earlier call"
    axes.bar_label(bars, list(labels.values()), padding=4)
    scope = "over all chains" if is_summed else "in all"
    axes.set_title(f"Where the time went: {duration(total)} {scope}", loc="left")
    axes.set(xticks=[], xlim=(0, 1.25 * max(seconds) or 1))
    axes.spines["bottom"].set_visible(False)
    axes.invert_yaxis()


def _binned(phase: Stretch, counter: str | None) -> tuple[np.ndarray, ...]:
    """Each bin's middle, and its totals of seconds, evaluations and iterations."""
    spans = np.broadcast_to(phase.spans, (phase.stats.sizes["chain"], len(phase.spans)))
    is_clocked = "perf_counter_diff" in phase.stats
    seconds = phase.stats["perf_counter_diff"].values if is_clocked else np.zeros(spans.shape)
    counts = phase.stats[counter].values if counter else spans
    # n_steps is of one transition, where the other counts include those thinned out.
    counts = counts * spans if counter == "n_steps" else counts
    draws = len(phase.spans)
    starts = np.linspace(0, draws, min(draws, _BINS), endpoint=False).astype(int)
    totals = [np.add.reduceat(x, starts, axis=-1) for x in (seconds, counts, phase.spans)]
    middles = np.add.reduceat(phase.iterations, starts) / np.diff(starts, append=draws)
    return middles, *totals


def _draw_series(axes: Axes, iterations: np.ndarray, by_chain: np.ndarray, early: int = 0) -> None:
    for i, values in enumerate(by_chain):
        axes.plot(iterations, values, color=canvas.chain_colour(i, len(by_chain)), linewidth=1.2)
    canvas.scale_to_fit(axes, by_chain, early)
