"""The functions that the stored pickles name. They must keep this module and these names."""

import numpy as np
import numpyro
import numpyro.distributions as dist

Y = np.array([0.3, -1.2, 0.8, 2.1, 0.1], np.float32)


def model(y):
    loc = numpyro.sample("loc", dist.Normal(0, 3))
    scale = numpyro.sample("scale", dist.Exponential(1))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(loc, scale), obs=y)


def log_density(x):
    return -(x**2).sum() / 2
