"""Sample each reference posterior: are the means right, and where did the time go?

Run it with no argument for all seven, or with the names of some.
"""

import sys

import jax
from harness import unseen_terminal
from numpyro.infer import NUTS
from posteriors import NAMES, load
from timing import against_bare_loop, sized_for_comparison
from workloads import KEY

import leapwatch as lw

MAX_ERROR, MAX_OVERHEAD = 0.25, 1.05
COLUMNS = (
    "Posterior", "Worst mean, in sd", "Gradient", "Gradients an iteration", "Initialising (s)",
    "Compiling (s)", "Warmup (s)", "Sampling (s)", "Sampling ÷ bare loop",
)  # fmt: skip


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
    print(f"| {' | '.join([name, f'{error:.2f}', *cost, *spent, f'{overhead:.2f}'])} |", flush=True)
    return error <= MAX_ERROR and overhead <= MAX_OVERHEAD


if __name__ == "__main__":
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    with unseen_terminal():
        met = [measure(name) for name in sys.argv[1:] or NAMES]
    sys.exit(not all(met))
