"""Models whose runs are long enough to be explained while they go on."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample

from tests.models import noise


class Slow(NamedTuple):
    """``sites`` are those that may lead the finding."""

    model: Callable
    kind: str
    sites: tuple
    x64: bool = False


def census(rows=8000):
    """Income in dollars and the calendar year, beside a plain indicator."""
    x = np.stack(
        [
            noise(1, rows) > 0,
            np.exp(10.5 + 0.6 * noise(2, rows)),
            2015 + np.round(3 * noise(3, rows)),
        ],
        1,
    )
    y = 1.8 * noise(4, rows) < (x - x.mean(0)) / x.std(0) @ [0.5, 0.3, -0.2]
    base, beta = sample("base", dist.Normal(0, 100)), sample("beta", dist.Normal(0, 10).expand([3]))
    sample("y", dist.Bernoulli(logits=base + x @ beta), obs=y.astype(int))


def growth(rows=30_000):
    """A cubic in an age that is not centred."""
    age = 4 + 0.5 * noise(5, rows)
    powers = np.stack([age**k for k in range(4)], 1)
    curve = powers @ sample("terms", dist.Normal(0, 10).expand([4]))
    sample(
        "y",
        dist.Normal(curve, sample("sigma", dist.HalfNormal(5))),
        obs=np.sin(age) + noise(6, rows),
    )


def shops(rows=20_000):
    """An intercept and two sets of effects, of which the data see only the sum."""
    shop, month = np.arange(rows) % 7, np.arange(rows) % 5
    mean = sample("base", dist.Normal(0, 5)) + sample("shop", dist.Normal(0, 2).expand([7]))[shop]
    mean += sample("month", dist.Normal(0, 2).expand([5]))[month]
    sample("y", dist.Normal(mean, 1), obs=0.3 * shop + noise(7, rows))


def wards(rows=600_000):
    """Groups that hardly differ, with a centred effect each."""
    spread = sample("spread", dist.HalfNormal(1))
    effect = sample("effect", dist.Normal(0, spread).expand([10]))
    sample("y", dist.StudentT(8, effect[np.arange(rows) % 10], 100), obs=100 * noise(8, rows))


def slopes(rows=200_000):
    """A centred prior on coefficients that are all near zero."""
    width = sample("width", dist.HalfCauchy(1))
    beta = sample("beta", dist.Normal(0, width).expand([12]))
    y = (noise(10, rows) > 0).astype(int)
    sample("y", dist.Bernoulli(logits=jnp.asarray(0.3 * noise(9, rows, 12)) @ beta), obs=y)


TUNED_ON = {
    "census": Slow(census, "scale", ("beta",), x64=True),
    "growth": Slow(growth, "correlation", ("terms",), x64=True),
    "shops": Slow(shops, "correlation", ("base", "shop", "month")),
    "wards": Slow(wards, "funnel", ("effect",)),
    "slopes": Slow(slopes, "funnel", ("beta",)),
}


def traffic(rows=25_000):
    """A distance in metres, whose slope is tiny."""
    metres = 3000 * noise(20, rows)
    mean = sample("base", dist.Normal(0, 2)) + sample("per_metre", dist.Normal(0, 1)) * metres
    sample(
        "y",
        dist.Normal(mean, sample("sigma", dist.HalfNormal(2))),
        obs=metres / 5000 + noise(21, rows),
    )


def thermometers(rows=15_000):
    """Two predictors that measure one thing."""
    heat = noise(22, rows)
    x = np.stack([heat, heat + 0.003 * noise(23, rows), noise(24, rows)], 1)
    logits = x @ sample("weights", dist.Normal(0, 20).expand([3]))
    sample("y", dist.Bernoulli(logits=logits), obs=(1.8 * noise(25, rows) < heat).astype(int))


def altitude(rows=20_000):
    """A line through points that are all far from the origin."""
    x = 30 + 0.2 * noise(26, rows)
    mean = sample("start", dist.Normal(0, 100)) + sample("rise", dist.Normal(0, 10)) * x
    sample("y", dist.StudentT(5, mean, 1), obs=0.5 * x + noise(27, rows))


def batches(rows=400_000):
    """Centred log-rates for batches that are all alike."""
    usual, spread = sample("usual", dist.Normal(0, 1)), sample("spread", dist.Exponential(1))
    rate = sample("rate", dist.Normal(usual, spread).expand([15]))
    y = np.random.default_rng(28).poisson(0.002, rows)
    sample("y", dist.Poisson(jnp.exp(rate[np.arange(rows) % 15])), obs=y)


def drift(rows=200_000):
    """A centred random walk that the data barely see."""
    level = sample("level", dist.GaussianRandomWalk(sample("step", dist.HalfNormal(1)), 20))
    sample("y", dist.Laplace(level[np.arange(rows) * 20 // rows], 65), obs=90 * noise(29, rows))


# Written after the thresholds were fixed.
HELD_OUT = {
    "traffic": Slow(traffic, "scale", ("per_metre",)),
    "thermometers": Slow(thermometers, "correlation", ("weights",)),
    "altitude": Slow(altitude, "correlation", ("start", "rise")),
    "batches": Slow(batches, "funnel", ("rate",)),
    "drift": Slow(drift, "funnel", ("level",)),
}
