"""A checkpointed run that reports each save, and then waits to be killed at a given iteration."""

import sys
import time

import jax
import numpy as np
from numpyro.infer import HMC

import leapwatch as lw
from leapwatch._timing import clock


def potential(x):
    return (x**2).sum() / 2


def sample(path=None, callbacks=()):
    kernel = HMC(potential_fn=potential, num_steps=3, trajectory_length=None)
    options = {"progress_bar": False, "progress_rate": 10, "callbacks": callbacks}
    mcmc = lw.MCMC(kernel, num_warmup=100, num_samples=100, checkpoint=path, **options)
    mcmc.run(jax.random.key(0), init_params=np.ones(2))
    return mcmc


if __name__ == "__main__":
    path, wait_at = sys.argv[1], int(sys.argv[2])
    heard = []

    def dawdle(progress):
        heard.append(progress.iteration)
        # A minute seems to pass, so that a save falls due a chunk or two before the kill.
        if wait_at - 30 <= progress.iteration < wait_at - 20:
            clock.now = lambda now=clock.now: now() + 60
        if progress.iteration >= wait_at:
            print(heard[0], flush=True)
            time.sleep(600)

    sample(path, dawdle)
