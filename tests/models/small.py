"""Small models, and the helpers that several test files share."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from leapwatch._model.trees import host_leaves

KEY = jax.random.key(0)
Y = np.array([0.3, -1.2, 0.8, 2.1, 0.1], np.float32)


def normal(y=Y):
    loc = numpyro.sample("loc", dist.Normal(0, 3))
    scale = numpyro.sample("scale", dist.Exponential(1))
    numpyro.deterministic("variance", scale**2)
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(loc, scale), obs=y)


def mixture(y=Y):
    loc = numpyro.sample("loc", dist.Normal(0, 3))
    side = numpyro.sample("side", dist.Bernoulli(0.4))
    numpyro.sample("y", dist.Normal(loc + side, 1), obs=y)


def bowl(x):
    """The potential of a standard normal. It starts and compiles faster than any model."""
    return sum(jnp.sum(leaf**2) / 2 for leaf in jax.tree.leaves(x))


def assert_identical(ours, theirs):
    """The same structure, shapes and types, and the same bits."""
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for mine, other in zip(host_leaves(ours), host_leaves(theirs), strict=True):
        np.testing.assert_array_equal(mine, other, strict=True)
