"""Sample each reference posterior: are the means right, and where did the time go?

Run it with no argument for all seven, or with the names of some.
"""

import sys

import jax
from numpyro.infer import NUTS

import leapwatch as lw
from benchmarks.harness import paired_ratio, unseen_terminal
from benchmarks.posteriors import NAMES, load
from benchmarks.timing import against_bare_loop, sized_for_comparison
from benchmarks.workloads import KEY, BareLoop

MAX_ERROR, MAX_OVERHEAD = 0.25, 1.05
COLUMNS = (
    "Posterior", "Worst mean, in sd", "Gradient", "Gradients an iteration", "Initialising (s)",
    "Compiling (s)", "Warmup (s)", "Sampling (s)", "Sampling ÷ bare loop",
    "Bare loop's variants ÷ itself",
)  # fmt: skip


def compilers_luck(kernel, args, state):
    """The least and the most that one to three spare counters do to the bare loop's time."""
    plain = BareLoop(kernel, args)
    iterations = plain.iterations_for(state, 0.1)

    def timer(loop):
        loop(state, 1)
        return lambda: loop(state, iterations)[0]

    variants = (BareLoop(kernel, args, spare) for spare in (1, 2, 3))
    ratios = [paired_ratio(timer(variant), timer(plain), 31) for variant in variants]
    return f"{min(ratios):.2f}–{max(ratios):.2f}"


def measure(name):
    posterior = load(name)
    kernel = NUTS(posterior.model, **posterior.kernel_kwargs)
    mcmc = lw.MCMC(kernel, num_warmup=1000, num_samples=1000, num_chains=4)
    mcmc.run(KEY, *posterior.args)
    error, timing = posterior.worst_error(mcmc.get_samples()), mcmc.timing

    one = lw.MCMC(kernel, num_warmup=1000, num_samples=1)
    one.post_warmup_state = jax.tree.map(lambda x: x[0], mcmc.last_state)
    bare = sized_for_comparison(one, posterior.args)
    _, _, overhead = against_bare_loop(one, posterior.args, bare)
    phases = ("init", "compile", "warmup", "sampling")
    spent = [f"{getattr(timing, f'{phase}_seconds'):.2f}" for phase in phases]
    cost = str(timing.gradient), f"{timing.gradients_per_iteration:.0f}"
    luck = compilers_luck(kernel, posterior.args, one.post_warmup_state)
    cells = name, f"{error:.2f}", *cost, *spent, f"{overhead:.2f}", luck
    print(f"| {' | '.join(cells)} |", flush=True)
    return error <= MAX_ERROR and overhead <= MAX_OVERHEAD


if __name__ == "__main__":
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    with unseen_terminal():
        met = [measure(name) for name in sys.argv[1:] or NAMES]
    sys.exit(not all(met))
