"""The functions that the stored pickles name. They must keep this module and these names."""

import jax.numpy as jnp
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


def groups():
    """It has both kinds of centring: that of a prior's scale, and that of a product."""
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    step = numpyro.sample("step", dist.HalfNormal(1))
    effect = numpyro.sample("effect", dist.Normal(0, spread).expand([3]))
    noise = numpyro.sample("noise", dist.Normal().expand([2]))
    means = jnp.concatenate([effect, step * noise])
    numpyro.sample("y", dist.Normal(means, 2), obs=Y)
