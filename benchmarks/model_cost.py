"""Is `lw.benchmark` right? Its figures against independent loops and known answers."""

import sys
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import initialize_model

import leapwatch as lw
from benchmarks.harness import Table, paired_ratio, seconds

COLUMNS = 25
# Sized for gradients near 50 µs and 2 ms on two CPU cores.
SMALL, LARGE = 7_000, 200_000


def data(rows):
    rng = np.random.default_rng(0)
    return jnp.asarray(rng.normal(size=(rows, COLUMNS))), jnp.asarray(rng.integers(2, size=rows))


def logistic(x, y):
    scale = numpyro.sample("scale", dist.HalfNormal(1))
    beta = numpyro.sample("beta", dist.Normal(0, scale).expand([COLUMNS]))
    numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def heavy_prior(times):
    """The costly term is a latent site's, and the likelihood is cheap."""
    length = numpyro.sample("length", dist.LogNormal(0, 1))
    kernel = jnp.exp(-jnp.abs(times[:, None] - times) / length) + 0.1 * jnp.eye(len(times))
    f = numpyro.sample("f", dist.MultivariateNormal(0, kernel))
    numpyro.sample("y", dist.Normal(f, 1), obs=jnp.sin(times))


def many_sites(x, y):
    effects = [numpyro.sample(f"effect_{i}", dist.Normal(0, 1)) for i in range(COLUMNS)]
    numpyro.sample("y", dist.Bernoulli(logits=x @ jnp.stack(effects)), obs=y)


def measure(model, args, by_site=False, **options):
    return lw.benchmark(model, args, by_site=by_site, progress_bar=False, **options)


def independent(args, count):
    """Timers of a gradient that share no code with leapwatch: gradient descent, and timeit."""
    info = initialize_model(jax.random.key(0), logistic, model_args=args)
    evaluate, start = jax.jit(jax.value_and_grad(info.potential_fn)), info.param_info.z

    def step(position, _):
        value, gradient = evaluate(position)
        return jax.tree.map(lambda x, g: x - 1e-9 * g, position, gradient), value

    descend = jax.jit(lambda position: jax.lax.scan(step, position, length=count))
    jax.block_until_ready((descend(start), evaluate(start)))
    return (
        lambda: seconds(lambda: jax.block_until_ready(descend(start))) / count,
        lambda: timeit.timeit(lambda: jax.block_until_ready(evaluate(start)), number=count) / count,
    )


def accuracy(table, rows, count):
    args, results = data(rows), []
    in_loop, by_timeit = independent(args, count)

    def ours():
        results.append(measure(logistic, args))
        return results[-1].gradient.seconds

    ratio = paired_ratio(ours, in_loop)
    micros = 1e6 * np.median([result.gradient.seconds for result in results])
    table.row(f"{rows:,} rows: µs per gradient", micros)
    table.row(f"{rows:,} rows: gradient ÷ independent loop", ratio, 0.85, 1.15)
    calls = np.median([result.call.seconds for result in results])
    table.row(f"{rows:,} rows: call ÷ timeit", calls / np.median([by_timeit() for _ in range(3)]))


def main():
    table = Table()
    accuracy(table, SMALL, count=5000)
    accuracy(table, LARGE, count=150)

    def gradient(rows):
        args = data(rows)
        return lambda: measure(logistic, args).gradient.seconds

    table.row("4× the rows: cost ratio", paired_ratio(gradient(80_000), gradient(20_000), 3), 2, 8)

    for label, model, args, site in [
        ("likelihood", logistic, data(SMALL), "y"),
        ("Gaussian process prior", heavy_prior, (jnp.linspace(0, 10, 100),), "f"),
        ("likelihood among 26 sites", many_sites, data(SMALL), "y"),
    ]:
        shares = {row.sites: row.share for row in measure(model, args, by_site=True).sites}
        table.row(f"Share of the heavy site: {label}", shares.get((site,), 0), low=0.8)

    args = data(SMALL)
    named = [measure(logistic, args, versions={"same": logistic}).winner for _ in range(10)]
    table.row("Winners in 10 comparisons of a model with itself", sum(map(bool, named)), 0, 0)
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
