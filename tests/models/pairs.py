"""Simulated runs whose posterior and cost are known, for testing `compare` unsampled."""

import numpy as np
from scipy import signal, stats

from tests.models.traces import timing, trace

SHAPES = {
    "normal": lambda z: z,
    "skewed": lambda z: np.exp(2 * z),
    "Cauchy": lambda z: stats.cauchy.ppf(stats.norm.cdf(z)),
    "rare indicator": lambda z: (z > 2.9).astype(int),
}


def chains(seed, size=3, persistence=0.3, count=4, draws=500):
    """Standard normals. An effective draw takes (1 + persistence) ÷ (1 − persistence) draws."""
    noise = np.random.default_rng(seed).normal(size=(count, draws, size))
    noise[:, 1:] *= np.sqrt(1 - persistence**2)
    return signal.lfilter([1], [1, -persistence], noise, axis=1)


def run(x, steps=7, per_gradient=1e-5, diverging=False, **attrs):
    """`x` is by site, or the one site "x"."""
    x = x if isinstance(x, dict) else {"x": x}
    lead = next(iter(x.values())).shape[:2]
    counts = {"n_steps": np.full(lead, steps)} if steps else {}
    attrs.setdefault("timing", per_gradient and timing(per_gradient))
    return trace(x, stats={"diverging": np.broadcast_to(diverging, lead), **counts}, **attrs)
