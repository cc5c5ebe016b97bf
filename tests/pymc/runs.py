import jax
from numpyro.infer import NUTS

import leapwatch as lw


def sampled(model, draws=500, chains=2, kernel=None, **options):
    sizes = {"num_warmup": draws, "num_samples": draws, "num_chains": chains}
    mcmc = lw.MCMC(NUTS(model, **kernel or {}), **sizes, progress_bar=False, **options)
    mcmc.run(jax.random.key(0))
    return mcmc
