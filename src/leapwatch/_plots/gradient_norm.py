"""The gradient's norm over the run."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from leapwatch._plots import canvas
from leapwatch._plots.phases import Stretch, divergent
from leapwatch._report.text import plot_text

_MAX_ROWS = 8
_MOST_POINTS = 4000


def norm_over(gradients: xr.Dataset) -> np.ndarray:
    """By chain and draw, the Euclidean norm over all that a group holds."""
    arrays = (x.values for x in gradients.data_vars.values())
    return np.sqrt(sum(np.square(x, dtype=float).sum(tuple(range(2, x.ndim))) for x in arrays))


def draw_gradient_norm(phases: list[Stretch], norms: list[np.ndarray], title: str) -> Figure:
    """One row a chain, or all in one where they are many."""
    chains = phases[-1].stats["chain"].values
    rows = len(chains) if len(chains) <= _MAX_ROWS else 1
    figure = canvas.new_figure(7.5, 1.2 + max(1.1 * rows, 2.2))
    grid = figure.subplots(rows, sharex=True, sharey=True, squeeze=False)[:, 0]
    for phase, norm in zip(phases, norms, strict=True):
        # Divergences in warmup are how the step size is found, and mean nothing.
        marked = divergent(phase.stats) & (not phase.prefix)
        for i, (values, marks) in enumerate(zip(norm, marked, strict=True)):
            axes, colour = grid[i % rows], canvas.chain_colour(i, len(chains))
            alpha = 1 if rows == len(chains) else 0.3
            axes.plot(
                *_envelope(phase.iterations, values), color=colour, linewidth=0.6, alpha=alpha
            )
            axes.plot(phase.iterations[marks], values[marks], markersize=5, **canvas.DIVERGENCE)
    for axes, chain in zip(grid, chains, strict=False):
        label = f"chain {chain}" if rows == len(chains) else f"{len(chains)} chains"
        axes.set_ylabel(plot_text(label))
        axes.margins(x=0.005)
        keys = canvas.shade_warmup(axes, phases[0].iterations[-1] if phases[0].prefix else 0)
    starts_with_warmup = phases[0].prefix and len(phases) > 1
    early = norms[0].shape[1] // 4 if starts_with_warmup else 0
    canvas.scale_to_fit(grid[0], np.concatenate(norms, axis=1), early)
    lost = sum(np.count_nonzero(~np.isfinite(norm)) for norm in norms)
    grid[0].set_title(canvas.with_losses(plot_text(title), int(lost)), loc="left")
    grid[-1].set_xlabel("iteration")
    if not phases[-1].prefix:
        keys += canvas.divergence_keys(phases[-1].stats)
    return canvas.finish(figure, keys)


def _envelope(iterations: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A long line as each stretch's least and greatest, which looks the same and keeps spikes."""
    if len(values) <= _MOST_POINTS:
        return iterations, values
    starts = np.linspace(0, len(values), _MOST_POINTS // 2, endpoint=False).astype(int)
    ends = np.stack([np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)], axis=1)
    return np.repeat(iterations[starts], 2), ends.ravel()
