"""Sample the eight schools model with live timing, and save a trace that holds the gradients.

The data are the estimated effects of coaching on test scores in eight schools, with their standard
errors, from Rubin (1981), "Estimation in parallel randomized experiments".
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS

import leapwatch as lw

EFFECTS = np.array([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
ERRORS = np.array([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])


def model(errors, effects):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    spread = numpyro.sample("spread", dist.HalfCauchy(5))
    with numpyro.plate("school", len(errors)):
        offset = numpyro.sample("offset", dist.Normal(0, 1))
        true_effect = numpyro.deterministic("true_effect", mean + spread * offset)
        numpyro.sample("effect", dist.Normal(true_effect, errors), obs=effects)


kernel = NUTS(lw.timed(model), target_accept_prob=0.95)
mcmc = lw.MCMC(kernel, num_warmup=1000, num_samples=5000, num_chains=4)
mcmc.run(jax.random.key(0), ERRORS, EFFECTS)

dims = {site: ["school"] for site in ("offset", "true_effect", "effect")}
trace = lw.to_arviz(mcmc, coords={"school": list("ABCDEFGH")}, dims=dims)
trace.to_netcdf("eight_schools.nc")
print(f"\n{lw.diagnose(mcmc)}\n")
print(f"Saved eight_schools.nc, with gradients for {', '.join(trace.gradients.data_vars)}.")
