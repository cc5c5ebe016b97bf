"""Two chains that each factorise a stack of matrices. In threads, JAX 0.10 hangs on this."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import leapwatch as lw

places, heights = np.random.default_rng(3).normal(size=(2, 12, 72))
gaps = np.abs(places[..., None] - places[:, None])


def model():
    reach = numpyro.sample("reach", dist.Gamma(4, 4))
    covariance = jnp.exp(-gaps / reach) + np.eye(72)
    numpyro.sample("heights", dist.MultivariateNormal(0, covariance), obs=heights)


kernel = numpyro.infer.HMC(model, num_steps=5, trajectory_length=None)
mcmc = lw.MCMC(kernel, num_warmup=60, num_samples=60, num_chains=2, progress_bar=False)
mcmc.run(jax.random.key(0))
print(mcmc.get_samples(group_by_chain=True)["reach"].shape)
