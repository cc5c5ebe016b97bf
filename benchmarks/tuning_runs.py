"""One run of one naive model, for `benchmarks.tuning`. Each gives its figures as JSON."""

import json
import sys
import time

import arviz as az
import jax
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro import infer
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from numpyro.infer.util import initialize_model

import leapwatch as lw
from benchmarks import naive, posteriors
from benchmarks.harness import seconds
from benchmarks.workloads import SCHOOLS, BareLoop, logistic, logistic_data

# Two chains halve the wait. What a default run of four would spend follows by doubling.
CHAINS, ITERATIONS = 2, 1000
HEALTHY = ("eight_schools", "sblrc", "arK", "garch", "logistic")
# What a statistician would non-centre by hand, for the long runs that stand as the truth.
BY_HAND = {
    "surgical": ["b"],
    "irt_2pl": ["a_base"],
    "election88": ["age", "edu", "age_edu", "state", "region_full"],
    "mcycle_splines": ["s", "s_sigma"],
}


def load(name):
    if name == "logistic":
        return logistic, logistic_data(1000)
    if name in HEALTHY:
        return posteriors.load(name).model, posteriors.load(name).args
    return naive.load(name)[:2]


def latent_sites(model, args):
    return list(initialize_model(jax.random.key(0), model, model_args=args).param_info.z)


def summarised(draws, gradients, divergences):
    """Of draws by site, of shape (chain, draw, ...)."""
    columns = {
        f"{site}[{i + 1}]" if x.ndim > 2 else site: column
        for site, x in draws.items()
        for i, column in enumerate(np.moveaxis(np.reshape(x, (*x.shape[:2], -1)), 2, 0))
    }
    table = az.summary(
        az.convert_to_dataset({k: np.asarray(x, float) for k, x in columns.items()}),
        round_to="none",
    )
    return {
        "ess": float(table["ess_bulk"].min()),
        "tail": float(table["ess_tail"].min()),
        "gradients": int(gradients),
        "divergences": int(divergences),
        "moments": table[["mean", "sd", "mcse_mean", "mcse_sd"]].to_dict("index"),
    }


def sampled(kernel, key, args, sites, chains=CHAINS, draws=ITERATIONS):
    sizes = {"num_warmup": ITERATIONS, "num_samples": draws, "num_chains": chains}
    mcmc = lw.MCMC(kernel, **sizes, progress_bar=False, gradients=False)
    mcmc.run(key, *args)
    trace, samples = lw.to_arviz(mcmc), mcmc.get_samples(group_by_chain=True)
    stats = trace.sample_stats
    found = summarised(
        {site: samples[site] for site in sites},
        stats["n_gradients"].sum(),
        stats["diverging"].sum(),
    )
    return found | {"warmup": int(trace.warmup_sample_stats["n_gradients"].sum())}


def as_written(name, seed):
    model, args = load(name)
    return sampled(infer.NUTS(model), jax.random.key(seed), args, latent_sites(model, args))


def tuned(name, seed):
    model, args = load(name)
    kernel = infer.NUTS(model)
    found = lw.tune(kernel, jax.random.key(100 + seed), model_args=args, progress_bar=False)
    figures = sampled(found.kernel, jax.random.key(seed), args, latent_sites(model, args))
    return figures | {"tuning": found.gradients, "printed": str(found)}


def long_run(name, seed):
    model, args = load(name)
    config = {site: LocScaleReparam(0) for site in BY_HAND.get(name, ())}
    changed = numpyro.handlers.reparam(
        model, {"a": TransformReparam()} if "a_base" in config else {}
    )
    kernel = infer.NUTS(numpyro.handlers.reparam(changed, config), target_accept_prob=0.95)
    return sampled(kernel, jax.random.key(seed), args, latent_sites(model, args), 2, 3000)


def nutpie_run(name, seed, adaptation):
    """On NumPyro's own density, with nutpie's default length of warmup."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    jax.config.update("jax_enable_x64", True)
    model, args = load(name)
    info = initialize_model(jax.random.key(seed), model, model_args=args)
    start, unravel = ravel_pytree(info.param_info.z)
    both = jax.jit(jax.value_and_grad(lambda x: -info.potential_fn(unravel(x))))
    both = both.lower(start).compile()

    def density(x):
        value, gradient = both(x)
        return float(value), np.array(gradient)

    compiled = from_pyfunc(
        len(start),
        lambda: density,
        lambda *_: lambda x: {"x": np.array(x)},
        [np.dtype(float)],
        [start.shape],
        ["x"],
    )
    sizes = {"chains": CHAINS, "draws": ITERATIONS // 2, "cores": 1}
    trace = nutpie.sample(compiled, **sizes, seed=seed, adaptation=adaptation, progress_bar=False)
    stats = trace.sample_stats
    found = summarised(
        {"x": trace.posterior["x"].values}, stats["n_steps"].sum(), stats["diverging"].sum()
    )
    return {key: value for key, value in found.items() if key != "moments"}


def our_time(name, seed):
    """From the call of `tune` to an ESS of 400 with R-hat within 1.01, compiling included."""
    model, args = load(name)
    began = time.perf_counter()
    found = lw.tune(infer.NUTS(model), jax.random.key(100 + seed), model_args=args)
    sizes = {"num_warmup": 150, "num_samples": 5000, "num_chains": 4}
    mcmc = lw.MCMC(found.kernel, **sizes, callbacks=lw.Converged(ess=400))
    mcmc.run(jax.random.key(seed), *args)
    taken = time.perf_counter() - began
    return {"seconds": taken, "trustworthy": lw.diagnose(lw.to_arviz(mcmc)).trustworthy}


def numpyro_time(name, seed):
    """NumPyro's start-up for one chain, and its step's seconds per gradient in a bare loop."""
    model, args = load(name)
    mcmc = infer.MCMC(infer.NUTS(model), num_warmup=1, num_samples=1)
    start = seconds(lambda: (mcmc.run(jax.random.key(seed), *args), mcmc.get_samples()))
    warm = lw.MCMC(infer.NUTS(model), num_warmup=150, num_samples=1, progress_bar=False)
    warm.run(jax.random.key(seed), *args)
    loop = BareLoop(warm.sampler, args)
    taken, gradients = loop(warm.last_state, loop.iterations_for(warm.last_state, 1.0))
    return {"start": start, "gradient": taken / gradients}


def second_run(name, seed):
    taken = []
    for draws in (1000, 2000):
        began = time.perf_counter()
        kernel = infer.NUTS(posteriors.eight_schools)
        mcmc = lw.MCMC(kernel, num_warmup=1000, num_samples=draws, num_chains=int(name))
        mcmc.run(jax.random.key(seed), *SCHOOLS)
        taken.append(time.perf_counter() - began)
    return {"ratio": taken[1] / taken[0]}


if __name__ == "__main__":
    function, name, seed, *rest = sys.argv[1:]
    print(json.dumps(globals()[function](name, int(seed), *rest)))
