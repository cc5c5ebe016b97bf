"""Is the reported figure true, and what does watching cost?

Run it with no argument for every figure, or with the names of some sections.
"""

import statistics
import sys
from functools import partial

import jax
import jax.numpy as jnp
from numpyro import infer

import leapwatch as lw
from benchmarks.harness import heading, in_turn, markdown, paired_ratio, seconds, unseen_terminal
from benchmarks.posteriors import eight_schools
from benchmarks.workloads import (
    KEY,
    SCHOOLS,
    BareLoop,
    logistic,
    logistic_data,
    recursion_data,
)

RUN_SECONDS = 2.0
# Single pairs differ by 20% on a shared machine.
DRIVER_PAIRS = 11
MODELS = {
    "Eight schools": lambda: (eight_schools, SCHOOLS),
    "Logistic regression, 5,000 rows": lambda: (logistic, logistic_data(5000)),
    "Logistic regression, 300,000 rows": lambda: (logistic, logistic_data(300_000)),
}


def warmed_up(model, args):
    mcmc = lw.MCMC(infer.NUTS(model), num_warmup=150, num_samples=1)
    mcmc.warmup(KEY, *args)
    return mcmc, sized_for_comparison(mcmc, args)


def sized_for_comparison(mcmc, args):
    """Size a warmed-up MCMC to sample for RUN_SECONDS, and return the bare loop of the same."""
    # `run` puts its key in the state, so the bare loop does the very same iterations.
    state = mcmc.post_warmup_state._replace(rng_key=KEY)
    loop = BareLoop(mcmc.sampler, args)
    mcmc.num_samples = loop.iterations_for(state, RUN_SECONDS)
    return lambda: loop(state, mcmc.num_samples)


def sampling_time(mcmc, args):
    """A run's wall time, the bar and all bookkeeping included, but not its set-up."""
    wall = seconds(lambda: mcmc.run(KEY, *args))
    return wall - mcmc.timing.init_seconds - mcmc.timing.compile_seconds


def against_bare_loop(mcmc, args, bare):
    """The medians of: the true cost, reported ÷ true, and our time ÷ the bare loop's."""
    rows = []
    for ours, (taken, gradients) in in_turn(lambda: sampling_time(mcmc, args), bare, DRIVER_PAIRS):
        truth = taken / gradients
        rows.append((truth, mcmc.timing.gradient.seconds / truth, ours / taken))
    return map(statistics.median, zip(*rows, strict=True))


def driver():
    heading("Against a bare loop.", "Model", "Gradient", "Reported ÷ true", "Time ÷ bare loop")
    for name, make in MODELS.items():
        model, args = make()
        mcmc, bare = warmed_up(model, args)
        truth, *ratios = against_bare_loop(mcmc, args, bare)
        markdown(name, str(lw.Estimate(truth, 0, 0, True)), *(f"{each:.2f}" for each in ratios))


def whole_runs():
    """Warmup, initialisation and the bar are included. Only the first run's compiling is not."""
    heading("A run again.", "Rows", "Gradient", "Bare loop", "Time ÷ bare loop")
    for rows in (50, 5000, 150_000):
        args = logistic_data(rows)
        mcmc = lw.MCMC(infer.NUTS(logistic), num_warmup=200, num_samples=1)
        mcmc.run(KEY, *args)
        first, loop = mcmc.sampler.init(KEY, 200, None, args, {}), BareLoop(mcmc.sampler, args)
        mcmc.num_samples = loop.iterations_for(mcmc.last_state, RUN_SECONDS)
        loop(first, 1)
        ours = partial(seconds, partial(mcmc.run, KEY, *args))
        pairs = list(in_turn(ours, partial(loop, first, 200 + mcmc.num_samples), DRIVER_PAIRS))
        ratio = statistics.median(taken / bare for taken, (bare, _) in pairs)
        bare = statistics.median(bare for _, (bare, _) in pairs)
        markdown(f"{rows:,}", str(mcmc.timing.gradient), f"{bare:.1f} s", f"{ratio:.2f}")


def drift():
    """The final figure against the wall clock, where a gradient gets ten times as costly."""
    y = recursion_data(2000)[0]

    def smooth(x, passes):
        def sweep(_, total):
            return total + jax.lax.scan(lambda s, v: (jnp.tanh(s + v), None), x + total, y)[0]

        return jax.lax.fori_loop(0, passes, sweep, 0.0)

    def potential(x):
        # The chain creeps up a slope, and the work grows for the last stretch of it.
        work = smooth(jax.lax.stop_gradient(x), jnp.where(x > 0, 10, 1))
        return -x + 1e-12 * work

    fixed = {"adapt_step_size": False, "adapt_mass_matrix": False, "trajectory_length": None}
    kernel = infer.HMC(potential_fn=potential, step_size=0.1, num_steps=10, **fixed)
    mcmc = lw.MCMC(kernel, num_warmup=0, num_samples=10_000)
    ratios = []
    for _ in range(5):
        wall = seconds(lambda: mcmc.run(KEY, init_params=-4600.0))
        truth = (wall - mcmc.timing.init_seconds - mcmc.timing.compile_seconds) / 100_000
        ratios.append(mcmc.timing.gradient.seconds / truth)
    least, most = mcmc.timing.drift
    ratio = statistics.median(ratios)
    print(f"\nFinal figure ÷ true, for a cost that drifts {most / least:.0f}-fold: {ratio:.2f}")


def numpyros_bar():
    sizes = {"num_warmup": 1000, "num_samples": 20_000}
    ours, theirs = (cls(infer.NUTS(eight_schools), **sizes) for cls in (lw.MCMC, infer.MCMC))

    def with_their_bar():
        # With a bar NumPyro keeps its compiled step, so after a first run none is compiled.
        return seconds(lambda: (theirs.run(KEY, *SCHOOLS), theirs.get_samples()["mu"].item(0)))

    def with_ours():
        return seconds(lambda: ours.run(KEY, *SCHOOLS)) - ours.timing.compile_seconds

    with_their_bar(), with_ours()
    ratio = paired_ratio(with_their_bar, with_ours, 3)
    print(f"\nNumPyro's bar ÷ ours, eight schools, 1000 + 20,000 iterations: {ratio:.1f}")


SECTIONS = (driver, whole_runs, drift, numpyros_bar)

if __name__ == "__main__":
    with unseen_terminal():
        for section in SECTIONS:
            if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
                section()
