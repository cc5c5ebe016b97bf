"""Five latent Gaussian models that were written after the conditional map, tuned and untuned.

    python -m benchmarks.latent [names ...] [--keys 0 1 2] [--ways untuned tuned]

The data are synthetic. Each run has four chains of 1,000 draws, in float32.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import NUTS

import leapwatch as lw
from benchmarks.corpus import SIZES, least_ess
from benchmarks.harness import heading, markdown

X = np.linspace(0, 6, 30)
SIGNAL = np.sin(X) + 0.4 * np.cos(2.5 * X)


def noisy(seed, sd):
    return SIGNAL + np.random.default_rng(seed).normal(0, sd, len(X))


def matern():
    """A covariance of order 3/2, with a latent height and length."""
    height, length = sample("height", dist.HalfNormal(2)), sample("length", dist.LogNormal(0, 0.7))
    distance = np.sqrt(3) * np.abs(X[:, None] - X) / length
    return height**2 * ((1 + distance) * jnp.exp(-distance) + 1e-4 * np.eye(len(X)))


def centred_process():
    mean = sample("f", dist.MultivariateNormal(0, matern()))
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(1))), obs=noisy(0, 0.15))


def level_in_a_scan():
    step = sample("step", dist.HalfNormal(1))

    def move(last, _):
        return (sample("level", dist.Normal(last, step)),) * 2

    level = scan(move, 0.0, None, length=len(X))[1]
    sample("y", dist.Normal(level, sample("sigma", dist.HalfNormal(1))), obs=noisy(1, 0.3))


def counted_walk():
    kicks = sample("step", dist.HalfNormal(1)) * sample("z", dist.Normal().expand([len(X)]))
    rate = jnp.exp(sample("first", dist.Normal(0, 5)) + jnp.cumsum(kicks))
    sample("y", dist.Poisson(rate), obs=np.random.default_rng(2).poisson(np.exp(4 + SIGNAL)))


def spectral_process():
    frequencies = np.pi * np.arange(1, 21) / 12
    height, length = sample("height", dist.HalfNormal(2)), sample("length", dist.LogNormal(0, 0.5))
    widths = height * jnp.sqrt(length) * jnp.exp(-((length * frequencies) ** 2) / 4)
    weights = widths * sample("z", dist.Normal().expand([20]))
    mean = np.sin((X[:, None] + 3) * frequencies) @ weights / np.sqrt(6)
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(1))), obs=noisy(3, 0.1))


def binomial_process():
    logits = jnp.linalg.cholesky(matern()) @ sample("z", dist.Normal().expand([len(X)]))
    successes = np.random.default_rng(4).binomial(40, 1 / (1 + np.exp(-2 * SIGNAL)))
    sample("y", dist.Binomial(40, logits=logits), obs=successes)


MODELS = centred_process, level_in_a_scan, counted_walk, spectral_process, binomial_process


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="all by default")
    parser.add_argument("--keys", type=int, nargs="+", default=[0, 1, 2])
    ways = ["untuned", "tuned"]
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    options = parser.parse_args()
    columns = (
        "Model",
        "Run",
        "ESS",
        "Divergences",
        "Gradients per effective draw",
        "Conditional map",
    )
    heading("The ESS is the least of any parameter. Warmup's gradients are counted.", *columns)
    for model in MODELS:
        if options.names and model.__name__ not in options.names:
            continue
        for way in options.ways:
            mcmc = lw.MCMC(NUTS(model), tune=way == "tuned", progress_bar=False, **SIZES)
            for key in options.keys:
                mcmc.run(jax.random.key(key))
                ess, attrs = least_ess(mcmc), mcmc._run.sampler
                gradients = mcmc.timing.gradient.count + attrs.get("tuning_gradients", 0)
                markdown(
                    model.__name__,
                    f"{way}, key {key}",
                    f"{ess:,.0f}",
                    f"{mcmc.get_extra_fields()['diverging'].sum():,}",
                    f"{gradients / ess:,.0f}",
                    "yes"
                    if "in units of the posterior" in attrs.get("tuning_changes", "")
                    else "no",
                )


if __name__ == "__main__":
    main()
