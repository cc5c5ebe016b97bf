"""Is a wrapped model's figure true under NumPyro's own MCMC, and what does the wrapper cost?

    python -m benchmarks.wrapper [PAIRS]

Each row runs the same iterations three ways, in turn: wrapped, unwrapped, and in a bare compiled
loop, which is the truth. Whole calls of ``run`` are timed, compilation and all. With
``XLA_FLAGS=--xla_force_host_platform_device_count=4`` the four chains run under ``pmap``.
"""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from numpyro import infer

import leapwatch as lw
from benchmarks.harness import heading, in_turn, markdown, seconds, unseen_terminal
from benchmarks.workloads import KEY, BareLoop, recursion, recursion_data

RUN_SECONDS = 1.5
GRADIENT_SECONDS = (100e-6, 300e-6, 2e-3)
WARMUP = 100
LAYOUTS = [(bar, chains) for bar in (True, False) for chains in (1, 4)]


def warmed_up(args):
    mcmc = lw.MCMC(infer.NUTS(recursion), num_warmup=WARMUP, num_samples=1, progress_bar=False)
    mcmc.warmup(KEY, *args)
    return mcmc


def data_costing(wanted):
    """Data that give a gradient about this cost on this machine."""
    length = 4000
    cost = warmed_up(recursion_data(length)).timing.gradient.seconds
    return recursion_data(int(length * wanted / cost))


def stock_run(model, args, state, iterations, bar, chains):
    """A function that runs NumPyro's MCMC from a state, and gives the seconds that it took."""
    method = "parallel" if jax.local_device_count() >= chains else "sequential"
    options = {"num_chains": chains, "chain_method": method, "progress_bar": bar}
    mcmc = infer.MCMC(infer.NUTS(model), num_warmup=WARMUP, num_samples=iterations, **options)
    mcmc.post_warmup_state = state
    if chains > 1:
        state = state._replace(rng_key=None)
        mcmc.post_warmup_state = jax.tree.map(lambda x: jnp.stack([x] * chains), state)

    def run():
        return seconds(lambda: (mcmc.run(KEY, *args), jax.block_until_ready(mcmc.last_state)))

    run()
    return run


def bare_run(loop, state, iterations, chains):
    """The seconds per gradient and per iteration of the same chains, with as many at once."""
    keys = [KEY] if chains == 1 else jax.random.split(KEY, chains)
    states = [state._replace(rng_key=key) for key in keys]
    with ThreadPoolExecutor(min(chains, jax.local_device_count())) as pool:
        results = list(pool.map(lambda each: loop(each, iterations), states))
    taken, gradients = map(sum, zip(*results, strict=True))
    return taken / gradients, taken / (chains * iterations)


def rows(args, pairs):
    mcmc = warmed_up(args)
    state, loop = mcmc.post_warmup_state, BareLoop(mcmc.sampler, args)
    total = loop.iterations_for(state._replace(rng_key=KEY), RUN_SECONDS)
    for bar, chains in LAYOUTS:
        wrapped, iterations = lw.timed(recursion), total // chains
        runs = [stock_run(m, args, state, iterations, bar, chains) for m in (wrapped, recursion)]
        found = []
        for slowed, plain in in_turn(*runs, pairs):
            gradient, iteration = bare_run(loop, state, iterations, chains)
            timing = wrapped.timing
            ratios = timing.gradient.seconds / gradient, timing.iteration.seconds / iteration
            found.append((gradient, *ratios, slowed / plain))
        truth, *ratios = map(statistics.median, zip(*found, strict=True))
        markdown(
            str(lw.Estimate(truth, 0, 0, True)),
            "yes" if bar else "no",
            str(chains),
            *(f"{ratio:.2f}" for ratio in ratios),
            "yes" if timing.gradient.is_upper_bound else "no",
        )


if __name__ == "__main__":
    figures = ("gradient ÷ true", "iteration ÷ true", "run ÷ unwrapped", "a bound")
    heading("A wrapped model under NumPyro's MCMC", "true gradient", "bar", "chains", *figures)
    with unseen_terminal():
        for cost in GRADIENT_SECONDS:
            rows(data_costing(cost), int(sys.argv[1]) if sys.argv[1:] else 5)
