"""Seven posteriors of posteriordb as NumPyro models, with their data and reference moments.

The data is read from ``../shared/posteriordb``, beside the repository.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro.distributions import constraints
from numpyro.infer import init_to_median

from benchmarks.harness import DATABASE


def eight_schools(sigma, y):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(sigma)):
        theta_trans = numpyro.sample("theta_trans", dist.Normal(0, 1))
        theta = numpyro.deterministic("theta", mu + tau * theta_trans)
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def kidiq(mom_iq, kid_score):
    beta = numpyro.sample("beta", dist.ImproperUniform(constraints.real, (), (2,)))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("kid_score", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def sblrc(x, y):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([x.shape[1]]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    numpyro.sample("y", dist.Normal(jnp.dot(x, beta), sigma), obs=y)


def ark(lags, y):
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([lags.shape[1]]))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("y", dist.Normal(alpha + jnp.dot(lags, beta), sigma), obs=y)


def garch(sigma1, y):
    mu = numpyro.sample("mu", dist.ImproperUniform(constraints.real, (), ()))
    alpha0 = numpyro.sample("alpha0", dist.ImproperUniform(constraints.positive, (), ()))
    # Beta(1, 2), then a uniform share of the rest, is flat on the triangle alpha1 + beta1 < 1.
    alpha1 = numpyro.sample("alpha1", dist.Beta(1, 2))
    share = numpyro.sample("share", dist.Uniform(0, 1))
    beta1 = numpyro.deterministic("beta1", share * (1 - alpha1))

    def step(variance, observed):
        return alpha0 + alpha1 * (observed - mu) ** 2 + beta1 * variance, variance

    _, variance = jax.lax.scan(step, jnp.square(sigma1), jnp.asarray(y))
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variance)), obs=y)


def diamonds(centred, y):
    b = numpyro.sample("b", dist.Normal(0, 1).expand([centred.shape[1]]))
    intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    numpyro.sample("Y", dist.Normal(intercept + jnp.dot(centred, b), sigma), obs=y)


def _predation(z, time, theta):
    return z * jnp.stack([theta[0] - theta[1] * z[1], theta[3] * z[0] - theta[2]])


def lotka_volterra(times, y):
    means, scales = jnp.array([1, 0.05, 1, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05])
    theta = numpyro.sample("theta", dist.TruncatedNormal(means, scales, low=0))
    z_init = numpyro.sample("z_init", dist.LogNormal(jnp.log(10), 1).expand([2]))
    sigma = numpyro.sample("sigma", dist.LogNormal(-1, 1).expand([2]))
    z = odeint(_predation, z_init, jnp.asarray(times), theta, rtol=1e-5, atol=1e-3, mxstep=500)
    numpyro.sample("y", dist.LogNormal(jnp.log(z), sigma), obs=y)


def _lagged(data):
    y, order = data["y"], int(data["K"])
    return np.column_stack([y[order - k : -k] for k in range(1, order + 1)]), y[order:]


# For each name: its folder, its model, and how the model's arguments come from the data.
_CATALOGUE = {
    "eight_schools": (
        "eight_schools-eight_schools_noncentered",
        eight_schools,
        lambda data: (data["sigma"], data["y"]),
    ),
    "kidiq": ("kidiq-kidscore_momiq", kidiq, lambda data: (data["mom_iq"], data["kid_score"])),
    "sblrc": ("sblrc-blr", sblrc, lambda data: (data["X"], data["y"])),
    "arK": ("arK-arK", ark, _lagged),
    "garch": ("garch-garch11", garch, lambda data: (data["sigma1"], data["y"])),
    "diamonds": (
        "diamonds-diamonds",
        diamonds,
        lambda data: (data["X"][:, 1:] - data["X"][:, 1:].mean(axis=0), data["Y"]),
    ),
    "lotka_volterra": (
        "hudson_lynx_hare-lotka_volterra",
        lotka_volterra,
        lambda data: (np.append(0, data["ts"]), np.vstack([data["y_init"], data["y"]])),
    ),
}
NAMES = tuple(_CATALOGUE)


@dataclass(frozen=True)
class Posterior:
    """Sample it with ``MCMC(NUTS(p.model, **p.kernel_kwargs), ...).run(key, *p.args)``."""

    model: Callable
    args: tuple
    reference: dict
    kernel_kwargs: dict

    def worst_error(self, samples):
        """The largest |mean − reference mean| ÷ reference sd. Chains may be grouped or not."""
        errors = []
        for label, moments in self.reference.items():
            site, _, index = label.rstrip("]").partition("[")
            draws = np.asarray(samples[site], dtype=float)
            draws = draws[..., int(index) - 1] if index else draws
            errors.append(abs(draws.mean() - moments["mean"]) / moments["sd"])
        return float(np.max(errors))


def load(name):
    folder, model, arguments = _CATALOGUE[name]
    data = json.loads((DATABASE / folder / "data.json").read_text())
    args = arguments({key: np.array(value, dtype=float) for key, value in data.items()})
    reference = json.loads((DATABASE / folder / "reference.json").read_text())
    # The default start draws rates from 0.14 to 7.4, far from the two priors near 0.05.
    kernel_kwargs = {"init_strategy": init_to_median} if name == "lotka_volterra" else {}
    return Posterior(model, args, reference, kernel_kwargs)
