"""A slow run is explained in warmup, stopped and cured: `python examples/explain_early.py`.

The data are Longley's, as in slow_to_fast.py, here in their own units.
"""

import jax
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS
from slow_to_fast import EMPLOYED, LONGLEY

import leapwatch as lw

numpyro.enable_x64()


def model(predictors, employed):
    intercept = numpyro.sample("intercept", dist.Normal(0, 1000))
    slopes = numpyro.sample("slopes", dist.Normal(0, 10).expand([4]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    numpyro.sample("employed", dist.Normal(intercept + predictors @ slopes, sigma), obs=employed)


def stop_once_explained(progress):
    if progress.findings:
        raise lw.StopSampling("explained")


def sample(predictors, callbacks):
    # Someone has raised the tree depth after a warning, which makes each iteration slower still.
    kernel = NUTS(model, max_tree_depth=15)
    sizes = {"num_warmup": 1000, "num_samples": 5000, "num_chains": 2}
    mcmc = lw.MCMC(kernel, callbacks=[*callbacks, lw.TimeLimit(60)], **sizes)
    mcmc.run(jax.random.key(0), predictors, EMPLOYED)
    print(lw.diagnose(lw.to_arviz(mcmc)), end="\n\n")


raw = LONGLEY[:, :4]
sample(raw, [stop_once_explained])
sample((raw - raw.mean(0)) / raw.std(0), [lw.Converged(ess=400)])
