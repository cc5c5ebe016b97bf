"""What `lw.diagnose` costs: `python -m benchmarks.diagnosis_time [part ...]`.

The trace has 4 × 1000 draws of a normal with one ridge in it, so that no analysis is cut short.
Times are the process's CPU seconds. Set OPENBLAS_NUM_THREADS=1, or waiting threads count too.
"""

import io
import sys
import time
import tracemalloc

import arviz as az
import numpy as np

import leapwatch as lw
from benchmarks.harness import Table, paired_ratio
from tests.models.traces import kinds, trace


def ridge_trace(size, draws=1000):
    x = np.random.default_rng(0).standard_normal((4, draws, size), np.float32)
    g = -x
    g[..., :2] = np.stack([100 * x[..., 1] - x[..., 0], -100 * x[..., 1]], axis=-1)
    x[..., 1] = x[..., 0] + 0.01 * x[..., 1]
    stats = {"n_steps": np.full((4, draws), 255)}
    return trace({"x": x}, {"x": g}, stats=stats, mass={"x": np.ones((4, size))})


def cpu_seconds(work, source):
    start = time.process_time()
    work(source)
    return time.process_time() - start


def diagnose(source):
    assert kinds(lw.diagnose(source)) == ["correlation"]


def summary(table):
    source = ridge_trace(1000)
    ours, theirs = (lambda work=work: cpu_seconds(work, source) for work in (diagnose, az.summary))
    table.row("diagnose ÷ az.summary, 1000 dimensions", paired_ratio(ours, theirs, 3), high=2)


def scaling(table):
    small, large = (cpu_seconds(diagnose, ridge_trace(size)) for size in (1000, 10_000))
    table.row("Seconds at 1000 dimensions", small)
    table.row("10,000 dimensions ÷ 1000 dimensions", large / small, high=12)


def wide(table):
    source = ridge_trace(100_000, draws=60)
    ours, theirs = (cpu_seconds(work, source) for work in (lw.diagnose, az.summary))
    table.row("diagnose ÷ az.summary, 100,000 dimensions and 4 × 60 draws", ours / theirs, high=1)


def plots(table):
    x = np.random.default_rng(0).standard_normal((4, 250_000, 3), np.float32)
    source = trace({"x": x}, {"x": -x}, stats={"gradient_norm": np.linalg.norm(x, axis=2)})
    for plot in (lw.plot_gradients, lw.plot_gradient_norm):
        taken = cpu_seconds(lambda source, plot=plot: plot(source).savefig(io.BytesIO()), source)
        table.row(f"Seconds for `{plot.__name__}` on a million draws", taken, high=10)


def memory(table):
    # Few draws make the trace small beside one matrix of all pairs, which would take 400 MB.
    source = ridge_trace(10_000, draws=100)
    tracemalloc.start()
    diagnose(source)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    table.row("Peak MB at 10,000 dimensions and 4 × 100 draws", peak, high=100)


PARTS = {part.__name__: part for part in (summary, scaling, wide, plots, memory)}

if __name__ == "__main__":
    # Imports are paid for here.
    for warm_up in (diagnose, az.summary):
        warm_up(ridge_trace(3))
    table = Table()
    for name in sys.argv[1:] or PARTS:
        PARTS[name](table)
    sys.exit(table.missed)
