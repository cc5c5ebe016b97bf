"""Fit predator-prey dynamics with an ODE, whose gradient is dear enough to watch.

The data are thousands of hare and lynx pelts traded by the Hudson's Bay Company from 1900 to 1920,
from Hewitt (1921), as tabulated by Howard (2009). The priors are those of posteriordb's
``hudson_lynx_hare-lotka_volterra``.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro.infer import NUTS, init_to_value

import leapwatch as lw

YEARS = np.arange(1900, 1921)
# fmt: off
HARE = [30.0, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22.0, 25.4, 27.1,
        40.3, 57.0, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7]
LYNX = [4.0, 6.1, 9.8, 35.2, 59.4, 41.7, 19.0, 13.0, 8.3, 9.1, 7.4,
        8.0, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6]
# fmt: on


def change(populations, time, rates):
    hare, lynx = populations
    birth, predation, death, growth = rates
    return jnp.stack([(birth - predation * lynx) * hare, (growth * hare - death) * lynx])


@lw.timed
def model(pelts):
    centres, widths = jnp.array([1, 0.05, 1, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05])
    rates = numpyro.sample("rates", dist.TruncatedNormal(centres, widths, low=0))
    start = numpyro.sample("start", dist.LogNormal(jnp.log(10), 1).expand([2]))
    noise = numpyro.sample("noise", dist.LogNormal(-1, 1).expand([2]))
    times = jnp.arange(float(len(pelts)))
    populations = odeint(change, start, times, rates, rtol=1e-5, atol=1e-3, mxstep=500)
    numpyro.sample("pelts", dist.LogNormal(jnp.log(populations), noise), obs=pelts)


# From a random start, a chain can settle on a cycle of the wrong period and stay there.
guess = {"rates": np.array([0.6, 0.03, 0.8, 0.03]), "start": np.array([HARE[0], LYNX[0]])}
kernel = NUTS(model, init_strategy=init_to_value(values=guess))
mcmc = lw.MCMC(kernel, num_warmup=1000, num_samples=1000, num_chains=4)
mcmc.run(jax.random.key(0), np.column_stack([HARE, LYNX]))
mcmc.print_summary()

trace = lw.to_arviz(
    mcmc,
    coords={
        "year": YEARS,
        "species": ["hare", "lynx"],
        "rate": ["birth", "predation", "death", "growth"],
    },
    dims={
        "rates": ["rate"],
        "start": ["species"],
        "noise": ["species"],
        "pelts": ["year", "species"],
    },
)
trace.to_netcdf("lynx_hare.nc")
print(f"Saved lynx_hare.nc, with gradients for {', '.join(trace.gradients.data_vars)}.")
