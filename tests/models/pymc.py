"""PyMC models, for the tests and the benchmark. Each function builds one."""

import numpy as np
import pymc as pm

from tests.models import noise

SCHOOLS = [
    "Choate",
    "Deerfield",
    "Andover",
    "Exeter",
    "Hotchkiss",
    "Lawrence",
    "St. Paul's",
    "Mont",
]
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def hierarchy():
    with pm.Model(coords={"school": SCHOOLS}) as model:
        errors = pm.Data("errors", ERRORS, dims="school")
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 5)
        z = pm.Normal("z", dims="school")
        theta = pm.Deterministic("theta", mu + tau * z, dims="school")
        pm.Normal("y", theta, errors, observed=EFFECTS, dims="school")
    return model


def simplex():
    with pm.Model(coords={"colour": ["red", "green", "blue", "écru"]}) as model:
        shares = pm.Dirichlet("shares", np.full(4, 2.0), dims="colour")
        pm.Multinomial("counts", 40, shares, observed=[19, 11, 7, 3], dims="colour")
    return model


def covariance():
    data = noise(0, 60, 3) @ np.array([[1, 0.5, 0], [0, 1, -0.4], [0, 0, 2]])
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("packed", n=3, eta=2, sd_dist=pm.Exponential.dist(1.0))
        pm.MvNormal("y", pm.Normal("mean", shape=3), chol=chol, observed=data)
    return model


def ordered_mixture():
    data = np.concatenate([noise(1, 40) - 3, noise(2, 60) + 3])
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        means = pm.Normal("means", 0, 5, shape=2, transform=ordered, initval=[-2.0, 2.0])
        weights = pm.Dirichlet("weights", np.ones(2))
        pm.NormalMixture("y", weights, means, sigma=pm.HalfNormal("sigma", 2), observed=data)
    return model


def potential():
    """The bounds of ``inner`` move with ``outer``."""
    with pm.Model() as model:
        outer = pm.Gamma("outer", 4, 1)
        inner = pm.Uniform("inner", 0, outer)
        pm.Potential("pull", -((inner - 2) ** 2))
    return model


def formula():
    import bambi as bmb
    import pandas as pd

    group, x = np.arange(60) % 6, 5 + noise(3, 60)
    y = 1 + 0.5 * x + 0.5 * noise(4, 6)[group] + noise(5, 60)
    table = pd.DataFrame({"y": y, "x": x, "group": pd.Categorical.from_codes(group, [*"abcdef"])})
    return bmb.Model("y ~ x + (1|group)", table)


SIX = [hierarchy, simplex, covariance, ordered_mixture, potential, formula]


def schools():
    with pm.Model(coords={"school": SCHOOLS}) as model:
        mu = pm.Normal("mu", 0, 5)
        tau = pm.HalfCauchy("tau", 5)
        theta = pm.Normal("theta", mu, sigma=tau, dims="school")
        pm.Normal("y", theta, ERRORS, observed=EFFECTS, dims="school")
    return model


def trend():
    year = np.arange(60.0, 90.0)
    with pm.Model() as model:
        intercept, slope = pm.Normal("intercept", 0, 100), pm.Normal("slope", 0, 10)
        sigma = pm.HalfNormal("sigma", 5)
        pm.Normal("y", intercept + slope * year, sigma, observed=0.3 * year + 2 * noise(6, 30))
    return model


def logistic(rows=5000, columns=25):
    x = noise(7, rows, columns)
    y = x @ noise(8, columns) / 3 + 1.7 * noise(9, rows) > 0
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=x @ pm.Normal("beta", shape=columns), observed=y)
    return model
