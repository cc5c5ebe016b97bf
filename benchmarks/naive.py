"""Models as people first write them, for data of posteriordb in ``../shared/posteriordb``."""

import json

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import sample

from benchmarks import posteriors
from benchmarks.harness import DATABASE


def surgical(data):
    mu, sigma = sample("mu", dist.Normal(0, 10)), sample("sigma", dist.HalfCauchy(2.5))
    with numpyro.plate("hospital", data["N"]):
        b = sample("b", dist.Normal(mu, sigma))
        sample("r", dist.Binomial(data["n"], logits=b), obs=data["r"])


def irt_2pl(data):
    sigma_theta, sigma_a, sigma_b = (
        sample(f"sigma_{name}", dist.HalfCauchy(2)) for name in ("theta", "a", "b")
    )
    theta = sample("theta", dist.Normal(0, sigma_theta).expand([data["J"]]))
    a = sample("a", dist.LogNormal(0, sigma_a).expand([data["I"]]))
    b = sample("b", dist.Normal(sample("mu_b", dist.Normal(0, 5)), sigma_b).expand([data["I"]]))
    sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=data["y"])


def election88(data):
    black, female = data["black"], data["female"]
    x = np.column_stack([np.ones(data["N"]), black, female, black * female, data["v_prev_full"]])
    logits = jnp.dot(x, sample("beta", dist.Normal(0, 100).expand([5])))
    for name in ("age", "edu", "age_edu", "state", "region_full"):
        sigma = sample(f"sigma_{name}", dist.HalfNormal(2.5))
        logits += sample(name, dist.Normal(0, sigma).expand([data[f"n_{name}"]]))[data[name] - 1]
    sample("y", dist.Bernoulli(logits=logits), obs=data["y"])


def glmm(data):
    rate = sample("mu", dist.Normal(0, 10))
    for name in ("site", "year"):
        z = sample(f"z_{name}", dist.Normal().expand([data[f"n{name}"]]))
        rate += sample(f"sd_{name}", dist.HalfNormal(2.5)) * z[data[f"obs{name}"] - 1]
    sample("obs", dist.Poisson(jnp.exp(rate)), obs=data["obs"])


def loss_curves(data):
    mu, sd = sample("mu_LR", dist.Normal(0, 0.5)), sample("sd_LR", dist.LogNormal(0, 0.5))
    ratio = sample("LR", dist.LogNormal(mu, sd).expand([data["n_cohort"]]))
    omega, theta = (sample(name, dist.LogNormal(0, 0.5)) for name in ("omega", "theta"))
    growth = 1 - jnp.exp(-((data["t_value"] / theta) ** omega))
    cohort = data["cohort_id"] - 1
    premium = data["premium"][cohort]
    mean = ratio[cohort] * premium * growth[data["t_idx"] - 1]
    noise = sample("loss_sd", dist.LogNormal(0, 0.7))
    sample("loss", dist.Normal(mean, noise * premium), obs=data["loss"])


def mcycle_splines(data):
    def spline(name, intercept, linear, basis):
        slope = sample(f"bs{name}", dist.Normal(0, 100))
        sd = sample(f"sds{name}", dist.FoldedDistribution(dist.StudentT(3, 0, 36)))
        weights = sample(f"s{name}", dist.Normal(0, sd).expand([basis.shape[1]]))
        return (
            sample(f"Intercept{name}", intercept) + slope * linear[:, 0] + jnp.dot(basis, weights)
        )

    mean = spline("", dist.StudentT(3, -13, 36), data["Xs"], data["Zs_1_1"])
    scale = spline("_sigma", dist.StudentT(3, 0, 10), data["Xs_sigma"], data["Zs_sigma_1_1"])
    sample("Y", dist.Normal(mean, jnp.exp(scale)), obs=data["Y"])


def centred_schools(sigma, y):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(sigma)):
        sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau)), sigma), obs=y)


_FILES = {
    "surgical": (surgical, "surgical_data"),
    "irt_2pl": (irt_2pl, "irt_2pl"),
    "election88": (election88, "election88"),
    "glmm": (glmm, "GLMM_data"),
    "loss_curves": (loss_curves, "loss_curves"),
    "mcycle_splines": (mcycle_splines, "mcycle_splines"),
}
NAMES = (*_FILES, "diamonds", "kidiq", "centred_schools")


def load(name):
    """The model, its arguments, and posteriordb's reference moments if it has them."""
    if name in _FILES:
        model, file = _FILES[name]
        data = json.loads((DATABASE / "data-only" / f"{file}.json").read_text())
        return model, ({k: np.array(v) if isinstance(v, list) else v for k, v in data.items()},), {}
    posterior = posteriors.load(name.replace("centred", "eight"))
    model = centred_schools if name == "centred_schools" else posterior.model
    return model, posterior.args, posterior.reference
